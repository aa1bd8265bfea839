"""Settings of a task's `points`: a user's own file, WoSIS, GEDI or IUCN's range maps."""

import re
from collections.abc import Mapping
from operator import not_
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from earthadapt.runtime.errors import FieldError, unknown_name_message
from earthadapt.runtime.locations import DOWNLOADS, SHIPPED_STUDIES
from earthadapt.runtime.settings import (
    Caption,
    ExistingFile,
    Names,
    OptionalFile,
    Settings,
    as_list,
)
from earthadapt.runtime.text import known_encoding
from earthadapt.tiles.settings import Crs
from earthadapt.tiles.task_kinds import TaskKindName

MAX_POINTS = 1_000_000
MAX_COLUMNS = 10_000
MAX_CLASSES = 1000
MAX_FILE_BYTES = 300_000_000  # of text, GeoJSON or an unpacked workbook
TEXT = (".csv", ".tsv", ".txt", ".dat", "")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON = (".geojson", ".json", ".geojsonl", ".geojsons", ".jsonl", ".ndjson")
GRANULES = (".h5", ".hdf5")
# If GDAL cannot open one of these, it is damaged. A file of another ending is then read as text.
VECTORS = (*JSON, ".gpkg", ".shp", ".fgb", ".kml", ".kmz", ".gpx", ".gml", ".gdb", ".dbf")
# Endings that tell a label file from a raster. ENVI's rasters end in .dat.
LABEL_SUFFIXES = sorted(
    {*TEXT, *WORKBOOKS, *GRANULES, *VECTORS, ".parquet", ".geoparquet"} - {".dat", ""}
)
POINT_ID = "id"
PLACE = "place"  # as `group`, where no column has this name: the rows at one position
WOSIS_URL = "https://files.isric.org/public/wosis_snapshot/WoSIS_2023_December.zip"
IUCN_RANGES = DOWNLOADS / "MAMMALS_TERRESTRIAL_ONLY" / "MAMMALS_TERRESTRIAL_ONLY.shp"
PAPERS_AFRICA = SHIPPED_STUDIES / "Africa.geojson"
# The credit, and the licence.
WOSIS_TERMS = "ISRIC WoSIS, December 2023", "CC BY-NC 4.0, non-commercial use only"
GEDI_TERMS = "NASA GEDI L4A version 2.1", "CC BY 4.0"
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Encoding = Annotated[Annotated[str, AfterValidator(known_encoding)] | None, Field(exclude_if=not_)]
Censoring = Literal["half", "limit", "zero"]


def parse_condition(condition: str) -> tuple[str, str, str]:
    """Split a condition such as `flag == 1` into its column, comparison and value."""
    match = re.fullmatch(r"(.+?)(==|!=|<=|>=|<|>|=)(.+)", condition)
    name, value = (match[part].strip().strip("'\"") for part in (1, 3)) if match else ("", "")
    if not (match and name and value) or re.search("[<>=]", value):
        raise ValueError(
            f"{condition!r} is no condition. Write one comparison in each, such as 'flag == 1', "
            "with ==, !=, <, <=, > or >=."
        )
    return name, "==" if match[2] == "=" else match[2], value


def _check_condition(text: str) -> str:
    parse_condition(text)
    return text


Conditions = Annotated[
    tuple[Annotated[str, AfterValidator(_check_condition)], ...], BeforeValidator(as_list)
]


