"""Writes a table's rows as a tile store, in which each tile has one pixel.

`make_store` is the job for the training rows. For `predict`, `TableExtractor` does the same with
the rows of another table that has the same columns.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from earthadapt.labels.columns import class_key, class_names, sorted_classes
from earthadapt.labels.files import read_table
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import PositionReader
from earthadapt.labels.reader import read_points
from earthadapt.labels.settings import MAX_CLASSES, POINT_ID, TablePoints
from earthadapt.labels.table import LabelTable, match_columns, parse_codes, spelling, unparsed_cells
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.job import Job
from earthadapt.sources.extraction import UNLABELLED_TASK_KIND, ExtractionRequest
from earthadapt.sources.table.settings import ROW_GRID, ColumnGroup, TableSettings
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.quantities import FILL_VALUES, matches_any
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.writer import Placement, open_store_writer

NO_MAP = (
    "this study learnt from a table's columns or from chips, so it has no layers to map. Give a "
    "table's columns as rasters with --layer. For rows or chips, end --out in .csv or .parquet."
)


def make_store(job: Job, source: TableSettings, reading: TablePoints) -> None:
    """Write the tile store of a task on the user's own file."""
    write_training_rows(job, source, reading, read_table(reading))


def write_training_rows(
    job: Job, source: TableSettings, reading: TablePoints, table: LabelTable
) -> None:
    """Write the table's rows that became the job's points as its output."""
    points = Points.read(job.inputs["listed points"])
    check_columns(source.modalities, reading, table)
    reader = ColumnReader(table, reading, points)
    modalities = [reader.describe(name, group) for name, group in source.modalities.items()]
    values = {m: reader.values(m, source.modalities[m.name]) for m in modalities}
    write_store(job.output, points, values, reading.task_kind)
    for remark in reader.remarks:
        job.log.note(remark)


def check_columns(
    groups: Mapping[str, ColumnGroup], reading: TablePoints, table: LabelTable
) -> None:
    """Refuse a modality whose column is absent, or is the label's."""
    label_indices = table.column_indices(reading.value)
    for name, group in groups.items():
        for column in group.all_columns:
            table.column(column, f"modalities.{name}")
            if table.column_indices(column) == label_indices:
                raise UserError(
                    f"{table.path}: modalities.{name}: {column!r} holds the labels, so a model "
                    "would only copy it. Leave it out."
                )


