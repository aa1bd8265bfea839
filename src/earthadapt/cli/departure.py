"""What is checked and said before Snakemake starts any job."""

import sys
from importlib.util import find_spec
from pathlib import Path

from earthadapt.cli import earth_engine
from earthadapt.cli.datasets import require_data
from earthadapt.cli.jobs import scratch_of
from earthadapt.cli.preflight import check_unfinished_runs
from earthadapt.runtime.errors import UserError
from earthadapt.sources.downloads import PARTIAL_DOWNLOAD
from earthadapt.sources.transfer import remote_size
from earthadapt.storage.space import require_space
from earthadapt.study.plan import Plan
from earthadapt.study.release import STORE_TO_RELEASE


class StudyChecks:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def before_planning_jobs(self) -> list[Path]:
        """Returns what there is to download."""
        check_unfinished_runs(self._plan)
        earth_engine.reopen_unfinished_shards(self._plan)
        # A ledger fails if any tile did.
        ledgers = (each for each in self._plan.ledgers if each.unkeyed_inputs)
        return [artifact.path for artifact in (*self._plan.downloads, *ledgers)]

    def before_starting_jobs(self, outputs: set[Path], check_libraries: bool) -> list[str]:
        """Returns notes for the user."""
        if check_libraries:
            require_libraries(self._plan, outputs)
        require_data(self._plan, outputs, check_libraries)
        earth_engine.require_access(self._plan, outputs)
        announce_downloads(self._plan, outputs)
        return self._plan.grid.notes()


def require_libraries(plan: Plan, outputs: set[Path]) -> None:
    for run, record in plan.records.items():
        encoder = plan.grid.study.encoders.get(run.encoder)
        if encoder and {record.path, record.input_paths["checkpoint"]} & outputs:
            for library in encoder.libraries:
                if not find_spec(library):
                    raise UserError(
                        f"{plan.grid.file}: encoders.{run.encoder}: needs {library}. Run `make "
                        "encoders` in a clone, or install earthadapt with its `encoders` extra."
                    )


def announce_downloads(plan: Plan, outputs: set[Path]) -> None:
    downloads = [each for each in plan.downloads if each.path in outputs]
    if licences := dict.fromkeys(each.licence for each in downloads if each.licence):
        lines = "".join(f"\n  {licence}" for licence in licences)
        print(f"These terms apply to what is about to be downloaded:{lines}", file=sys.stderr)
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
