"""The jobs that fetch tiles, and the ecoregions' names, from Earth Engine.

A task's tiles are divided among shards. Each shard's job writes one file per tile (`tile_files`),
and then a receipt. `assembly` turns those files into the ledger and the tile store.
"""

import json
from collections.abc import Sequence
from functools import partial

import ee
import numpy as np
from filelock import FileLock

from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.job import FatalError, Job
from earthadapt.sources.earth_engine import layers, settings, tile_files
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.service import (
    RateMeter,
    RequestFailed,
    Service,
    map_in_parallel,
    run_in_parallel,
)
from earthadapt.sources.earth_engine.settings import Assets, CatalogueLayer, EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import VALUES, PixelGrid, TileHeader, TileRequest
from earthadapt.sources.release.settings import MODALITIES

CLASS_CODES = {
    "DynamicWorld": tuple(range(9)),
    "ESA_WorldCover": (10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 100),
}
# Reasons for a missing modality, as the ledger gives them.
WHY_ABSENT = {
    "Sentinel1": "no scene covers the tile in the season",
    "DynamicWorld": "no scene in the year",
    "precipitation": "ERA5-Land lacks these months",
    "temperature": "ERA5-Land lacks these months",
}
MASKED = "masked on the whole tile"
NO_BIOME = "N/A"  # RESOLVE's biome for rock and ice


def fetch_shard(
    job: Job, source: EarthEngineSettings, shard: int, shards: int, connection: Connection
) -> None:
    """Fetch every `shards`-th tile, and write a JSON receipt of their files and failures."""
    all_requests = tile_files.tile_requests(Points.read(job.inputs["points"]), source)
    requests = all_requests[shard::shards]
    failures = fetch_missing_tiles(job, Service(connection, source.assets), requests, all_requests)
    files = [path.as_posix() for request in requests for path in request.paths]
    job.output.write_text(json.dumps({"files": files, "failures": failures}))


def fetch_missing_tiles(
    job: Job, service: Service, requests: Sequence[TileRequest], all_requests: Sequence[TileRequest]
) -> dict[str, str]:
    """Fetch the `requests` that are not cached, and return the error for each file that failed.

    Progress is reported over `all_requests`, which include those of other shards.
    """
    by_path = {request.path: request for request in requests}  # points may share a tile
    pending = [request for request in by_path.values() if not request.is_fetched]
    allowed_failures = pending[0].source.allow_failures if pending else 0
    results = run_in_parallel(service, partial(_fetch_files, service), pending, allowed_failures)
    failures: dict[str, str] = {}
    rate = RateMeter()
    done, total = 0, len(all_requests)
    try:
        for count, (index, failure) in enumerate(results, start=1):
            if failure:
                request = pending[index]
                absent = (path for path in request.paths if not path.exists())
                failures |= {path.as_posix(): str(failure) for path in absent}
                job.log.info(f"the tile at {request.lon}, {request.lat} failed: {failure}")
            done = min(done + (not failure), total - 1)
            if count in (1, len(pending)):  # count the files, since other shards add to them
                done = sum(request.is_fetched for request in all_requests)
            detail = rate.update(remaining=total - done)
            if count == len(pending):
                job.log.info(f"tile {done}/{total} {detail}".rstrip())
            else:
                job.progress(done, total, "tile", detail)
    except UserError as error:  # such as a full disk, which the next shard would meet too
        raise FatalError(str(error)) from error
    return failures


def _fetch_files(service: Service, request: TileRequest) -> None:
    """Write whichever of a tile's files are missing."""
    path = request.path
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file, survey_file = path.with_suffix(".lock"), path.with_suffix(".json")
    with FileLock(lock_file):  # another task's job may want the same tile
        if not path.exists():
            cached = json.loads(survey_file.read_bytes()) if survey_file.exists() else None
            survey = cached or layers.survey_scenes(service, request)
            try:
                tile_files.write_tile(path, *fetch_tile(service, request, survey))
            except RequestFailed:
                write_text(survey_file, json.dumps(survey))  # the next run asks for pixels only
                raise
        for layer in request.source.layers.values():
            if not (file := request.layer_path(layer)).exists():
                tile_files.write_tile(file, *_fetch_extra_layer(service, request, layer))
    survey_file.unlink(missing_ok=True)
    lock_file.unlink(missing_ok=True)


