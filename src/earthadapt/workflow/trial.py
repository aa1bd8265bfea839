"""The few tiles that a trial works on: the study's training tiles, or made-up ones like them.

A trial: one encoder's methods on one task, through the real jobs, on a few batches each.
"""

import json
import logging
import resource
import sys
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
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
from earthadapt.runtime import importing
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load, require_library
from earthadapt.runtime.job import Job, Work
from earthadapt.sources.interface import USUAL_CLASSES, Source
from earthadapt.study.recipes import Recipes
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.split_jobs import measured_splits
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, TUNING, VAL, Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.writer import Placement, write_store

MADE_UP_TILES = 32
DAY = 18_400  # in 2020, since 1970


def write_made_up_tiles(source: Source[Any, Any], store: Path, splits: Path) -> None:
    generator, kind, count = np.random.default_rng(0), source.task_kind, MADE_UP_TILES
    classes = 1 if kind.is_regression else len(source.class_names()) or USUAL_CLASSES
    label = StoredModality(
        LABEL,
        classes,
        kind.per_pixel,
        categorical=kind.has_one_class,
        bands=tuple(f"class {code}" for code in range(classes)),
        codes=tuple(range(classes)) if kind.has_one_class else (),
    )

    def values_of(layer: StoredModality) -> np.ndarray:
        pixels = (source.tile_size, source.tile_size) if layer.per_pixel else ()
        if layer.categorical:
            return generator.integers(layer.channels, size=(count, *pixels)).astype(np.float32)
        shares = generator.random((count, layer.channels, *pixels), np.float32)
        if layer is label:
            return shares.round() if kind.has_several_classes else shares
        return shares if layer.encodes else (200 * shares).round()

    lon, lat = generator.uniform(-50, 50, (2, count))
    transforms = np.tile([1e-4, 0, 0, 0, -1e-4, 0], (count, 1))
    dates = np.full(count, float(DAY))
    placement = Placement(source.tile_size, lon, lat, [WGS84] * count, transforms, dates)
    modalities = source.expected_modalities()
    block = {layer.name: values_of(layer) for layer in (*modalities, label)}
    write_store(store, source.task.kind, placement, modalities, label, [block])
    rows = {TRAIN: np.arange(count)}
    measured_splits(TileStore(store), rows, np.ones(count, np.uint8)).write(splits)


def write_small_splits(whole: Path, train: int, other: int, path: Path) -> None:
    """Fill every split with training tiles, repeated if they are too few."""
    splits = Splits.read(whole)
    counts = {TRAIN: train, VAL: other, TUNING: other, RANDOM_TEST: other}
    rows = {name: np.sort(np.resize(splits.rows[TRAIN], count)) for name, count in counts.items()}
    every_budget = np.ones(train, np.uint8)
    replace(splits, rows=rows, joins_at_budget=every_budget, blocks=None, folds=None).write(path)


BATCHES, EPOCHS = 3, 2
BATCH_WITHOUT_ADAPTING = 64
OUTCOMES = "outcomes.jsonl"


@dataclass
class Outcome:
    """What one job of a trial took, or why it failed."""

    stage: str  # the name of its folder
    method: str
    fault: str = ""
    device: str = ""
    fixed_seconds: float = 0
    seconds_a_tile: dict[str, float] = field(default_factory=dict)  # by the name of the work
    output_bytes: int = 0
    tested_tiles: int = 0
    memory: int = 0
    gpu_memory: int = 0
    warnings: list[str] = field(default_factory=list)


class WarningCollector(logging.Handler):
    """A logging handler that appends each warning's text to a list."""

    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())


@dataclass
class TimedJob(Job):
    batches: dict[Work, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))
    _last_mark: float = field(default_factory=monotonic)

    def finished(self, work: Work, tiles: int) -> None:
        if cuda := _cuda():
            cuda.synchronize()
        now = monotonic()
        self.batches[work].append((now - self._last_mark, tiles))
        self._last_mark = now


