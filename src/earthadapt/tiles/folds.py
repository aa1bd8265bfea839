"""Spatial-block cross-validation: tiles are grouped into blocks, and blocks into folds.

`split_jobs` calls `assign_folds` once for a task, and then `split_train_val` for each fold. With
`splits.map_area`, the block size follows the criterion of kNNDM (Linnenbrink et al., 2024): folds
should be as far from their training plots as the map's pixels are from all plots.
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
from earthadapt.tiles.geography import EARTH, KM_PER_DEGREE, unit_vectors
from earthadapt.tiles.regions import overlaps_any
from earthadapt.tiles.settings import MAX_FOLDS, SplitSettings
from earthadapt.tiles.splits import MIN_TILES

BLOCKS_PER_FOLD = 4
MIN_BLOCK_IN_TILES = 2
CANDIDATE_SIDES_KM = (5000 * 0.8 ** np.arange(70)).tolist()  # down to a metre
MAX_BLOCK_SHARE = 0.5  # of the plots, in folds that are matched to a map
SAMPLED_LOCATIONS = 2000
DRAWS_PER_ROUND = 50_000
MAX_ROUNDS = 20


class FoldLayout(NamedTuple):
    """Each tile's block and fold, both numbered from 0."""

    blocks: np.ndarray
    folds: np.ndarray
    block_km: float | None  # None if the blocks are the user's groups


def assign_folds(
    lon: np.ndarray,
    lat: np.ndarray,
    shapes: np.ndarray,
    settings: SplitSettings,
    groups: np.ndarray | None = None,
    area: np.ndarray | None = None,
    regions: np.ndarray | None = None,
) -> FoldLayout:
    """Assign tiles, given by their centres and outlines, to blocks and folds.

    Tiles that share one of `groups` stay together. With `regions`, each region is one fold. With
    `area`, from `sample_locations`, the folds are matched to a map of that area.
    """
    assert settings.folds
    if regions is not None and groups is not None:
        return _one_fold_per_region(regions, groups, settings.folds)
    if groups is not None:
        blocks = np.unique(groups, return_inverse=True)[1]
        if (count := blocks.max() + 1) < settings.folds:
            raise UserError(
                f"splits.folds: points.group has {count} groups. Ask for no more folds."
            )
        if count == settings.folds:
            return FoldLayout(blocks, blocks.astype(np.int8), None)
        # Groups that are wider than a block, such as each surveyor's plots, are the blocks. Small
        # ones go into square blocks, since neighbours in other groups would flatter a model.
        snapped = snap_to_group(lon, groups), snap_to_group(lat, groups)
        metres = np.quantile(EARTH.inv(lon, lat, *snapped)[2], 0.75)
        if np.isnan(lon).any() or metres > 1000 * _block_side_km(*snapped, shapes, settings):
            return _layout(blocks, settings, km=None)
        lon, lat = snapped
    if area is not None:
        return _match_to_area(lon, lat, shapes, settings, area)
    km = _block_side_km(lon, lat, shapes, settings)
    return _layout(assign_blocks(lon, lat, km), settings, km)


