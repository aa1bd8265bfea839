"""Band statistics of nested training budgets, from one pass over the tiles.

The splits artifact: row sets, budget membership, band statistics and positions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from earthadapt.runtime.formats import read_archive, write_archive

MOST_TILES_A_READ, MOST_VALUES_A_READ = 64, 8_000_000


@dataclass(frozen=True)
class Moments:
    """Mean and population standard deviation of each band."""

    mean: np.ndarray
    std: np.ndarray


def tile_moments(values: np.ndarray) -> np.ndarray:
    """Reduce (tiles, bands, ...) to (tiles, bands, 3): count, mean and squared deviations."""
    flat = values.reshape(*values.shape[:2], -1).astype(np.float64)
    valid = np.isfinite(flat)
    count = valid.sum(axis=2)
    mean = np.where(valid, flat, 0).sum(axis=2) / np.maximum(count, 1)
    deviations = np.where(valid, flat - mean[..., None], 0)
    return np.stack([count, mean, (deviations**2).sum(axis=2)], axis=2)


def in_parts(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> Iterator[np.ndarray]:
    count = np.clip(MOST_VALUES_A_READ // read(rows[:1]).size, 1, MOST_TILES_A_READ)
    return (read(rows[start : start + count]) for start in range(0, len(rows), count))


def moments_of(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    return np.concatenate([*map(tile_moments, in_parts(read, rows))])


def mean_and_std(per_tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pool `tile_moments` over the tiles. A band without values gets NaN."""
    count, mean, squares = np.moveaxis(per_tile, 2, 0)
    total = np.where(count.any(axis=0), count.sum(axis=0), np.nan)
    grand_mean = (count * mean).sum(axis=0) / total
    return grand_mean, np.sqrt((squares + count * (mean - grand_mean) ** 2).sum(axis=0) / total)


def pooled(per_tile: np.ndarray) -> Moments:
    """Pool `tile_moments`. An empty band gets mean 0, and one without spread gets deviation 1."""
    mean, std = mean_and_std(per_tile)
    return Moments(np.nan_to_num(mean), np.where(std > 1e-9 * np.abs(mean), std, 1.0))


FORMAT, FORMAT_VERSION = "splits file", 1
TRAIN, VAL = "train", "val"
TUNING = "tuning"  # a region that no model trains on, where methods make their choices
RANDOM_TEST, GEOGRAPHIC_TEST = "random_test", "geographic_test"
SPATIAL_CV = "spatial_cv"  # every training tile, each tested in one fold
# All are stored, so that asking for another budget changes no existing key.
EVERY_BUDGET = range(1, 101)


@dataclass(frozen=True)
class Splits:
    rows: dict[str, np.ndarray]
    # For each training row, the smallest budget that includes it.
    joins_at_budget: np.ndarray
    # For each continuous modality and the label: (budget - 1, mean or deviation, band).
    moments: dict[str, np.ndarray]
    lon: np.ndarray
    lat: np.ndarray
    # With cross-validation, for each row of SPATIAL_CV.
    blocks: np.ndarray | None = None
    folds: np.ndarray | None = None
    block_km: float | None = None

    @property
    def shown(self) -> dict[str, np.ndarray]:
        """The splits to show. A refit's training and validation rows only repeat the folds'."""
        hidden = () if self.folds is None else (TRAIN, VAL)
        return {name: rows for name, rows in self.rows.items() if name not in hidden}

    @property
    def blocks_in_words(self) -> str:
        return f"blocks of {self.block_km:,.4g} km" if self.block_km else "groups"

    @property
    def validation_in_words(self) -> str:
        """What kind of cross-validation the folds are. Only folds of square blocks are spatial."""
        if self.block_km or self.blocks is None:
            return "spatial cross-validation"
        has_groups = len(np.unique(self.blocks)) < len(self.blocks)
        return "grouped cross-validation" if has_groups else "random cross-validation"

    @property
    def test_splits(self) -> list[str]:
        return [name for name in self.rows if name not in (TRAIN, VAL, TUNING)]

    def training_rows(self, budget: int) -> np.ndarray:
        return self.rows[TRAIN][self.joins_at_budget <= budget]

    def statistics(self, budget: int) -> dict[str, Moments]:
        return {name: Moments(*table[budget - 1]) for name, table in self.moments.items()}

    def write(self, path: Path) -> None:
        header = {
            "splits": list(self.rows),
            "variables": list(self.moments),
            "block_km": self.block_km,
        }
        arrays = (
            {"joins_at_budget": self.joins_at_budget, "lon": self.lon, "lat": self.lat}
            | {f"rows.{name}": rows for name, rows in self.rows.items()}
            | {f"moments.{name}": table for name, table in self.moments.items()}
        )
        folds = {} if self.folds is None else {"blocks": self.blocks, "folds": self.folds}
        write_archive(path, FORMAT, FORMAT_VERSION, header, arrays | folds)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
        return cls(
            rows={name: arrays[f"rows.{name}"] for name in header["splits"]},
            joins_at_budget=arrays["joins_at_budget"],
            moments={name: arrays[f"moments.{name}"] for name in header["variables"]},
            lon=arrays["lon"],
            lat=arrays["lat"],
            blocks=arrays.get("blocks"),
            folds=arrays.get("folds"),
            block_km=header.get("block_km"),
        )


def budgets_joined(turns: np.ndarray) -> np.ndarray:
    """Return each training row's smallest budget, from the order in which rows are taken."""
    sizes = [max(1, round(budget * len(turns) / 100)) for budget in EVERY_BUDGET]
    return (1 + np.searchsorted(sizes, turns, side="right")).astype(np.uint8)
