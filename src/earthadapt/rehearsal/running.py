"""Running the trials, as many at once and in the same way as a study's jobs."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path
from typing import Any

from earthadapt.evaluation.runs import Run
from earthadapt.keys.artifact import Artifact
from earthadapt.rehearsal.tiles import write_made_up_tiles
from earthadapt.rehearsal.trial import Outcome, Trial, read_outcomes
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import LOGS
from earthadapt.runtime.privacy import redact_output
from earthadapt.runtime.settings import paths_in
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.study.recipes import Recipes
from earthadapt.workflow import fork_server, jobs
from earthadapt.workflow.checks import announce_downloads
from earthadapt.workflow.run import KEEP_FREED_MEMORY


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
        print(f"trying {encoder} on {task}: {', '.join(r.method for r in runs)}", file=sys.stderr)
        request = json.dumps([self._config, runs, *map(str, (store, splits, folder))])
        command = [sys.executable, "-P", "-m", fork_server.__name__, "trial", request]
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
