"""What is checked and said once Snakemake knows its jobs, before it starts any."""

import sys
from importlib.util import find_spec
from pathlib import Path

from earthadapt.cli.jobs import scratch_of
from earthadapt.runtime.errors import UserError
from earthadapt.sources.downloads import PARTIAL_DOWNLOAD
from earthadapt.sources.transfer import remote_size
from earthadapt.storage.space import require_space
from earthadapt.study.plan import Plan
from earthadapt.study.release import STORE_TO_RELEASE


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
