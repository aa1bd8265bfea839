"""Settings of the source `table`, and the catalogue of published sets of field labels."""

from collections.abc import Mapping
from operator import not_
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PlainValidator, model_validator

from earthadapt.labels.settings import MAX_COLUMNS, MAX_POINTS, TablePoints, read_points_entry
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Caption, Name, Names, Settings
from earthadapt.sources.interface import SourceSettings, TaskSettings, refuse_reserved_names
from earthadapt.tiles.settings import TileGrid

PRESTO = (
    "https://raw.githubusercontent.com/nasaharvest/presto/13173d028f035abcbcc3b13829314323a5c15d02"
)
CROP_MASK = "https://raw.githubusercontent.com/digitalearthafrica/crop-mask/d19371cd0a723c6730ceebc033edc5ecce9e265e"
FUEL_MOISTURE_FILES = {
    "dynamic_world": "c00df7de035980c570b3f3af30f98025c2c7349e37abe54864148d5819b8d677",
    "latlon": "a31dc1f4c68c8614ac1cfa0e1cdf24d6ac9448e4a16e977605b0e563cb92595f",
    "month": "173f17192cb2dcd7bc7fc3c8dfba2c0690aa3ce023a90f94d9c2d4e5ccdfdf91",
    "s1_s2_era5_srtm": "588e25049e68cb9c64572649518badab49ae418e130144c3b47a67797507da3e",
    "site": "7f7e8f73f2b2ccd4a84a5d5cd7213d6b63807616ca9750038125d94b62f25494",
    "target": "c0a178b8521481d85fd4fede1ebbb01e475d7c05c7b5162c0c6029afb54e11d4",
}
CROPLAND_FILES = {
    "central": "4a97e9945d7d7824f05c2aa7e694e0dc842c9479f6b50a7598b462eec95e4974",
    "eastern": "e8ad862f86ea38d6237b6c0dbae2d4fbcfd5b6e00759bc367d30cb346e78eab3",
    "indian_ocean": "a7b3e207ba604a2453e5a9257778c95a9f40fd13440312d6298ac497170f7a5c",
    "northern": "f1829bdf1b9ff9c8b811a6618d745f213b26d19bb2ef50f60928890db3230aa7",
    "sahel": "eb0304386b2c189111bae16e7c80100345639d38a29385c3c8e7483255633e42",
    "south_eastern": "3f8fe9e966bfbb00305b6c6fcd55ec648bf46e00c28cb26a9219d1c85c1123ad",
    "southern": "e0fd27a75442b7fe0ff0830e4e197b11fc2d76f05a58c28ba4881e78d07b428d",
    "western": "7cd01791676f980b604147d21c82e2ce4f0b3f1df74185d231e5067a554339f1",
}
# A row is a tile of one pixel of about 10 m. One that overlaps a tested row is not trained on.
ROW_GRID = TileGrid.model_construct(resolution=1e-4, tile_size=1)


class FieldData(NamedTuple):
    """A published set of field labels that comes with its covariates."""

    url: str  # of each file, with {} for its name
    checksums: dict[str, str]  # by name
    suffix: str
    rows: int
    regions: int
    reading: dict[str, Any]  # `TablePoints` settings for the table that is made from the files
    classes: tuple[str, ...] = ()


FIELD_DATA = {
    "fuel_moisture": FieldData(
        f"{PRESTO}/data/fuel_moisture/npy/{{}}.npy",
        FUEL_MOISTURE_FILES,
        ".npy",
        rows=2313,
        regions=3,
        reading={
            "value": "fuel_moisture",
            "units": "%",
            "group": "site",
            "regions": "region",
            "credit": "Rao et al. (2020) and the US National Fuel Moisture Database, whose terms "
            "are unconfirmed; pixels by Tseng et al. (2023), MIT licence",
        },
    ),
    "cropland": FieldData(
        f"{CROP_MASK}/data/{{}}/training_data.txt",
        CROPLAND_FILES,
        ".txt",
        rows=30_003,
        regions=len(CROPLAND_FILES),
        classes=("crop", "no crop"),
        reading={
            "value": "cover",
            "classes": True,
            "regions": "region",
            "positions": False,
            "credit": "Digital Earth Africa, training data of the cropland map of 2019, CC BY 4.0",
        },
    ),
}