class TablePoints(Settings):
    """Points and labels from your own file: a table, a workbook, a vector file or a GEDI L4A
    granule. Each key but `kind`, `file`, `credit`, `angles`, `pixels` and `positions` is also an
    option of the commands `labels`, `init` and `tiles`."""

    kind: Literal["table"] = "table"
    """The kind of points. It may be left out."""
    file: Annotated[ExistingFile, Field(exclude=True)]
    """The file. It may have up to 1,000,000 rows, 10,000 columns and 1,000 classes."""
    value: str
    """The column of labels. Names of columns match whatever their case or spacing, and units in
    brackets may be left out."""
    classes: bool = False
    """The values are classes, which makes a single-label task. The commands set it themselves for a
    column of text, or of whole numbers with a name such as `landcover`; give `false` if those are
    quantities. Spellings that differ in case or Unicode form are one class, as are `1`, `01`, `1.0`
    and `true`. `none` and `nil` are classes, and so are `NA` and `ND` among codes like them."""
    lon: str | None = None
    """The column of longitude or x. It is needed only if its name is not a usual one, such as
    `lon`, `Longitude`, `LONWGS84` or `X`. A column of WKT or GeoJSON works too."""
    lat: str | None = None
    """The column of latitude or y, if its name is not a usual one."""
    date: str | None = None
    """A column that dates the tiles, for a temporal shift or a layer's `timeline`. It holds years,
    or days such as `2021-06-30` with `-`, `/`, `.` or nothing between the parts. Rows of different
    dates are not merged."""
    crs: Crs | None = None
    """The CRS of the positions, if it is not WGS 84. It overrides what the file says."""
    sheet: str | None = None
    """The sheet of a workbook, the layer of a vector file or the file in an archive, if several
    fit."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the file does not settle what `1,234` means."""
    missing: Names = ()
    """More values that mean no data."""
    where: Conditions = ()
    """Conditions that a row must all meet, such as `quality != bad`. Each is a column, one of `==`,
    `!=`, `<`, `<=`, `>` and `>=`, and a number, a text or a date as `YYYY-MM-DD`. An empty cell
    meets only `!=` and `== NA`."""
    depth: tuple[float, float] | None = None
    """The top and bottom of a range of depths, in the file's units. Each place gets the mean over
    the part of this range that its layers cover, weighted by thickness. Layers that overlap count
    equally there."""
    top: str | None = None
    """For `depth`: the column of each layer's top, if its name is unusual."""
    bottom: str | None = None
    """For `depth`: the column of each layer's bottom, if its name is unusual."""
    merge: Literal["keep", "mean", "median", "commonest", "first"] = "keep"
    """What becomes of rows within about 10 cm of each other. `keep` leaves them apart. The others
    make one point, with that summary of their values. Classes take no `mean` or `median`."""
    log: bool = False
    """Model and score log10(1 + value), after any averaging. Predictions are converted back."""
    units: str = ""
    """The units of the values, for the store, the report and maps."""
    credit: Caption = ""
    """Whom to credit for the labels in the report."""
    encoding: Encoding = None
    """The encoding of a text file or shapefile, such as `cp1251`. UTF-8, UTF-16 and Windows-1252
    are recognised. Any other single-byte encoding passes for Windows-1252, so a note says which was
    used for letters beyond ASCII."""
    separator: Annotated[Literal["\t", ";", ",", "|", " "] | None, Field(exclude_if=not_)] = None
    """What stands between the cells of a text file. By default, the one that gives a header."""
    header: Annotated[PositiveInt | None, Field(exclude_if=not_)] = None
    """The number of the row with the columns' names. By default it is looked for in the first
    100."""
    valid: Annotated[Names, Field(exclude_if=not_)] = ()
    """Values that are real, although they usually mean no data, such as -9999 or `NA`."""
    angles: Annotated[bool | None, Field(exclude_if=lambda angles: angles is None)] = None
    """Whether the values are directions, whose mean is taken around the circle. By default they are
    if their column has a name such as `aspect`, and their range fits."""
    bounds: Annotated[tuple[float, float] | None, Field(exclude=True)] = None
    """The least and greatest value that is possible, where intervals stop. By default the units `%`
    and `fraction` give them."""
    censored: Annotated[Censoring | None, Field(exclude_if=not_)] = None
    """Keep a value such as `<0.5` as `half` its limit, as the `limit`, or as `zero`. A value such
    as `>100` becomes its limit. The ledger lists them. Without this key, such rows are skipped."""
    group: Annotated[str | None, Field(exclude_if=not_)] = None
    """A column whose rows of one value stay together in one fold or split. Small groups lie inside
    spatial blocks. With as many groups as folds, each is a fold, in the order of their names.
    `place` groups the rows at one position, unless a column has that name."""
    regions: Annotated[str | None, Field(exclude_if=not_)] = None
    """A column, each of whose values is held out in turn. `splits.folds` must be their number, from
    2 to 20. A `group` then shapes validation and the bootstrap, and may not span two regions."""
    pixels: Annotated[int, Field(ge=0, le=MAX_POINTS, exclude_if=not_)] = 0
    """Over rasters, take each polygon as up to this many of the pixels whose centres it holds,
    drawn at random. They all lie in one fold. With 0, a polygon is one point."""
    positions: Annotated[bool, Field(exclude_if=bool)] = True
    """`false` is for a source of kind `table` or `chips` whose rows have no positions. `ttt_geo`,
    `hold_out` and the map of residuals are then not available."""

    @property
    def has_groups(self) -> bool:
        """Whether the file, and not the positions, says which rows stay in one split."""
        return bool(self.group or self.regions or not self.positions)

    @property
    def task_kind(self) -> TaskKindName:
        return "single_label" if self.classes else "tile_regression"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.depth and self.depth[0] >= self.depth[1]:
            raise FieldError("depth", "give the top and then the bottom, such as 0 and 30.")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise FieldError("bounds", "give the least value and then the greatest.")
        numeric = {
            "bounds": self.bounds,
            "log": self.log,
            "depth": self.depth,
            "censored": self.censored,
            "merge": self.merge in ("mean", "median"),
        }
        if keys := [name for name, is_set in numeric.items() if is_set and self.classes]:
            raise FieldError(keys[0], "classes are no numbers. Merge them by commonest or first.")
        spatial = {"merge": self.merge != "keep", "depth": self.depth, "pixels": self.pixels}
        if keys := [name for name, is_set in spatial.items() if is_set and not self.positions]:
            raise FieldError(keys[0], "it goes by the rows' positions, and there are none.")
        return self


