"""The points artifact: where a task's tiles will lie, and their labels."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from earthadapt.labels.ledger import DROPPED, LedgerEntry, tally
from earthadapt.labels.overlaps import displaced_by
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS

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
        job.say(f"note: {account}")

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
