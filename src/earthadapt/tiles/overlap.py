"""Which tiles share ground."""

import numpy as np
import shapely
from numpy.typing import ArrayLike

from earthadapt.tiles.geography import near, transformer, wrapped
from earthadapt.tiles.store import TileStore

# As shares of a tile. Tiles that only abut do not overlap.
_INSET = 1e-4
_ACROSS = np.array([_INSET, 0.5, 1 - _INSET, 1 - _INSET, 1 - _INSET, 0.5, _INSET, _INSET])
_DOWN = np.roll(_ACROSS, 2)


def outlines(store: TileStore) -> np.ndarray:
    return outlines_of(*store.grids(), store.tile_size)


def outlines_of(systems: ArrayLike, transforms: np.ndarray, size: int) -> np.ndarray:
    """Each tile's own outline in WGS 84. One across the date line reaches past 180.

    A tile without a CRS has None, which meets nothing.
    """
    crs_of_tile = np.array(systems, dtype=object)
    if not (placed := crs_of_tile != "").all():
        shapes = np.full(len(placed), None)
        shapes[placed] = outlines_of(crs_of_tile[placed], transforms[placed], size)
        return shapes
    x = transforms[:, [2]] + transforms[:, [0]] * size * _ACROSS
    y = transforms[:, [5]] + transforms[:, [4]] * size * _DOWN
    for crs in set(crs_of_tile):
        here = crs_of_tile == crs
        x[here], y[here] = transformer(crs).transform(x[here], y[here])
    return shapely.polygons(np.stack([near(x, wrapped(x[:, :1])), y], axis=2))


def meeting(shapes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each of `shapes` overlaps any of `others`."""
    found = np.zeros(len(shapes), dtype=bool)
    far_out = others[np.abs(shapely.bounds(others)[:, ::2]).max(axis=1, initial=0) > 90]
    copies = (
        shapely.transform(far_out, lambda xy, t=turn: xy + np.array([t, 0])) for turn in (-360, 360)
    )
    tree = shapely.STRtree(np.concatenate([others, *copies]))
    # One hit a shape is enough. All pairs would be quadratic where plots are crowded.
    found[tree.query_nearest(shapes, max_distance=1e-12, all_matches=False)[0]] = True
    return found
