"""`Points`, the artifact that says where a task's tiles lie and what their labels are.

The jobs in `reader` and `published` write it, and the sources cut a tile around each point.
`resolve_overlaps` thins points until no two tiles meet, as MMEarth-Bench does.
"""

import heapq
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import shapely

from earthadapt.labels.ledger import DROPPED, LedgerEntry, summarise_ledger
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.tiles.geography import EARTH
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS

Index = int | np.integer
KEPT = -1  # what `resolve_overlaps` gives for a point that stays
# Of the points in a cell half a tile wide, at most one can stay. Only this many compete, which
# bounds the neighbours of a point, and so the work, however the points are crowded.
MAX_POINTS_PER_CELL = 8
BOXES_PER_QUERY = 50_000
FORMAT, FORMAT_VERSION = "points file", 1
ARRAYS = ("ids", "lon", "lat", "labels", "shots", "days", "groups", "regions")
SHOT = np.dtype(
    [
        ("id", "i8"), ("lon", "f8"), ("lat", "f8"), ("value", "f4"),
        ("leaf_on", "i2"), ("leaf_off", "i2"),  # days of the year, from 1
    ]
)  # fmt: skip


@dataclass(frozen=True)
class Points:
    """A task's points, as arrays with an element for each, and the ledger of what was lost."""

    ids: np.ndarray
    lon: np.ndarray
    lat: np.ndarray
    labels: np.ndarray  # (points,) numbers or indices into `classes`; or (points, classes)
    classes: tuple[str, ...] = ()
    units: str = ""
    scale: str = ""  # LOGARITHM, or none
    # For a pixel task: the measurements around each point, by ascending id.
    shots: np.ndarray = field(default_factory=lambda: np.empty(0, SHOT))
    ledger: tuple[LedgerEntry, ...] = ()
    days: np.ndarray | None = None  # since 1970
    groups: np.ndarray | None = None  # numbered in the order of their names
    regions: np.ndarray | None = None  # likewise
    region_names: tuple[str, ...] = ()  # by number; older files have none

    def __len__(self) -> int:
        return len(self.ids)

    def region_name(self, number: int) -> str:
        return self.region_names[number] if self.region_names else f"region {number + 1}"

    def entry(self, row: Index, outcome: str, cause: str, detail: str = "") -> LedgerEntry:
        """Return a ledger entry for the point at the index `row`."""
        position = float(self.lon[row]), float(self.lat[row])
        return LedgerEntry(int(self.ids[row]), *position, outcome, cause, detail)

    def entries(self, rows: np.ndarray, outcome: str, *reason: str) -> list[LedgerEntry]:
        """Return an entry for each of these indices. `reason` is a cause, and perhaps a detail."""
        return [self.entry(row, outcome, *reason) for row in rows]

    def shots_of(self, row: int) -> np.ndarray:
        """Return the shots around the point at the index `row`."""
        owners, point_id = self.shots["id"], self.ids[row]
        return self.shots[bisect_left(owners, point_id) : bisect_right(owners, point_id)]

    def label(self, task_kind: str) -> StoredModality:
        """Return the description of the labels, for a tile store."""
        return describe_label(task_kind, self.classes, self.units, self.scale)

    def only(self, rows: np.ndarray) -> Self:
        """Return the points that a mask or indices select, with the whole ledger and all shots."""
        arrays = {name: array[rows] for name, array in self._arrays().items() if name != "shots"}
        return replace(self, **arrays)

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ARRAYS if getattr(self, name) is not None}

    def without_overlaps(self, side: float | None) -> Self:
        """Drop points until no two boxes of `side` metres meet, and list those in the ledger."""
        if side is None:
            return self
        rivals = resolve_overlaps(self.lon, self.lat, side)
        dropped = (
            self.entry(row, DROPPED, "overlap", f"its tile meets that of {self.ids[rivals[row]]}")
            for row in np.flatnonzero(rivals >= 0)
        )
        return replace(self.only(rivals < 0), ledger=(*self.ledger, *dropped))

    def finish(self, job: Job, origin: object) -> None:
        """Write the points as the job's output. If none is left, the error names their `origin`."""
        summary = "; ".join(filter(None, [f"{len(self):,} points", summarise_ledger(self.ledger)]))
        if not len(self):
            raise UserError(f"{origin}: no point is left: {summary}.")
        header = {name: getattr(self, name) for name in ("classes", "units", "scale", "ledger")}
        header |= {"region_names": self.region_names} if self.region_names else {}
        write_archive(job.output, FORMAT, FORMAT_VERSION, header, self._arrays())
        job.log.note(summary)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
        return cls(
            **arrays,
            classes=tuple(header["classes"]),
            units=header["units"],
            scale=header["scale"],
            ledger=tuple(LedgerEntry(*entry) for entry in header["ledger"]),
            region_names=tuple(header.get("region_names", ())),
        )


