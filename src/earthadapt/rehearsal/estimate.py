"""From the outcomes of the trials to the time and disk of the whole study."""

from collections.abc import Mapping
from dataclasses import dataclass

from earthadapt.evaluation.runs import Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.methods.settings import TttSettings, TunedTttSettings
from earthadapt.rehearsal.trial import Outcome
from earthadapt.runtime.job import Work
from earthadapt.study.plan import Plan
from earthadapt.study.sizes import Sizes, TaskSizes

Outcomes = Mapping[tuple[str, str], Mapping[tuple[str, str], Outcome]]  # by task and encoder


@dataclass
class Cost:
    seconds: float = 0
    seconds_left: float = 0
    disk: float = 0
    untried_jobs: int = 0


def costs_by_encoder(
    plan: Plan, stand_ins: Mapping[Run, Run], outcomes: Outcomes, sizes: TaskSizes
) -> dict[str, Cost]:
    costs = {run.encoder: Cost() for run in plan.grid.runs}
    missing, dropped = set(to_make(plan.evaluations)), set(plan.passing_checkpoints)
    for artifact, run in plan.jobs_of_runs.items():
        cost, tried = costs[run.encoder], _tried_for(run, plan, stand_ins)
        of_trial = outcomes.get((tried.task, tried.encoder), {})
        outcome = of_trial.get((artifact.stage.folder.name, tried.method))
        if not outcome or outcome.fault:
            cost.untried_jobs += 1
            continue
        tiles = sizes.of(run.task, artifact.fold)
        amounts = _amounts_of_work(artifact, run, tiles)
        seconds = outcome.fixed_seconds + sum(
            rate * amounts[Work[name]] for name, rate in outcome.seconds_a_tile.items()
        )
        cost.seconds += seconds
        cost.seconds_left += seconds if artifact in missing else 0
        if artifact.stage is stages.RECORD:
            cost.disk += outcome.output_bytes * max(1, tiles.test / outcome.tested_tiles)
        elif artifact not in dropped:
            cost.disk += outcome.output_bytes
    return costs


def _tried_for(run: Run, plan: Plan, stand_ins: Mapping[Run, Run]) -> Run:
    if run in stand_ins:
        return stand_ins[run]
    # A checkpoint that is made only for the method that adapts it.
    adapting = next(each for each in stand_ins if plan.grid.starting_point(each) == run)
    return stand_ins[adapting]._replace(method=run.method)


def _amounts_of_work(artifact: Artifact, run: Run, tiles: Sizes) -> dict[Work, float]:
    """Return how many tiles go through each part of the job. A trial takes one adaptation step."""
    train = tiles.train * run.budget / 100
    if artifact.stage is stages.CHECKPOINT:
        epochs = artifact.settings["training"].epochs
        return {
            Work.FEATURES: train + tiles.val,
            Work.TRAINING: epochs * train,
            Work.VALIDATION: epochs * tiles.val,
            Work.END_OF_EPOCH: epochs,
        }
    method = artifact.settings["method"]
    if not isinstance(method, TttSettings):
        return {Work.TESTING: tiles.test}
    step_sizes = len(method.step_factors) if isinstance(method, TunedTttSettings) else 1
    chosen_by_folds = "fold 0" in artifact.inputs
    return {
        Work.CHOOSING_STEPS: 0 if chosen_by_folds else step_sizes * method.max_steps * tiles.val,
        Work.TESTING: tiles.test * (method.min_steps + method.max_steps) / 2,
    }
