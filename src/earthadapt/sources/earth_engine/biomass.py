"""The job that samples the biomass task's points from GEDI L4A, and finds the shots around each.

Earth Engine holds GEDI's shots in one table for each stretch of orbit, with an index of the tables.
The points and their shots go on to `fetching`, like those from a file.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import ee
import numpy as np

from earthadapt.labels.ledger import DROPPED
from earthadapt.labels.point_set import KEPT, SHOT, Points, resolve_overlaps
from earthadapt.labels.settings import GediPoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.service import Item, Service, map_in_parallel
from earthadapt.sources.earth_engine.settings import Assets, whole_year

MAX_LATITUDE = 51.6  # of the space station's orbit
EPOCH = date(2018, 1, 1)  # of delta_time
REQUIRED_FLAGS = {"degrade_flag": 0, "l2_quality_flag": 1, "l4_quality_flag": 1, "leaf_off_flag": 0}
MAX_BIOMASS = 2000  # Mg/ha
LABEL_FIELDS = ["agbd", "leaf_on_doy", "leaf_off_doy"]
FIELDS = [*REQUIRED_FLAGS, *LABEL_FIELDS, "region_class", "delta_time", "shot_number"]
RANDOM_FIELD = "random"
OUTLINE_ERROR_METRES = 100
OVERSAMPLING = 8  # shots drawn per tile, and the factor by which a draw grows if too few remain
MIN_SHOTS, MAX_SHOTS = 64, 5000  # per draw
# A query that does not end within Earth Engine's five minutes is halved.
TABLES_PER_QUERY = 25
POINTS_PER_QUERY = 10


def sample_points(
    job: Job, settings: GediPoints, year: int, side: float, assets: Assets, connection: Connection
) -> None:
    """Write random good shots as points, whose squares of `side` metres do not overlap."""
    biomes: dict[str, str] = json.loads(job.inputs["ecoregions"].read_bytes())
    sampler = _Sampler(job, Service(connection, assets), GediQueries(assets, year), side)
    areas, tables = sampler.survey_ecoregions(list(biomes))
    targets = ecoregion_quotas(areas, biomes, settings.tiles)
    locations = sampler.draw_locations(targets, tables, settings.seed)
    unfilled = sum(len(locations[name]) < quota for name, quota in targets.items())
    job.log.info(
        f"{len(targets):,} ecoregions have quotas of {sum(targets.values()):,} in all; "
        f"{unfilled:,} have too few good shots to fill theirs"
    )
    lon, lat = np.concatenate([np.empty((0, 2)), *locations.values()]).T
    if not len(lon):
        raise UserError(f"GEDI has no good shot in {year}. Give the source another `year`.")
    points = Points(np.arange(len(lon)), lon, lat, np.full(len(lon), np.nan), units="Mg/ha")
    sampler.attach_shots(points.without_overlaps(side)).finish(job, f"GEDI in {year}")


def ecoregion_quotas(
    areas: Mapping[str, float], biomes: Mapping[str, str], tiles: int
) -> dict[str, int]:
    """Return the tiles per ecoregion: equal among biomes, and by area within one, rounded up."""
    rounded_areas = {name: round(area) for name, area in areas.items() if round(area)}
    biome_areas: Counter[str] = Counter()
    for name, area in rounded_areas.items():
        biome_areas[biomes[name]] += area
    tiles_per_biome = math.ceil(tiles / max(1, len(biome_areas)))
    return {
        name: math.ceil(tiles_per_biome * Fraction(area, biome_areas[biomes[name]]))
        for name, area in rounded_areas.items()
    }


class GediQueries(NamedTuple):
    """Builds the Earth Engine expressions for one year's shots."""

    assets: Assets
    year: int

    def outline(self, ecoregion: str) -> ee.Geometry:
        pieces = ee.FeatureCollection(self.assets.ecoregions)
        return pieces.filter(ee.Filter.eq("ECO_NAME", ecoregion)).geometry(OUTLINE_ERROR_METRES)

    def area_and_tables(self, ecoregion: str) -> ee.List:
        """Return an ecoregion's square metres under the orbit, and the tables that cross it."""
        outline = self.outline(ecoregion)
        band = ee.Geometry.Rectangle([-180, -MAX_LATITUDE, 180, MAX_LATITUDE], "EPSG:4326", False)
        area = outline.intersection(band, OUTLINE_ERROR_METRES).area(OUTLINE_ERROR_METRES)
        return ee.List([area, self.tables(outline)])

    def tables(self, area: ee.Geometry) -> ee.List:
        """Return the ids of the year's tables that cross an area."""
        start, end = whole_year(self.year)
        # The index holds its times as ISO text.
        in_year = ee.Filter.And(
            ee.Filter.gte("time_end", str(start)), ee.Filter.lt("time_start", str(end))
        )
        index = ee.FeatureCollection(self.assets.gedi_index)
        return index.filterBounds(area).filter(in_year).aggregate_array("table_id")

    def random_shots(
        self, tables: Sequence[str], area: ee.Geometry, seed: int, count: int
    ) -> ee.List:
        """Return `count` good shots. A rank depends on the shot alone, so batches can be merged."""
        shots = self._good_shots(tables, area)
        ranked = shots.randomColumn(RANDOM_FIELD, seed, rowKeys=["shot_number"])
        return ranked.limit(count, RANDOM_FIELD).select([RANDOM_FIELD]).toList(count)

    def shots_in(self, tables: Sequence[str], area: ee.Geometry) -> ee.List:
        """Return the good shots in an area, with the fields of their labels."""
        return self._good_shots(tables, area).select(LABEL_FIELDS).toList(MAX_SHOTS)

    def _good_shots(self, tables: Sequence[str], area: ee.Geometry) -> ee.FeatureCollection:
        start, end = ((day - EPOCH).total_seconds() for day in whole_year(self.year))
        good = ee.Filter.And(
            *(ee.Filter.eq(flag, value) for flag, value in REQUIRED_FLAGS.items()),
            ee.Filter.gt("region_class", 0),
            ee.Filter.greaterThan(leftField="leaf_off_doy", rightField="leaf_on_doy"),
            ee.Filter.notNull(LABEL_FIELDS),  # gte and lte would let an absent value through
            ee.Filter.gte("agbd", 0),
            ee.Filter.lte("agbd", MAX_BIOMASS),
            ee.Filter.gte("delta_time", start),
            ee.Filter.lt("delta_time", end),
        )
        loaded = (ee.FeatureCollection(f"{self.assets.gedi}/{name}") for name in tables)
        near = [table.filterBounds(area) for table in loaded]
        return ee.FeatureCollection(near).flatten().filter(good)


