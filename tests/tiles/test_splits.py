"""Splits, budgets, held-out regions and band statistics."""

from itertools import pairwise

import geopandas
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.tiles.regions import intersects_region, read_continents
from earthadapt.tiles.settings import CONTINENTS, SplitSettings
from earthadapt.tiles.split_jobs import divide_randomly
from earthadapt.tiles.splits import Splits, pool_moments, tile_moments
from earthadapt.tiles.store import TileStore
from tests.support.tiny import build, plan_of, read_raster, splits_of, tiles_of, write_raster


def splits(**settings):
    return Splits.read(build(splits_of(plan_of(splits=settings))))


@given(st.integers(7, 3000), st.integers(0, 99))
def test_splits_partition_the_rows_and_budgets_nest(count, seed):
    rows = 3 * np.arange(count)
    parts, joins = divide_randomly(rows, SplitSettings(seed=seed))
    assert sorted(np.concatenate(list(parts.values()))) == rows.tolist()
    assert len(parts["train"]) == 70 * count // 100
    assert len(parts["train"]) + len(parts["val"]) == 85 * count // 100
    budgets = [set(parts["train"][joins <= budget]) for budget in (5, 50, 100)]
    assert all(smaller < larger for smaller, larger in pairwise(budgets))
    assert budgets[-1] == set(parts["train"])


def test_sizes_equal_those_of_the_papers_biomass_task():
    parts, joins = divide_randomly(np.arange(18_393 - 3_156), SplitSettings())
    assert [len(rows) for rows in parts.values()] == [10_665, 2_286, 2_286]
    assert [np.sum(joins <= budget) for budget in (5, 50)] == [533, 5_332]


def test_a_held_out_continent_is_never_trained_on(tiny):
    result = splits()
    africa, europe = (read_continents(CONTINENT_OUTLINES)[name] for name in ("Africa", "Europe"))
    boxes = shapely.box(result.lon - 2, result.lat - 2, result.lon + 2, result.lat + 2)
    for name, rows in result.rows.items():
        assert (shapely.intersects(boxes[rows], africa) == (name == "geographic_test")).all()
    unused = np.setdiff1d(np.arange(90), np.concatenate(list(result.rows.values())))
    assert len(unused)
    assert shapely.intersects(boxes[unused], [[africa], [europe]]).all()


def test_a_polygon_file_in_any_crs_is_held_out_without_new_tiles(tiny):
    region = geopandas.GeoDataFrame(geometry=[shapely.box(9, 45, 15, 51)], crs=4326)
    region.to_crs(3857).to_file("région.gpkg")
    result = splits(hold_out="région.gpkg")
    rows = result.rows["geographic_test"]
    assert set(zip(result.lon[rows], result.lat[rows], strict=True)) == {
        (10, 46),
        (14, 46),
        (10, 50),
        (14, 50),
    }
    assert tiles_of(plan_of(splits={"hold_out": "région.gpkg"})).key == tiles_of(plan_of()).key


def test_a_region_without_tiles_is_refused(tiny):
    with pytest.raises(UserError, match=r"holding out South America leaves too few.*_test 0"):
        splits(hold_out="south america")


def test_a_file_without_polygons_is_refused(tiny):
    geopandas.GeoDataFrame(geometry=[shapely.Point(9, 45)], crs=4326).to_file("points.gpkg")
    with pytest.raises(UserError, match="holds no polygon"):
        splits(hold_out="points.gpkg")


def test_statistics_come_from_the_training_budget_alone(tiny):
    result, store = splits(), TileStore(tiles_of(plan_of()).path)
    for budget in (5, 50, 100):
        rows, statistics = result.training_rows(budget), result.statistics(budget)
        for name, values in (
            ("image", store.read("image", rows)),
            ("label", store.read_labels(rows)),
        ):
            np.testing.assert_allclose(statistics[name].mean, np.nanmean(values, (0, 2, 3)), 1e-5)
            np.testing.assert_allclose(statistics[name].std, np.nanstd(values, (0, 2, 3)), 1e-5)
    assert set(statistics) == {"image", "rain", "label"}


def test_tiles_without_a_label_are_in_no_split(tiny):
    height = read_raster("rasters/height.tif")
    height[:, :8, :8] = np.nan
    write_raster(tiny / "rasters/height.tif", height, nodata=np.nan)
    used = np.concatenate(list(splits().rows.values()))
    assert 0 not in used
    assert 1 in used


def test_empty_and_constant_bands_do_not_divide_by_zero():
    moments = pool_moments(tile_moments(np.array([[np.nan, 0.1], [np.nan, 0.1], [np.nan, 0.1]])))
    assert moments.mean.tolist() == pytest.approx([0, 0.1])
    assert moments.std.tolist() == [1, 1]


def test_a_tile_across_the_date_line_touches_both_sides():
    boxes = np.array([shapely.box(179.9, 0, 180.1, 1), shapely.box(0, 0, 1, 1)])
    assert intersects_region(boxes, shapely.box(-180, 0, -179.95, 1)).tolist() == [True, False]


def test_every_continent_has_an_outline_that_holds_its_own_land():
    outlines = read_continents(CONTINENT_OUTLINES)
    assert tuple(outlines) == CONTINENTS
    assert outlines["South America"].contains(shapely.Point(-53, 4)), "French Guiana"
    assert outlines["Asia"].contains(shapely.Point(100, 62)), "Siberia"
