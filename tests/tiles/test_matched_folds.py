"""Folds that are matched to a map's area."""

import numpy as np
import shapely

from earthadapt.tiles.folds import assign_folds, knndm_scores, sample_locations
from earthadapt.tiles.settings import SplitSettings

AREA = sample_locations(shapely.box(10, 45, 11, 46))


def layout_of(lon, lat, area):
    shapes = shapely.box(lon, lat, lon + 1e-5, lat + 1e-5)
    return assign_folds(lon, lat, shapes, SplitSettings(folds=5), area=area)


def test_spread_plots_get_small_blocks_and_clustered_ones_stay_together():
    generator = np.random.default_rng(0)
    spread = generator.uniform([10, 45], [11, 46], (400, 2))
    clustered = np.repeat(spread[:20], 20, axis=0) + generator.normal(0, 1e-3, (400, 2))
    matched, plain = (layout_of(*spread.T, area) for area in (AREA, None))
    matched_score, plain_score = knndm_scores(spread.T, AREA, [matched.folds, plain.folds])
    assert matched_score < plain_score / 5
    by_cluster = layout_of(*clustered.T, AREA).folds.reshape(20, 20)
    assert np.mean(np.ptp(by_cluster, axis=1) == 0) >= 0.8


def test_places_are_spread_by_area():
    lon, lat = sample_locations(
        shapely.MultiPolygon([shapely.box(0, 0, 1, 1), shapely.box(170, 59, 171, 61)])
    )
    assert abs(np.mean(lat > 30) - 0.5) < 0.04
    assert ((lon > 100) == (lat > 30)).all()
