"""Layers of the catalogue that a study adds. Each has a request and a file of its own a tile.

Fetching one tile, in two requests and one for each further layer.

The job that fetches every n-th tile of a task.

The job that fetches the names of all biomes and ecoregions.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import ee
import numpy as np
from filelock import FileLock

from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.job import FatalError, Job
from earthadapt.sources.earth_engine import layers, settings
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.service import RequestFailed, Service
from earthadapt.sources.earth_engine.settings import Assets, CatalogueLayer, EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import (
    VALUES,
    TileNote,
    TileRequest,
    in_classes,
    read_tile,
    requests_for,
    write_tile,
)
from earthadapt.sources.earth_engine.workers import Pace, all_of, in_parallel
from earthadapt.sources.release.settings import MODALITIES


def image_of(layer: CatalogueLayer, year: int, area: ee.Geometry) -> ee.Image:
    bands = list(layer.bands)
    if not layer.reducer:
        return ee.Image(layer.asset).select(bands)
    window = layer.window(year)
    scenes = layers.scenes_of(layer.asset, window) if window else ee.ImageCollection(layer.asset)
    composite = getattr(scenes.filterBounds(area).select(bands), layer.reducer)()
    # A composite of no scene has no bands. These masked ones then take their names.
    zero = ee.Image.constant(0)
    masked = ee.Image.cat([zero.updateMask(zero)] * len(bands)).rename(bands)
    return composite.addBands(masked).select(bands)


def fetch_extra_layer(
    service: Service, layer: CatalogueLayer, year: int, grid: PixelGrid
) -> np.ndarray:
    """Return (band, y, x), with NaN where masked."""
    side = grid.size * grid.transform[0]
    corners = [grid.left, grid.top - side, grid.left + side, grid.top]
    image = image_of(layer, year, ee.Geometry.Rectangle(corners, grid.crs, False))
    pixels = service.pixels(image.toFloat().unmask(layers.NO_DATA, False), layer.bands, grid)
    return np.where((pixels == layers.NO_DATA) | np.isinf(pixels), np.nan, pixels)


def probe(layer: CatalogueLayer) -> ee.ComputedObject:
    """Return a question that fails unless the asset is of this kind, and has these bands."""
    image = ee.ImageCollection(layer.asset).first() if layer.reducer else layer.asset
    return ee.Image(image).select(list(layer.bands)).bandNames()


CLASS_CODES = {
    "DynamicWorld": tuple(range(9)),
    "ESA_WorldCover": (10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 100),
}
WHY_ABSENT = {
    "Sentinel1": "no scene covers the tile in the season",
    "DynamicWorld": "no scene in the year",
    "precipitation": "ERA5-Land lacks these months",
    "temperature": "ERA5-Land lacks these months",
}
MASKED = "masked on the whole tile"
NO_BIOME = "N/A"


def fetch_to_file(service: Service, request: TileRequest) -> None:
    path = request.path
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, surveyed = path.with_suffix(".lock"), path.with_suffix(".json")
    # Another task's job may want the same tile.
    with FileLock(lock):
        if not path.exists():
            known = json.loads(surveyed.read_bytes()) if surveyed.exists() else None
            found = known or layers.answers(service.value, request)
            try:
                write_tile(path, *fetch(service, request, found))
            except RequestFailed:
                write_text(surveyed, json.dumps(found))  # the next run then asks for pixels only
                raise
        for layer in request.source.layers.values():
            if not (file := request.path_of(layer)).exists():
                grid, year = read_tile(path, with_values=False)[0].grid, request.source.year
                values = {VALUES: fetch_extra_layer(service, layer, year, grid)} if grid else {}
                is_masked = bool(values) and np.isnan(values[VALUES]).all()
                write_tile(file, TileNote(missing={VALUES: MASKED} if is_masked else {}), values)
    surveyed.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)


def fetch(
    service: Service, request: TileRequest, found: dict[str, Any]
) -> tuple[TileNote, dict[str, np.ndarray]]:
    scene = layers.clearest(found["optical"])
    if scene is None:
        return TileNote(dropped=_why_no_scene(request, len(found["optical"]))), {}
    projection, size = scene["projection"], request.source.tile_size
    grid = PixelGrid.snapped(
        request.lon, request.lat, size, projection["crs"], projection["transform"]
    )
    parts = layers.parts_of(request, found, scene)
    names = [name for part in parts for name in part.names]
    pixels = service.pixels(layers.stacked(parts), names, grid)
    for band in pixels:
        band[(band == layers.NO_DATA) | np.isinf(band)] = np.nan
    by_name = dict(zip(names, pixels, strict=True))
    asked = {part.modality for part in parts}
    values = {name: _modality(name, by_name) for name in MODALITIES if name in asked}
    missing = {name: why for name, why in WHY_ABSENT.items() if name not in asked}
    missing |= {name: MASKED for name, each in values.items() if np.isnan(each).all()}
    if "Sentinel2" in missing:
        return TileNote(dropped=("no Sentinel-2 pixel", f"scene {scene['index']} is {MASKED}")), {}
    (biome,), (ecoregion,) = found["biomes"] or [NO_BIOME], found["ecoregions"] or [""]
    if biome == NO_BIOME:
        biome = ecoregion = ""
        missing |= dict.fromkeys(("biome", "ecoregion"), "the point lies in no biome")
    day = str(settings.day_of(scene["time"]))
    note = TileNote(None, grid, day, scene["index"], biome, ecoregion, missing)
    return note, {name: each for name, each in values.items() if name not in missing}


def _why_no_scene(request: TileRequest, scenes: int) -> tuple[str, str]:
    season = " or ".join(f"from {start} and before {end}" for start, end in request.windows)
    if not scenes:
        return "no Sentinel-2 scene", f"none covers the tile {season}"
    return (
        "no clear Sentinel-2 scene",
        f"{scenes} are cloudy, patchy or lack a cloud mask, {season}",
    )


def _modality(name: str, by_name: dict[str, np.ndarray]) -> np.ndarray:
    """Return one modality, as the tile store holds it."""
    if name in CLASS_CODES:
        return in_classes(by_name[f"{name}_{layers.CLASS}"], CLASS_CODES[name])
    absent = np.full_like(next(iter(by_name.values())), np.nan)
    maps = np.stack([by_name.get(f"{name}_{band}", absent) for band in MODALITIES[name].bands])
    if MODALITIES[name].per_pixel:
        return maps
    valid = (band[~np.isnan(band)] for band in maps)
    return np.array([v.mean(dtype=np.float64) if v.size else np.nan for v in valid], np.float32)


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
                job.log.info(f"the tile at {request.lon}, {request.lat} failed: {failure}")
            done = min(done + (not failure), len(among) - 1)
            if count in (1, len(wanted)):  # other shards go on meanwhile
                done = sum(each.is_fetched for each in among)
            detail = pace.after_one_more(len(among) - done)
            if count == len(wanted):
                job.log.info(f"tile {done}/{len(among)} {detail}".rstrip())
            else:
                job.progress(done, len(among), "tile", detail)
    except UserError as error:  # such as a full disk, which the next shard would meet too
        raise FatalError(str(error)) from error
    return failures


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