def shot_values(shot: dict[str, Any], fields: Sequence[str]) -> tuple[float, ...]:
    """Return the longitude, latitude and `fields` of a shot's GeoJSON feature."""
    return *shot["geometry"]["coordinates"], *(shot["properties"][name] for name in fields)


class _Sampler:
    """Runs the queries in parallel. Answers are cached, so a later attempt repeats none."""

    def __init__(self, job: Job, service: Service, gedi: GediQueries, side: float) -> None:
        self._service = service
        self._gedi = gedi
        self._side = side
        self._map: Any = partial(map_in_parallel, job, service)
        list_tables = partial(service.list_assets, year=gedi.year)
        self._all_tables = set(self._map(list_tables, [gedi.assets.gedi], "GEDI's folder")[0])

    def survey_ecoregions(self, names: list[str]) -> tuple[dict[str, float], dict[str, list[str]]]:
        """Return each ecoregion's area under the orbit, and the tables that cross it."""

        def survey(name: str) -> list:
            return self._service.compute_cached(self._gedi.area_and_tables(name))

        answers = dict(zip(names, self._map(survey, names, "ecoregion"), strict=True))
        areas = {name: area for name, (area, _) in answers.items()}
        return areas, {name: self._existing_tables(ids) for name, (_, ids) in answers.items()}

    def draw_locations(
        self, quotas: Mapping[str, int], tables: Mapping[str, list[str]], seed: int
    ) -> dict[str, np.ndarray]:
        """Return up to its quota of (lon, lat) rows for each ecoregion, without overlaps."""
        counts = {name: max(OVERSAMPLING * quota, MIN_SHOTS) for name, quota in quotas.items()}
        locations = {}
        while counts:
            counts = {name: min(count, MAX_SHOTS) for name, count in counts.items()}
            for name, shots in self._draw_shots(counts, tables, seed).items():
                locations[name] = _thin_out(shots, quotas[name], self._side)
                exhausted = len(shots) < counts[name] or counts[name] == MAX_SHOTS
                if exhausted or len(locations[name]) == quotas[name]:
                    del counts[name]
                else:
                    counts[name] *= OVERSAMPLING
        return locations

    def attach_shots(self, points: Points) -> Points:
        """Return the points with the good shots around each. Those without any are dropped."""

        def disc(row: int) -> ee.Geometry:
            return ee.Geometry.Point(points.lon[row], points.lat[row]).buffer(self._side / 2)

        def tables_query(rows: Sequence[int]) -> ee.List:
            return ee.List([self._gedi.tables(disc(row)) for row in rows])

        def shots_query(rows: Sequence[int]) -> ee.List:
            return ee.List([self._gedi.shots_in(tables[row], disc(row)) for row in rows])

        def find_shots(rows: Sequence[int]) -> list:
            answer = self._service.compute_batch(shots_query, rows)
            return [
                (point_id, *shot_values(shot, LABEL_FIELDS))
                for point_id, shots in zip(points.ids[rows], answer, strict=True)
                for shot in shots
            ]

        find_tables = partial(self._service.compute_batch, tables_query)
        batches = _batches(range(len(points)), POINTS_PER_QUERY)
        answers = self._map(find_tables, batches, "query for tables")
        tables = [self._existing_tables(ids) for batch in answers for ids in batch]
        batches = _batches([row for row, names in enumerate(tables) if names], POINTS_PER_QUERY)
        answers = self._map(find_shots, batches, "query for labels")
        shots = np.sort(np.array([shot for batch in answers for shot in batch], dtype=SHOT))
        labelled = np.isin(points.ids, shots["id"])
        lost = (points.entry(row, DROPPED, "no GEDI shot") for row in np.flatnonzero(~labelled))
        return replace(points.only(labelled), shots=shots, ledger=(*points.ledger, *lost))

    def _draw_shots(
        self, counts: Mapping[str, int], tables: Mapping[str, list[str]], seed: int
    ) -> dict[str, np.ndarray]:
        """Return the (lon, lat) of each ecoregion's first `counts` shots in a random order."""

        def draw(item: tuple[str, Sequence[str]]) -> np.ndarray:
            name, batch = item
            area = self._gedi.outline(name)
            query = partial(self._gedi.random_shots, area=area, seed=seed, count=counts[name])
            shots = self._service.compute_batch(query, batch)
            return np.array([shot_values(shot, [RANDOM_FIELD]) for shot in shots]).reshape(-1, 3)

        items = [(n, batch) for n in counts for batch in _batches(tables[n], TABLES_PER_QUERY)]
        parts = {name: [np.empty((0, 3))] for name in counts}
        for (name, _), rows in zip(items, self._map(draw, items, "query for shots"), strict=True):
            parts[name].append(rows)
        drawn = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        return {n: rows[np.argsort(rows[:, 2])][: counts[n], :2] for n, rows in drawn.items()}

    def _existing_tables(self, ids: Iterable[str]) -> list[str]:
        """Return the names of these tables, without those that the index lists but do not exist."""
        return sorted(self._all_tables.intersection(table.rpartition("/")[2] for table in ids))


def _thin_out(locations: np.ndarray, quota: int, side: float) -> np.ndarray:
    """Remove overlaps from ever longer prefixes of `locations`, until `quota` of them remain."""
    kept = locations
    for count in range(quota, len(locations) + quota, quota):
        prefix = locations[:count]
        kept = prefix[resolve_overlaps(prefix[:, 0], prefix[:, 1], side) == KEPT]
        if len(kept) >= quota:
            break
    return kept[:quota]


def _batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
