"""Folds that are as far from their training plots as a map's pixels are from all plots.

This is the criterion of kNNDM (Linnenbrink et al., 2024), with square blocks as its clusters.

Spatial-block cross-validation.
"""

from collections.abc import Iterable
from contextlib import suppress
from statistics import median_low
from typing import NamedTuple

import numpy as np
import shapely

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive
from earthadapt.runtime.job import Job, numbered_inputs
from earthadapt.tiles.geography import EARTH, KM_PER_DEGREE
from earthadapt.tiles.regions import meeting
from earthadapt.tiles.settings import MOST_FOLDS, SplitSettings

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


BLOCKS_PER_FOLD, LEAST_BLOCK_IN_TILES = 4, 2
FEWEST_TILES = 2  # R² is undefined on one
SIDES_KM = (5000 * 0.8 ** np.arange(70)).tolist()  # down to a metre
LARGEST_FOLD = 0.5  # of the plots, in matched folds


class Layout(NamedTuple):
    blocks: np.ndarray  # of each tile
    folds: np.ndarray
    block_km: float | None  # None if the blocks are the user's groups


def lay_out(
    lon: np.ndarray,
    lat: np.ndarray,
    shapes: np.ndarray,
    settings: SplitSettings,
    groups: np.ndarray | None = None,
    area: np.ndarray | None = None,
    regions: np.ndarray | None = None,
) -> Layout:
    """Lay out folds of square blocks, `groups` or `regions`; or match them to places in `area`.

    Small groups lie inside the blocks, since neighbours in other groups would flatter a model.
    """
    assert settings.folds
    if regions is not None and groups is not None:
        return _one_for_each_region(regions, groups, settings.folds)
    if groups is not None:
        blocks = np.unique(groups, return_inverse=True)[1]
        if (count := blocks.max() + 1) < settings.folds:
            raise UserError(
                f"splits.folds: points.group has {count} groups. Ask for no more folds."
            )
        if count == settings.folds:
            return Layout(blocks, blocks.astype(np.int8), None)
        if not _fit_into_blocks(lon, lat, shapes, settings, groups):
            return Layout(blocks, deal(blocks, settings.folds, settings.seed), None)
        lon, lat = at_their_polygons(lon, groups), at_their_polygons(lat, groups)
    if area is not None:
        return _matched(lon, lat, shapes, settings, area)
    km = _side_km(lon, lat, shapes, settings)
    blocks = blocks_of(lon, lat, km)
    return Layout(blocks, deal(blocks, settings.folds, settings.seed), km)


def _side_km(
    lon: np.ndarray, lat: np.ndarray, shapes: np.ndarray, settings: SplitSettings
) -> float:
    assert settings.folds
    tile_km = KM_PER_DEGREE * float(np.median(np.ptp(shapely.bounds(shapes)[:, 1::2], axis=1)))
    return settings.block_km or block_km(lon, lat, tile_km, settings.folds)


def _fit_into_blocks(
    lon: np.ndarray,
    lat: np.ndarray,
    shapes: np.ndarray,
    settings: SplitSettings,
    groups: np.ndarray,
) -> bool:
    """Whether most tiles lie within a block's side of their group's first tile.

    Groups that are wider, such as each surveyor's plots, are dealt into folds as they are.
    """
    if np.isnan(lon).any():
        return False
    firsts = at_their_polygons(lon, groups), at_their_polygons(lat, groups)
    metres = EARTH.inv(lon, lat, *firsts)[2]
    return bool(np.quantile(metres, 0.75) <= 1000 * _side_km(*firsts, shapes, settings))


def _one_for_each_region(regions: np.ndarray, groups: np.ndarray, count: int) -> Layout:
    folds, blocks = (np.unique(each, return_inverse=True)[1] for each in (regions, groups))
    if (found := folds.max() + 1) != count:
        raise UserError(
            f"splits.folds: points.regions has {found} regions with usable rows, and each is one "
            f"fold. Set folds: {found}; the limits are 2 and {MOST_FOLDS}."
        )
    if np.unique([blocks, folds], axis=1).shape[1] > blocks.max() + 1:
        raise UserError(
            "points.group: a group has rows in several of points.regions, so it cannot stay "
            "together. Give each group a name of its own, or do without `group`."
        )
    return Layout(blocks, folds.astype(np.int8), None)