class ColumnReader:
    """Reads modalities from the rows of some points. `remarks` lists the cells it cannot use."""

    def __init__(self, table: LabelTable, reading: TablePoints, points: Points) -> None:
        self._table = table
        self._rows = table.cells.index.get_indexer(points.ids.tolist())
        self._numbers = PositionReader(table, reading).numbers
        self.remarks: list[str] = []

    def describe(self, name: str, group: ColumnGroup) -> StoredModality:
        """Return a modality as the store describes it, with the classes that the rows hold."""
        if not group.categorical:
            bands = group.bands
            return StoredModality(name, len(bands), per_pixel=False, bands=bands, units=group.units)
        classes = sorted_classes(self._class_names(name, group, group.valid))
        if not 0 < len(classes) <= MAX_CLASSES:
            raise UserError(
                f"{self._table.path}: {name}: {group.columns[0]!r} has {len(classes):,} classes, "
                f"and the limits are 1 and {MAX_CLASSES:,}. Leave it out."
            )
        return StoredModality(name, len(classes), False, True, classes, tuple(range(len(classes))))

    def values(
        self, modality: StoredModality, group: ColumnGroup, trained: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (rows, bands) of numbers, or (rows,) of class codes. What is missing is NaN.

        A fill value among the `trained` numbers, of shape (values, bands), is real.
        """
        if not group.categorical:
            columns = []
            for band, name in enumerate(group.all_columns):
                learnt = () if trained is None else np.intersect1d(trained[:, band], FILL_VALUES)
                cells = self._table.column(name, f"modalities.{modality.name}")
                columns.append(self._numbers_in(cells, group, [*parse_codes(group.valid), *learnt]))
            return np.stack(columns, axis=1)
        names = self._class_names(modality.name, group, modality.bands)
        codes = {class_key(name): code for code, name in enumerate(modality.bands)}
        values = names.map({name: codes.get(class_key(name), np.nan) for name in names.unique()})
        if unknown := sorted(set(names[values.isna()]) - {""}):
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
        """Return each row's class, with `_` between its words, as the store spells it."""
        cells = self._table.column(group.all_columns[0], f"modalities.{name}").iloc[self._rows]
        return class_names(cells, group.missing, valid).str.replace(" ", "_")

    def _numbers_in(self, column: pd.Series, group: ColumnGroup, valid: list[float]) -> np.ndarray:
        cells = column.iloc[self._rows]
        values = self._numbers.of(cells, valid=valid)
        unparsed, filled = unparsed_cells(cells, values, group.missing)
        if 2 * len(unparsed) > filled:
            raise self._table.row_error(
                unparsed.index[0],
                f"{column.name!r} holds text, such as {unparsed.iloc[0][:40]!r}. If those are "
                "classes, give it a modality of its own with `categorical: true`.",
            )
        if len(unparsed):
            self.remarks.append(
                f"{len(unparsed):,} cells of {column.name!r} are no numbers and count as missing, "
                f"such as {unparsed.iloc[0][:40]!r} in row {unparsed.index[0]}"
            )
        return np.where(matches_any(values, parse_codes(group.missing)), np.nan, values)


def write_store(
    path: Path, points: Points, values: Mapping[StoredModality, np.ndarray], task_kind: str
) -> None:
    side = ROW_GRID.resolution
    transforms = np.tile([side, 0, 0, 0, -side, 0], (len(points), 1))
    transforms[:, 2], transforms[:, 5] = points.lon - side / 2, points.lat + side / 2
    crs = np.where(np.isnan(points.lon), "", WGS84).tolist()
    placement = Placement(1, points.lon, points.lat, crs, transforms, points.days)
    label = points.label(task_kind)
    with open_store_writer(path, task_kind, placement, list(values), label) as store:
        store.file.createVariable(POINT_ID, "i8", ("tile",))[:] = points.ids
        store.put(LABEL, 0, points.labels)
        for modality, array in values.items():
            store.put(modality.name, 0, array)


class RowExtractor:
    """What extractors share that take their tiles from the rows which `predict` was given."""

    grid = ROW_GRID
    bands = 0
    is_remote = False
    needs_dates = False

    def __init__(
        self,
        groups: Mapping[str, ColumnGroup],
        plots: TablePoints | None,
        request: ExtractionRequest,
    ) -> None:
        if request.points_settings is None:
            raise UserError(NO_MAP)
        if unknown := sorted(set(request.replacements) - set(request.trained.modalities)):
            cause = unknown_name_message("modality", unknown[0], request.trained.modalities)
            raise UserError(f"--without: {cause}")
        self._groups = {name: g for name, g in groups.items() if name not in request.replacements}
        self._reading = request.points_settings
        self._trained, self._real_values = request.trained, request.real_fill_values
        self._plots = plots
        self._remarks: list[str] = []

    def _with_days(self, points: Points, days: np.ndarray | None) -> Points:
        """Return the file's points with the days that `predict` has read, which must be all."""
        if days is not None and len(days) != len(points):
            raise UserError(f"{self._reading.file}: some rows have no date. Give each one.")
        return replace(points, days=days)

    def _read_columns(self, table: LabelTable, points: Points) -> dict[str, np.ndarray]:
        """Return the values of the modalities that are columns, but for those left out."""
        self._check_same_columns(table)
        reader = ColumnReader(table, self._reading, points)
        self._remarks = reader.remarks
        return {
            name: reader.values(self._trained.modalities[name], group, self._real_values(name))
            for name, group in self._groups.items()
        }

    def _check_same_columns(self, table: LabelTable) -> None:
        """Refuse a column that only resembles the one that training read."""
        names = (column for group in self._groups.values() for column in group.all_columns)
        matched = {name: str(table.column(name, "modalities").name) for name in names}
        if inexact := {name: column for name, column in matched.items() if name != column}:
            plots = self._plots
            header = read_table(plots).columns if plots and plots.file.is_file() else list(matched)
            for name, column in inexact.items():
                trained = [header[index] for index in match_columns(name, header)] or [name]
                is_spelt_alike = spelling(column) in map(spelling, [name, *trained])
                if column not in trained and (column in header or not is_spelt_alike):
                    raise UserError(
                        f"{table.path}: it has no column {trained[0]!r}, which the model learnt "
                        f"from. If {column!r} is that one, in the same units, rename it."
                    )

    def _refuse_map(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserError(NO_MAP)

    cut_cells = cut_classes = extent = _refuse_map

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        return 0

    def seconds_per_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        return 0

    def clear_remarks(self) -> None:
        self._remarks = []

    def remarks(self) -> list[str]:
        return self._remarks


class TableExtractor(RowExtractor):
    """The `TileExtractor` of a table."""

    def __init__(
        self, source: TableSettings, plots: TablePoints, request: ExtractionRequest
    ) -> None:
        super().__init__(source.modalities, plots, request)
        if not self._groups:
            raise UserError("--without: no modality is left to predict from.")

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        """Write a tile for each row of the file that `predict` has read `lon` and `lat` from."""
        table = read_table(self._reading)
        points = self._with_days(read_points(self._reading, table), days)
        columns = self._read_columns(table, points)
        values = {}
        for name, modality in self._trained.modalities.items():
            bands = () if modality.categorical else (modality.channels,)
            values[modality] = columns.get(name, np.full((len(points), *bands), np.nan))
        write_store(path, points, values, UNLABELLED_TASK_KIND)
        return np.arange(len(points))
