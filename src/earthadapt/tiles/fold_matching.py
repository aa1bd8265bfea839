"""Folds that are as far from their training plots as a map's pixels are from all plots.

This is the criterion of kNNDM (Linnenbrink et al., 2024), with square blocks as its clusters.
"""

from collections.abc import Iterable

import numpy as np
import shapely

SAMPLED_PLACES, DRAWS_AT_ONCE, MOST_ROUNDS = 2000, 50_000, 20


def places_in(region: shapely.Geometry) -> np.ndarray:
    """Return (2, places): longitudes and latitudes that are spread evenly over the region."""
    generator, parts = np.random.default_rng(0), shapely.get_parts(region)
    west, south, east, north = shapely.bounds(parts).T
    low, high = np.sin(np.radians([south, north]))
    sizes = (east - west) * (high - low)
    found = np.empty((2, 0))
    for _ in range(MOST_ROUNDS):
        part = generator.choice(len(parts), DRAWS_AT_ONCE, p=sizes / sizes.sum())
        lon = generator.uniform(west[part], east[part])
        lat = np.degrees(np.arcsin(generator.uniform(low[part], high[part])))
        shapely.prepare(parts)
        found = np.hstack(
            [found, np.stack([lon, lat])[:, shapely.contains_xy(parts[part], lon, lat)]]
        )
        if found.shape[1] >= SAMPLED_PLACES:
            break
    if not found.size:
        return shapely.get_coordinates(shapely.point_on_surface(region)).T
    return found[:, :SAMPLED_PLACES]


def mismatches(plots: np.ndarray, area: np.ndarray, layouts: Iterable[np.ndarray]) -> list[float]:
    """For each way to give the plots folds, compare the two distributions of nearest distances."""
    from scipy.spatial import KDTree
    from scipy.stats import wasserstein_distance

    places = _on_a_sphere(*plots)
    to_the_map = KDTree(places).query(_on_a_sphere(*area))[0]
    found = []
    for folds in layouts:
        between = [
            KDTree(places[folds != fold]).query(places[folds == fold])[0]
            for fold in np.unique(folds)
        ]
        found.append(wasserstein_distance(np.concatenate(between), to_the_map))
    return found


def _on_a_sphere(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    lon, lat = np.radians(lon), np.radians(lat)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1)
