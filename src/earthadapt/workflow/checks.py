"""The checks that a study passes before Snakemake starts any job.

A mistake in the study, or a missing file, library or disk, then gives one message at once, and not
a failed job after an hour. `WorkflowRun` and `earthadapt rehearse` call them.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from earthadapt.keys import stages
from earthadapt.keys.artifact import missing_artifacts, with_upstream
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.files import lock_folder
from earthadapt.runtime.importing import require_library
from earthadapt.runtime.logs import logger
from earthadapt.sources.downloads import PARTIAL_DOWNLOAD, remote_size
from earthadapt.sources.release.settings import MAX_STORE_TO_RELEASE_RATIO
from earthadapt.storage.estimates import require_space
from earthadapt.study.grid import Grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.shift_settings import Shift, map_classes
from earthadapt.workflow.entry_checks import entry_errors
from earthadapt.workflow.jobs import scratch_of


class StudyChecks:
    """The checks of an ordinary study. An agent study has a class with the same two methods."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def before_planning_jobs(self) -> list[Path]:
        """Run the checks that a dry run makes too, and return the paths of all downloads."""
        check_unfinished_runs(self._plan)
        discard_incomplete_files(self._plan)
        # A ledger of fetched tiles fails if any tile did.
        fetched = (
            artifact
            for artifact in self._plan.report_inputs
            if artifact.stage is stages.LEDGER
            and any(source.stage is stages.SHARD for source in artifact.upstream)
        )
        return [artifact.path for artifact in (*self._plan.downloads, *fetched)]

    def before_starting_jobs(self, outputs: set[Path], check_libraries: bool) -> list[str]:
        """Check what the jobs of these outputs need, and return notes for the user."""
        try:
            if check_libraries:
                require_libraries(self._plan, outputs)
            require_data(self._plan, outputs, check_libraries)
        except FieldError as error:
            field = ".".join(error.location)
            raise UserError(f"{self._plan.grid.file}: {field}: {error}") from error
        announce_downloads(self._plan, outputs)
        return self._plan.grid.notes()


def check_unfinished_runs(plan: Plan) -> None:
    """Open the files that the unfinished runs need, and try their encoders and plug-ins."""
    study = plan.grid.study
    unfinished = [run for run, record in plan.records.items() if not record.path.exists()]
    tasks = dict.fromkeys(run.task for run in unfinished)
    for task in study.with_test_tasks(tasks):
        study.source_of(task).check_files()
    regions = {f"splits.{name}": region for name, region in study.splits.regions.items() if tasks}
    for task in tasks:
        for name, shift in study.shifts_of(task).items():
            regions[f"shifts.{name}.region"] = shift.region or ""
            _check_classes(plan.grid, task, name, shift)
    for field, region in regions.items():
        if isinstance(region, Path):
            from earthadapt.tiles.regions import read_region

            read_region(region, field)
    if study.report.published_scores:
        from earthadapt.report.published_scores import read_published_scores

        read_published_scores(study.report.published_scores, plan.grid.runs)
    for field, message in entry_errors(study, unfinished):
        if message:
            raise UserError(f"{plan.grid.file}: {field}.{message}")


def _check_classes(grid: Grid, task: str, name: str, shift: Shift) -> None:
    """Refuse classes that cannot be matched. A job checks those that come with a download."""
    if not shift.test_on:
        return
    trained = grid.study.source_of(task).class_names()
    tested = grid.study.source_of(shift.test_on).class_names()
    if trained and tested:
        try:
            map_classes(trained, tested, shift.classes, grid.study.tasks[task].kind, name)
        except UserError as error:
            raise UserError(f"{grid.file}: {error}") from error


def discard_incomplete_files(plan: Plan) -> None:
    """Delete what a source left incomplete, such as a shard with failed tiles, to remake it."""
    study = plan.grid.study
    to_be_made = {artifact.path for artifact in missing_artifacts(plan.report_inputs)}
    sources = map(study.source_of, study.with_test_tasks(plan.grid.tasks))
    if files := [file for source in sources for file in source.incomplete_files(to_be_made)]:
        # A run in progress still needs them, whatever a dry run beside it thinks.
        with suppress(UserError), lock_folder():
            for file in files:
                file.unlink(missing_ok=True)


def require_libraries(plan: Plan, outputs: set[Path]) -> None:
    """Raise a `FieldError` if an encoder that is about to run, or the logger, lacks a library."""
    if logger_settings := plan.grid.study.machine.logger:
        require_library(logger_settings.kind, "machine.logger", extra="loggers")
    for run, record in plan.records.items():
        encoder = plan.grid.study.encoders.get(run.encoder)
        if encoder and {record.path, record.input_paths["checkpoint"]} & outputs:
            for library in encoder.libraries:
                require_library(library, f"encoders.{run.encoder}")


def require_data(plan: Plan, outputs: set[Path], check_libraries: bool = True) -> None:
    """Let each source check what its jobs need. One message names all files that are missing."""
    study, tasks_by_source = plan.grid.study, defaultdict(list)
    for task in study.with_test_tasks(plan.grid.tasks):
        tasks_by_source[study.tasks[task].source].append(task)
    missing_files = []
    for tasks in tasks_by_source.values():
        needed = with_upstream(map(plan.tiles, tasks))
        due = [artifact for artifact in needed if artifact.path in outputs]
        if missing := study.source_of(tasks[0]).before_jobs(due, check_libraries):
            missing_files.append(missing)
    if not missing_files:
        return
    blocked = {store for missing in missing_files for store in missing.stores}
    lines = [missing.message for missing in missing_files]
    others = [
        task
        for task in plan.grid.tasks
        if blocked.isdisjoint(plan.tiles(name).path for name in study.with_test_tasks([task]))
    ]
    if others:
        lines.append(f'To run without these data, add --config "tasks=[{", ".join(others)}]".')
    raise UserError(f"{plan.grid.file}: " + "\n".join(lines))


def announce_downloads(plan: Plan, outputs: set[Path]) -> None:
    """Show the licences of what is about to be downloaded, and check that the disk has room."""
    downloads = [download for download in plan.downloads if download.path in outputs]
    if licences := dict.fromkeys(download.licence for download in downloads if download.licence):
        lines = "".join(f"\n  {licence}" for licence in licences)
        logger.info(f"These terms apply to what is about to be downloaded:{lines}")
    needs = []
    for download in (download for download in downloads if download.expected_bytes):
        url = download.settings.get("url")
        size = (url and remote_size(url)) or download.expected_bytes or 0
        partial = scratch_of(download) / PARTIAL_DOWNLOAD
        tiles = MAX_STORE_TO_RELEASE_RATIO * size if download.suffix == ".h5" else 0
        downloaded = partial.stat().st_size if partial.exists() else 0
        needs.append((size, downloaded, tiles))
    if needs:
        require_space(needs)
