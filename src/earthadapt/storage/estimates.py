"""Estimates of the tiles, disk space and time that a study still needs.

They extrapolate from finished artifacts of the same kind. `status`, `rehearse` and the progress
display show them, and a run refuses to start downloads that would fill the disk.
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
from earthadapt.keys.artifact import Artifact, missing_artifacts
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import DATA, DOWNLOADS, SCRATCH
from earthadapt.storage.listing import uses_dvc
from earthadapt.storage.manifests import provenance_in
from earthadapt.storage.tracking import dvc_repository
from earthadapt.study.plan import BasePlan, Plan

ASSUMED_TILES = 1000  # where the source cannot tell
SHARE_HELD_OUT = 0.2  # about Africa's share of the land
VALIDATION_COST = 1 / 3  # of a training tile's, as it has no backward pass


class Sizes(NamedTuple):
    """The numbers of tiles that a run trains, validates and tests on."""

    train: float  # with all labels
    val: float
    test: float


class TaskSizes:
    """The sizes of each task's splits: as stored, or as expected before they are made."""

    def __init__(self, plan: Plan) -> None:
        self._study, self._recipes = plan.grid.study, plan.recipes
        self._unfolded = cache(self._sizes_before_folds)
        self.assumed: list[str] = []  # the tasks whose number of tiles is not known

    def of(self, task: str, fold: int | None) -> Sizes:
        """Return the sizes in one fold of cross-validation, or outside it if `fold` is None."""
        unfolded, settings = self._unfolded(task), self._study.splits_of(task)
        if fold is None:
            return unfolded
        if not settings.folds:  # a region in turn, taken to be as large as any other
            share = 1 / settings.fold_count
            train, val = (1 - share) * unfolded.train, (1 - share) * unfolded.val
            return Sizes(train, val, share * sum(unfolded))
        test = unfolded.train / settings.folds
        val = (unfolded.train - test) * settings.val_percent / 100
        return Sizes(unfolded.train - test - val, val, test)

    def _sizes_before_folds(self, task: str) -> Sizes:
        file = self._recipes.splits(task).path
        if not file.exists():
            return self._expected(task)
        from earthadapt.tiles.splits import TRAIN, VAL, Splits

        splits = Splits.read(file)
        sizes = {name: len(rows) for name, rows in splits.rows.items()}
        test = sum(sizes[name] for name in splits.test_splits if name != splits.tested_by_folds)
        altered = sum(shift.alters for shift in self._study.shifts_of(task).values())
        return Sizes(sizes[TRAIN], sizes[VAL], test + altered * sizes[VAL])

    def _expected(self, task: str) -> Sizes:
        settings = self._study.splits_of(task)
        tiles = self._study.source_of(task).expected_tiles()
        if not tiles:
            self.assumed.append(task)
        total = tiles or ASSUMED_TILES
        held_out = SHARE_HELD_OUT * total if settings.hold_out and not settings.in_turn else 0
        remaining = total - held_out
        val = remaining * settings.val_percent / 100
        shifted = len(self._study.shifts_of(task)) * val
        if settings.folds:
            return Sizes(remaining, val, held_out + shifted)
        train = remaining * settings.train_percent / 100
        return Sizes(train, val, total - train - val + shifted)


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def space_to_finish(plan: BasePlan) -> tuple[dict[str, float], int]:
    """Return the bytes still needed by purpose, and the number of files whose size is unknown."""
    finished = defaultdict(list)
    for artifact in plan.artifacts:
        if artifact.path.exists():
            finished[_size_group_key(artifact)].append(artifact.path.stat().st_size)
    dropped = set(plan.temporary_checkpoints)
    downloads = kept = temporary = 0.0
    unknown = 0
    for artifact in missing_artifacts(plan.report_inputs):
        similar_sizes = finished.get(_size_group_key(artifact))
        size = fmean(similar_sizes) if similar_sizes else artifact.expected_bytes
        if size is None:
            unknown += 1
        elif not artifact.stage.is_tracked:
            downloads += size
        elif artifact in dropped:
            temporary = max(temporary, size)
        else:
            kept += size
    return {
        f"in {DOWNLOADS}/": downloads,
        f"in {DATA}/": kept + temporary,
        "for DVC's copy": kept if uses_dvc() else 0,
    }, unknown


def _size_group_key(artifact: Artifact) -> tuple[object, ...]:
    """Return what files of about one size have in common: for runs, a task, encoder and method."""
    return artifact.stage, *artifact.name.split("/")[:3]


