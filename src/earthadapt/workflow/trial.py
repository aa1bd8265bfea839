"""A trial: one encoder's methods on one task, run through the real jobs on a few batches each.

`rehearsal` starts each trial in a process of its own, on the study's training tiles or on synthetic
ones like them, and reads its outcomes from a file.
"""

import json
import logging
import resource
import sys
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from time import monotonic, time
from typing import Any

import numpy as np
import psutil

from earthadapt.evaluation.settings import Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.methods.settings import TttSettings
from earthadapt.models.encoders.settings import WEIGHT_ROLES
from earthadapt.runtime import importing
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job, Work
from earthadapt.sources.interface import ASSUMED_CLASS_COUNT, Source
from earthadapt.study.recipes import Recipes
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.split_jobs import build_splits
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, TUNING, VAL, Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.writer import Placement, write_store

BATCHES = 3
EPOCHS = 2
DEFAULT_BATCH_SIZE = 64  # for methods that have none
SYNTHETIC_TILES = 32
SYNTHETIC_DAY = 18_400  # in 2020, since 1970
OUTCOMES = "outcomes.jsonl"


@dataclass
class Outcome:
    """What one job of a trial took, or why it failed."""

    stage: str  # the name of its folder
    method: str
    error: str = ""  # empty unless it failed
    device: str = ""
    fixed_seconds: float = 0
    seconds_per_tile: dict[str, float] = field(default_factory=dict)  # by the name of the work
    output_bytes: int = 0
    tested_tiles: int = 0
    memory: int = 0
    gpu_memory: int = 0
    warnings: list[str] = field(default_factory=list)


@dataclass
class _TimedJob(Job):
    """A job that notes the seconds and the number of tiles of each batch."""

    batches: dict[Work, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))
    _last_mark: float = field(default_factory=monotonic)

    def finished(self, work: Work, tiles: int) -> None:
        if cuda := _cuda():
            cuda.synchronize()
        now = monotonic()
        self.batches[work].append((now - self._last_mark, tiles))
        self._last_mark = now


class Trial:
    """Runs shortened jobs on the store `tiles`. Their outputs and outcomes go in `folder`."""

    def __init__(self, recipes: Recipes, tiles: Path, splits: Path, folder: Path) -> None:
        self._recipes = recipes
        self._tiles, self._splits = tiles, splits
        self._folder = folder
        self._start_up = time() - psutil.Process().create_time()  # every real job pays this too

    def run(self, runs: Sequence[Run]) -> None:
        """Try each run's evaluation, after training its checkpoint if it has one."""
        checkpoints: dict[Artifact, Path | None] = {}
        records = {self._recipes.record(run, None): run for run in runs}
        for record, run in records.items():
            checkpoint = record.inputs.get("checkpoint")
            if isinstance(checkpoint, Artifact):
                if checkpoint not in checkpoints:
                    trained = Run.from_slot(checkpoint.name).method
                    # Of a sweep, the first candidate stands for all.
                    tried = checkpoint if checkpoint.settings else checkpoint.upstream[0]
                    checkpoints[checkpoint] = self._try(tried, trained, {})
                if output := checkpoints[checkpoint]:
                    self._try(record, run.method, {"checkpoint": output})
            else:
                self._try(record, run.method, {})

    def _try(self, artifact: Artifact, method: str, inputs: Mapping[str, Path]) -> Path | None:
        """Run one job and save its outcome. Return its output, or None if it failed."""
        outcome = Outcome(artifact.stage.folder.name, method)
        scratch = self._folder / f"{outcome.stage}-{method}"
        scratch.mkdir()
        # This stays the job's last outcome if the process dies.
        self._write(Outcome(outcome.stage, method, "it was killed, perhaps for lack of memory."))
        logger = logging.getLogger("earthadapt")
        collector = BufferingHandler(capacity=sys.maxsize)
        collector.setLevel(logging.WARNING)
        logger.addHandler(collector)
        try:
            self._measure(artifact, scratch, inputs, outcome)
        except UserError as error:
            outcome.error = str(error)
        except Exception as error:  # whatever would end the real job
            traceback.print_exc()
            outcome.error = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        logger.removeHandler(collector)
        outcome.warnings = [record.getMessage() for record in collector.buffer]
        unit = 1 if sys.platform == "darwin" else 1024
        outcome.memory = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if cuda := _cuda():
            outcome.gpu_memory = cuda.max_memory_reserved()
            cuda.empty_cache()
        self._write(outcome)
        return None if outcome.error else scratch / f"output{artifact.suffix}"

    def _measure(
        self, artifact: Artifact, scratch: Path, inputs: Mapping[str, Path], outcome: Outcome
    ) -> None:
        settings, batch_size = _shortened_settings(artifact)
        is_training = artifact.stage is stages.CHECKPOINT
        train = BATCHES * (batch_size if is_training else DEFAULT_BATCH_SIZE)
        outcome.tested_tiles = batch_size if is_training else BATCHES * batch_size
        _write_small_splits(self._splits, train, outcome.tested_tiles, scratch / "splits.npz")
        weights = {role: p for role, p in artifact.input_paths.items() if role in WEIGHT_ROLES}
        for library in settings["encoder"].libraries if is_training else ():
            importing.require_library(library, "encoders")
        for plugin in artifact.plugins:
            importing.allow_plugin(plugin)
        job = _TimedJob(
            label=artifact.name,
            key="",
            inputs={"tiles": self._tiles, "splits": scratch / "splits.npz", **weights, **inputs},
            output=scratch / f"output{artifact.suffix}",
            scratch=scratch,
            curves=scratch / "curve.csv",
            workers=artifact.workers,
        )
        importing.load(artifact.function)(job, **settings)
        seconds = monotonic() - job.started
        for work, batches in job.batches.items():
            # The first batch also holds all that was set up before it.
            rate = median(taken / tiles for taken, tiles in batches[1:] or batches)
            outcome.seconds_per_tile[work.name] = rate
            seconds -= rate * sum(tiles for _, tiles in batches)
        outcome.fixed_seconds = self._start_up + max(0, seconds)
        outcome.output_bytes = job.output.stat().st_size
        outcome.device = cuda.get_device_name() if (cuda := _cuda()) else "the CPU"

    def _write(self, outcome: Outcome) -> None:
        with (self._folder / OUTCOMES).open("a") as file:
            file.write(json.dumps(asdict(outcome)) + "\n")


