"""Settings that describe data: sources, tasks and splits."""

import re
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
from earthadapt.study.run_settings import TrainingChanges
from earthadapt.study.timelines import Timeline

TaskKind = Literal[
    "tile_regression", "pixel_regression", "multilabel", "single_label", "segmentation"
]
ATLAS_PREFIX = "atlas:"
CONTINENTS = ("Africa", "Antarctica", "Asia", "Europe", "North America", "Oceania", "South America")
WGS84 = "EPSG:4326"
UTM = "utm"  # each tile in the zone of its point
LOCATION = "location"
# Encoders may read these beside the modalities: degrees, and days since 1970. NaN where unknown.
COORDINATES = ("lon", "lat", "date")
RESERVED_NAMES = (*COORDINATES, "tile", "x", "y", "label", "crs", "transform", "affine", LOCATION)
LARGEST_TILE = 1024
LARGEST_UTM_TILE_METRES = 2_000_000
LARGEST_CODE = 2**53
MOST_FILES = 10_000
MOST_STEPS = 1000
DEFAULT_FOLDS = 5
MOST_GRID_TILES = 1_000_000


class Download(Settings):
    url: Annotated[str, Field(pattern="^https?://")]
    sha256: Sha256


def matching_files(pattern: Path) -> list[Path]:
    """With * and ?, in the order of their names, where B2 comes before B10."""
    wild = [place for place, part in enumerate(pattern.parts) if "*" in part or "?" in part]
    if not wild or pattern.is_file():
        return [existing_file(pattern)]
    rest = Path(*pattern.parts[wild[0] :]).as_posix().replace("[", "[[]")
    found = [path for path in Path(*pattern.parts[: wild[0]]).glob(rest) if path.is_file()]
    if not found:
        raise ValueError(f"no file matches {pattern}. Paths are relative to the study file.")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _raster(given: Any) -> AtlasLayer | Download | Path | tuple[Path, ...]:
    if isinstance(given, Mapping):
        return Download.model_validate(given)
    if not str(given).startswith(ATLAS_PREFIX):
        patterns = given if isinstance(given, list | tuple) else [given]
        files = tuple(file for pattern in patterns for file in matching_files(Path(str(pattern))))
        if not 0 < len(files) <= MOST_FILES:
            raise ValueError(f"give 1 to {MOST_FILES:,} files, or join them with gdalbuildvrt.")
        return files if files[1:] else files[0]
    name = given.removeprefix(ATLAS_PREFIX)
    if name not in ATLAS:
        raise ValueError(unknown_name("atlas layer", name, ATLAS))
    return ATLAS[name]


def _region(given: Any) -> str | Path | None:
    if str(given).lower() == "none":
        return None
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
            crs = pyproj.CRS(text)
        except pyproj.exceptions.CRSError as error:
            raise ValueError(f"{text!r} is no CRS. Give a code such as EPSG:32633.") from error
        if not (crs.is_geographic or crs.is_projected):
            raise ValueError(f"{text!r} is no CRS of a map. Give a code such as EPSG:32633.")
    return text


def _crs_or_utm(text: str) -> str:
    return UTM if text.lower() == UTM else _known_crs(text)


Crs = Annotated[str, AfterValidator(_known_crs)]


