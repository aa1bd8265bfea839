"""Queries for GEDI L4A's shots, which lie in one table for each stretch of orbit."""

from collections.abc import Sequence
from datetime import date
from typing import Any

import ee

from earthadapt.sources.earth_engine import dates
from earthadapt.sources.earth_engine.settings import Assets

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
        self._assets, self._year = assets, dates.whole_year(year)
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
