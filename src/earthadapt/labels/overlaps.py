"""Thinning points until no two of their tiles meet."""

import heapq

import numpy as np
import pandas as pd
import shapely

from earthadapt.tiles.geography import EARTH

KEPT = -1
# Of the points in a cell half a tile wide, at most one can stay. Only this many compete, which
# bounds the neighbours of a point, and so the work, however the points are crowded.
MOST_IN_A_CELL = 8
BOXES_PER_QUERY = 50_000


def reach(lat: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Half of `side` metres, in degrees of longitude and of latitude."""
    angle = np.radians(lat)
    flattening = 1 - EARTH.es * np.sin(angle) ** 2
    parallel = EARTH.a / np.sqrt(flattening) * np.cos(angle)
    meridian = EARTH.a * (1 - EARTH.es) / flattening**1.5
    return np.degrees(side / 2 / parallel).clip(max=180), np.degrees(side / 2 / meridian)


def outer_boxes(lon: np.ndarray, lat: np.ndarray, side: float) -> np.ndarray:
    """Return each point's box, in degrees. One on the date line reaches past 180."""
    across, up = reach(lat, side)
    return shapely.box(lon - across, lat - up, lon + across, lat + up)


def displaced_by(lon: np.ndarray, lat: np.ndarray, side: float) -> np.ndarray:
    """For each point that goes, one whose tile it met; KEPT for the others.

    The point with the most conflicts goes first, and of equals the earliest.
    """
    rivals = _crowded_out(lon, lat, side)
    left = np.flatnonzero(rivals == KEPT)
    starts, neighbours = _conflicts(lon[left], lat[left], side)
    conflicts, gone = np.diff(starts), np.zeros(len(left), dtype=bool)
    heap = [(-int(conflicts[point]), int(point)) for point in np.flatnonzero(conflicts)]
    heapq.heapify(heap)
    while heap:
        listed, point = heapq.heappop(heap)
        if -listed == conflicts[point]:
            others = neighbours[starts[point] : starts[point + 1]]
            conflicts[others] -= 1
            gone[point] = True
            rivals[left[point]] = left[others[~gone[others]].max()]
        elif conflicts[point]:
            heapq.heappush(heap, (-int(conflicts[point]), point))
    return rivals


def _crowded_out(lon: np.ndarray, lat: np.ndarray, side: float) -> np.ndarray:
    height = reach(np.zeros(1), side)[1]
    row = np.floor(lat / height)
    column = np.floor(lon / reach(((row + 0.5) * height).clip(-90, 90), side)[0])
    cells = pd.Series(np.arange(len(lon))).groupby([row, column])
    crowded = cells.cumcount(ascending=False) >= MOST_IN_A_CELL
    return np.where(crowded, cells.transform("max"), KEPT)


def _conflicts(lon: np.ndarray, lat: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Each point's neighbours, as rows of a sparse matrix."""
    boxes = outer_boxes(lon, lat, side)
    # Near the date line, a box stands in the tree a second time, one turn away.
    near = np.flatnonzero(np.abs(lon) > 180 - 3 * reach(lat, side)[0])
    copies = outer_boxes(lon[near] - np.copysign(360, lon[near]), lat[near], side)
    tree = shapely.STRtree(np.concatenate([boxes, copies]))
    owners = np.concatenate([np.arange(len(lon)), near])
    counts, neighbours = np.zeros(len(lon) + 1, dtype=np.int64), [np.empty(0, np.int32)]
    for start in range(0, len(lon), BOXES_PER_QUERY):
        asked, found = tree.query(boxes[start : start + BOXES_PER_QUERY])
        pairs = np.sort((asked + start) * len(lon) + owners[found])
        one, other = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(lon))
        counts[1:] += np.bincount(one[one != other], minlength=len(lon))
        neighbours.append(other[one != other].astype(np.int32))
    return np.cumsum(counts), np.concatenate(neighbours)
