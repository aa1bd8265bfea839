"""Which runs are tried, and which of them stands for each run of the study.

Running the trials, as many at once and in the same way as a study's jobs.

From the outcomes of the trials to the time and disk of the whole study.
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
from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.methods.settings import (
    AdaptationSettings,
    TrainedSettings,
    TttSettings,
)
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
from earthadapt.workflow.trial import Outcome, Trial, read_outcomes, write_made_up_tiles


def stand_ins(grid: Grid) -> dict[Run, Run]:
    """Return, for each run, the one that is tried in its place.

    Every encoder and kind of method is tried once on each source. Every further task is tried with
    the first encoder alone.
    """
    on_the_source: dict[Hashable, Run] = {}
    on_the_task: dict[Hashable, Run] = {}
    chosen = {}
    for run in sorted(grid.runs, key=lambda run: -run.budget):
        kind = _kind_of(grid, run)
        own = on_the_task.setdefault((run.task, kind), run)
        source = grid.study.tasks[run.task].source
        shared = on_the_source.setdefault((source, run.encoder, kind), run)
        chosen[run] = own if own.encoder == run.encoder else shared
    return chosen


def _kind_of(grid: Grid, run: Run) -> Hashable:
    """Return what sets a method's cost, apart from the encoder and the tiles."""
    method = grid.study.methods[run.method]
    if isinstance(method, TrainedSettings):
        changes = method.training, grid.study.tasks[run.task].training, method.training_options
        return method.kind, repr(changes)
    start = method.starts_from if isinstance(method, AdaptationSettings) else ""
    return start, method.model_dump_json(exclude={"without", "min_steps", "max_steps"})


class Rehearsal:
    def __init__(self, plan: Plan, config: Mapping[str, Any], folder: Path) -> None:
        self._plan, self._config, self._folder = plan, config, folder
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._threads = ceil(cores / (plan.grid.study.machine.runs_at_once or cores))
        self.runs_at_once = cores // self._threads
        self.made_up: list[str] = []  # the tasks whose tiles do not exist yet

    def run(self, tried: Iterable[Run]) -> dict[tuple[str, str], dict[tuple[str, str], Outcome]]:
        """Return the outcomes of each task and encoder."""
        trials, outcomes = defaultdict(list), {}
        for run in tried:
            trials[run.task, run.encoder].append(run)
        faults = self._fetch_weights(dict.fromkeys(encoder for _, encoder in trials))
        for task, encoder in [each for each in trials if each[1] in faults]:
            outcomes[task, encoder] = _failure("weights", faults[encoder])
            del trials[task, encoder]
        data = {task: self._tiles_of(task) for task in dict.fromkeys(task for task, _ in trials)}
        os.environ.update(KEEP_FREED_MEMORY | os.environ)
        server = fork_server.start()
        try:
            with ThreadPoolExecutor(self.runs_at_once) as pool:
                found = pool.map(lambda runs: self._try(runs, *data[runs[0].task]), trials.values())
                return outcomes | dict(zip(trials, found, strict=True))
        finally:
            if server:
                server.communicate()

    def log_of(self, task: str, encoder: str) -> Path:
        return LOGS / "rehearsal" / self._plan.grid.study.name / task / f"{encoder}.log"

    def _fetch_weights(self, encoders: Iterable[str]) -> dict[str, str]:
        """Return, for each encoder whose weights cannot be fetched, the reason."""
        downloads = [
            (encoder, each)
            for encoder in encoders
            if encoder in self._plan.grid.study.encoders
            for each in self._plan.recipes.weights(encoder).values()
            if isinstance(each, Artifact) and not each.path.exists()
        ]
        announce_downloads(self._plan, {each.path for _, each in downloads})
        faults = {}
        for encoder, download in downloads:
            try:
                jobs.make(download)
            except UserError as error:
                faults[encoder] = str(error)
        return faults

    def _tiles_of(self, task: str) -> tuple[Path, Path]:
        recipes = self._plan.recipes
        store, splits = recipes.tiles(task).path, recipes.splits(task).path
        if not (store.exists() and splits.exists()):
            store, splits = self._folder / f"{task}.nc", self._folder / f"{task}.npz"
            write_made_up_tiles(self._plan.grid.study.source_of(task), store, splits)
            self.made_up.append(task)
        return store, splits

    def _try(self, runs: list[Run], store: Path, splits: Path) -> dict[tuple[str, str], Outcome]:
        task, encoder = runs[0].task, runs[0].encoder
        folder, log = self._folder / task / encoder, self.log_of(task, encoder)
        for each in (folder, log.parent):
            each.mkdir(parents=True, exist_ok=True)
        logger.info(f"trying {encoder} on {task}: {', '.join(r.method for r in runs)}")
        request = json.dumps([self._config, runs, *map(str, (store, splits, folder))])
        command = [sys.executable, "-P", "-m", fork_server.__name__, __name__, request]
        threads = dict.fromkeys(fork_server.SINGLE_THREADED, str(self._threads))
        with log.open("w") as file:
            ended = subprocess.run(
                command, stdout=file, stderr=file, env=os.environ | threads, check=False
            )
        outcomes = read_outcomes(folder)
        shutil.rmtree(folder)  # it holds checkpoints
        if ended.returncode and not any(each.fault for each in outcomes.values()):
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            outcomes |= _failure("start", last_line)
        return outcomes


def run_trial(request: str) -> None:
    config, runs, *paths = json.loads(request)
    grid = load_grid(config)
    redact_output([grid.file, *paths_in(grid.study)])
    Trial(Recipes(grid), *map(Path, paths)).run([Run(*fields) for fields in runs])


def _failure(step: str, fault: str) -> dict[tuple[str, str], Outcome]:
    return {("", step): Outcome("", step, fault)}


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
    missing, dropped = set(to_make(plan.evaluations)), set(plan.temporary_checkpoints)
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
    chosen_by_folds = "fold 0" in artifact.inputs
    return {
        Work.CHOOSING_STEPS: 0 if chosen_by_folds else method.max_steps * tiles.val,
        Work.TESTING: tiles.test * (method.min_steps + method.max_steps) / 2,
    }


def main() -> None:
    """Run one trial, in a process of its own. The argument is its request, as JSON."""
    with entry_point():
        run_trial(sys.argv[1])


if __name__ == "__main__":
    main()