class ColumnGroup(Settings):
    """A modality from a table: some columns of numbers, or one column of classes."""

    columns: Annotated[Names, Field(min_length=1)]
    """Its columns. They are read as labels are, and a cell that is no number is missing."""
    steps: Annotated[int, Field(ge=0, le=MAX_COLUMNS)] = 0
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
    classes: ClassVar[tuple[str, ...]] = ()  # they are found in the file
    per_pixel: ClassVar[bool] = False

    @property
    def all_columns(self) -> tuple[str, ...]:
        """The names of the columns in the file, with every step of a series."""
        return self._by_step(self.columns)

    @property
    def bands(self) -> tuple[str, ...]:
        return self._by_step(self.names or self.columns)

    @property
    def is_class_map(self) -> bool:
        return self.categorical

    def _by_step(self, names: tuple[str, ...]) -> tuple[str, ...]:
        steps = range(1, self.steps + 1)
        return tuple(f"{name}_{step}" for step in steps for name in names) or names

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.names and len(self.names) != len(self.columns):
            raise FieldError("names", f"give one for each of the {len(self.columns)} columns.")
        if self.categorical and len(self.all_columns) > 1:
            raise FieldError("columns", "a modality of classes has one column. Give each its own.")
        for field in ("columns", "names"):
            if len(set(names := getattr(self, field))) < len(names):
                raise FieldError(field, "one stands twice. List each once.")
        return self


class TableSettings(SourceSettings):
    """Modalities from the columns of a task's own file. Each row is a tile of one pixel."""

    kind: Literal["table"]
    """The kind of source."""
    modalities: Annotated[dict[Name, ColumnGroup], Field(min_length=1)]
    """Groups of columns, by name. Together they may have up to 10,000 columns."""
    tile_size: ClassVar[int] = 1

    @model_validator(mode="after")
    def _check_modalities(self) -> Self:
        refuse_reserved_names("modalities", self.modalities, "id")
        count = sum(len(group.all_columns) for group in self.modalities.values())
        if count > MAX_COLUMNS:
            message = f"they have {count:,} columns, and the limit is {MAX_COLUMNS:,}."
            raise FieldError("modalities", message)
        return self


class PublishedRows(Settings):
    """One of the published sets of field labels, for a source of kind `table`."""

    kind: Literal["fuel_moisture", "cropland"]
    """Live fuel moisture in the western US, or cropland in eight regions of Africa."""
    folder: Annotated[Path | None, Field(exclude=True)] = None
    """Your own copy of its files, in place of the download."""
    rows_a_region: Annotated[int, Field(ge=10, le=MAX_POINTS)] | None = None
    """Draw at most this many rows from each region, at random; by default all are taken."""

    @property
    def data(self) -> FieldData:
        return FIELD_DATA[self.kind]

    @property
    def reading(self) -> TablePoints:
        """The settings by which the table that is made from the files is read."""
        return TablePoints.model_construct(file=Path(self.kind), **self.data.reading)


def _read_rows_entry(entry: Any) -> Any:
    if isinstance(entry, Mapping) and str(entry.get("kind")) in FIELD_DATA:
        return PublishedRows.model_validate(entry)
    if isinstance(entry, Mapping) and entry.get("kind", "table") != "table":
        message = f"with a table as the source, it is table or one of {list(FIELD_DATA)}."
        raise FieldError("kind", message)
    return read_points_entry(entry)


class TableTask(TaskSettings):
    """A task on a source of kind `table`."""

    points: Annotated[TablePoints | PublishedRows, PlainValidator(_read_rows_entry)]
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
