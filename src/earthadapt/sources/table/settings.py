"""Settings of the source `table`."""

from collections.abc import Mapping
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from earthadapt.labels.settings import MOST_COLUMNS, MOST_POINTS, TablePoints, read_points_entry
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Caption, Name, Names, Settings
from earthadapt.sources.interface import SourceSettings, TaskSettings
from earthadapt.sources.table.catalogue import FIELD_DATA, FieldData
from earthadapt.tiles.settings import RESERVED_NAMES, TileGrid

# A row is a tile of one pixel of about 10 m. One that overlaps a tested row is not trained on.
ROW_GRID = TileGrid.model_construct(resolution=1e-4, tile_size=1)


class ColumnGroup(Settings):
    """A modality from a table: some columns of numbers, or one column of classes."""

    columns: Annotated[Names, Field(min_length=1)]
    """Its columns. They are read as labels are, and a cell that is no number is missing."""
    steps: Annotated[int, Field(ge=0, le=MOST_COLUMNS)] = 0
    """How many steps a series has. Each name under `columns` then stands for the columns that end
    in `_1`, `_2` and so on. With 0, it is no series."""
    names: Names = ()
    """What to call the bands, if not as the columns. Give one for each of `columns`."""
    categorical: bool = False
    """It is one column of classes, of which there may be 1,000."""
    missing: Names = ()
    """More values that mean no data."""
    valid: Annotated[Names, Field(exclude_if=not_)] = ()
    """Values that are real, although they usually mean no data, such as -9999 or `NA`."""
    units: str = ""
    """The units of the values, for the report. Give them only if all its columns share them."""
    credit: Caption = ""
    """Whom to credit for the columns in the report."""

    @property
    def every_column(self) -> tuple[str, ...]:
        return self._by_step(self.columns)

    @property
    def bands(self) -> tuple[str, ...]:
        return self._by_step(self.names or self.columns)

    @property
    def classes(self) -> tuple[str, ...]:
        return ()  # they are found in the file

    @property
    def per_pixel(self) -> bool:
        return False

    @property
    def is_class_map(self) -> bool:
        return self.categorical

    def _by_step(self, names: tuple[str, ...]) -> tuple[str, ...]:
        steps = range(1, self.steps + 1)
        return tuple(f"{name}_{step}" for step in steps for name in names) or names

    @model_validator(mode="after")
    def _columns_fit(self) -> Self:
        if self.names and len(self.names) != len(self.columns):
            raise FieldError("names", f"give one for each of the {len(self.columns)} columns.")
        if self.categorical and len(self.every_column) > 1:
            raise FieldError("columns", "a modality of classes has one column. Give each its own.")
        for field in ("columns", "names"):
            if len(set(given := getattr(self, field))) < len(given):
                raise FieldError(field, "one stands twice. List each once.")
        return self


class TableSettings(SourceSettings):
    """Modalities from the columns of a task's own file. Each row is a tile of one pixel."""

    kind: Literal["table"]
    """The kind of source."""
    modalities: Annotated[dict[Name, ColumnGroup], Field(min_length=1)]
    """Groups of columns, by name. Together they may have up to 10,000 columns."""

    @property
    def tile_size(self) -> int:
        return 1

    @model_validator(mode="after")
    def _modalities_can_be_stored(self) -> Self:
        for name in self.modalities:
            if name in (*RESERVED_NAMES, "id") or name.endswith("_band"):
                raise FieldError(f"modalities.{name}", "the tile store uses this name. Rename it.")
        count = sum(len(group.every_column) for group in self.modalities.values())
        if count > MOST_COLUMNS:
            message = f"they have {count:,} columns, and the limit is {MOST_COLUMNS:,}."
            raise FieldError("modalities", message)
        return self


class PublishedRows(Settings):
    """One of the published sets of field labels, for a source of kind `table`."""

    kind: Literal["fuel_moisture", "cropland"]
    """Live fuel moisture in the western US, or cropland in eight regions of Africa."""
    folder: Annotated[Path | None, Field(exclude=True)] = None
    """Your own copy of its files, in place of the download."""
    rows_a_region: Annotated[int, Field(ge=10, le=MOST_POINTS)] | None = None
    """Draw at most this many rows from each region, at random; by default all are taken."""

    @property
    def data(self) -> FieldData:
        return FIELD_DATA[self.kind]

    @property
    def reading(self) -> TablePoints:
        return TablePoints.model_construct(file=Path(self.kind), **self.data.reading)


def _rows(entry: Any) -> Any:
    if isinstance(entry, Mapping) and str(entry.get("kind")) in FIELD_DATA:
        return PublishedRows.model_validate(entry)
    if isinstance(entry, Mapping) and entry.get("kind", "table") != "table":
        raise FieldError(
            "kind", f"with a table as the source, it is table or one of {[*FIELD_DATA]}."
        )
    return read_points_entry(entry)


class TableTask(TaskSettings):
    """A task on a source of kind `table`."""

    points: Annotated[TablePoints | PublishedRows, PlainValidator(_rows)]
    """The rows and their labels. Rows that are merged keep the columns of the first."""

    @property
    def reading(self) -> TablePoints:
        return self.points if isinstance(self.points, TablePoints) else self.points.reading

    @property
    def kind(self) -> str:
        return self.reading.task_kind

    @property
    def credit(self) -> str:
        return self.reading.credit