def require_space(downloads: Iterable[tuple[float, float, float]]) -> None:
    """Raise a `UserError` if a disk is too small for some downloads and their tiles.

    Each download is three numbers of bytes: its size, the part already here, and its tiles.
    """
    sizes, downloaded, derived = (sum(column) for column in zip(*downloads, strict=True))
    # Files are written under scratch/, and need room twice if they then move to another disk.
    needs = [
        ({SCRATCH, DOWNLOADS}, sizes - downloaded, "downloads"),
        ({SCRATCH, DATA}, derived, "tiles"),
    ]
    if uses_dvc():
        with dvc_repository() as repository:
            needs.append(({Path(repository.cache.local.path)}, derived, "DVC's copy of the tiles"))
    by_disk: dict[int, Counter[str]] = defaultdict(Counter)
    folder_by_disk = {}
    for folders, size, purpose in needs:
        for folder in map(_nearest_existing, folders):
            folder_by_disk[folder.stat().st_dev] = folder
            by_disk[folder.stat().st_dev][purpose] = round(size)
    for disk, purposes in by_disk.items():
        if (free := shutil.disk_usage(folder_by_disk[disk]).free) < purposes.total():
            parts = ", ".join(
                f"{format_bytes(size)} for {purpose}" for purpose, size in purposes.items() if size
            )
            raise UserError(
                f"not enough disk: {folder_by_disk[disk]} has {format_bytes(free)} free, and the "
                f"study needs {format_bytes(purposes.total())} there ({parts}). Free some space, "
                "select fewer tasks, or move the folders with the `machine` settings and "
                "`dvc cache dir`."
            )


def _nearest_existing(folder: Path) -> Path:
    folder = folder.resolve()
    return next(parent for parent in (folder, *folder.parents) if parent.exists())


class EtaEstimator:
    """Estimates a job's seconds from those of the finished jobs that are most like it."""

    def __init__(self, plan: BasePlan) -> None:
        self._runs: dict[Artifact, Run] = {}
        if isinstance(plan, Plan):
            self._runs, self._sizes = plan.jobs_of_runs, TaskSizes(plan)
        self._seconds: dict[Hashable, float] = defaultdict(float)
        self._workloads: dict[Hashable, float] = defaultdict(float)
        for artifact, seconds in _times_taken(self._runs).items():
            self.note(artifact, seconds)

    def note(self, artifact: Artifact, seconds: float) -> None:
        """Add the time of a finished job."""
        for group_key in self._all_group_keys(artifact):
            self._seconds[group_key] += seconds
            self._workloads[group_key] += self._workload(artifact)

    def seconds_of(self, artifact: Artifact) -> float | None:
        """Return an estimate from jobs with the same encoder and kind of work, if there are any."""
        return self._estimate(artifact, self._specific_group_keys(artifact))

    def rough_seconds_of(self, artifact: Artifact) -> float | None:
        """As `seconds_of`, and failing that from any job of the same stage."""
        return self._estimate(artifact, self._all_group_keys(artifact))

    def _estimate(self, artifact: Artifact, group_keys: Iterable[Hashable]) -> float | None:
        for group_key in group_keys:
            if workload := self._workloads.get(group_key):
                return self._workload(artifact) * self._seconds[group_key] / workload
        return None

    def _specific_group_keys(self, artifact: Artifact) -> Iterator[Hashable]:
        """Yield the groups that a run's job belongs to, from the most specific to the least."""
        if run := self._runs.get(artifact):
            yield artifact.stage, run.encoder, run.method, run.task, run.budget
            yield artifact.stage, run.encoder, run.method, run.task
            yield artifact.stage, run.encoder, run.method
            yield artifact.stage, run.encoder, artifact.settings.get("predictor", artifact.function)

    def _all_group_keys(self, artifact: Artifact) -> Iterator[Hashable]:
        yield from self._specific_group_keys(artifact)
        if run := self._runs.get(artifact):
            yield artifact.stage, run.method
        yield artifact.stage

    def _workload(self, artifact: Artifact) -> float:
        """Return how many tiles the job passes through its model, in units of a training tile."""
        if not (run := self._runs.get(artifact)):
            return 1
        train, val, test = self._sizes.of(run.task, artifact.fold)
        if artifact.stage is stages.CHECKPOINT:
            epochs = artifact.settings["training"].epochs
            return epochs * (train * run.budget / 100 + VALIDATION_COST * val)
        return val + test


def time_to_finish(plan: Plan) -> tuple[float, int]:
    """Return the seconds of the missing jobs, and how many of them have no estimate."""
    missing = set(missing_artifacts(plan.evaluations))
    if not missing:
        return 0, 0
    estimates = list(map(EtaEstimator(plan).seconds_of, missing & plan.jobs_of_runs.keys()))
    return sum(seconds or 0 for seconds in estimates), estimates.count(None)


def _times_taken(jobs: dict[Artifact, Run]) -> dict[Artifact, float]:
    """Return the seconds of each finished job. A record also holds its dropped checkpoint's."""
    times = {}
    for artifact in jobs:
        with suppress(UserError):  # absent or damaged
            provenance = provenance_in(artifact.path)
            times[artifact] = provenance["seconds"]
            if isinstance(checkpoint := artifact.inputs.get("checkpoint"), Artifact):
                times[checkpoint] = provenance["checkpoint"]["seconds"]
    return times
