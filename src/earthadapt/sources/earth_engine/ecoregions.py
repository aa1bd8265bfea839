"""The job that fetches the names of all biomes and ecoregions."""

import json

import ee

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.fetching import NO_BIOME
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import Assets
from earthadapt.sources.earth_engine.workers import all_of
from earthadapt.sources.release.settings import MODALITIES


def fetch_names(job: Job, asset: str, connection: Connection) -> None:
    """A JSON object from each ecoregion to its biome."""
    service = Service(connection, Assets(ecoregions=asset))
    (names,) = all_of(job, service, lambda _: biome_by_ecoregion(service, asset), [asset], "table")
    for modality, count in (("ecoregion", len(names)), ("biome", len(set(names.values())))):
        if not 0 < count <= len(MODALITIES[modality].classes):
            raise UserError(
                f"assets.ecoregions: {asset} has {count} {modality}s, and a tile store holds 1 to "
                f"{len(MODALITIES[modality].classes)}. Give RESOLVE's table of 2017."
            )
    job.output.write_text(json.dumps(names, sort_keys=True))


def biome_by_ecoregion(service: Service, asset: str, remembered: bool = False) -> dict[str, str]:
    service.connect()
    fields = ["ECO_NAME", "BIOME_NAME"]
    pairs = ee.FeatureCollection(asset).reduceColumns(ee.Reducer.toList(2), fields)
    answer = (service.remembered if remembered else service.value)(pairs)
    return {name: biome for name, biome in answer["list"] if biome != NO_BIOME}