class RasterLayer(Settings):
    # The plan keys a raster by its content or its download, never by where it lies.
    raster: Annotated[
        AtlasLayer | Download | Path | tuple[Path, ...],
        PlainValidator(_raster),
        Field(exclude=True),
    ]
    resampling: Literal["nearest", "bilinear", "average"] | None = None
    classes: dict[Annotated[int, Field(ge=-LARGEST_CODE, le=LARGEST_CODE)], str] = {}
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
    categorical: bool = False  # with the codes that the tiles hold, if `classes` lists none
    # For a raster with a band a date: each tile takes `steps` of them, from its own date on.
    timeline: Timeline | None = None
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _names_its_steps(cls, given: Any) -> Any:
        steps = str(given.get("steps")) if isinstance(given, Mapping) else ""
        if not steps.isdecimal() or int(steps) > MOST_STEPS:
            return given
        return {"bands": [f"step{number + 1}" for number in range(int(steps))], **given}

    @property
    def is_class_map(self) -> bool:
        return self.categorical or bool(self.classes)

    @model_validator(mode="after")
    def _bands_are_distinct(self) -> Self:
        if self.categorical and self.resampling not in (None, "nearest"):
            raise FieldError("resampling", "class codes cannot be blended. Use nearest.")
        if bool(self.timeline) != bool(self.steps):
            raise FieldError(
                "steps" if self.timeline else "timeline", "give both timeline and steps."
            )
        if self.steps and (self.is_class_map or len(self.bands) != self.steps):
            raise FieldError(
                "steps", "a series is continuous, and `bands` names each step or none."
            )
        if self.is_class_map and self.bands:
            raise FieldError("bands", "a class map has no bands. Give either bands or classes.")
        if self.missing and not self.is_class_map:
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
    crs: Annotated[str, AfterValidator(_crs_or_utm)] = WGS84
    bounds: Bounds | None = None  # tiles round points do without
    resolution: PositiveFloat
    tile_size: Annotated[int, Field(ge=1, le=LARGEST_TILE)]
    centre_latitudes: tuple[float, float] = (-90, 90)

    @model_validator(mode="after")
    def _is_on_the_earth(self) -> Self:
        if self.crs == UTM and self.bounds:
            raise FieldError("bounds", f"with {UTM}, every zone has its own. Remove them.")
        side = self.resolution * self.tile_size
        if self.crs == UTM and side > LARGEST_UTM_TILE_METRES:
            raise FieldError(
                "resolution",
                f"a tile would be {side / 1000:,g} km wide, and the limit in a UTM zone is "
                f"{LARGEST_UTM_TILE_METRES // 1000:,} km. Use smaller or fewer pixels.",
            )
        if self.crs == WGS84 and side > 180 and not self.bounds:
            raise FieldError("resolution", f"it is in degrees. For metres, set crs: {UTM}.")
        return self

    def require_whole_tiles(self) -> None:
        """For a task whose label is a raster, and whose tiles fill the bounds."""
        if not self.bounds:
            raise FieldError("bounds", "is required where labels come from a raster. Add it.")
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
    training: TrainingChanges = {}

    @property
    def credit(self) -> str:
        return self.label.credit

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in sorted(self.label.classes.items())))

    @model_validator(mode="after")
    def _label_suits_the_kind(self) -> Self:
        if self.kind == "single_label":
            raise FieldError("kind", "single labels come from `points`, with classes: true.")
        if isinstance(self.label.raster, tuple):
            raise FieldError("label.raster", "give one file. gdalbuildvrt joins several.")
        if self.kind.endswith("regression") == bool(self.label.classes):
            raise FieldError(
                "label.classes",
                "multilabel and segmentation tasks need classes; no others take them.",
            )
        if len(self.label.classes) == 1:
            raise FieldError("label.classes", f"a {self.kind} task needs at least two classes.")
        if self.kind == "segmentation" and len(self.class_names) == 1:
            raise FieldError("label.classes", "codes with one name are one class. Give two names.")
        if self.label.summary == "density" and self.kind != "tile_regression":
            raise FieldError("label.summary", "density needs a tile_regression task.")
        if self.label.summary == "density" and self.label.resampling:
            raise FieldError("label.resampling", "counts are summed. Remove this setting.")
        if self.label.log and self.label.classes:
            raise FieldError("label.log", "classes have no logarithm. Remove this setting.")
        return self


Region = Annotated[str | Path | None, PlainValidator(_region), Field(exclude=True)]
REGIONS = ("hold_out", "tune_on", "leave_out")


class SplitSettings(Settings):
    prescribed: bool = False
    hold_out: Region = "Africa"
    tune_on: Region = None
    leave_out: Region = None
    train_percent: Annotated[int, Field(ge=1, le=98)] = 70
    val_percent: Annotated[int, Field(ge=1, le=98)] = 15
    seed: Annotated[int, Field(ge=0)] = 42
    folds: Annotated[int, Field(ge=0, le=20)] | None = None  # None: by the kind of task
    block_km: Annotated[float, Field(ge=1e-3, le=20_000)] | None = None

    @property
    def regions(self) -> dict[str, str | Path]:
        return {name: region for name in REGIONS if (region := getattr(self, name))}

    def for_own_points(self) -> Self:
        """The user's plots seldom span continents, so none is held out unless the study says so."""
        folds = DEFAULT_FOLDS if self.folds is None else self.folds
        region = self.hold_out if "hold_out" in self.model_fields_set else None
        return self.model_copy(update={"folds": folds, "hold_out": region})

    @model_validator(mode="after")
    def _leaves_a_test_split(self) -> Self:
        if self.train_percent + self.val_percent >= 100:
            raise ValueError("train_percent and val_percent must add up to less than 100.")
        if len(set(self.regions.values())) < len(self.regions):
            raise ValueError(f"{', '.join(self.regions)} must each name another region.")
        if self.folds == 1:
            raise FieldError("folds", "give at least 2, or 0 for a random test in their place.")
        for name, field in type(self).model_fields.items():
            if self.prescribed and name != "prescribed" and getattr(self, name) != field.default:
                raise FieldError(name, "the source's own splits are in use. Set prescribed: false.")
        return self
