"""For `predict`: tiles from the rows of another table with the same columns."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from earthadapt.labels.files import read_table
from earthadapt.labels.reader import read_points
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import LabelTable, matches, spelling
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.sources.cutting import UNLABELLED, CutterRequest
from earthadapt.sources.table.rows import Columns, write_rows
from earthadapt.sources.table.settings import ROW_GRID, TableSettings
from earthadapt.tiles.memory import Cells

NO_MAP = (
    "this study learnt from a table's columns, so it has no layers to map. Give a table with the "
    "same columns, and end --out in .csv or .parquet."
)


class TableCutter:
    grid = ROW_GRID
    bands, is_remote, needs_dates = 0, False, False

    def __init__(self, source: TableSettings, plots: TablePoints, request: CutterRequest) -> None:
        if request.places is None:
            raise UserError(NO_MAP)
        if any(request.replacements.values()):
            raise UserError("--layer: this study reads a table's columns, and no rasters.")
        if unknown := sorted(set(request.replacements) - set(source.modalities)):
            raise UserError(f"--without: {unknown_name('modality', unknown[0], source.modalities)}")
        self._groups = {n: g for n, g in source.modalities.items() if n not in request.replacements}
        if not self._groups:
            raise UserError("--without: no modality is left to predict from.")
        self._reading, self._modalities = request.places, request.trained.modalities
        self._trained, self._plots = request.trained, plots
        self._remarks: list[str] = []

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        """Write every point of the file, which are the places that `predict` has read from it."""
        table = read_table(self._reading)
        points = replace(read_points(self._reading, table), days=days)
        assert len(points) == len(lon)
        self._require_same_columns(table)
        columns, values = Columns(table, self._reading, points), {}
        for name, modality in self._modalities.items():
            if name in self._groups:
                trained = self._trained.read(name, np.arange(len(self._trained)))
                values[modality] = columns.values(modality, self._groups[name], trained)
            else:
                bands = () if modality.categorical else (modality.channels,)
                values[modality] = np.full((len(points), *bands), np.nan)
        write_rows(path, points, values, UNLABELLED)
        self._remarks = columns.remarks
        return np.arange(len(points))

    def _require_same_columns(self, table: LabelTable) -> None:
        """Refuse a column that only resembles the one that training read."""
        wanted = (column for group in self._groups.values() for column in group.every_column)
        found = {name: str(table.column(name, "modalities").name) for name in wanted}
        if inexact := {name: column for name, column in found.items() if name != column}:
            plots = read_table(self._plots).columns if self._plots.file.is_file() else list(found)
            for name, column in inexact.items():
                own = [plots[place] for place in matches(name, plots)] or [name]
                is_spelt_alike = spelling(column) in map(spelling, [name, *own])
                if column not in own and (column in plots or not is_spelt_alike):
                    raise UserError(
                        f"{table.path}: it has no column {own[0]!r}, which the model learnt from. "
                        f"If {column!r} is that one, in the same units, rename it."
                    )

    def cut_cells(self, cells: Cells, path: Path) -> NoReturn:
        raise UserError(NO_MAP)

    def cut_classes(self, cells: Cells, codes: object) -> NoReturn:
        raise UserError(NO_MAP)

    def extent(self, crs: str) -> NoReturn:
        raise UserError(NO_MAP)

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        return 0

    def seconds_a_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        return 0

    def forget_remarks(self) -> None:
        self._remarks = []

    def remarks(self) -> list[str]:
        return self._remarks
