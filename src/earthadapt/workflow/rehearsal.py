"""A rehearsal: trying a few representative runs, to estimate a whole study's time and disk.

`Rehearsal.run` starts a process for each task and encoder, as the workflow starts its jobs. That
process comes back to `main` here, and runs a `Trial`. `costs_by_encoder` scales up the outcomes.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from earthadapt.evaluation.settings import Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, missing_artifacts
from earthadapt.methods.settings import AdaptationSettings, TrainedSettings, TttSettings
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Work
from earthadapt.runtime.locations import LOGS
from earthadapt.runtime.logs import entry_point, logger
from earthadapt.runtime.provenance import redact_output
from earthadapt.runtime.settings import paths_in
from earthadapt.storage.estimates import Sizes, TaskSizes
from earthadapt.study.grid import Grid
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.study.recipes import Recipes
from earthadapt.workflow import fork_server, jobs
from earthadapt.workflow.checks import announce_downloads
from earthadapt.workflow.run import KEEP_FREED_MEMORY
from earthadapt.workflow.trial import Outcome, Trial, read_outcomes, write_synthetic_tiles

TrialOutcomes = dict[tuple[str, str], Outcome]  # by stage and method
Outcomes = Mapping[tuple[str, str], TrialOutcomes]  # by task and encoder


def representative_runs(grid: Grid) -> dict[Run, Run]:
    """Return, for each run, the one that is tried in its place.

    Every encoder and kind of method is tried once on each source. Every further task is tried with
    the first encoder alone.
    """
    by_source: dict[Hashable, Run] = {}
    by_task: dict[Hashable, Run] = {}
    representatives = {}
    for run in sorted(grid.runs, key=lambda run: -run.budget):
        kind = _cost_key(grid, run)
        source = grid.study.tasks[run.task].source
        same_task = by_task.setdefault((run.task, kind), run)
        same_encoder = by_source.setdefault((source, run.encoder, kind), run)
        representatives[run] = same_task if same_task.encoder == run.encoder else same_encoder
    return representatives


def _cost_key(grid: Grid, run: Run) -> Hashable:
    """Return what sets a method's cost, apart from the encoder and the tiles."""
    method = grid.study.methods[run.method]
    if isinstance(method, TrainedSettings):
        changes = method.training, grid.study.tasks[run.task].training, method.training_options
        return method.kind, repr(changes)
    start = method.starts_from if isinstance(method, AdaptationSettings) else ""
    return start, method.model_dump_json(exclude={"without", "min_steps", "max_steps"})


class Rehearsal:
    """The trials of one study, which work in `folder`. `config` lets each load the study again."""

    def __init__(self, plan: Plan, config: Mapping[str, Any], folder: Path) -> None:
        self._plan = plan
        self._config = config
        self._folder = folder
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._threads = ceil(cores / (plan.grid.study.machine.runs_at_once or cores))
        self.runs_at_once = cores // self._threads
        self.synthetic_tasks: list[str] = []  # those whose tiles do not exist yet

    def run(self) -> Outcomes:
        """Run the trials, as many at once as the study's own jobs, and return their outcomes."""
        trials = defaultdict(list)
        for run in dict.fromkeys(representative_runs(self._plan.grid).values()):
            trials[run.task, run.encoder].append(run)
        errors = self._fetch_weights(dict.fromkeys(encoder for _, encoder in trials))
        outcomes = {}
        for task, encoder in list(trials):
            if encoder in errors:
                outcomes[task, encoder] = _failure("weights", errors[encoder])
                del trials[task, encoder]
        tiles = {task: self._prepare_tiles(task) for task in dict.fromkeys(t for t, _ in trials)}
        os.environ.update(KEEP_FREED_MEMORY | os.environ)
        server = fork_server.start()
        try:
            with ThreadPoolExecutor(self.runs_at_once) as pool:
                tried = pool.map(self._try, trials.values(), [tiles[task] for task, _ in trials])
                return outcomes | dict(zip(trials, tried, strict=True))
        finally:
            if server:
                server.communicate()

    def log_path(self, task: str, encoder: str) -> Path:
        return LOGS / "rehearsal" / self._plan.grid.study.name / task / f"{encoder}.log"

    def _fetch_weights(self, encoders: Iterable[str]) -> dict[str, str]:
        """Download the encoders' missing weights, and return the error of each that failed."""
        downloads = [
            (encoder, weights)
            for encoder in encoders
            if encoder in self._plan.grid.study.encoders
            for weights in self._plan.recipes.weights(encoder).values()
            if isinstance(weights, Artifact) and not weights.path.exists()
        ]
        announce_downloads(self._plan, {weights.path for _, weights in downloads})
        errors = {}
        for encoder, weights in downloads:
            try:
                jobs.make(weights)
            except UserError as error:
                errors[encoder] = str(error)
        return errors

    def _prepare_tiles(self, task: str) -> tuple[Path, Path]:
        """Return the task's tile store and splits, or synthetic ones if they do not exist yet."""
        recipes = self._plan.recipes
        store, splits = recipes.tiles(task).path, recipes.splits(task).path
        if not (store.exists() and splits.exists()):
            store, splits = self._folder / f"{task}.nc", self._folder / f"{task}.npz"
            write_synthetic_tiles(self._plan.grid.study.source_of(task), store, splits)
            self.synthetic_tasks.append(task)
        return store, splits

    def _try(self, runs: list[Run], tiles: tuple[Path, Path]) -> TrialOutcomes:
        """Run the trial of one task and encoder in a process of its own."""
        task, encoder = runs[0].task, runs[0].encoder
        folder, log = self._folder / task / encoder, self.log_path(task, encoder)
        folder.mkdir(parents=True, exist_ok=True)
        log.parent.mkdir(parents=True, exist_ok=True)
        logger.info(f"trying {encoder} on {task}: {', '.join(run.method for run in runs)}")
        request = json.dumps([self._config, runs, *map(str, tiles), str(folder)])
        command = [sys.executable, "-P", "-m", fork_server.__name__, __name__, request]
        environment = os.environ | dict.fromkeys(fork_server.SINGLE_THREADED, str(self._threads))
        with log.open("w") as file:
            status = subprocess.call(command, stdout=file, stderr=file, env=environment)
        outcomes = read_outcomes(folder)
        shutil.rmtree(folder)  # it holds checkpoints
        if status and not any(outcome.error for outcome in outcomes.values()):
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            outcomes |= _failure("start", last_line)
        return outcomes


