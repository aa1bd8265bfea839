"""`earthadapt check-earth-engine`."""

from typing import Any

from pydantic import ValidationError

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.settings import first_fault
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.settings import EarthEngineSettings


def check_live(**options: Any) -> bool:
    from earthadapt.sources.earth_engine.live_check import LAND, LiveCheck
    from earthadapt.sources.earth_engine.service import Service
    from earthadapt.sources.earth_engine.tile_files import TileRequest

    try:
        connection = Connection(**{name: value for name, value in options.items() if value})
    except ValidationError as error:
        (name, *_), message = first_fault(error)
        raise UserError(f"--{name.replace('_', '-')}: {message}") from error
    source = EarthEngineSettings(kind="earth_engine")
    service = Service(connection, source.assets)
    service.connect()
    verdicts = []
    for holds, assumption, observed in LiveCheck(service, TileRequest.at(*LAND, source)).findings():
        print(f"{'ok' if holds else 'FAILED':7}{assumption}\n       {observed}", flush=True)
        verdicts.append(holds)
    print(f"{sum(verdicts)} of {len(verdicts)} assumptions hold.")
    return all(verdicts)
