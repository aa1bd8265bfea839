"""All that the Snakefile needs, so that its rules stay declarative."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from earthadapt.cli import preloader, stamps
from earthadapt.cli.preflight import check_unfinished_runs
from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError
from earthadapt.storage.claims import claims_of, require_own_name, set_claims
from earthadapt.storage.lock import claim_folder
from earthadapt.storage.tracking import snapshot
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan

# glibc would hand every freed tensor back to the system, and fault its pages in again a step later.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class WorkflowRun:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        config, configfiles = workflow.config, workflow.config_settings.configfiles
        with _one_message():
            if configfiles:
                raise UserError(
                    "--configfile would merge that file over the default study. "
                    f"Use --config study={shlex.quote(str(configfiles[0]))}"
                )
            self.plan = Plan(load_grid(config))
            require_own_name(self.plan.grid)
            check_unfinished_runs(self.plan)
            for artifact in (self.plan.scores, self.plan.report):
                stamps.discard_if_untrue(artifact)
            self.records = [str(record.path) for record in self.plan.records.values()]
        # Each job plans again, and so refuses a key that edits have since made wrong.
        self.command, self.preloaded_command = (
            shlex.join([sys.executable, "-m", module, "job", json.dumps(config)])
            for module in ("earthadapt", preloader.__name__)
        )

    def inputs(self, pattern: str) -> Callable[[Any], list[str]]:
        """An input function for the rule whose output is `pattern`."""

        def upstream(wildcards: Any) -> list[str]:
            with _one_message():
                artifact = self.plan.find(Path(pattern.format(**dict(wildcards.items()))))
            paths = [path for each in artifact.upstream for path in (each.path, *each.exports)]
            dag = self._workflow.dag_settings
            forced = dag.forceall or dag.forcetargets or dag.forcerun
            # Otherwise remaking tiles that were not pulled would retrain all that follows them.
            finished = artifact.path.exists() and not artifact.exports and not forced
            return [str(path) for path in dict.fromkeys(paths) if path.exists() or not finished]

        return upstream

    def start(self) -> None:
        with _one_message():
            self._lock = claim_folder()
            grid = self.plan.grid
            set_claims(grid, claims_of(grid.study.name) | self.plan.data_files)
        if grid.idle_methods:
            print(f"note: {grid.idle_note()}", file=sys.stderr)
        os.environ.update(KEEP_FREED_MEMORY | os.environ)
        self._preloader = preloader.start() if self._workflow.local_exec else None

    def finish(self) -> None:
        if self._preloader:
            self._preloader.communicate()
        with _one_message():
            print(snapshot(), file=sys.stderr)
            self._lock.release()


@contextmanager
def _one_message() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        # Snakemake would bury any exception, SystemExit too, under a traceback and status 1.
        os._exit(USER_ERROR_STATUS)
