"""`WorkflowRun`: everything that the Snakefile and its rules ask of Python.

It plans the study, gives each rule its inputs and its command, checks and locks the folder as the
run starts, and tracks the new artifacts as it ends. The rules themselves stay declarative.
"""

import atexit
import gc
import json
import logging
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from inspect import signature
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from earthadapt.keys.artifact import Artifact, missing_artifacts, unique_by_path
from earthadapt.keys.stages import CHECKPOINT, EXAMPLES, FEW_SHOT, LAYER, Stage
from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError, translate_permission_errors
from earthadapt.runtime.files import atomic_write, lock_folder
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import raise_fatal_error, watch_for_fatal_error
from earthadapt.runtime.locations import (
    CONDA_ENVIRONMENT,
    PACKAGE,
    SCRATCH,
    page_file,
    summary_file,
)
from earthadapt.runtime.logs import log_to_stderr, logger
from earthadapt.runtime.provenance import redacting
from earthadapt.storage.last_run import save_last_run
from earthadapt.storage.references import references_of, references_of_others, write_references
from earthadapt.storage.sharing import keep_plots_out_of_git
from earthadapt.storage.tracking import snapshot
from earthadapt.study.plan import Plan
from earthadapt.workflow import fork_server, jobs
from earthadapt.workflow.checks import StudyChecks
from earthadapt.workflow.planning import plan_and_recover, plan_study

if TYPE_CHECKING:
    from earthadapt.workflow.progress import ProgressDisplay


