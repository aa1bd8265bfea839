"""The job that accounts for every point, and decides whether the store may be built.

The job that puts a task's fetched tiles into its tile store.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path

import numpy as np

from earthadapt.labels.ledger import DROPPED, FAILED, INCOMPLETE, read_ledger, tally, write_ledger
from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import LOGS
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import (
    TileNote,
    TileRequest,
    read_tile,
    requests_for,
)
from earthadapt.sources.interface import FixedModality
from earthadapt.sources.release.importing import stored_modality
from earthadapt.tiles.geography import days_since_1970, encode_location
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.writer import Placement, writing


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
        with atomic_write(so_far) as partial:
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
    job.log.info("; ".join(filter(None, [f"{tiles:,} tiles", tally(entries)])))


def failures_in(receipts: Iterable[Path]) -> dict[Path, str]:
    listed = (json.loads(receipt.read_bytes())["failures"] for receipt in receipts)
    return {Path(file): reason for failures in listed for file, reason in failures.items()}


def make_store(
    job: Job,
    source: EarthEngineSettings,
    task_kind: str,
    layers: Sequence[tuple[str, FixedModality]],
) -> None:
    points, ledger = Points.read(job.inputs["points"]), job.inputs["ledger"]
    lost = [entry.id for entry in read_ledger(ledger) if entry.outcome in (DROPPED, FAILED)]
    points = points.only(~np.isin(points.ids, lost))
    requests = requests_for(points, source)
    notes = [read_tile(request.path, with_values=False)[0] for request in requests]
    if any(note.dropped for note in notes):
        raise UserError(f"{ledger}: Earth Engine now answers otherwise. Delete it and run again.")
    biomes = json.loads(job.inputs["ecoregions"].read_bytes())
    write_tiles(job, job.output, points, requests, notes, biomes, task_kind, layers)


def write_tiles(
    job: Job,
    path: Path,
    points: Points,
    requests: Sequence[TileRequest],
    notes: Sequence[TileNote],
    biome_by_ecoregion: Mapping[str, str],
    task_kind: str,
    layers: Sequence[tuple[str, FixedModality]],
) -> None:
    grids = [note.grid for note in notes if note.grid]
    days = [date.fromisoformat(note.date) for note in notes]
    placement = _placement(grids, days)
    modalities = [stored_modality(name, layer) for name, layer in layers]
    label = points.label(task_kind)
    per_pixel = label.per_pixel
    months = np.pi / 6 * np.array([day.month for day in days])
    known = {
        "geolocation_encoding": encode_location(placement.lon, placement.lat),
        "month_encoding": np.stack([np.cos(months), np.sin(months)], axis=1),
        "biome": _codes([note.biome for note in notes], set(biome_by_ecoregion.values())),
        "ecoregion": _codes([note.ecoregion for note in notes], set(biome_by_ecoregion)),
    } | ({} if per_pixel else {LABEL: points.labels})
    with writing(path, task_kind, placement, modalities, label) as store:
        for name, values in known.items():
            store.put(name, 0, values)
        for row, request in enumerate(requests):
            _, fetched = request.read()
            if per_pixel:
                shots = points.shots_of(row)
                fetched[LABEL] = grids[row].paint(shots["lon"], shots["lat"], shots["value"])
            for name in (name for name in store.unwritten if name not in known):
                absent = np.full(store.file[name].shape[1:], np.nan, dtype=np.float32)
                store.put(name, row, fetched.get(name, absent)[None])
            job.progress(row + 1, len(requests), "tile")
        store.file.createVariable("id", "i8", ("tile",))[:] = points.ids
        for name, field in (
            ("sentinel2_scene", "scene"),
            ("biome_name", "biome"),
            ("ecoregion_name", "ecoregion"),
        ):
            texts = np.array([getattr(note, field) for note in notes], dtype=object)
            store.file.createVariable(name, str, ("tile",))[:] = texts
        store.file.source = "Earth Engine"


def _placement(grids: Sequence[PixelGrid], days: Sequence[date]) -> Placement:
    lon, lat = np.array([grid.centre for grid in grids]).T
    transforms = np.array([grid.transform for grid in grids])
    numbers = days_since_1970(days)
    return Placement(grids[0].size, lon, lat, [grid.crs for grid in grids], transforms, numbers)


def _codes(names: Sequence[str], every_name: set[str]) -> np.ndarray:
    codes = {name: code for code, name in enumerate(sorted(every_name))}
    return np.array([codes.get(name, np.nan) for name in names], dtype=float)