def fetch_tile(
    service: Service, request: TileRequest, survey: layers.Survey
) -> tuple[TileHeader, dict[str, np.ndarray]]:
    """Return a tile's header and its values by modality, or a header that says why it has none."""
    scene = layers.clearest_scene(survey["optical"])
    if scene is None:
        return TileHeader(dropped=_why_no_scene(request, len(survey["optical"]))), {}
    crs, transform = scene["projection"]["crs"], scene["projection"]["transform"]
    size = request.source.tile_size
    grid = PixelGrid.snapped_to_scene(request.lon, request.lat, size, crs, transform)
    groups = layers.band_groups(request, survey, scene)
    bands = layers.fetch_bands(service, groups, grid)
    bands = {name: _no_data_to_nan(band) for name, band in bands.items()}
    requested = {group.modality for group in groups}
    values = {name: _assemble_modality(name, bands) for name in MODALITIES if name in requested}
    missing = {name: why for name, why in WHY_ABSENT.items() if name not in requested}
    missing |= {name: MASKED for name, array in values.items() if np.isnan(array).all()}
    if "Sentinel2" in missing:
        return TileHeader(("no Sentinel-2 pixel", f"scene {scene['index']} is {MASKED}")), {}
    (biome,) = survey["biomes"] or [NO_BIOME]
    (ecoregion,) = survey["ecoregions"] or [""]
    if biome == NO_BIOME:
        biome = ecoregion = ""
        missing |= dict.fromkeys(("biome", "ecoregion"), "the point lies in no biome")
    day = str(settings.date_of(scene["time"]))
    header = TileHeader(None, grid, day, scene["index"], biome, ecoregion, missing)
    return header, {name: array for name, array in values.items() if name not in missing}


def _fetch_extra_layer(
    service: Service, request: TileRequest, layer: CatalogueLayer
) -> tuple[TileHeader, dict[str, np.ndarray]]:
    grid = tile_files.read_tile(request.path, with_values=False)[0].grid
    if grid is None:  # the tile was dropped
        return TileHeader(), {}
    image = layers.extra_layer_image(layer, request.source.year, grid)
    pixels = _no_data_to_nan(service.compute_pixels(image, layer.bands, grid))
    return TileHeader(missing={VALUES: MASKED} if np.isnan(pixels).all() else {}), {VALUES: pixels}


def _no_data_to_nan(pixels: np.ndarray) -> np.ndarray:
    pixels[(pixels == layers.NO_DATA) | np.isinf(pixels)] = np.nan
    return pixels


def _why_no_scene(request: TileRequest, scenes: int) -> tuple[str, str]:
    season = " or ".join(f"from {start} and before {end}" for start, end in request.windows)
    if not scenes:
        return "no Sentinel-2 scene", f"none covers the tile {season}"
    detail = f"{scenes} are cloudy, patchy or lack a cloud mask, {season}"
    return "no clear Sentinel-2 scene", detail


def _assemble_modality(name: str, bands: dict[str, np.ndarray]) -> np.ndarray:
    """Return a modality as it is stored: (y, x) classes, (band, y, x) maps or (band,) means."""
    if name in CLASS_CODES:
        return tile_files.class_indices(bands[f"{name}_{layers.CLASS_BAND}"], CLASS_CODES[name])
    absent = np.full_like(next(iter(bands.values())), np.nan)
    maps = np.stack([bands.get(f"{name}_{band}", absent) for band in MODALITIES[name].bands])
    if MODALITIES[name].per_pixel:
        return maps
    valid = (band[~np.isnan(band)] for band in maps)
    return np.array([v.mean(dtype=np.float64) if v.size else np.nan for v in valid], np.float32)


def fetch_ecoregions(job: Job, asset: str, connection: Connection) -> None:
    """Write a JSON object that maps each ecoregion's name to its biome's."""
    service = Service(connection, Assets(ecoregions=asset))
    (biomes,) = map_in_parallel(job, service, partial(fetch_biomes, service), [asset], "table")
    for modality, count in (("ecoregion", len(biomes)), ("biome", len(set(biomes.values())))):
        if not 0 < count <= len(MODALITIES[modality].classes):
            raise UserError(
                f"assets.ecoregions: {asset} has {count} {modality}s, and a tile store holds 1 to "
                f"{len(MODALITIES[modality].classes)}. Give RESOLVE's table of 2017."
            )
    job.output.write_text(json.dumps(biomes, sort_keys=True))


def fetch_biomes(service: Service, asset: str, cached: bool = False) -> dict[str, str]:
    """Return each ecoregion's biome, by name. Rock and ice is left out."""
    service.connect()
    fields = ["ECO_NAME", "BIOME_NAME"]
    pairs = ee.FeatureCollection(asset).reduceColumns(ee.Reducer.toList(2), fields)
    answer = service.compute_cached(pairs) if cached else service.compute(pairs)
    return {name: biome for name, biome in answer["list"] if biome != NO_BIOME}
