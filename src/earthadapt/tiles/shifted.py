"""The shifts artifact: a task's test sets that are views, or tiles of another store."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.tiles.statistics import Moments
from earthadapt.tiles.views import View

FORMAT, FORMAT_VERSION = "shifts file", 1


@dataclass(frozen=True)
class ShiftedSet:
    view: View
    # The task's own split that is viewed. Without one, the rest describes another store's tiles.
    split: str | None = None
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    lon: np.ndarray = field(default_factory=lambda: np.empty(0))
    lat: np.ndarray = field(default_factory=lambda: np.empty(0))
    statistics: Mapping[str, Moments] = field(default_factory=dict)


def write_shifted(path: Path, sets: Mapping[str, ShiftedSet]) -> None:
    described = {
        name: {
            "view": asdict(each.view),
            "split": each.split,
            "statistics": {
                n: [m.mean.tolist(), m.std.tolist()] for n, m in each.statistics.items()
            },
        }
        for name, each in sets.items()
    }
    arrays = {
        f"{name}.{part}": getattr(each, part)
        for name, each in sets.items()
        for part in ("rows", "lon", "lat")
    }
    write_archive(path, FORMAT, FORMAT_VERSION, {"sets": described}, arrays)


def read_shifted(path: Path | None) -> dict[str, ShiftedSet]:
    if path is None:
        return {}
    header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
    return {
        name: ShiftedSet(
            View(**each["view"]),
            each["split"],
            arrays[f"{name}.rows"],
            arrays[f"{name}.lon"],
            arrays[f"{name}.lat"],
            {n: Moments(*np.array(pair)) for n, pair in each["statistics"].items()},
        )
        for name, each in header["sets"].items()
    }