def split_train_val(
    shapes: np.ndarray, blocks: np.ndarray, is_test: np.ndarray, val_percent: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a fold's training and validation tiles. None overlaps a test tile."""
    usable = np.flatnonzero(~is_test)
    usable = usable[~overlaps_any(shapes[usable], shapes[is_test])]
    # Validation takes whole blocks, as far as it can, so that it too measures spatial transfer.
    rank = np.random.default_rng(seed).permutation(blocks.max() + 1)
    ordered = usable[np.argsort(rank[blocks[usable]], kind="stable")]
    val, train = np.split(ordered, [max(MIN_TILES, len(usable) * val_percent // 100)])
    if len(train) < MIN_TILES:
        raise _too_few_error(f"a fold keeps {len(usable)} tiles to learn from")
    return np.sort(train), np.sort(val)


def median_over_folds(job: Job, *keys: str) -> int | None:
    """Return the median of a value that the folds chose, or None if the job reads no folds.

    `keys` lead to the value in the provenance of each fold's record. Regions in turn are folds too.
    """
    choices = []
    for path in numbered_inputs(job.inputs, "fold"):
        choice = read_archive(path, "record", newest=1)[0]["provenance"]
        for key in keys:
            choice = choice[key]
        choices.append(choice)
    return median_low(choices) if choices else None


def snap_to_group(coordinates: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Give all points that share an id the first one's coordinate, so that they share a block."""
    _, first, group = np.unique(ids, return_index=True, return_inverse=True)
    return coordinates[first[group]]


def assign_blocks(lon: np.ndarray, lat: np.ndarray, km: float) -> np.ndarray:
    """Return each point's square block with a side of `km`, numbered from 0."""
    side = km / KM_PER_DEGREE
    row = np.floor((lat + 90) / side)
    width = np.cos(np.radians(((row + 0.5) * side - 90).clip(-89, 89)))
    cells = np.stack([row, np.floor((lon + 180) * width / side)], axis=1)
    return np.unique(cells, axis=0, return_inverse=True)[1].ravel()


def distribute_blocks(blocks: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Return each tile's fold. The largest blocks are placed first, each in the emptiest fold."""
    sizes = np.bincount(blocks)
    if len(sizes) < folds:
        raise _too_few_error(f"the tiles fill {len(sizes)} blocks")
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    fold_sizes = np.zeros(folds, dtype=int)
    fold_of_block = np.zeros(len(sizes), dtype=np.int8)
    for block in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of_block[block] = fold_sizes.argmin()
        fold_sizes[fold_of_block[block]] += sizes[block]
    return fold_of_block[blocks]


def sample_locations(region: shapely.Geometry) -> np.ndarray:
    """Return longitudes and latitudes, of shape (2, points), drawn uniformly over the region."""
    generator = np.random.default_rng(0)
    parts = shapely.get_parts(region)
    shapely.prepare(parts)
    west, south, east, north = shapely.bounds(parts).T
    low, high = np.sin(np.radians([south, north]))
    box_areas = (east - west) * (high - low)
    locations = np.empty((2, 0))
    for _ in range(MAX_ROUNDS):
        part = generator.choice(len(parts), DRAWS_PER_ROUND, p=box_areas / box_areas.sum())
        lon = generator.uniform(west[part], east[part])
        lat = np.degrees(np.arcsin(generator.uniform(low[part], high[part])))
        inside = shapely.contains_xy(parts[part], lon, lat)
        locations = np.hstack([locations, [lon[inside], lat[inside]]])
        if locations.shape[1] >= SAMPLED_LOCATIONS:
            break
    if not locations.size:
        return shapely.get_coordinates(shapely.point_on_surface(region)).T
    return locations[:, :SAMPLED_LOCATIONS]


def knndm_scores(plots: np.ndarray, area: np.ndarray, layouts: Iterable[np.ndarray]) -> list[float]:
    """Return kNNDM's criterion for each assignment of the plots to folds. Lower is better.

    It is the Wasserstein distance between two distributions: the distances from each plot to the
    nearest of another fold, and from each location in `area` to the nearest plot. `plots` and
    `area` are longitudes and latitudes, of shape (2, points).
    """
    from scipy.spatial import KDTree
    from scipy.stats import wasserstein_distance

    xyz = unit_vectors(*plots)
    map_distances = KDTree(xyz).query(unit_vectors(*area))[0]
    scores = []
    for folds in layouts:
        fold_distances = [
            KDTree(xyz[folds != fold]).query(xyz[folds == fold])[0] for fold in np.unique(folds)
        ]
        scores.append(wasserstein_distance(np.concatenate(fold_distances), map_distances))
    return scores


def _layout(blocks: np.ndarray, settings: SplitSettings, km: float | None) -> FoldLayout:
    assert settings.folds
    return FoldLayout(blocks, distribute_blocks(blocks, settings.folds, settings.seed), km)


def _block_side_km(
    lon: np.ndarray, lat: np.ndarray, shapes: np.ndarray, settings: SplitSettings
) -> float:
    """Return the user's block side, or else the largest that gives each fold a few blocks."""
    assert settings.folds
    if settings.block_km:
        return settings.block_km
    tile_km = KM_PER_DEGREE * float(np.median(np.ptp(shapely.bounds(shapes)[:, 1::2], axis=1)))
    km = 5000.0
    min_km = MIN_BLOCK_IN_TILES * tile_km
    while km > min_km and assign_blocks(lon, lat, km).max() + 1 < BLOCKS_PER_FOLD * settings.folds:
        km *= 0.8
    return max(km, min_km)


def _one_fold_per_region(regions: np.ndarray, groups: np.ndarray, fold_count: int) -> FoldLayout:
    folds = np.unique(regions, return_inverse=True)[1]
    blocks = np.unique(groups, return_inverse=True)[1]
    if (count := folds.max() + 1) != fold_count:
        raise UserError(
            f"splits.folds: points.regions has {count} regions with usable rows, and each is one "
            f"fold. Set folds: {count}; the limits are 2 and {MAX_FOLDS}."
        )
    if np.unique([blocks, folds], axis=1).shape[1] > blocks.max() + 1:
        raise UserError(
            "points.group: a group has rows in several of points.regions, so it cannot stay "
            "together. Give each group a name of its own, or do without `group`."
        )
    return FoldLayout(blocks, folds.astype(np.int8), None)


def _match_to_area(
    lon: np.ndarray, lat: np.ndarray, shapes: np.ndarray, settings: SplitSettings, area: np.ndarray
) -> FoldLayout:
    """Try every block size, and return the best by kNNDM that leaves each fold training tiles."""
    assert settings.folds
    max_blocks = assign_blocks(lon, lat, CANDIDATE_SIDES_KM[-1]).max() + 1
    layouts = []
    for km in CANDIDATE_SIDES_KM:
        blocks = assign_blocks(lon, lat, km)
        sizes = np.bincount(blocks)
        if len(sizes) >= settings.folds and sizes.max() <= MAX_BLOCK_SHARE * len(blocks):
            layouts.append(_layout(blocks, settings, km))
        if len(sizes) == max_blocks:
            break
    scores = knndm_scores(np.stack([lon, lat]), area, (layout.folds for layout in layouts))
    for layout in (layouts[index] for index in np.argsort(scores, kind="stable")):
        with suppress(UserError):  # a fold has too few training tiles
            for fold in range(settings.folds):
                is_test = layout.folds == fold
                split_train_val(shapes, layout.blocks, is_test, settings.val_percent, seed=0)
            return layout
    raise _too_few_error("no size of block leaves each fold tiles to learn from")


def _too_few_error(cause: str) -> UserError:
    return UserError(
        f"splits.folds: {cause}, which is too few. Use smaller tiles, a smaller block_km or fewer "
        "folds, or add plots further apart."
    )
