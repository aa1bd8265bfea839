"""Settings of points and their labels."""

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
    model_validator,
)

from earthadapt.runtime.errors import FieldError, unknown_name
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

MOST_POINTS = 1_000_000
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
    """A column, a comparison and a value."""
    match = re.fullmatch(r"(.+?)(==|!=|<=|>=|<|>|=)(.+)", condition)
    name, value = (match[part].strip().strip("'\"") for part in (1, 3)) if match else ("", "")
    if not (match and name and value) or re.search("[<>=]", value):
        raise ValueError(
            f"{condition!r} is no condition. Write one comparison in each, such as 'flag == 1', "
            "with ==, !=, <, <=, > or >=."
        )
    return name, "==" if match[2] == "=" else match[2], value


def _condition(text: str) -> str:
    parse_condition(text)
    return text


Conditions = Annotated[
    tuple[Annotated[str, AfterValidator(_condition)], ...], BeforeValidator(as_list)
]


class TablePoints(Settings):
    kind: Literal["table"] = "table"
    file: Annotated[ExistingFile, Field(exclude=True)]
    value: str  # empty for points that need no label
    classes: bool = False
    lon: str | None = None
    lat: str | None = None
    date: str | None = None
    crs: Crs | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    missing: Names = ()
    where: Conditions = ()
    depth: tuple[float, float] | None = None
    top: str | None = None
    bottom: str | None = None
    merge: Literal["keep", "mean", "median", "commonest", "first"] = "keep"
    log: bool = False
    units: str = ""
    credit: Caption = ""
    encoding: Encoding = None
    censored: Annotated[Censoring | None, Field(exclude_if=not_)] = None
    group: Annotated[str | None, Field(exclude_if=not_)] = None
    regions: Annotated[str | None, Field(exclude_if=not_)] = None  # a column; each is one fold
    pixels: Annotated[int, Field(ge=0, le=MOST_POINTS, exclude_if=not_)] = 0
    positions: Annotated[bool, Field(exclude_if=bool)] = True

    @property
    def has_groups(self) -> bool:
        """Whether the file, and not the positions, says which rows stay in one split."""
        return bool(self.group or self.regions or not self.positions)

    @property
    def task_kind(self) -> TaskKindName:
        return "single_label" if self.classes else "tile_regression"

    @model_validator(mode="after")
    def _suits_its_values(self) -> Self:
        if self.depth and self.depth[0] >= self.depth[1]:
            raise FieldError("depth", "give the top and then the bottom, such as 0 and 30.")
        numeric = {
            "log": self.log,
            "depth": self.depth,
            "censored": self.censored,
            "merge": self.merge in ("mean", "median"),
        }
        if given := [name for name, is_set in numeric.items() if is_set and self.classes]:
            raise FieldError(given[0], "classes are no numbers. Merge them by commonest or first.")
        by_place = {"merge": self.merge != "keep", "depth": self.depth, "pixels": self.pixels}
        if given := [name for name, is_set in by_place.items() if is_set and not self.positions]:
            raise FieldError(given[0], "it goes by the rows' positions, and there are none.")
        return self


class WosisPoints(Settings):
    kind: Literal["wosis"]
    property: Literal["nitrogen", "organic_carbon", "pH"]
    url: Annotated[str, Field(pattern="^https?://", exclude=True)] = WOSIS_URL
    file: OptionalFile = None
    encoding: Encoding = None
    credit: Caption = "; ".join(WOSIS_TERMS)
    task_kind: ClassVar[TaskKindName] = "tile_regression"


class GediPoints(Settings):
    kind: Literal["gedi"]
    tiles: Annotated[int, Field(ge=1, le=MOST_POINTS)] = 20_000
    seed: Seed = 42
    credit: Caption = "; ".join(GEDI_TERMS)
    task_kind: ClassVar[TaskKindName] = "pixel_regression"


class IucnPoints(Settings):
    kind: Literal["iucn"]
    # Checked only if the task runs, so that the other tasks do without it.
    file: Annotated[Path, Field(exclude=True)] = IUCN_RANGES
    region: Annotated[ExistingFile, Field(exclude=True)] = PAPERS_AFRICA
    species: Annotated[int, Field(ge=2, le=500)] = 100
    least_km2: PositiveFloat = 6000
    inside: Annotated[int, Field(ge=1, le=1000)] = 100
    outside: Annotated[int, Field(ge=1, le=1000)] = 300
    seed: Seed = 42
    credit: Caption = "IUCN Red List, mammal ranges; IUCN Red List terms, non-commercial use only"
    task_kind: ClassVar[TaskKindName] = "multilabel"


PointSettings = TablePoints | WosisPoints | GediPoints | IucnPoints
POINT_KINDS: dict[str, type[Settings]] = {
    "table": TablePoints,
    "wosis": WosisPoints,
    "gedi": GediPoints,
    "iucn": IucnPoints,
}


def read_points_entry(entry: Any) -> Settings:
    if not isinstance(entry, Mapping):
        raise ValueError("expected settings, such as {file: plots.csv, value: SOC}.")
    kind = str(entry.get("kind", "table"))
    if kind not in POINT_KINDS:
        raise FieldError("kind", unknown_name("kind of points", kind, POINT_KINDS))
    if kind == "table" and entry.get("value") == "":
        raise FieldError("value", "name the column that holds the labels.")
    return POINT_KINDS[kind].model_validate(entry)


PointsOfAnyKind = Annotated[PointSettings, PlainValidator(read_points_entry)]
