"""The splits and band statistics that a source prescribes, as a tile store holds them."""

from dataclasses import dataclass
from typing import Self

import netCDF4
import numpy as np

from earthadapt.tiles.splits import TRAIN, budgets_joined

IN_NO_SPLIT = -1
NO_ROWS = np.empty(0, dtype=int)  # a store that is only tested on has no training rows


@dataclass(frozen=True)
class Prescription:
    rows: dict[str, np.ndarray]
    joins_at_budget: np.ndarray  # for each training row
    budgets: np.ndarray
    # For each measured modality: (budget, mean or deviation, band). NaN where the source has none.
    moments: dict[str, np.ndarray]

    @classmethod
    def of(cls, rows: dict[str, np.ndarray], generator: np.random.Generator) -> Self:
        """Prescribe these rows, with every budget drawn at random, and no statistics."""
        turns = generator.permutation(len(rows.get(TRAIN, NO_ROWS)))
        return cls(rows, budgets_joined(turns), np.empty(0, dtype=int), {})

    def write(self, file: netCDF4.Dataset) -> None:
        split, joins = np.full((2, len(file.dimensions["tile"])), IN_NO_SPLIT, dtype=np.int8)
        for code, rows in enumerate(self.rows.values()):
            split[rows] = code
        joins[self.rows.get(TRAIN, NO_ROWS)] = self.joins_at_budget
        for name, values in (("split", split), ("joins_at_budget", joins)):
            file.createVariable(name, "i1", ("tile",), fill_value=IN_NO_SPLIT)[:] = values
        file["split"].flag_values = np.arange(len(self.rows), dtype=np.int8)
        file["split"].flag_meanings = " ".join(self.rows)
        file.createDimension("budget", len(self.budgets))
        file.createVariable("budget", "i4", ("budget",))[:] = self.budgets
        for name, table in self.moments.items():
            for ending, values in (("mean", table[:, 0]), ("std", table[:, 1])):
                shape = ("budget", f"{name}_band")
                file.createVariable(f"{name}_{ending}", "f8", shape, fill_value=np.nan)[:] = values

    @classmethod
    def read(cls, file: netCDF4.Dataset) -> Self:
        split, names = file["split"][:], file["split"].flag_meanings.split()
        rows = {name: np.flatnonzero(split == code) for code, name in enumerate(names)}
        moments = {
            name: np.stack([file[f"{name}_mean"][:], file[f"{name}_std"][:]], axis=1)
            for name in file.modalities.split()
            if f"{name}_mean" in file.variables
        }
        joins = file["joins_at_budget"][:][rows.get(TRAIN, NO_ROWS)].astype(np.uint8)
        return cls(rows, joins, file["budget"][:], moments)
