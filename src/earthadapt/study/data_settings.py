"""Settings that describe data: sources, tasks and splits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, PositiveFloat, model_validator

from earthadapt.runtime.errors import unknown_name
from earthadapt.study.atlas import ATLAS, AtlasLayer, Bounds
from earthadapt.study.base import (
    Caption,
    FieldError,
    Name,
    Settings,
    Sha256,
    Share,
    existing_file,
)

TaskKind = Literal["tile_regression", "pixel_regression", "multilabel"]
ATLAS_PREFIX = "atlas:"
CONTINENTS = ("Africa", "Antarctica", "Asia", "Europe", "North America", "Oceania", "South America")
WGS84 = "EPSG:4326"
LOCATION = "location"
# Encoders may read these beside the modalities: degrees, and days since 1970. NaN where unknown.
COORDINATES = ("lon", "lat", "date")
RESERVED_NAMES = (*COORDINATES, "tile", "x", "y", "label", "crs", "transform", "affine", LOCATION)
LARGEST_TILE = 1024
MOST_GRID_TILES = 1_000_000


class Download(Settings):
    url: Annotated[str, Field(pattern="^https?://")]
    sha256: Sha256


def _raster(given: Any) -> AtlasLayer | Download | Path:
    if isinstance(given, Mapping):
        return Download.model_validate(given)
    if not str(given).startswith(ATLAS_PREFIX):
        return existing_file(Path(str(given)))
    name = given.removeprefix(ATLAS_PREFIX)
    if name not in ATLAS:
        raise ValueError(unknown_name("atlas layer", name, ATLAS))
    return ATLAS[name]


def _region(given: Any) -> str | Path:
    if isinstance(given, Path):
        return existing_file(given)
    for continent in CONTINENTS:
        if continent.lower() == str(given).lower().replace("_", " "):
            return continent
    raise ValueError(f"{unknown_name('continent', given, CONTINENTS)} A polygon file works too.")


def _known_crs(text: str) -> str:
    if text != WGS84:
        import pyproj  # every job plans again, and most need no more than the default

        try:
            pyproj.CRS(text)
        except pyproj.exceptions.CRSError as error:
            raise ValueError(f"{text!r} is no CRS. Give a code such as EPSG:32633.") from error
    return text


class RasterLayer(Settings):
    # The plan keys a raster by its content or its download, never by where it lies.
    raster: Annotated[AtlasLayer | Download | Path, PlainValidator(_raster), Field(exclude=True)]
    resampling: Literal["nearest", "bilinear", "average"] | None = None
    classes: dict[Annotated[int, Field(gt=-(2**31), lt=2**31)], str] = {}
    units: str = ""
    credit: Caption = ""

    @model_validator(mode="after")
    def _classes_are_not_blended(self) -> Self:
        if self.classes and self.resampling not in (None, "nearest"):
            raise FieldError("resampling", "class codes cannot be blended. Use nearest.")
        return self


class ModalityLayer(RasterLayer):
    bands: tuple[str, ...] = ()
    per_pixel: bool = True
    missing: tuple[int, ...] = ()

    @model_validator(mode="after")
    def _bands_are_distinct(self) -> Self:
        if self.classes and self.bands:
            raise FieldError("bands", "a class map has no bands. Give either bands or classes.")
        if self.missing and not self.classes:
            raise FieldError("missing", "applies to class maps. Set the raster's no-data value.")
        if len(set(self.bands)) < len(self.bands):
            raise FieldError("bands", "a band is named twice. Give each its own name.")
        return self


class ClassSelection(Settings):
    modality: str
    classes: Annotated[tuple[int, ...], Field(min_length=1)]


class TileFilter(ClassSelection):
    at_least: Share = 0
    below: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.below and self.below <= self.at_least:
            raise FieldError("below", f"must be more than at_least ({self.at_least}).")
        return self


class Label(RasterLayer):
    within: ClassSelection | None = None
    summary: Literal["mean", "density"] = "mean"
    log: bool = False
    min_cover: Share = 0.01


class TileGrid(Settings):
    crs: Annotated[str, AfterValidator(_known_crs)] = WGS84
    bounds: Bounds
    resolution: PositiveFloat
    tile_size: Annotated[int, Field(ge=1, le=LARGEST_TILE)]
    centre_latitudes: tuple[float, float] = (-90, 90)

    @model_validator(mode="after")
    def _holds_some_tiles(self) -> Self:
        west, south, east, north = self.bounds
        if self.crs == WGS84 and (south < -90 or north > 90):
            raise FieldError("bounds", "latitudes end at 90. Give west, south, east, north.")
        if self.centre_latitudes[0] > self.centre_latitudes[1]:
            raise FieldError("centre_latitudes", "give the southern one first.")
        side = self.resolution * self.tile_size * (1 - 1e-9)
        if min(east - west, north - south) < side:
            raise FieldError("bounds", "no whole tile fits. Give west, south, east, north.")
        if (east - west) * (north - south) > MOST_GRID_TILES * side * side:
            raise FieldError(
                "resolution",
                f"the grid has over {MOST_GRID_TILES:,} tiles. Resolution and bounds are in the "
                "units of the CRS; use a coarser one or a smaller area.",
            )
        return self


class RasterSource(Settings):
    kind: Literal["rasters"] = "rasters"
    grid: TileGrid
    modalities: Annotated[dict[Name, ModalityLayer], Field(min_length=1)]
    location: bool = True
    keep: tuple[TileFilter, ...] = ()

    @model_validator(mode="after")
    def _names_are_usable(self) -> Self:
        for name in self.modalities:
            if name in RESERVED_NAMES or name.endswith("_band"):
                raise FieldError(f"modalities.{name}", "the tile store uses this name. Rename it.")
        for index, rule in enumerate(self.keep):
            self.check_selection(rule, f"keep.{index}")
        return self

    @property
    def tile_size(self) -> int:
        return self.grid.tile_size

    def check_selection(self, selection: ClassSelection, field: str) -> None:
        maps = {n: m for n, m in self.modalities.items() if m.classes and m.per_pixel}
        if selection.modality not in maps:
            message = unknown_name("per-pixel class map", selection.modality, maps)
            raise FieldError(f"{field}.modality", message)
        codes = maps[selection.modality].classes
        for code in set(selection.classes) - set(codes):
            raise FieldError(f"{field}.classes", unknown_name("class", code, map(str, codes)))


class Task(Settings):
    source: Annotated[str, Field(exclude=True)]
    kind: TaskKind
    label: Label
    description: Caption = ""

    @property
    def credit(self) -> str:
        return self.label.credit

    @model_validator(mode="after")
    def _label_suits_the_kind(self) -> Self:
        if (self.kind == "multilabel") != bool(self.label.classes):
            raise FieldError("label.classes", "multilabel tasks need classes; no others take them.")
        if len(self.label.classes) == 1:
            raise FieldError("label.classes", "a multilabel task needs at least two classes.")
        if self.label.summary == "density" and self.kind != "tile_regression":
            raise FieldError("label.summary", "density needs a tile_regression task.")
        if self.label.summary == "density" and self.label.resampling:
            raise FieldError("label.resampling", "counts are summed. Remove this setting.")
        if self.label.log and self.kind == "multilabel":
            raise FieldError("label.log", "classes have no logarithm. Remove this setting.")
        return self


class SplitSettings(Settings):
    prescribed: bool = False
    hold_out: Annotated[str | Path, PlainValidator(_region), Field(exclude=True)] = "Africa"
    train_percent: Annotated[int, Field(ge=1, le=98)] = 70
    val_percent: Annotated[int, Field(ge=1, le=98)] = 15
    seed: Annotated[int, Field(ge=0)] = 42

    @model_validator(mode="after")
    def _leaves_a_test_split(self) -> Self:
        if self.train_percent + self.val_percent >= 100:
            raise ValueError("train_percent and val_percent must add up to less than 100.")
        for name, field in type(self).model_fields.items():
            if self.prescribed and name != "prescribed" and getattr(self, name) != field.default:
                raise FieldError(name, "the source's own splits are in use. Set prescribed: false.")
        return self