class Trial:
    def __init__(self, recipes: Recipes, tiles: Path, splits: Path, folder: Path) -> None:
        self._recipes, self._tiles, self._splits, self._folder = recipes, tiles, splits, folder
        self._start_up = time() - psutil.Process().create_time()  # every real job pays this too
        self._checkpoints: dict[Artifact, Path | None] = {}

    def run(self, runs: Sequence[Run]) -> None:
        """Append each job's outcome to a file as it ends, so that a kill loses only that job's."""
        records = {self._recipes.record(run, None): run for run in runs}
        for record, run in records.items():
            checkpoint = record.inputs.get("checkpoint")
            if isinstance(checkpoint, Artifact):
                if checkpoint not in self._checkpoints:
                    trained = Path(checkpoint.name).parent.name
                    self._checkpoints[checkpoint] = self._try(checkpoint, trained, {})
                if output := self._checkpoints[checkpoint]:
                    self._try(record, run.method, {"checkpoint": output})
            else:
                self._try(record, run.method, {})

    def _try(self, artifact: Artifact, method: str, inputs: Mapping[str, Path]) -> Path | None:
        outcome = Outcome(artifact.stage.folder.name, method)
        scratch = self._folder / f"{outcome.stage}-{method}"
        scratch.mkdir()
        self._write(Outcome(outcome.stage, method, "it was killed, perhaps for lack of memory."))
        logger, collector = logging.getLogger("earthadapt"), WarningCollector(outcome.warnings)
        collector.setLevel(logging.WARNING)
        logger.addHandler(collector)
        try:
            self._measure(artifact, scratch, inputs, outcome)
        except UserError as error:
            outcome.fault = str(error)
        except Exception as error:  # whatever would end the real job
            traceback.print_exc()
            outcome.fault = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        logger.removeHandler(collector)
        outcome.memory = _peak_memory()
        if cuda := _cuda():
            outcome.gpu_memory = cuda.max_memory_reserved()
            cuda.empty_cache()
        self._write(outcome)
        return None if outcome.fault else scratch / f"output{artifact.suffix}"

    def _measure(
        self, artifact: Artifact, scratch: Path, inputs: Mapping[str, Path], outcome: Outcome
    ) -> None:
        settings, batch_size = _shortened(artifact)
        is_training = artifact.stage is stages.CHECKPOINT
        train = BATCHES * (batch_size if is_training else BATCH_WITHOUT_ADAPTING)
        outcome.tested_tiles = batch_size if is_training else BATCHES * batch_size
        write_small_splits(self._splits, train, outcome.tested_tiles, scratch / "splits.npz")
        weights = {r: p for r, p in artifact.input_paths.items() if r in ("weights", "embeddings")}
        for library in settings["encoder"].libraries if is_training else ():
            require_library(library, "encoders")
        for plugin in artifact.plugins:
            importing.allow(plugin)
        job = TimedJob(
            label=f"{artifact.name}",
            key="",
            inputs={"tiles": self._tiles, "splits": scratch / "splits.npz", **weights, **inputs},
            output=scratch / f"output{artifact.suffix}",
            scratch=scratch,
            curves=scratch / "curve.csv",
            workers=artifact.workers,
        )
        load(artifact.function)(job, **settings)
        seconds = monotonic() - job.started
        for work, batches in job.batches.items():
            # The first batch also holds all that was set up before it.
            rate = median(taken / tiles for taken, tiles in batches[1:] or batches)
            outcome.seconds_a_tile[work.name] = rate
            seconds -= rate * sum(tiles for _, tiles in batches)
        outcome.fixed_seconds = self._start_up + max(0, seconds)
        outcome.output_bytes = job.output.stat().st_size
        outcome.device = cuda.get_device_name() if (cuda := _cuda()) else "the CPU"

    def _write(self, outcome: Outcome) -> None:
        with (self._folder / OUTCOMES).open("a") as file:
            file.write(json.dumps(asdict(outcome)) + "\n")


def read_outcomes(folder: Path) -> dict[tuple[str, str], Outcome]:
    """Return the last word on each job, by its stage and method."""
    file = folder / OUTCOMES
    lines = file.read_text().splitlines() if file.exists() else []
    outcomes = (Outcome(**json.loads(line)) for line in lines)
    return {(each.stage, each.method): each for each in outcomes}


def _shortened(artifact: Artifact) -> tuple[dict[str, Any], int]:
    """Return the job's settings with few epochs or one step, and its batch size."""
    settings = dict(artifact.settings)
    if training := settings.get("training"):
        settings["training"] = training.model_copy(update={"epochs": EPOCHS})
        return settings, training.batch_size
    if isinstance(method := settings["method"], TttSettings):
        settings["method"] = method.model_copy(update={"min_steps": 1, "max_steps": 1})
    return settings, getattr(method, "batch_size", BATCH_WITHOUT_ADAPTING)


def _cuda() -> Any:
    """Return `torch.cuda` if a job has used the GPU. The baselines never import torch."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
