"""From a table's rows to a tile store, whose tiles have one pixel.

For `predict`: tiles from the rows of another table with the same columns.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from earthadapt.labels.columns import MOST_CLASSES, class_key, class_names, in_order
from earthadapt.labels.files import read_table
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import Positions
from earthadapt.labels.reader import read_points
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.labels.table import LabelTable, Numbers, codes_in, matches, spelling, unread_cells
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import Job
from earthadapt.sources.extraction import UNLABELLED, ExtractionRequest
from earthadapt.sources.table.settings import ROW_GRID, ColumnGroup, TableSettings
from earthadapt.tiles.memory import Cells
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.quantities import FILL_VALUES, among
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.writer import Placement, writing


class Columns:
    """Reads modalities from the rows of some points, and notes the cells that it cannot use."""

    def __init__(self, table: LabelTable, reading: TablePoints, points: Points) -> None:
        self._table, self._rows = table, table.cells.index.get_indexer(points.ids.tolist())
        self._numbers: Numbers = Positions(table, reading).numbers
        self.remarks: list[str] = []

    def describe(self, name: str, group: ColumnGroup) -> StoredModality:
        if not group.categorical:
            return StoredModality(
                name, len(group.bands), False, bands=group.bands, units=group.units
            )
        classes = in_order(self._class_names(name, group, group.valid))
        if not 0 < len(classes) <= MOST_CLASSES:
            raise UserError(
                f"{self._table.path}: {name}: {group.columns[0]!r} has {len(classes):,} classes, "
                f"and the limits are 1 and {MOST_CLASSES:,}. Leave it out."
            )
        return StoredModality(name, len(classes), False, True, classes, tuple(range(len(classes))))

    def values(
        self, modality: StoredModality, group: ColumnGroup, trained: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (rows, bands) of numbers, or (rows,) of class codes. What is missing is NaN.

        `trained` are the numbers that a model learnt from. A fill value among them is real.
        """
        if not group.categorical:
            columns = []
            for band, name in enumerate(group.every_column):
                learnt = (
                    np.intersect1d(trained[:, band], FILL_VALUES) if trained is not None else ()
                )
                cells = self._table.column(name, f"modalities.{modality.name}")
                columns.append(self._of_numbers(cells, group, [*codes_in(group.valid), *learnt]))
            return np.stack(columns, axis=1)
        found = self._class_names(modality.name, group, modality.bands)
        codes = {class_key(name): code for code, name in enumerate(modality.bands)}
        values = found.map({name: codes.get(class_key(name), np.nan) for name in found.unique()})
        if unknown := sorted(set(found[values.isna()]) - {""}):
            if values.isna().all():
                raise UserError(
                    f"{self._table.path}: {modality.name}: it has {', '.join(unknown[:5])}, and "
                    f"none of the classes of training, such as {', '.join(modality.bands[:5])}. "
                    f"Use those, or give --without {modality.name}."
                )
            self.remarks.append(
                f"{modality.name} has classes that training did not see, taken as missing: "
                f"{unknown[:20]}"
            )
        return values.to_numpy(float)

    def _class_names(self, name: str, group: ColumnGroup, valid: Iterable[str]) -> pd.Series:
        """The store joins the words of a class with _."""
        cells = self._table.column(group.every_column[0], f"modalities.{name}").iloc[self._rows]
        return class_names(cells, group.missing, valid).str.replace(" ", "_")

    def _of_numbers(self, column: pd.Series, group: ColumnGroup, valid: list[float]) -> np.ndarray:
        cells = column.iloc[self._rows]
        values = self._numbers.of(cells, valid=valid)
        unread, written = unread_cells(cells, values, group.missing)
        if 2 * len(unread) > written:
            raise self._table.fault(
                unread.index[0],
                f"{column.name!r} holds text, such as {unread.iloc[0][:40]!r}. If those are "
                "classes, give it a modality of its own with `categorical: true`.",
            )
        if len(unread):
            self.remarks.append(
                f"{len(unread):,} cells of {column.name!r} are no numbers and count as missing, "
                f"such as {unread.iloc[0][:40]!r} in row {unread.index[0]}"
            )
        return np.where(among(values, codes_in(group.missing)), np.nan, values)


def make_store(job: Job, source: TableSettings, reading: TablePoints) -> None:
    points = Points.read(job.inputs["listed points"])
    write_training_rows(job, source, reading, read_table(reading), points)


def write_training_rows(
    job: Job, source: TableSettings, reading: TablePoints, table: LabelTable, points: Points
) -> None:
    require_columns(source, reading, table)
    columns = Columns(table, reading, points)
    modalities = [columns.describe(name, group) for name, group in source.modalities.items()]
    values = {each: columns.values(each, source.modalities[each.name]) for each in modalities}
    write_rows(job.output, points, values, reading.task_kind)
    for remark in columns.remarks:
        job.log.note(remark)


def require_columns(source: TableSettings, reading: TablePoints, table: LabelTable) -> None:
    """Refuse a modality whose column is absent, or is the label's."""
    of_the_label = table.places_of(reading.value)
    for name, group in source.modalities.items():
        for column in group.every_column:
            table.column(column, f"modalities.{name}")
            if table.places_of(column) == of_the_label:
                raise UserError(
                    f"{table.path}: modalities.{name}: {column!r} holds the labels, so a model "
                    "would only copy it. Leave it out."
                )


def write_rows(
    path: Path, points: Points, values: Mapping[StoredModality, np.ndarray], task_kind: str
) -> None:
    side = ROW_GRID.resolution
    transforms = np.tile([side, 0, 0, 0, -side, 0], (len(points), 1))
    transforms[:, 2], transforms[:, 5] = points.lon - side / 2, points.lat + side / 2
    crs = np.where(np.isnan(points.lon), "", WGS84).tolist()
    placement = Placement(1, points.lon, points.lat, crs, transforms, points.days)
    with writing(path, task_kind, placement, list(values), points.label(task_kind)) as store:
        store.file.createVariable(POINT_ID, "i8", ("tile",))[:] = points.ids
        store.put(LABEL, 0, points.labels)
        for modality, each in values.items():
            store.put(modality.name, 0, each)


NO_MAP = (
    "this study learnt from a table's columns, so it has no layers to map. Give a table with the "
    "same columns, and end --out in .csv or .parquet."
)


class TableExtractor:
    grid = ROW_GRID
    bands, is_remote, needs_dates = 0, False, False

    def __init__(
        self, source: TableSettings, plots: TablePoints, request: ExtractionRequest
    ) -> None:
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
