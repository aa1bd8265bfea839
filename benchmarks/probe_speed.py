"""Linear probing on stored features against recomputing them in each of 100 epochs.

Run `python -m benchmarks.probe_speed`. It exits with 1 below the target, or if the scores differ.
"""

import json
import sys
from contextlib import chdir, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch

from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.model import Checkpoint
from earthadapt.runtime.job import Job
from earthadapt.training import probe
from earthadapt.training.fit import TrainingRun
from earthadapt.training.settings import Training
from tests.support.tiny import OTHER_TASKS, build, checkpoint_of, plan_of, write_tiny_study

TARGET = 10
RGB = ["red", "green", "blue"]
STUDY = {
    "extends": "tiny.yaml",
    "sources": {"local": {"grid": {"resolution": 1 / 32, "tile_size": 128}}},
    "tasks": {"height": None, "mean_height": OTHER_TASKS["mean_height"]},
    "encoders": {"cnn": None, "atto": {"kind": "convnextv2", "input": "image", "bands": RGB}},
    "methods": ["lp"],
    "training": {"epochs": 100, "warmup_epochs": 10, "batch_size": 64},
}


def train_without_cache(
    job: Job, encoder: EncoderSettings, training: Training, budget: int, seed: int
) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    frozen = run.model.encoder.eval()
    objective = probe.Probing(run.model.head, torch.no_grad()(frozen.forward))
    run.fit(objective, *run.datasets())


def main() -> int:
    torch.set_num_threads(1)
    seconds, scores = [], []
    with TemporaryDirectory() as folder, chdir(folder), redirect_stderr(StringIO()):
        write_tiny_study(Path())
        Path("probe.yaml").write_text(json.dumps(STUDY))
        artifact = checkpoint_of(plan_of(study="probe.yaml"), "lp")
        build(artifact)  # the warm-up too
        for train in (probe.train_probe, train_without_cache):
            scratch = Path(train.__name__)
            scratch.mkdir()
            job = Job("lp", "", artifact.input_paths, scratch / "out", scratch, scratch / "curve")
            started = perf_counter()
            train(job, **artifact.settings)
            seconds.append(perf_counter() - started)
            curve = Checkpoint.read(job.output).notes["curve"]
            scores.append([[*epoch.values()] for epoch in curve])
    ratio, difference = seconds[1] / seconds[0], np.abs(np.subtract(*scores)).max()
    print(f"stored {seconds[0]:.3g} s, recomputed {seconds[1]:.3g} s: {ratio:.1f} times")
    print(f"largest difference in any epoch's loss or validation score: {difference:.2g}")
    return int(ratio < TARGET or difference > 1e-4)


if __name__ == "__main__":
    sys.exit(main())
