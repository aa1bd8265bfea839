"""How long a study's missing runs will take, from the times of its finished ones."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

from earthadapt.evaluation.runs import Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.runtime.errors import UserError
from earthadapt.storage.digests import provenance_in
from earthadapt.study.plan import BasePlan, Plan
from earthadapt.study.sizes import TaskSizes

VALIDATION_COST = 1 / 3  # of a training tile's, as it has no backward pass


class Pace:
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
    estimates = list(map(Pace(plan).seconds_of, missing & plan.jobs_of_runs.keys()))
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
