"""Queries for GEDI L4A's shots, which lie in one table for each stretch of orbit.

The job that samples the biomass task's points, and finds the shots around each.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from math import ceil
from typing import Any, TypeVar

import ee
import numpy as np

from earthadapt.labels.ledger import DROPPED
from earthadapt.labels.point_set import KEPT, SHOT, Points, displaced_by
from earthadapt.labels.settings import GediPoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.earth_engine import settings
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import Assets
from earthadapt.sources.earth_engine.workers import all_of

FARTHEST_LATITUDE = 51.6
EPOCH = date(2018, 1, 1)  # of delta_time
REQUIRED_FLAGS = {"degrade_flag": 0, "l2_quality_flag": 1, "l4_quality_flag": 1, "leaf_off_flag": 0}
LARGEST_BIOMASS = 2000
MEASURED = ["agbd", "leaf_on_doy", "leaf_off_doy"]
FIELDS = [*REQUIRED_FLAGS, *MEASURED, "region_class", "delta_time", "shot_number"]
ORDER = "random"
MOST_SHOTS = 5000
OUTLINE_ERROR_METRES = 100


class Gedi:
    def __init__(self, assets: Assets, year: int) -> None:
        self._assets, self._year = assets, settings.whole_year(year)
        self.folder, self.year = assets.gedi, year

    def outline(self, ecoregion: str) -> ee.Geometry:
        pieces = ee.FeatureCollection(self._assets.ecoregions)
        return pieces.filter(ee.Filter.eq("ECO_NAME", ecoregion)).geometry(OUTLINE_ERROR_METRES)

    def area_and_tables(self, ecoregion: str) -> ee.List:
        """Square metres under the orbit, and the tables that cross the ecoregion."""
        outline, edge = self.outline(ecoregion), FARTHEST_LATITUDE
        band = ee.Geometry.Rectangle([-180, -edge, 180, edge], "EPSG:4326", False)
        area = outline.intersection(band, OUTLINE_ERROR_METRES).area(OUTLINE_ERROR_METRES)
        return ee.List([area, self.tables(outline)])

    def tables(self, area: ee.Geometry) -> ee.List:
        start, end = self._year
        # The index holds its times as ISO text.
        in_year = ee.Filter.And(
            ee.Filter.gte("time_end", str(start)), ee.Filter.lt("time_start", str(end))
        )
        index = ee.FeatureCollection(self._assets.gedi_index)
        return index.filterBounds(area).filter(in_year).aggregate_array("table_id")

    def first_shots(
        self, tables: Sequence[str], area: ee.Geometry, seed: int, count: int
    ) -> ee.List:
        """Ask for shots in a random order that depends on the shot alone, so that batches merge."""
        shots = self._good_shots(tables, area)
        ordered = shots.randomColumn(ORDER, seed, rowKeys=["shot_number"]).limit(count, ORDER)
        return ordered.select([ORDER]).toList(count)

    def shots_in(self, tables: Sequence[str], area: ee.Geometry) -> ee.List:
        return self._good_shots(tables, area).select(MEASURED).toList(MOST_SHOTS)

    def _good_shots(self, tables: Sequence[str], area: ee.Geometry) -> ee.FeatureCollection:
        start, end = ((day - EPOCH).total_seconds() for day in self._year)
        good = ee.Filter.And(
            *(ee.Filter.eq(flag, value) for flag, value in REQUIRED_FLAGS.items()),
            ee.Filter.gt("region_class", 0),
            ee.Filter.greaterThan(leftField="leaf_off_doy", rightField="leaf_on_doy"),
            ee.Filter.notNull(MEASURED),  # gte and lte would let an absent value through
            ee.Filter.gte("agbd", 0),
            ee.Filter.lte("agbd", LARGEST_BIOMASS),
            ee.Filter.gte("delta_time", start),
            ee.Filter.lt("delta_time", end),
        )
        loaded = (ee.FeatureCollection(f"{self._assets.gedi}/{name}") for name in tables)
        near = [table.filterBounds(area) for table in loaded]
        return ee.FeatureCollection(near).flatten().filter(good)


def row_of(shot: dict[str, Any], fields: Sequence[str]) -> tuple[float, ...]:
    """Longitude, latitude and the fields."""
    return *shot["geometry"]["coordinates"], *(shot["properties"][name] for name in fields)


Item = TypeVar("Item")
# At first. A query that does not end within Earth Engine's five minutes is halved.
TABLES_PER_QUERY, POINTS_PER_INDEX_QUERY, POINTS_PER_SHOT_QUERY = 25, 10, 10
SHOTS_PER_TILE_AT_FIRST, FEWEST_SHOTS_AT_FIRST = 8, 64


def sample_points(
    job: Job, settings: GediPoints, year: int, side: float, assets: Assets, connection: Connection
) -> None:
    biomes: dict[str, str] = json.loads(job.inputs["ecoregions"].read_bytes())
    sampler = Sampler(job, Service(connection, assets), Gedi(assets, year), side)
    areas, tables = sampler.ecoregions(list(biomes))
    wanted = quotas(areas, biomes, settings.tiles)
    places = sampler.places(wanted, tables, settings.seed)
    short = [name for name, quota in wanted.items() if len(places[name]) < quota]
    job.log.info(
        f"{len(wanted):,} ecoregions have quotas of {sum(wanted.values()):,} in all; "
        f"{len(short):,} have too few good shots to fill theirs"
    )
    lon, lat = np.concatenate([np.empty((0, 2)), *places.values()]).T
    if not len(lon):
        raise UserError(f"GEDI has no good shot in {year}. Give the source another `year`.")
    points = Points(np.arange(len(lon)), lon, lat, np.full(len(lon), np.nan), units="Mg/ha")
    sampler.with_shots(points.without_overlaps(side)).finish(job, f"GEDI in {year}")


def quotas(areas: Mapping[str, float], biomes: Mapping[str, str], tiles: int) -> dict[str, int]:
    """Share out the tiles: equally among biomes, and within one by area. Both are rounded up."""
    totals: Counter[str] = Counter()
    for name, area in areas.items():
        totals[biomes[name]] += round(area)
    per_biome = ceil(tiles / max(1, len(+totals)))
    return {
        name: -(-per_biome * round(area) // totals[biomes[name]])
        for name, area in areas.items()
        if round(area)
    }


def spread_out(places: np.ndarray, quota: int, side: float) -> np.ndarray:
    """Choose from ever more of the first places, until `quota` have tiles that do not meet."""
    kept = places
    for count in range(quota, len(places) + quota, quota):
        first = places[:count]
        kept = first[displaced_by(first[:, 0], first[:, 1], side) == KEPT]
        if len(kept) >= quota:
            break
    return kept[:quota]


class Sampler:
    """Samples GEDI's shots. Every answer is kept, so a later attempt repeats no query."""

    def __init__(self, job: Job, service: Service, gedi: Gedi, side: float) -> None:
        self._job, self._service, self._gedi, self._side = job, service, gedi, side
        # The index lists tables that do not exist.
        listing = partial(service.children, year=gedi.year)
        self._existing = set(all_of(job, service, listing, [gedi.folder], "GEDI's folder")[0])

    def ecoregions(self, names: list[str]) -> tuple[dict[str, float], dict[str, list[str]]]:
        def ask(name: str) -> list:
            return self._service.remembered(self._gedi.area_and_tables(name))

        answers = dict(
            zip(names, all_of(self._job, self._service, ask, names, "ecoregion"), strict=True)
        )
        areas = {name: area for name, (area, _) in answers.items()}
        return areas, {name: self._present(listed) for name, (_, listed) in answers.items()}

    def places(
        self, quotas: Mapping[str, int], tables: Mapping[str, list[str]], seed: int
    ) -> dict[str, np.ndarray]:
        counts = {
            name: min(max(SHOTS_PER_TILE_AT_FIRST * quota, FEWEST_SHOTS_AT_FIRST), MOST_SHOTS)
            for name, quota in quotas.items()
        }
        places = {}
        while counts:
            for name, shots in self._first_shots(counts, tables, seed).items():
                places[name] = spread_out(shots, quotas[name], self._side)
                exhausted = len(shots) < counts[name] or counts[name] == MOST_SHOTS
                if exhausted or len(places[name]) == quotas[name]:
                    del counts[name]
            counts = {
                name: min(SHOTS_PER_TILE_AT_FIRST * n, MOST_SHOTS) for name, n in counts.items()
            }
        return places

    def with_shots(self, points: Points) -> Points:
        def disc(row: int) -> ee.Geometry:
            return ee.Geometry.Point(points.lon[row], points.lat[row]).buffer(self._side / 2)

        def tables_at(rows: Sequence[int]) -> ee.List:
            return ee.List([self._gedi.tables(disc(row)) for row in rows])

        def shots_at(rows: Sequence[int]) -> ee.List:
            return ee.List([self._gedi.shots_in(tables[row], disc(row)) for row in rows])

        def find_shots(rows: Sequence[int]) -> list:
            found = zip(points.ids[rows], self._service.in_parts(shots_at, rows), strict=True)
            return [(owner, *row_of(shot, MEASURED)) for owner, shots in found for shot in shots]

        find_tables = partial(self._service.in_parts, tables_at)
        batches = _batches(range(len(points)), POINTS_PER_INDEX_QUERY)
        listed = all_of(self._job, self._service, find_tables, batches, "query for tables")
        tables = [self._present(names) for batch in listed for names in batch]
        batches = _batches(
            [row for row, names in enumerate(tables) if names], POINTS_PER_SHOT_QUERY
        )
        found = all_of(self._job, self._service, find_shots, batches, "query for labels")
        shots = np.sort(np.array([shot for batch in found for shot in batch], dtype=SHOT))
        labelled = np.isin(points.ids, shots["id"])
        lost = (points.entry(row, DROPPED, "no GEDI shot") for row in np.flatnonzero(~labelled))
        return replace(points.only(labelled), shots=shots, ledger=(*points.ledger, *lost))

    def _first_shots(
        self, counts: Mapping[str, int], tables: Mapping[str, list[str]], seed: int
    ) -> dict[str, np.ndarray]:
        def ask(query: tuple[str, Sequence[str]]) -> np.ndarray:
            name, batch = query
            area = self._gedi.outline(name)
            question = partial(self._gedi.first_shots, area=area, seed=seed, count=counts[name])
            shots = self._service.in_parts(question, batch)
            return np.array([row_of(shot, [ORDER]) for shot in shots]).reshape(-1, 3)

        queries = [(n, batch) for n in counts for batch in _batches(tables[n], TABLES_PER_QUERY)]
        found = {name: [np.empty((0, 3))] for name in counts}
        answers = all_of(self._job, self._service, ask, queries, "query for shots")
        for (name, _), shots in zip(queries, answers, strict=True):
            found[name].append(shots)
        merged = {name: np.concatenate(parts) for name, parts in found.items()}
        return {
            name: rows[np.argsort(rows[:, 2])][: counts[name], :2] for name, rows in merged.items()
        }

    def _present(self, listed: Iterable[str]) -> list[str]:
        return sorted(self._existing.intersection(each.rpartition("/")[2] for each in listed))


def _batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