class WosisPoints(Settings):
    """Soil profiles from WoSIS that are placed to about 100 m, and have a layer within 0 to 5 cm.
    Several such layers give their mean over depth, and where they overlap they count equally."""

    kind: Literal["wosis"]
    """The kind of points."""
    property: Literal["nitrogen", "organic_carbon", "pH"]
    """The property of the soil that is the label."""
    url: Annotated[str, Field(pattern="^https?://", exclude=True)] = WOSIS_URL
    """The address of the WoSIS snapshot."""
    file: OptionalFile = None
    """A local copy of the snapshot, in place of the download."""
    encoding: Encoding = None
    """The encoding of the snapshot's text files, if it is not UTF-8, UTF-16 or Windows-1252."""
    credit: Caption = "; ".join(WOSIS_TERMS)
    """Whom to credit for the labels in the report."""
    task_kind: ClassVar[TaskKindName] = "tile_regression"


class GediPoints(Settings):
    """Biomass from GEDI L4A, through Earth Engine. Tiles are centred on good shots in random order.
    The label is `agbd` in the pixel under each good shot within 650 m."""

    kind: Literal["gedi"]
    """The kind of points."""
    tiles: Annotated[int, Field(ge=1, le=MAX_POINTS)] = 20_000
    """How many tiles to draw. Each biome gets an equal share, and each ecoregion its part of that
    by its area within 51.6° of the equator."""
    seed: Seed = 42
    """The seed of the draw."""
    credit: Caption = "; ".join(GEDI_TERMS)
    """Whom to credit for the labels in the report."""
    task_kind: ClassVar[TaskKindName] = "pixel_regression"


class IucnPoints(Settings):
    """Points in IUCN's range maps. The label is every chosen species whose range meets the outer
    tile, which is one pixel wider each way."""

    kind: Literal["iucn"]
    """The kind of points."""
    # Checked only if the task runs, so that the other tasks do without it.
    file: Annotated[Path, Field(exclude=True)] = IUCN_RANGES
    """The range maps, which you must download yourself. By default they are
    `downloads/MAMMALS_TERRESTRIAL_ONLY/MAMMALS_TERRESTRIAL_ONLY.shp`."""
    region: Annotated[ExistingFile, Field(exclude=True)] = PAPERS_AFRICA
    """A polygon file. Points are drawn both inside and outside it. By default it is the paper's
    Africa."""
    species: Annotated[int, Field(ge=2, le=500)] = 100
    """How many species to take. They are the first by name that have enough range."""
    least_km2: PositiveFloat = 6000
    """The range in km² that a species must have, both inside and outside the region."""
    inside: Annotated[int, Field(ge=1, le=1000)] = 100
    """The points to draw for each species inside the region."""
    outside: Annotated[int, Field(ge=1, le=1000)] = 300
    """The points to draw for each species outside the region."""
    seed: Seed = 42
    """The seed of the draw."""
    credit: Caption = "IUCN Red List, mammal ranges; IUCN Red List terms, non-commercial use only"
    """Whom to credit for the labels in the report."""
    task_kind: ClassVar[TaskKindName] = "multilabel"


PointSettings = TablePoints | WosisPoints | GediPoints | IucnPoints
POINT_KINDS: dict[str, type[Settings]] = {
    "table": TablePoints,
    "wosis": WosisPoints,
    "gedi": GediPoints,
    "iucn": IucnPoints,
}


def read_points_entry(entry: Any) -> Settings:
    """Validate a task's `points` with the settings class that its `kind` names."""
    if not isinstance(entry, Mapping):
        raise ValueError("expected settings, such as {file: plots.csv, value: SOC}.")
    kind = str(entry.get("kind", "table"))
    if kind not in POINT_KINDS:
        raise FieldError("kind", unknown_name_message("kind of points", kind, POINT_KINDS))
    if kind == "table" and entry.get("value") == "":
        raise FieldError("value", "name the column that holds the labels.")
    return POINT_KINDS[kind].model_validate(entry)


PointsOfAnyKind = Annotated[PointSettings, PlainValidator(read_points_entry)]