def _matched(
    lon: np.ndarray, lat: np.ndarray, shapes: np.ndarray, settings: SplitSettings, area: np.ndarray
) -> Layout:
    """Of all sizes of block, take the best match that leaves each fold tiles to learn from."""
    assert settings.folds
    layouts, places = [], blocks_of(lon, lat, SIDES_KM[-1]).max() + 1
    for km in SIDES_KM:
        blocks = blocks_of(lon, lat, km)
        sizes = np.bincount(blocks)
        if len(sizes) >= settings.folds and sizes.max() <= LARGEST_FOLD * len(blocks):
            layouts.append(Layout(blocks, deal(blocks, settings.folds, settings.seed), km))
        if len(sizes) == places:
            break
    distances = mismatches(np.stack([lon, lat]), area, (each.folds for each in layouts))
    for layout in (layouts[place] for place in np.argsort(distances, kind="stable")):
        with suppress(UserError):
            for fold in range(settings.folds):
                one_fold(shapes, layout.blocks, layout.folds == fold, settings.val_percent, 0)
            return layout
    raise too_few("no size of block leaves each fold tiles to learn from")


def at_their_polygons(places: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Move the pixels of each polygon, which share an id, to one of them, and so into one block."""
    _, first, owner = np.unique(ids, return_index=True, return_inverse=True)
    return places[first[owner]]


def blocks_of(lon: np.ndarray, lat: np.ndarray, km: float) -> np.ndarray:
    """Each point's square block, numbered from 0."""
    side = km / KM_PER_DEGREE
    row = np.floor((lat + 90) / side)
    width = np.cos(np.radians(((row + 0.5) * side - 90).clip(-89, 89)))
    cells = np.stack([row, np.floor((lon + 180) * width / side)], axis=1)
    return np.unique(cells, axis=0, return_inverse=True)[1].ravel()


def block_km(lon: np.ndarray, lat: np.ndarray, tile_km: float, folds: int) -> float:
    """Return the largest side that gives each fold a few blocks, and no less than two tiles."""
    km, least = 5000.0, LEAST_BLOCK_IN_TILES * tile_km
    while km > least and blocks_of(lon, lat, km).max() + 1 < BLOCKS_PER_FOLD * folds:
        km *= 0.8
    return max(km, least)


def deal(blocks: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each tile's fold. The largest blocks are dealt first, each to the emptiest fold."""
    sizes = np.bincount(blocks)
    if len(sizes) < folds:
        raise too_few(f"the tiles fill {len(sizes)} blocks")
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    totals, fold_of = np.zeros(folds, dtype=int), np.zeros(len(sizes), dtype=np.int8)
    for block in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of[block] = totals.argmin()
        totals[fold_of[block]] += sizes[block]
    return fold_of[blocks]


def one_fold(
    shapes: np.ndarray, blocks: np.ndarray, tested: np.ndarray, val_percent: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Positions to train and to validate on. None overlaps a tested tile."""
    usable = np.flatnonzero(~tested)
    usable = usable[~meeting(shapes[usable], shapes[tested])]
    # Validation takes whole blocks, as far as it can, so that it too asks for some transfer.
    rank = np.random.default_rng(seed).permutation(blocks.max() + 1)
    ordered = usable[np.argsort(rank[blocks[usable]], kind="stable")]
    val, train = np.split(ordered, [max(FEWEST_TILES, len(usable) * val_percent // 100)])
    if len(train) < FEWEST_TILES:
        raise too_few(f"a fold keeps {len(usable)} tiles to learn from")
    return np.sort(train), np.sort(val)


def too_few(cause: str) -> UserError:
    return UserError(
        f"splits.folds: {cause}, which is too few. Use smaller tiles, a smaller block_km or fewer "
        "folds, or add plots further apart."
    )


def chosen_by_folds(job: Job, *keys: str) -> int | None:
    """For a refit on all tiles: the median of a choice that the folds' records give."""
    choices = []
    for path in numbered_inputs(job.inputs, "fold"):
        choice = read_archive(path, "record", newest=1)[0]["provenance"]
        for key in keys:
            choice = choice[key]
        choices.append(choice)
    return median_low(choices) if choices else None
