"""The networks: encoders, task heads and the modality decoder, and the checkpoints that store them.

A `ModelSpec` (spec.py) describes a model, and `TaskModel` (model.py) builds it, with the encoder
that registry.py names. training/ trains it, and methods/ predicts with it.
"""
