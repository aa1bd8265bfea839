"""How long a study's missing runs will take, from the times of its finished ones."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress

from earthadapt.evaluation.runs import Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.runtime.errors import UserError
from earthadapt.storage.digests import provenance_in
from earthadapt.study.plan import Plan
from earthadapt.study.sizes import TaskSizes

VALIDATION_COST = 1 / 3  # of a training tile's, as it has no backward pass


def time_to_finish(plan: Plan) -> tuple[float, int]:
    """Return the seconds of the missing jobs, and how many of them no finished job is like."""
    missing, sizes = set(to_make(plan.evaluations)), TaskSizes(plan)
    if not missing:
        return 0, 0
    jobs, finished = plan.jobs_of_runs, defaultdict(list)
    for artifact, seconds in _times_taken(jobs).items():
        for likeness in _likenesses(artifact, jobs[artifact]):
            finished[likeness].append((seconds, _load(artifact, jobs[artifact], sizes)))
    total, unknown = 0.0, 0
    for artifact in missing & jobs.keys():
        likenesses = _likenesses(artifact, jobs[artifact])
        if alike := next((finished[each] for each in likenesses if each in finished), None):
            seconds, load = map(sum, zip(*alike, strict=True))
            total += _load(artifact, jobs[artifact], sizes) * seconds / load
        else:
            unknown += 1
    return total, unknown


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


def _likenesses(artifact: Artifact, run: Run) -> Iterator[Hashable]:
    """Yield what a job can have in common with others, from the most to the least."""
    yield artifact.stage, run.encoder, run.method, run.task, run.budget
    yield artifact.stage, run.encoder, run.method, run.task
    yield artifact.stage, run.encoder, run.method
    yield artifact.stage, run.encoder, artifact.settings.get("predictor", artifact.function)


def _load(artifact: Artifact, run: Run, sizes: TaskSizes) -> float:
    train, val, test = sizes.of(run.task, artifact.fold)
    if artifact.stage is stages.CHECKPOINT:
        epochs = artifact.settings["training"].epochs
        return epochs * (train * run.budget / 100 + VALIDATION_COST * val)
    return val + test
