"""From a table's rows to a tile store, whose tiles have one pixel."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from earthadapt.labels.files import read_table
from earthadapt.labels.groups import plain_name
from earthadapt.labels.numbers import NO_VALUE, Numbers, among, texts
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import Positions
from earthadapt.labels.reader import MOST_CLASSES, NO_CLASS
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.labels.table import LabelTable, matches
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.table.settings import ROW_GRID, ColumnGroup, TableSettings
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.writer import Placement, writing


class Columns:
    """Reads modalities from the rows of some points, and notes the cells that it cannot use."""

    def __init__(self, table: LabelTable, reading: TablePoints, points: Points) -> None:
        self._table, self._rows = table, points.ids
        self._numbers: Numbers = Positions(table, reading).numbers
        self.remarks: list[str] = []

    def describe(self, name: str, group: ColumnGroup) -> StoredModality:
        if not group.categorical:
            return StoredModality(
                name, len(group.bands), False, bands=group.bands, units=group.units
            )
        found = self._class_names(name, group)
        spellings = dict(zip(found.str.casefold(), found, strict=True))
        classes = tuple(spellings[each] for each in sorted(spellings) if each)
        if not 0 < len(classes) <= MOST_CLASSES:
            raise UserError(
                f"{self._table.path}: {name}: {group.columns[0]!r} has {len(classes):,} classes, "
                f"and the limits are 1 and {MOST_CLASSES:,}. Leave it out."
            )
        return StoredModality(name, len(classes), False, True, classes, tuple(range(len(classes))))

    def values(self, modality: StoredModality, group: ColumnGroup) -> np.ndarray:
        """Return (rows, bands) of numbers, or (rows,) of class codes. What is missing is NaN."""
        if not group.categorical:
            columns = (self._cells(modality.name, each) for each in group.every_column)
            return np.stack([self._of_numbers(each, group) for each in columns], axis=1)
        found = self._class_names(modality.name, group)
        codes = {each.casefold(): code for code, each in enumerate(modality.bands)}
        values = found.str.casefold().map(codes).to_numpy(float)
        if unknown := sorted(set(found[np.isnan(values)]) - {""}):
            self.remarks.append(
                f"{modality.name} has classes that training did not see, taken as missing: "
                f"{unknown[:20]}"
            )
        return values

    def _cells(self, modality: str, column: str) -> pd.Series:
        return self._table.column(column, f"modalities.{modality}").loc[self._rows]

    def _class_names(self, name: str, group: ColumnGroup) -> pd.Series:
        """The store joins the words of a class with _, so they are compared that way."""
        names = texts(self._cells(name, group.every_column[0]), NO_CLASS).map(plain_name)
        absent = names.str.casefold().isin([plain_name(each).casefold() for each in group.missing])
        return names.where(~absent, "").str.replace(" ", "_")

    def _of_numbers(self, cells: pd.Series, group: ColumnGroup) -> np.ndarray:
        values = self._numbers.of(cells)
        unread, written = _unread(cells, values, group.missing)
        if 2 * len(unread) > written:
            raise self._table.fault(
                unread.index[0],
                f"{cells.name!r} holds text, such as {unread.iloc[0][:40]!r}. If those are "
                "classes, give it a modality of its own with `categorical: true`.",
            )
        if len(unread):
            self.remarks.append(
                f"{len(unread):,} cells of {cells.name!r} are no numbers and count as missing, "
                f"such as {unread.iloc[0][:40]!r} in row {unread.index[0]}"
            )
        codes = pd.to_numeric(pd.Series(group.missing, dtype=object), errors="coerce").dropna()
        return np.where(among(values, codes), np.nan, values)


def holds_text(cells: pd.Series, numbers: Numbers) -> bool:
    unread, written = _unread(cells, numbers.of(cells), ())
    return 2 * len(unread) > written


def _unread(cells: pd.Series, values: np.ndarray, missing: Iterable[str]) -> tuple[pd.Series, int]:
    """Return the cells whose text is no number, and how many cells hold anything."""
    text = texts(cells[np.isnan(values)], {*NO_VALUE, *map(str.lower, missing)})
    is_a_fill_value = pd.to_numeric(text.str.replace(",", "."), errors="coerce").notna()
    unread = text[(text != "") & ~is_a_fill_value]
    return unread, len(unread) + int(np.isfinite(values).sum())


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
        job.say(f"note: {remark}")


def require_columns(source: TableSettings, reading: TablePoints, table: LabelTable) -> None:
    """Refuse a modality whose column is absent, or is the label's."""
    of_the_label = matches(reading.value, table.columns)
    for name, group in source.modalities.items():
        for column in group.every_column:
            table.column(column, f"modalities.{name}")
            if matches(column, table.columns) == of_the_label:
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