def describe_label(
    task_kind: str, classes: tuple[str, ...], units: str = "", scale: str = ""
) -> StoredModality:
    """Return a label as a tile store describes it. Its `classes`, if any, are coded from 0."""
    kind, names = TASK_KINDS[task_kind], classes or (LABEL,)
    codes = tuple(range(len(names))) if kind.has_one_class else ()
    return StoredModality(
        LABEL, len(names), kind.per_pixel, bool(codes), names, codes, units, scale
    )


def resolve_overlaps(lon: np.ndarray, lat: np.ndarray, side: float) -> np.ndarray:
    """Thin points until no two boxes of `side` metres meet.

    The point with the most conflicts is removed first, and of equals the earliest. Return KEPT for
    each point that stays, and for each other the index of a point whose box it met.
    """
    rivals = _thin_crowded_cells(lon, lat, side)
    remaining = np.flatnonzero(rivals == KEPT)
    starts, neighbours = _conflicts(lon[remaining], lat[remaining], side)
    conflicts, removed = np.diff(starts), np.zeros(len(remaining), dtype=bool)
    heap = [(-int(conflicts[point]), int(point)) for point in np.flatnonzero(conflicts)]
    heapq.heapify(heap)
    while heap:
        priority, point = heapq.heappop(heap)
        if -priority == conflicts[point]:
            others = neighbours[starts[point] : starts[point + 1]]
            conflicts[others] -= 1
            removed[point] = True
            rivals[remaining[point]] = remaining[others[~removed[others]].max()]
        elif conflicts[point]:  # its count has fallen since it was pushed
            heapq.heappush(heap, (-int(conflicts[point]), point))
    return rivals


def half_side_degrees(lat: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Return half of `side` metres at these latitudes, in degrees of longitude and latitude."""
    angle = np.radians(lat)
    flattening = 1 - EARTH.es * np.sin(angle) ** 2
    parallel = EARTH.a / np.sqrt(flattening) * np.cos(angle)
    meridian = EARTH.a * (1 - EARTH.es) / flattening**1.5
    return np.degrees(side / 2 / parallel).clip(max=180), np.degrees(side / 2 / meridian)


def outer_boxes(lon: np.ndarray, lat: np.ndarray, side: float) -> np.ndarray:
    """Return a box of `side` metres around each point, in degrees. It may reach past 180."""
    half_width, half_height = half_side_degrees(lat, side)
    return shapely.box(lon - half_width, lat - half_height, lon + half_width, lat + half_height)


def _thin_crowded_cells(lon: np.ndarray, lat: np.ndarray, side: float) -> np.ndarray:
    """Displace all but the last MAX_POINTS_PER_CELL points of each cell by its last point."""
    height = half_side_degrees(np.zeros(1), side)[1]
    row = np.floor(lat / height)
    column = np.floor(lon / half_side_degrees(((row + 0.5) * height).clip(-90, 90), side)[0])
    cells = pd.Series(np.arange(len(lon))).groupby([row, column])
    crowded = cells.cumcount(ascending=False) >= MAX_POINTS_PER_CELL
    return np.where(crowded, cells.transform("max"), KEPT)


def _conflicts(lon: np.ndarray, lat: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Return which boxes meet, as the `indptr` and `indices` of a sparse CSR matrix."""
    boxes = outer_boxes(lon, lat, side)
    # Near the date line, a box is in the tree a second time, shifted by 360°.
    near = np.flatnonzero(np.abs(lon) > 180 - 3 * half_side_degrees(lat, side)[0])
    copies = outer_boxes(lon[near] - np.copysign(360, lon[near]), lat[near], side)
    tree = shapely.STRtree(np.concatenate([boxes, copies]))
    owners = np.concatenate([np.arange(len(lon)), near])
    counts, neighbours = np.zeros(len(lon) + 1, dtype=np.int64), [np.empty(0, np.int32)]
    for start in range(0, len(lon), BOXES_PER_QUERY):
        queried, hits = tree.query(boxes[start : start + BOXES_PER_QUERY])
        pairs = np.sort((queried + start) * len(lon) + owners[hits])
        one, other = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(lon))
        counts[1:] += np.bincount(one[one != other], minlength=len(lon))
        neighbours.append(other[one != other].astype(np.int32))
    return np.cumsum(counts), np.concatenate(neighbours)
