"""The paper's learning-rate schedule."""

from math import cos, pi

from earthadapt.study.run_settings import Training


def learning_rate(step: int, steps_per_epoch: int, training: Training) -> float:
    """Linear from the floor to the peak over the warm-up, then a cosine back to the floor."""
    warmup = training.warmup_epochs * steps_per_epoch
    if step < warmup:
        height = step / warmup
    else:
        decay = max(1, training.epochs * steps_per_epoch - warmup)
        height = (1 + cos(pi * (step - warmup) / decay)) / 2
    return training.floor_rate + height * (training.peak_rate - training.floor_rate)
