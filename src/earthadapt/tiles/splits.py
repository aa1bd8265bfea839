"""The splits file, and the band statistics that it holds.

`split_jobs` writes the file; training, evaluation and the report read it. A *budget* is a share of
the training tiles, in percent, and a smaller budget's tiles are among a larger one's. The
statistics of all budgets are pooled from per-tile moments, so the tiles are read only once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from earthadapt.runtime.formats import read_archive, write_archive

FORMAT, FORMAT_VERSION = "splits file", 1
TRAIN, VAL = "train", "val"
RANDOM_TEST, GEOGRAPHIC_TEST = "random_test", "geographic_test"
TUNING = "tuning"  # the region `splits.tune_on`, which is neither trained on nor scored
SPATIAL_CV = "spatial_cv"  # every training tile, each tested in one fold
ALL_BUDGETS = range(1, 101)  # all are stored, so that asking for another changes no existing key
MIN_TILES = 2  # in a split, since R² is undefined on one
MAX_TILES_PER_READ = 64
MAX_VALUES_PER_READ = 8_000_000
Reader = Callable[[np.ndarray], np.ndarray]  # from rows of a store to their values


@dataclass(frozen=True)
class Moments:
    """Mean and population standard deviation of each band."""

    mean: np.ndarray
    std: np.ndarray


@dataclass(frozen=True)
class Splits:
    """The division of a tile store's rows, with the band statistics of each training budget."""

    rows: dict[str, np.ndarray]  # by split
    joins_at_budget: np.ndarray  # for each training row, the smallest budget that includes it
    moments: dict[str, np.ndarray]  # by modality or "label": (budget - 1, mean or std, band)
    lon: np.ndarray
    lat: np.ndarray
    # With cross-validation, for each row of SPATIAL_CV. A single fold's splits have none.
    blocks: np.ndarray | None = None
    folds: np.ndarray | None = None
    block_km: float | None = None
    # With regions in turn, each row's region or "". A single fold's splits have none.
    regions: np.ndarray | None = None

    @property
    def shown(self) -> dict[str, np.ndarray]:
        """The splits for the report. With folds, TRAIN and VAL only repeat SPATIAL_CV."""
        hidden = () if self.folds is None else (TRAIN, VAL)
        return {name: rows for name, rows in self.rows.items() if name not in hidden}

    @property
    def block_description(self) -> str:
        return f"blocks of {self.block_km:,.4g} km" if self.block_km else "groups"

    @property
    def cv_description(self) -> str:
        """The kind of cross-validation. Only folds of square blocks are called spatial."""
        if self.block_km or self.blocks is None:
            return "spatial cross-validation"
        has_groups = len(np.unique(self.blocks)) < len(self.blocks)
        return "grouped cross-validation" if has_groups else "random cross-validation"

    @property
    def test_splits(self) -> list[str]:
        return [name for name in self.rows if name not in (TRAIN, VAL, TUNING)]

    @property
    def tested_by_folds(self) -> str | None:
        """The test split that folds predict, since the final model learns from its tiles."""
        if self.regions is not None:
            return GEOGRAPHIC_TEST
        return None if self.folds is None else SPATIAL_CV

    def folds_of(self, rows: np.ndarray) -> np.ndarray | None:
        """Return these training rows' folds or regions, or their blocks if they share one fold."""
        if self.folds is None or self.blocks is None:
            return None if self.regions is None else self.regions[rows]
        indices = np.searchsorted(self.rows[SPATIAL_CV], rows)
        return (self.folds if np.ptp(self.folds[indices]) else self.blocks)[indices]

    def training_rows(self, budget: int) -> np.ndarray:
        return self.rows[TRAIN][self.joins_at_budget <= budget]

    def validation_rows(self, budget: int) -> np.ndarray:
        """Return the budget's share of the validation rows, which are labels like any other."""
        rows = self.rows[VAL]
        if self.folds is not None and budget < max(ALL_BUDGETS):
            # The refit validates on training rows. A lone one is repeated, or R² would fail.
            rows = self.training_rows(budget)[: len(rows)]
            return np.resize(rows, max(MIN_TILES, len(rows)))
        count = max(MIN_TILES, round(budget * len(rows) / 100))
        return rows[np.random.default_rng(0).permutation(len(rows)) < count]

    def statistics(self, budget: int) -> dict[str, Moments]:
        """Return the moments of each continuous modality and the label, over the budget's tiles."""
        return {name: Moments(*table[budget - 1]) for name, table in self.moments.items()}

    def write(self, path: Path) -> None:
        header = {
            "splits": list(self.rows),
            "variables": list(self.moments),
            "block_km": self.block_km,
        }
        arrays = {"joins_at_budget": self.joins_at_budget, "lon": self.lon, "lat": self.lat}
        arrays |= {f"rows.{name}": rows for name, rows in self.rows.items()}
        arrays |= {f"moments.{name}": table for name, table in self.moments.items()}
        optional = {"blocks": self.blocks, "folds": self.folds, "regions": self.regions}
        arrays |= {name: values for name, values in optional.items() if values is not None}
        write_archive(path, FORMAT, FORMAT_VERSION, header, arrays)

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
            regions=arrays.get("regions"),
        )


def smallest_budgets(ranks: np.ndarray) -> np.ndarray:
    """Return each training row's smallest budget, given its rank in a random order of the rows."""
    sizes = [max(1, round(budget * len(ranks) / 100)) for budget in ALL_BUDGETS]
    return (1 + np.searchsorted(sizes, ranks, side="right")).astype(np.uint8)


def read_in_chunks(read: Reader, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the values of the rows, a few tiles at a time to bound the memory."""
    count = np.clip(MAX_VALUES_PER_READ // read(rows[:1]).size, 1, MAX_TILES_PER_READ)
    return (read(rows[start : start + count]) for start in range(0, len(rows), count))


def read_moments(read: Reader, rows: np.ndarray) -> np.ndarray:
    """Return the `tile_moments` of the rows."""
    return np.concatenate([tile_moments(values) for values in read_in_chunks(read, rows)])


def tile_moments(values: np.ndarray) -> np.ndarray:
    """Reduce (tiles, bands, ...) to (tiles, bands, 3): count, mean and squared deviations."""
    flat = values.reshape(*values.shape[:2], -1).astype(np.float64)
    valid = np.isfinite(flat)
    count = valid.sum(axis=2)
    mean = np.where(valid, flat, 0).sum(axis=2) / np.maximum(count, 1)
    deviations = np.where(valid, flat - mean[..., None], 0)
    return np.stack([count, mean, (deviations**2).sum(axis=2)], axis=2)


def mean_and_std(per_tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pool `tile_moments` over the tiles. A band without values gets NaN."""
    count, mean, squares = np.moveaxis(per_tile, 2, 0)
    total = np.where(count.any(axis=0), count.sum(axis=0), np.nan)
    grand_mean = (count * mean).sum(axis=0) / total
    return grand_mean, np.sqrt((squares + count * (mean - grand_mean) ** 2).sum(axis=0) / total)


def pool_moments(per_tile: np.ndarray) -> Moments:
    """Pool `tile_moments` for standardising: an empty band gets mean 0, a constant one std 1."""
    mean, std = mean_and_std(per_tile)
    return Moments(np.nan_to_num(mean), np.where(std > 1e-9 * np.abs(mean), std, 1.0))
