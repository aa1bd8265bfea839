"""Fetching one tile, in two requests and one for each further layer."""

import json
from typing import Any

import numpy as np
from filelock import FileLock

from earthadapt.runtime.files import write_text
from earthadapt.sources.earth_engine import dates, further_layers, layers, survey
from earthadapt.sources.earth_engine.faults import RequestFailed
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.tile_files import (
    VALUES,
    TileNote,
    TileRequest,
    in_classes,
    read_tile,
    write_tile,
)
from earthadapt.sources.release.settings import MODALITIES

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
            found = known or survey.answers(service.value, request)
            try:
                write_tile(path, *fetch(service, request, found))
            except RequestFailed:
                write_text(surveyed, json.dumps(found))  # the next run then asks for pixels only
                raise
        for layer in request.source.layers.values():
            if not (file := request.path_of(layer)).exists():
                grid, year = read_tile(path, with_values=False)[0].grid, request.source.year
                values = {VALUES: further_layers.fetch(service, layer, year, grid)} if grid else {}
                is_masked = bool(values) and np.isnan(values[VALUES]).all()
                write_tile(file, TileNote(missing={VALUES: MASKED} if is_masked else {}), values)
    surveyed.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)


def fetch(
    service: Service, request: TileRequest, found: dict[str, Any]
) -> tuple[TileNote, dict[str, np.ndarray]]:
    scene = survey.clearest(found["optical"])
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
    day = str(dates.day_of(scene["time"]))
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
