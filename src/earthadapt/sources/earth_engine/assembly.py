"""The jobs that follow fetching. Both read the cached tile files, and make no request.

`make_ledger` lists the points without a complete tile, and stops the run if too many failed.
`make_store` then writes the tile store.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

import numpy as np

from earthadapt.labels import ledger
from earthadapt.labels.ledger import DROPPED, FAILED, INCOMPLETE
from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import LOGS
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import TileHeader, read_tile, tile_requests
from earthadapt.sources.interface import FixedModality
from earthadapt.tiles.geography import days_since_1970, encode_location
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.writer import Placement, open_store_writer


def make_ledger(job: Job, source: EarthEngineSettings, recipe: int | str) -> None:
    """Write the ledger. `recipe` is the revision of the fetching code, and only enters the key."""
    points = Points.read(job.inputs["points"])
    failures: dict[str, str] = {}
    for role, receipt in job.inputs.items():
        if role.startswith("shard"):
            failures |= json.loads(receipt.read_bytes())["failures"]
    entries = list(points.ledger)
    tiles = 0
    for row, request in enumerate(tile_requests(points, source)):
        absent = (path.as_posix() for path in request.paths if not path.exists())
        if errors := [failures[file] for file in absent if file in failures]:
            entries.append(points.entry(row, FAILED, "no answer", errors[0]))
            continue
        header, _ = request.read(with_values=False)
        if header.dropped:
            entries.append(points.entry(row, DROPPED, *header.dropped))
        else:
            tiles += 1
        entries += [points.entry(row, INCOMPLETE, *missing) for missing in header.missing.items()]
    failed = [entry for entry in entries if entry.outcome == FAILED]
    summary = ledger.summarise_ledger(entries)
    draft = LOGS / job.label / "so_far.csv"
    draft.unlink(missing_ok=True)
    if len(failed) > source.allow_failures or not tiles:
        with atomic_write(draft) as partial:
            ledger.write_ledger(partial, entries)
        if failed:
            raise UserError(
                f"{len(failed):,} of {len(points):,} tiles failed, such as point {failed[0].id} "
                f"({failed[0].detail}); {draft} lists them. Run again to try just those, or set "
                "the source's allow_failures to build the store without them."
            )
        raise UserError(
            f"no point has a tile: {summary}; {draft} lists them. Check the positions, or give the "
            "source another `year` or more `months`."
        )
    ledger.write_ledger(job.output, entries)
    job.log.info("; ".join(filter(None, [f"{tiles:,} tiles", summary])))


def make_store(
    job: Job,
    source: EarthEngineSettings,
    task_kind: str,
    layers: Sequence[tuple[str, FixedModality]],
) -> None:
    """Write the tile store of the points that the ledger lists neither as dropped nor as failed.

    `layers` repeats the source's modalities, so that their descriptions and order enter the key.
    """
    points = Points.read(job.inputs["points"])
    path = job.inputs["ledger"]
    lost = [entry.id for entry in ledger.read_ledger(path) if entry.outcome in (DROPPED, FAILED)]
    points = points.only(~np.isin(points.ids, lost))
    requests = tile_requests(points, source)
    headers = [read_tile(request.path, with_values=False)[0] for request in requests]
    if any(header.dropped for header in headers):
        raise UserError(f"{path}: Earth Engine now answers otherwise. Delete it and run again.")
    biomes = json.loads(job.inputs["ecoregions"].read_bytes())
    write_tiles(job, job.output, points, source, headers, biomes, task_kind)


def write_tiles(
    job: Job,
    path: Path,
    points: Points,
    source: EarthEngineSettings,
    headers: Sequence[TileHeader],
    biomes: Mapping[str, str],
    task_kind: str,
) -> None:
    """Write the points' cached tiles into a store. `biomes` gives each ecoregion's biome."""
    grids = [header.grid for header in headers if header.grid]
    days = [date.fromisoformat(header.date) for header in headers]
    lon, lat = np.array([grid.centre for grid in grids]).T
    crs = [grid.crs for grid in grids]
    transforms = np.array([grid.transform for grid in grids])
    placement = Placement(source.tile_size, lon, lat, crs, transforms, days_since_1970(days))
    modalities = [modality.as_stored(name) for name, modality in source.modalities.items()]
    label = points.label(task_kind)
    month_angles = np.pi / 6 * np.array([day.month for day in days])
    texts = {
        "sentinel2_scene": [header.scene for header in headers],
        "biome_name": [header.biome for header in headers],
        "ecoregion_name": [header.ecoregion for header in headers],
    }
    per_tile = {
        "geolocation_encoding": encode_location(lon, lat),
        "month_encoding": np.stack([np.cos(month_angles), np.sin(month_angles)], axis=1),
        "biome": _encode_names(texts["biome_name"], set(biomes.values())),
        "ecoregion": _encode_names(texts["ecoregion_name"], set(biomes)),
    }
    if not label.per_pixel:
        per_tile[LABEL] = points.labels
    with open_store_writer(path, task_kind, placement, modalities, label) as store:
        for name, values in per_tile.items():
            store.put(name, 0, values)
        for row, request in enumerate(tile_requests(points, source)):
            _, fetched = request.read()
            if label.per_pixel:
                shots = points.shots_of(row)
                fetched[LABEL] = grids[row].rasterise(shots["lon"], shots["lat"], shots["value"])
            for name in (name for name in store.unwritten if name not in per_tile):
                absent = np.full(store.file[name].shape[1:], np.nan, dtype=np.float32)
                store.put(name, row, fetched.get(name, absent)[None])
            job.progress(row + 1, len(points), "tile")
        store.file.createVariable("id", "i8", ("tile",))[:] = points.ids
        for name, column in texts.items():
            store.file.createVariable(name, str, ("tile",))[:] = np.array(column, dtype=object)
        store.file.source = "Earth Engine"


def _encode_names(names: Sequence[str], vocabulary: set[str]) -> np.ndarray:
    """Return each name's index in the sorted `vocabulary`, or NaN."""
    codes = {name: code for code, name in enumerate(sorted(vocabulary))}
    return np.array([codes.get(name, np.nan) for name in names], dtype=float)
