"""Thinning points until no two of their tiles meet.

The points artifact: where a task's tiles will lie, and their labels.
"""

import heapq
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import shapely

from earthadapt.labels.ledger import DROPPED, LedgerEntry, tally
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.tiles.geography import EARTH
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS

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


FORMAT, FORMAT_VERSION = "points file", 1
SHOT = np.dtype(
    [
        ("id", "i8"), ("lon", "f8"), ("lat", "f8"), ("value", "f4"),
        ("leaf_on", "i2"), ("leaf_off", "i2"),  # days of the year, from 1
    ]
)  # fmt: skip


@dataclass(frozen=True)
class Points:
    ids: np.ndarray
    lon: np.ndarray
    lat: np.ndarray
    labels: np.ndarray  # (points,), of numbers or positions among `classes`; or (points, classes)
    classes: tuple[str, ...] = ()
    units: str = ""
    scale: str = ""  # LOGARITHM, or none
    # For a pixel task: the measurements around each point, by ascending id.
    shots: np.ndarray = field(default_factory=lambda: np.empty(0, SHOT))
    ledger: tuple[LedgerEntry, ...] = ()
    days: np.ndarray | None = None  # since 1970
    groups: np.ndarray | None = None  # numbered in the order of their names
    regions: np.ndarray | None = None  # likewise

    def __len__(self) -> int:
        return len(self.ids)

    def entry(
        self, row: int | np.integer, outcome: str, cause: str, detail: str = ""
    ) -> LedgerEntry:
        place = float(self.lon[row]), float(self.lat[row])
        return LedgerEntry(int(self.ids[row]), *place, outcome, cause, detail)

    def shots_of(self, row: int) -> np.ndarray:
        owners, wanted = self.shots["id"], self.ids[row]
        return self.shots[bisect_left(owners, wanted) : bisect_right(owners, wanted)]

    def label(self, task_kind: str) -> StoredModality:
        names, single = self.classes or (LABEL,), TASK_KINDS[task_kind].has_one_class
        codes = tuple(range(len(names))) if single else ()
        per_pixel = TASK_KINDS[task_kind].per_pixel
        return StoredModality(
            LABEL, len(names), per_pixel, single, names, codes, self.units, self.scale
        )

    def only(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            ids=self.ids[rows],
            lon=self.lon[rows],
            lat=self.lat[rows],
            labels=self.labels[rows],
            days=None if self.days is None else self.days[rows],
            groups=None if self.groups is None else self.groups[rows],
            regions=None if self.regions is None else self.regions[rows],
        )

    def without_overlaps(self, side: float | None) -> Self:
        if side is None:
            return self
        rivals = displaced_by(self.lon, self.lat, side)
        lost = (
            self.entry(row, DROPPED, "overlap", f"its tile meets that of {self.ids[rivals[row]]}")
            for row in np.flatnonzero(rivals >= 0)
        )
        return replace(self.only(rivals < 0), ledger=(*self.ledger, *lost))

    def finish(self, job: Job, origin: object) -> None:
        account = "; ".join(filter(None, [f"{len(self):,} points", tally(self.ledger)]))
        if not len(self):
            raise UserError(f"{origin}: no point is left: {account}.")
        header = {
            "classes": self.classes,
            "units": self.units,
            "scale": self.scale,
            "ledger": self.ledger,
        }
        arrays = {name: getattr(self, name) for name in ("ids", "lon", "lat", "labels", "shots")}
        optional = {"days": self.days, "groups": self.groups, "regions": self.regions}
        arrays |= {name: each for name, each in optional.items() if each is not None}
        write_archive(job.output, FORMAT, FORMAT_VERSION, header, arrays)
        job.log.note(account)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
        return cls(
            **arrays,
            classes=tuple(header["classes"]),
            units=header["units"],
            scale=header["scale"],
            ledger=tuple(LedgerEntry(*entry) for entry in header["ledger"]),
        )