def _failure(step: str, error: str) -> TrialOutcomes:
    """Return the outcomes of a trial that failed outside any job."""
    return {("", step): Outcome("", step, error)}


@dataclass
class Cost:
    """The estimated seconds and bytes of one encoder's jobs, apart from the `untried_jobs`."""

    seconds: float = 0
    seconds_left: float = 0
    disk: float = 0
    untried_jobs: int = 0


def costs_by_encoder(plan: Plan, outcomes: Outcomes, sizes: TaskSizes) -> dict[str, Cost]:
    """Scale what each trial took to the tiles and epochs of all the jobs that it represents."""
    representatives = representative_runs(plan.grid)
    costs = {run.encoder: Cost() for run in plan.grid.runs}
    missing = set(missing_artifacts(plan.evaluations))
    temporary = set(plan.temporary_checkpoints)
    for artifact, run in plan.jobs_of_runs.items():
        if not (tried := representatives.get(run)):
            # This checkpoint is made only for the method that adapts it.
            adapting = next(r for r in representatives if plan.grid.starting_point(r) == run)
            tried = representatives[adapting]._replace(method=run.method)
        trial = outcomes.get((tried.task, tried.encoder), {})
        outcome = trial.get((artifact.stage.folder.name, tried.method))
        cost = costs[run.encoder]
        if not outcome or outcome.error:
            cost.untried_jobs += 1
            continue
        tiles = sizes.of(run.task, artifact.fold)
        amounts = _tiles_by_work(artifact, run, tiles)
        seconds = outcome.fixed_seconds + sum(
            rate * amounts[Work[name]] for name, rate in outcome.seconds_per_tile.items()
        )
        cost.seconds += seconds
        cost.seconds_left += seconds if artifact in missing else 0
        if artifact.stage is stages.RECORD:
            cost.disk += outcome.output_bytes * max(1, tiles.test / outcome.tested_tiles)
        elif artifact not in temporary:
            cost.disk += outcome.output_bytes
    return costs


def _tiles_by_work(artifact: Artifact, run: Run, tiles: Sizes) -> dict[Work, float]:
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
    chosen_by_folds = "fold 0" in artifact.inputs
    return {
        Work.CHOOSING_STEPS: 0 if chosen_by_folds else method.max_steps * tiles.val,
        Work.TESTING: tiles.test * (method.min_steps + method.max_steps) / 2,
    }


def main() -> None:
    """Run one trial, in a process of its own. The argument is its request, as JSON."""
    with entry_point():
        config, runs, *paths = json.loads(sys.argv[1])
        grid = load_grid(config)
        redact_output([grid.file, *paths_in(grid.study)])
        Trial(Recipes(grid), *map(Path, paths)).run([Run(*fields) for fields in runs])


if __name__ == "__main__":
    main()
