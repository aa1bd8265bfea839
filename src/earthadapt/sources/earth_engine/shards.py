"""The job that fetches every n-th tile of a task."""

import json
from collections.abc import Sequence
from functools import partial

from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.halting import Halt
from earthadapt.runtime.job import Job
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.fetching import fetch_to_file
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import TileRequest, requests_for
from earthadapt.sources.earth_engine.workers import Pace, in_parallel


def fetch_shard(
    job: Job, source: EarthEngineSettings, shard: int, shards: int, connection: Connection
) -> None:
    """Fetch a shard, and write its receipt: the files of its tiles, and why any is absent."""
    requests = requests_for(Points.read(job.inputs["points"]), source)
    own = requests[shard::shards]
    failures = fetch_missing(job, Service(connection, source.assets), own, among=requests)
    files = [path.as_posix() for request in own for path in request.paths]
    receipt = {"files": files, "failures": failures}
    job.output.write_text(json.dumps(receipt))


def fetch_missing(
    job: Job, service: Service, requests: Sequence[TileRequest], among: Sequence[TileRequest]
) -> dict[str, str]:
    """The reason for each file that could not be made. Progress is that of all `among`."""
    wanted = list({each.path: each for each in requests if not each.is_fetched}.values())
    allowed = wanted[0].source.allow_failures if wanted else 0
    results = in_parallel(service, partial(fetch_to_file, service), wanted, allowed)
    failures, pace, done = dict[str, str](), Pace(), 0
    try:
        for count, (position, failure) in enumerate(results, start=1):
            if failure:
                request = wanted[position]
                lacking = (path for path in request.paths if not path.exists())
                failures |= {path.as_posix(): str(failure) for path in lacking}
                job.say(f"the tile at {request.lon}, {request.lat} failed: {failure}")
            done = min(done + (not failure), len(among) - 1)
            if count in (1, len(wanted)):  # other shards go on meanwhile
                done = sum(each.is_fetched for each in among)
            detail = pace.after_one_more(len(among) - done)
            if count == len(wanted):
                job.say(f"tile {done}/{len(among)} {detail}".rstrip())
            else:
                job.progress(done, len(among), "tile", detail)
    except UserError as error:  # such as a full disk, which the next shard would meet too
        raise Halt(str(error)) from error
    return failures
