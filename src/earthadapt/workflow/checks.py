"""What is checked and said before Snakemake starts any job."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from earthadapt.keys import stages
from earthadapt.keys.artifact import to_make, with_upstream
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.files import folder_claimed
from earthadapt.runtime.importing import require_library
from earthadapt.runtime.logs import logger
from earthadapt.sources.downloads import PARTIAL_DOWNLOAD, remote_size
from earthadapt.sources.release.settings import STORE_TO_RELEASE
from earthadapt.storage.estimates import require_space
from earthadapt.study.grid import Grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.shift_settings import Shift
from earthadapt.workflow.entry_checks import faults_of_entries
from earthadapt.workflow.jobs import scratch_of


class StudyChecks:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def before_planning_jobs(self) -> list[Path]:
        """Return what there is to download."""
        check_unfinished_runs(self._plan)
        discard_incomplete_files(self._plan)
        # A ledger of fetched tiles fails if any tile did.
        ledgers = (each for each in self._plan.report_inputs if each.stage is stages.LEDGER)
        fetched = (
            each for each in ledgers if any(up.stage is stages.SHARD for up in each.upstream)
        )
        return [artifact.path for artifact in (*self._plan.downloads, *fetched)]

    def before_starting_jobs(self, outputs: set[Path], check_libraries: bool) -> list[str]:
        """Return notes for the user."""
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
    """Open the files that they need, and try their encoders and plug-ins."""
    study = plan.grid.study
    unfinished = [run for run, record in plan.records.items() if not record.path.exists()]
    tasks = dict.fromkeys(run.task for run in unfinished)
    for task in study.with_their_test_sets(tasks):
        study.source_of(task).check_files()
    regions = {f"splits.{name}": each for name, each in study.splits.regions.items() if tasks}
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
    for field, fault in faults_of_entries(study, unfinished):
        if fault:
            raise UserError(f"{plan.grid.file}: {field}.{fault}")


def _check_classes(grid: Grid, task: str, name: str, shift: Shift) -> None:
    """Refuse classes that cannot be matched. A job checks those that come with a download."""
    if not shift.test_on:
        return
    ours, theirs = (grid.study.source_of(each).class_names() for each in (task, shift.test_on))
    if ours and theirs:
        from earthadapt.tiles.shift_settings import map_classes

        try:
            map_classes(ours, theirs, shift.classes, grid.study.tasks[task].kind, name)
        except UserError as error:
            raise UserError(f"{grid.file}: {error}") from error


def discard_incomplete_files(plan: Plan) -> None:
    study, to_be_made = plan.grid.study, {each.path for each in to_make(plan.report_inputs)}
    sources = map(study.source_of, study.with_their_test_sets(plan.grid.tasks))
    if files := [file for source in sources for file in source.incomplete_files(to_be_made)]:
        # A run in progress still needs them, whatever a dry run beside it thinks.
        with suppress(UserError), folder_claimed():
            for file in files:
                file.unlink(missing_ok=True)


def require_libraries(plan: Plan, outputs: set[Path]) -> None:
    for run, record in plan.records.items():
        encoder = plan.grid.study.encoders.get(run.encoder)
        if encoder and {record.path, record.input_paths["checkpoint"]} & outputs:
            for library in encoder.libraries:
                require_library(library, f"encoders.{run.encoder}")


def require_data(plan: Plan, outputs: set[Path], check_libraries: bool = True) -> None:
    """Let each source check what its jobs need. One message names all files that are missing."""
    study, tasks_by_source = plan.grid.study, defaultdict(list)
    for task in study.with_their_test_sets(plan.grid.tasks):
        tasks_by_source[study.tasks[task].source].append(task)
    faults = []
    for tasks in tasks_by_source.values():
        due = [each for each in with_upstream(map(plan.tiles, tasks)) if each.path in outputs]
        if missing := study.source_of(tasks[0]).before_jobs(due, check_libraries):
            faults.append(missing)
    if not faults:
        return
    blocked = {store for fault in faults for store in fault.stores}
    lines = [fault.message for fault in faults]
    others = [
        task
        for task in plan.grid.tasks
        if blocked.isdisjoint(plan.tiles(each).path for each in study.with_their_test_sets([task]))
    ]
    if others:
        lines.append(f'To run without these data, add --config "tasks=[{", ".join(others)}]".')
    raise UserError(f"{plan.grid.file}: " + "\n".join(lines))


def announce_downloads(plan: Plan, outputs: set[Path]) -> None:
    downloads = [each for each in plan.downloads if each.path in outputs]
    if licences := dict.fromkeys(each.licence for each in downloads if each.licence):
        lines = "".join(f"\n  {licence}" for licence in licences)
        logger.info(f"These terms apply to what is about to be downloaded:{lines}")
    needs = []
    for download in (each for each in downloads if each.expected_bytes):
        url = download.settings.get("url")
        size = (url and remote_size(url)) or download.expected_bytes or 0
        partial = scratch_of(download) / PARTIAL_DOWNLOAD
        becomes_tiles = download.suffix == ".h5"
        begun = partial.stat().st_size if partial.exists() else 0
        needs.append((size, begun, STORE_TO_RELEASE * size * becomes_tiles))
    if needs:
        require_space(needs)
