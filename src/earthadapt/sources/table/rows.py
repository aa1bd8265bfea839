"""From a table's rows to a tile store, whose tiles have one pixel."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from earthadapt.labels.classes import MOST_CLASSES, class_key, class_names, in_order
from earthadapt.labels.files import read_table
from earthadapt.labels.numbers import Numbers, codes_in, unread_cells
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import Positions
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.labels.table import LabelTable
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.table.settings import ROW_GRID, ColumnGroup, TableSettings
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
        job.say(f"note: {remark}")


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
