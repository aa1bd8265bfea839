"""How many tiles each run works on: from the splits, or expected before they are made.

How much disk a study still needs.

How long a study's missing runs will take, from the times of its finished ones.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from earthadapt.evaluation.settings import Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import DATA, DOWNLOADS, SCRATCH
from earthadapt.storage.listing import uses_dvc
from earthadapt.storage.manifests import provenance_in
from earthadapt.storage.tracking import dvc_repository
from earthadapt.study.plan import BasePlan, Plan

ASSUMED_TILES = 1000  # where the source cannot tell
SHARE_HELD_OUT = 0.2  # about Africa's share of the land


class Sizes(NamedTuple):
    train: float  # with all labels
    val: float
    test: float


class TaskSizes:
    def __init__(self, plan: Plan) -> None:
        self._study, self._recipes = plan.grid.study, plan.recipes
        self._whole = cache(self._sizes_before_folds)
        self.assumed: list[str] = []  # the tasks whose number of tiles is not known

    def of(self, task: str, fold: int | None) -> Sizes:
        whole, settings = self._whole(task), self._study.splits_of(task)
        if fold is None or not settings.folds:
            return whole
        test = whole.train / settings.folds
        val = (whole.train - test) * settings.val_percent / 100
        return Sizes(whole.train - test - val, val, test)

    def _sizes_before_folds(self, task: str) -> Sizes:
        file = self._recipes.splits(task).path
        if not file.exists():
            return self._expected(task)
        from earthadapt.tiles.splits import SPATIAL_CV, TRAIN, VAL, Splits

        splits = Splits.read(file)
        sizes = {name: len(rows) for name, rows in splits.rows.items()}
        test = sum(sizes[name] for name in splits.test_splits if name != SPATIAL_CV)
        altered = sum(shift.alters for shift in self._study.shifts_of(task).values())
        return Sizes(sizes[TRAIN], sizes[VAL], test + altered * sizes[VAL])

    def _expected(self, task: str) -> Sizes:
        settings, tiles = self._study.splits_of(task), self._study.source_of(task).expected_tiles()
        if not tiles:
            self.assumed.append(task)
        total = tiles or ASSUMED_TILES
        abroad = SHARE_HELD_OUT * total if settings.hold_out else 0
        home = total - abroad
        val = home * settings.val_percent / 100
        shifted = len(self._study.shifts_of(task)) * val
        if settings.folds:
            return Sizes(home, val, abroad + shifted)
        train = home * settings.train_percent / 100
        return Sizes(train, val, total - train - val + shifted)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def space_to_finish(plan: BasePlan) -> tuple[dict[str, float], int]:
    """Bytes by purpose, and how many files have neither a known size nor a finished likeness."""
    finished = defaultdict(list)
    for artifact in plan.artifacts:
        if artifact.path.exists():
            finished[_likeness(artifact)].append(artifact.path.stat().st_size)
    dropped = set(plan.temporary_checkpoints)
    downloads, kept, passing, unknown = 0.0, 0.0, 0.0, 0
    for artifact in to_make(plan.report_inputs):
        alike = finished.get(_likeness(artifact))
        size = fmean(alike) if alike else artifact.expected_bytes
        if size is None:
            unknown += 1
        elif not artifact.stage.is_tracked:
            downloads += size
        elif artifact in dropped:
            passing = max(passing, size)
        else:
            kept += size
    return {
        f"in {DOWNLOADS}/": downloads,
        f"in {DATA}/": kept + passing,
        "for DVC's copy": kept if uses_dvc() else 0,
    }, unknown


def _likeness(artifact: Artifact) -> tuple[object, ...]:
    """Return what files of about one size have in common: for runs, a task, encoder and method."""
    return artifact.stage, *artifact.name.split("/")[:3]


def require_space(downloads: Iterable[tuple[float, float, float]]) -> None:
    """Refuse too small a disk. A download is its size, what is here, and what is made of it."""
    sizes, begun, made = (sum(column) for column in zip(*downloads, strict=True))
    # Files are written under scratch/, and need room twice if they then move to another disk.
    needs = [({SCRATCH, DOWNLOADS}, sizes - begun, "downloads"), ({SCRATCH, DATA}, made, "tiles")]
    if uses_dvc():
        with dvc_repository() as repository:
            needs.append(({Path(repository.cache.local.path)}, made, "DVC's copy of the tiles"))
    by_disk: dict[int, Counter[str]] = defaultdict(Counter)
    places = {}
    for folders, size, purpose in needs:
        for folder in map(_nearest_existing, folders):
            places[folder.stat().st_dev] = folder
            by_disk[folder.stat().st_dev][purpose] = round(size)
    for disk, purposes in by_disk.items():
        if (free := shutil.disk_usage(places[disk]).free) < purposes.total():
            parts = ", ".join(f"{gigabytes(n)} for {what}" for what, n in purposes.items() if n)
            raise UserError(
                f"not enough disk: {places[disk]} has {gigabytes(free)} free, and the study needs "
                f"{gigabytes(purposes.total())} there ({parts}). Free some space, select fewer "
                "tasks, or move the folders with the `machine` settings and `dvc cache dir`."
            )


def _nearest_existing(folder: Path) -> Path:
    folder = folder.resolve()
    return next(each for each in (folder, *folder.parents) if each.exists())


VALIDATION_COST = 1 / 3  # of a training tile's, as it has no backward pass


class EtaEstimator:
    """Estimates the seconds of a job from those of the finished jobs that are most like it."""

    def __init__(self, plan: BasePlan) -> None:
        self._runs: dict[Artifact, Run] = {}
        if isinstance(plan, Plan):
            self._runs, self._sizes = plan.jobs_of_runs, TaskSizes(plan)
        self._seconds: dict[Hashable, float] = defaultdict(float)
        self._loads: dict[Hashable, float] = defaultdict(float)
        for artifact, seconds in _times_taken(self._runs).items():
            self.note(artifact, seconds)

    def note(self, artifact: Artifact, seconds: float) -> None:
        for likeness in (*self._close_likenesses(artifact), *self._loose_likenesses(artifact)):
            self._seconds[likeness] += seconds
            self._loads[likeness] += self._load(artifact)

    def seconds_of(self, artifact: Artifact) -> float | None:
        """Return an estimate from jobs with the same encoder and kind of work, if there are any."""
        return self._estimate(artifact, self._close_likenesses(artifact))

    def rough_seconds_of(self, artifact: Artifact) -> float | None:
        """As `seconds_of`, and failing that from any job of the same stage."""
        likenesses = (*self._close_likenesses(artifact), *self._loose_likenesses(artifact))
        return self._estimate(artifact, likenesses)

    def _estimate(self, artifact: Artifact, likenesses: Iterable[Hashable]) -> float | None:
        for likeness in likenesses:
            if self._loads.get(likeness):
                return self._load(artifact) * self._seconds[likeness] / self._loads[likeness]
        return None

    def _close_likenesses(self, artifact: Artifact) -> Iterator[Hashable]:
        """Yield what a run's job can have in common with others, from the most to the least."""
        if run := self._runs.get(artifact):
            yield artifact.stage, run.encoder, run.method, run.task, run.budget
            yield artifact.stage, run.encoder, run.method, run.task
            yield artifact.stage, run.encoder, run.method
            yield artifact.stage, run.encoder, artifact.settings.get("predictor", artifact.function)

    def _loose_likenesses(self, artifact: Artifact) -> Iterator[Hashable]:
        if run := self._runs.get(artifact):
            yield artifact.stage, run.method
        yield artifact.stage

    def _load(self, artifact: Artifact) -> float:
        if not (run := self._runs.get(artifact)):
            return 1
        train, val, test = self._sizes.of(run.task, artifact.fold)
        if artifact.stage is stages.CHECKPOINT:
            epochs = artifact.settings["training"].epochs
            return epochs * (train * run.budget / 100 + VALIDATION_COST * val)
        return val + test


def time_to_finish(plan: Plan) -> tuple[float, int]:
    """Return the seconds of the missing jobs, and how many of them no finished job is like."""
    missing = set(to_make(plan.evaluations))
    if not missing:
        return 0, 0
    estimates = list(map(EtaEstimator(plan).seconds_of, missing & plan.jobs_of_runs.keys()))
    return sum(seconds or 0 for seconds in estimates), estimates.count(None)


def _times_taken(jobs: dict[Artifact, Run]) -> dict[Artifact, float]:
    """A record also holds the time of its checkpoint, which may have been dropped since."""
    times = {}
    for artifact in jobs:
        with suppress(UserError):  # absent or damaged
            provenance = provenance_in(artifact.path)
            times[artifact] = provenance["seconds"]
            if isinstance(checkpoint := artifact.inputs.get("checkpoint"), Artifact):
                times[checkpoint] = provenance["checkpoint"]["seconds"]
    return times
