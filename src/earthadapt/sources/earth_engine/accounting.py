"""The job that accounts for every point, and decides whether the store may be built."""

import json
from collections.abc import Iterable
from pathlib import Path

from earthadapt.labels.ledger import DROPPED, FAILED, INCOMPLETE, tally, write_ledger
from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import replacing
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import LOGS
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import requests_for


def make_ledger(job: Job, source: EarthEngineSettings, recipe: int | str) -> None:
    """Write the ledger. `recipe` is here for the key alone."""
    points = Points.read(job.inputs["points"])
    failures = failures_in(path for role, path in job.inputs.items() if role.startswith("shard"))
    entries, tiles = list(points.ledger), 0
    for row, request in enumerate(requests_for(points, source)):
        if lacking := [path for path in request.paths if path in failures and not path.exists()]:
            entries.append(points.entry(row, FAILED, "no answer", failures[lacking[0]]))
            continue
        note, _ = request.read(with_values=False)
        if note.dropped:
            entries.append(points.entry(row, DROPPED, *note.dropped))
        entries += [points.entry(row, INCOMPLETE, *each) for each in note.missing.items()]
        tiles += not note.dropped
    failed = [entry for entry in entries if entry.outcome == FAILED]
    so_far = LOGS / job.label / "so_far.csv"
    so_far.unlink(missing_ok=True)
    if len(failed) > source.allow_failures or not tiles:
        with replacing(so_far) as partial:
            write_ledger(partial, entries)
        if failed:
            raise UserError(
                f"{len(failed):,} of {len(points):,} tiles failed, such as point {failed[0].id} "
                f"({failed[0].detail}); {so_far} lists them. Run again to try just those, or set "
                "the source's allow_failures to build the store without them."
            )
        raise UserError(
            f"no point has a tile: {tally(entries)}; {so_far} lists them. Check the positions, or "
            "give the source another `year` or more `months`."
        )
    write_ledger(job.output, entries)
    job.say("; ".join(filter(None, [f"{tiles:,} tiles", tally(entries)])))


def failures_in(receipts: Iterable[Path]) -> dict[Path, str]:
    listed = (json.loads(receipt.read_bytes())["failures"] for receipt in receipts)
    return {Path(file): reason for failures in listed for file, reason in failures.items()}