def read_outcomes(folder: Path) -> dict[tuple[str, str], Outcome]:
    """Return the last outcome that a trial wrote for each job, by its stage and method."""
    file = folder / OUTCOMES
    lines = file.read_text().splitlines() if file.exists() else []
    outcomes = (Outcome(**json.loads(line)) for line in lines)
    return {(outcome.stage, outcome.method): outcome for outcome in outcomes}


def _shortened_settings(artifact: Artifact) -> tuple[dict[str, Any], int]:
    """Return the job's settings with few epochs or one step, and its batch size."""
    settings = dict(artifact.settings)
    if candidates := settings.pop("candidates", None):
        settings["method"] = next(iter(candidates.values()))
    if training := settings.get("training"):
        settings["training"] = training.model_copy(update={"epochs": EPOCHS})
        return settings, training.batch_size
    if isinstance(method := settings["method"], TttSettings):
        settings["method"] = method.model_copy(update={"min_steps": 1, "max_steps": 1})
    return settings, getattr(method, "batch_size", DEFAULT_BATCH_SIZE)


def _cuda() -> Any:
    """Return `torch.cuda` if a job has used the GPU. Most baselines never import torch."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def write_synthetic_tiles(source: Source[Any, Any], store: Path, splits: Path) -> None:
    """Write a store of random tiles in the source's shapes, and splits that train on them all."""
    generator = np.random.default_rng(0)
    kind, count = source.task_kind, SYNTHETIC_TILES
    classes = 1 if kind.is_regression else len(source.class_names()) or ASSUMED_CLASS_COUNT
    label = StoredModality(
        LABEL,
        classes,
        kind.per_pixel,
        categorical=kind.has_one_class,
        bands=tuple(f"class {code}" for code in range(classes)),
        codes=tuple(range(classes)) if kind.has_one_class else (),
    )

    def random_values(layer: StoredModality) -> np.ndarray:
        pixels = (source.tile_size, source.tile_size) if layer.per_pixel else ()
        if layer.categorical:
            return generator.integers(layer.channels, size=(count, *pixels)).astype(np.float32)
        uniform = generator.random((count, layer.channels, *pixels), np.float32)
        if layer is label:
            return uniform.round() if kind.has_several_classes else uniform
        return uniform if layer.encodes else (200 * uniform).round()

    lon, lat = generator.uniform(-50, 50, (2, count))
    transforms = np.tile([1e-4, 0, 0, 0, -1e-4, 0], (count, 1))
    dates = np.full(count, float(SYNTHETIC_DAY))
    placement = Placement(source.tile_size, lon, lat, [WGS84] * count, transforms, dates)
    modalities = source.expected_modalities()
    block = {layer.name: random_values(layer) for layer in (*modalities, label)}
    write_store(store, source.task.kind, placement, modalities, label, [block])
    rows = {TRAIN: np.arange(count)}
    build_splits(TileStore(store), rows, np.ones(count, np.uint8)).write(splits)


def _write_small_splits(original: Path, train: int, other: int, path: Path) -> None:
    """Fill every split with training tiles, repeated if they are too few."""
    splits = Splits.read(original)
    counts = {TRAIN: train, VAL: other, TUNING: other, RANDOM_TEST: other}
    rows = {name: np.sort(np.resize(splits.rows[TRAIN], count)) for name, count in counts.items()}
    every_budget = np.ones(train, np.uint8)
    replace(
        splits, rows=rows, joins_at_budget=every_budget, blocks=None, folds=None, regions=None
    ).write(path)