CONDA_FOLDER = SCRATCH / "conda"
AGENT_CHECKS = "earthadapt.agents.study.plan:AgentChecks"
# glibc would hand every freed tensor back to the system, and fault its pages in again a step later.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class WorkflowRun:
    """One invocation of Snakemake, which passes its `workflow` object.

    `command`, `forked_command` and `command_with_torch` are the rules' shell commands, which all
    end in `workflow/jobs.py`. `dropped_keys` and `hosted_keys` are patterns for the `key` wildcard.
    """

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        log_to_stderr()
        # A plan and its jobs are millions of lasting objects, which each collection would walk.
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
        # A rule asks for each of its named inputs in turn.
        self._inputs_of = lru_cache(maxsize=1)(self._inputs_by_stage)
        config, configfiles = workflow.config, workflow.config_settings.configfiles
        with _exit_on_user_error():
            if configfiles:
                raise UserError(
                    "--configfile would merge that file over the default study. "
                    f"Use --config study={shlex.quote(str(configfiles[0]))}"
                )
            # On a cluster, each job reads the Snakefile again.
            self.plan = (plan_study if workflow.remote_exec else plan_and_recover)(config)
            checks: Any = StudyChecks if isinstance(self.plan, Plan) else load(AGENT_CHECKS)
            self._checks, self.downloads = checks(self.plan), []
            if not workflow.remote_exec:
                self.downloads = [*map(str, self._checks.before_planning_jobs())]
                for artifact in (self.plan.scores, self.plan.report):
                    jobs.discard_stale_sentinel(artifact)
                # With nothing to do, Snakemake calls neither `start` nor `finish`.
                if not workflow.dryrun:
                    keep_plots_out_of_git(self.plan)
                    if not missing_artifacts(self.plan.evaluations):
                        self._write_references()
                        self._save_last_run()
            methods = workflow.deployment_settings.deployment_method
            self._uses_conda = any(str(method).lower() == "conda" for method in methods)
            self.environment = _conda_environment_file() if self._uses_conda else CONDA_ENVIRONMENT
            python = _conda_python() if self._uses_conda else [sys.executable]
        # Each job plans again, and so refuses a key that edits have since made wrong. With -P, no
        # file in the current folder stands in for a library.
        direct = [*python, "-P", "-m"]
        forked = [*direct, fork_server.__name__]
        job = [jobs.__name__, json.dumps(config)]
        self.command = _untracked(shlex.join([*direct, *job]))
        self.forked_command = _untracked(shlex.join([*forked, *job]))
        self.command_with_torch = _untracked(shlex.join([*forked, fork_server.WITH_TORCH, *job]))
        self.dropped_keys = self._dropped_keys()
        self.hosted_keys = "|".join(artifact.key for artifact in self.plan.hosted) or "(?!)"

    def _dropped_keys(self) -> str:
        """Return a pattern for the keys of the checkpoints to delete, sparing other studies'."""
        referenced = references_of_others(self.plan.grid.study.name)
        paths = (artifact.path for artifact in self.plan.temporary_checkpoints)
        keys = [path.stem for path in paths if not (path in referenced and path.exists())]
        return "|".join(keys) or "(?!)"

    @property
    def threads_of_a_run(self) -> int:
        """The threads of one run. Sharing out the cores limits how many use the GPU at once."""
        runs = self.plan.grid.study.machine.runs_at_once
        local = self._workflow.local_exec and not self._workflow.remote_exec
        return ceil((self._workflow.resource_settings.cores or 1) / runs) if runs and local else 1

    def results(self, wildcards: Any) -> list[str]:
        """The input function of the rule `all`: all that the report is made from."""
        inputs = self._without_inline(self.plan.report_inputs, are_awaited=True)
        return [str(artifact.path) for artifact in inputs]

    def weight_checks(self, wildcards: Any) -> list[str]:
        return [str(check.path) for check in self.plan.weight_checks]

    def records(self, wildcards: Any) -> list[str]:
        return [str(record.path) for record in self.plan.evaluations]

    def inputs(self, stage: Stage, of: Stage) -> Callable[[Any], list[str]]:
        """Return an input function: the files of `stage` that an artifact of `of` is made from."""
        pattern = of.pattern

        def files(wildcards: Any) -> list[str]:
            return self._inputs_of(pattern.format(**dict(wildcards.items())))[stage]

        return _cache_signature(files)

    def inputs_of_sentinel(self, sentinel: Artifact, *stages: Stage) -> Callable[[Any], list[str]]:
        """Return an input function: the files of these stages that a sentinel is made from."""
        return lambda _: [
            path for stage in stages for path in self._inputs_of(str(sentinel.path))[stage]
        ]

    def _inputs_by_stage(self, output: str) -> dict[Stage, list[str]]:
        with _exit_on_user_error():
            artifact = self.plan.find(Path(output))
        dag = self._workflow.dag_settings
        forced = dag.forceall or dag.forcetargets or dag.forcerun
        # Otherwise remaking tiles that were not pulled would retrain all that follows them.
        finished = artifact.path.exists() and not artifact.exports and not forced
        by_stage: dict[Stage, list[str]] = defaultdict(list)
        sources = self._without_inline(artifact.upstream, are_awaited=bool(artifact.exports))
        for source in unique_by_path([*sources, *self.plan.checks_before(artifact)]):
            paths = (source.path, *source.exports)
            by_stage[source.stage] += [str(path) for path in paths if not finished or path.exists()]
        return by_stage

    def _without_inline(self, sources: list[Artifact], are_awaited: bool) -> Iterator[Artifact]:
        """Yield the sources, but in place of each inline one what that is made from.

        If they `are_awaited`, their reader cannot make them, so those stay that no other job makes.
        """
        for source in sources:
            if source.is_inline and not (are_awaited and source.path in self._orphans):
                yield from self._without_inline(source.upstream, are_awaited)
            else:
                yield source

    @cached_property
    def _orphans(self) -> set[Path]:
        """The missing inline artifacts that only the report needs."""
        inputs = self.plan.report_inputs
        missing = {
            source.path for source in inputs if source.is_inline and not source.path.exists()
        }
        others = (source for source in inputs if not source.is_inline)
        return missing and missing - {artifact.path for artifact in missing_artifacts(others)}

    def start(self) -> None:
        """Lock the folder, check what the jobs need, and start the display and the fork server."""
        with _exit_on_user_error():
            self._lock = lock_folder().lock
            pending = self._workflow.dag.needrun_jobs()
            outputs = {Path(file) for job in pending for file in job.output}
            notes = self._checks.before_starting_jobs(outputs, not self._uses_conda)
            self._write_references()
        for note in notes:
            logger.note(note)
        # Snakemake logs the inputs and the command of a job that fails.
        for handler in logging.getLogger("snakemake.logging").handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.setStream(redacting(handler.stream, self.plan.named_paths))
        os.environ.update(KEEP_FREED_MEMORY | os.environ)
        # Snakemake then starts no more jobs. A SIGTERM would do that too, but its handler waits for
        # ever if it interrupts the scheduler, whose lock it needs.
        watch_for_fatal_error(self._workflow.scheduler.exit_gracefully)
        self._writes_report = self.plan.report.path in outputs
        self._display = self._start_display()
        forks = self._workflow.local_exec and not self._uses_conda
        self._fork_server = fork_server.start(*self._code_of_jobs(outputs)) if forks else None

    def _start_display(self) -> "ProgressDisplay | None":
        from earthadapt.workflow.progress import ProgressDisplay, is_wanted  # rich is slow to load

        with _exit_on_user_error():
            return ProgressDisplay(self.plan, self._workflow) if is_wanted(self._workflow) else None

    def _code_of_jobs(self, outputs: set[Path]) -> tuple[list[str], list[str]]:
        """Return the modules of those jobs that run no network, and all stages in their keys."""
        if not isinstance(self.plan, Plan):
            return [], []
        artifacts = [*reversed(self.plan.artifacts), self.plan.scores, self.plan.report]
        keyed_by_code = [artifact for artifact in artifacts if not artifact.recipe_number]
        without_network = (
            artifact
            for artifact in keyed_by_code
            if artifact.path in outputs
            and artifact.stage not in (CHECKPOINT, EXAMPLES, FEW_SHOT, LAYER)
            if "checkpoint" not in artifact.inputs
        )
        modules = [
            path.partition(":")[0] for artifact in without_network for path in artifact.code[0]
        ]
        modules += ["seaborn"] if self.plan.report.path in outputs else []
        stages = (path for artifact in keyed_by_code for path in artifact.code[0])
        return list(dict.fromkeys(modules)), list(dict.fromkeys(stages))

    def finish(self, succeeded: bool) -> None:
        """Save the run as the last one, track its artifacts with DVC, and show the findings."""
        if self._display:
            self._display.stop(succeeded)
        if self._fork_server:
            self._fork_server.communicate()
        with _exit_on_user_error():
            self._save_last_run()
            logger.info(snapshot())
            self._lock.release()
            raise_fatal_error()
        if succeeded and self._writes_report:
            logger.info(_closing_lines(self.plan.grid.study.name))

    def _write_references(self) -> None:
        grid = self.plan.grid
        write_references(grid, references_of(grid.study.name) | self.plan.data_files)

    def _save_last_run(self) -> None:
        if isinstance(self.plan, Plan):
            save_last_run(self.plan)


def _conda_environment_file() -> Path:
    """Write the conda environment with its pins inside, since Snakemake copies the file
    elsewhere.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    content = yaml.load(CONDA_ENVIRONMENT)
    lines = CONDA_ENVIRONMENT.with_name("constraints.txt").read_text("utf-8").splitlines()
    content["dependencies"][-1] = {"pip": [line for line in lines if "==" in line]}
    path = CONDA_FOLDER / CONDA_ENVIRONMENT.name
    with atomic_write(path) as partial:
        yaml.dump(content, partial)
    return path.absolute()


def _conda_python() -> list[str]:
    """Return the command for the conda environment's Python, with only this package on its path."""
    link = CONDA_FOLDER / PACKAGE.name
    if link.resolve() != PACKAGE:
        CONDA_FOLDER.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(PACKAGE, target_is_directory=True)
    return ["env", f"PYTHONPATH={CONDA_FOLDER}", "python"]


def _closing_lines(study: str) -> str:
    summary = summary_file(study)
    findings = summary.read_text("utf-8") if summary.exists() else ""  # agents' studies have none
    return f"\n{findings}\nThe report is {page_file(study)}"


def _untracked(value: str) -> Callable[..., str]:
    """Return a parameter whose changes rerun nothing, because it is a function of the output."""
    return _cache_signature(lambda wildcards, output: value)


def _cache_signature(function: Any) -> Any:
    """Store a function's signature, which Snakemake would work out twice for each job."""
    function.__signature__ = signature(function)
    return function


@contextmanager
def _exit_on_user_error() -> Iterator[None]:
    """End the process with one message and exit status 2 after a `UserError`."""
    try:
        with translate_permission_errors():
            yield
    except UserError as error:
        logger.error(str(error))
        # Snakemake would bury any exception, SystemExit too, under a traceback and status 1.
        os._exit(USER_ERROR_STATUS)
