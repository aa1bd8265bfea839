"""Settings of the source `rasters`, and of tasks whose label is a raster."""

import re
from collections.abc import Mapping
from datetime import date
from itertools import pairwise
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.runtime.settings import (
    Caption,
    Name,
    Settings,
    Sha256,
    Share,
    existing_file,
    is_data,
)
from earthadapt.runtime.text import read_text
from earthadapt.sources.interface import SourceSettings, TaskSettings
from earthadapt.sources.rasters.atlas_catalogue import ATLAS, AtlasLayer
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import LOCATION, RESERVED_NAMES, TileGrid
from earthadapt.tiles.task_kinds import TASK_KINDS, TaskKindName

ATLAS_PREFIX = "atlas:"
LARGEST_CODE = 2**53
MOST_FILES = 10_000
MOST_STEPS = 1000
LARGEST_FILE_BYTES = 1_000_000
LOCATION_MODALITY = StoredModality(
    LOCATION,
    channels=4,
    per_pixel=False,
    bands=("cos_lon", "sin_lon", "cos_lat", "sin_lat"),
    encodes=LOCATION,
)


def _timeline(given: Any) -> tuple[date, ...]:
    """Read dates from a list, or from a file with one a line."""
    if isinstance(given, Path):
        if existing_file(given).stat().st_size > LARGEST_FILE_BYTES:
            raise ValueError(f"{given} has over {LARGEST_FILE_BYTES:,} bytes, which is the limit.")
        given = read_text(given).split()
    dates = []
    for text in map(str, given if isinstance(given, list | tuple) else [given]):
        try:
            dates.append(date.fromisoformat(text.strip("\"',")))
        except ValueError as error:
            raise ValueError(f"{text[:40]!r} is not a day such as 2021-06-30.") from error
    if len(dates) < 2 or any(earlier >= later for earlier, later in pairwise(dates)):
        raise ValueError("give two days or more, each after the one before.")
    return tuple(dates)


Timeline = Annotated[tuple[date, ...], PlainValidator(_timeline)]


Numbers = Annotated[
    tuple[int | float, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, int | float | str) else given),
]


class Download(Settings):
    url: Annotated[str, Field(pattern="^https?://")]
    sha256: Sha256


def matching_files(pattern: Path) -> list[Path]:
    """Return the files that match * and ?, in the order of their names, with B2 before B10."""
    wild = [place for place, part in enumerate(pattern.parts) if "*" in part or "?" in part]
    if not wild or pattern.exists():
        return [existing_file(pattern)]
    rest = Path(*pattern.parts[wild[0] :]).as_posix().replace("[", "[[]")
    found = [path for path in Path(*pattern.parts[: wild[0]]).glob(rest) if is_data(path)]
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
        return files if len(files) > 1 else files[0]
    name = given.removeprefix(ATLAS_PREFIX)
    if name not in ATLAS:
        raise ValueError(unknown_name("atlas layer", name, ATLAS))
    return ATLAS[name]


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
    # The rest is in a key only if it is set.
    variable: Annotated[str, Field(exclude_if=not_)] = ""
    missing: Annotated[Numbers, Field(exclude_if=not_)] = ()
    scale: Annotated[float, Field(exclude_if=lambda scale: scale == 1)] = 1
    offset: Annotated[float, Field(exclude_if=not_)] = 0

    @property
    def is_class_map(self) -> bool:
        return bool(self.classes)

    @property
    def local_files(self) -> tuple[Path, ...]:
        """The user's own files. A download or an atlas layer has none."""
        if isinstance(self.raster, Path):
            return (self.raster,)
        return self.raster if isinstance(self.raster, tuple) else ()

    @model_validator(mode="after")
    def _classes_are_not_blended(self) -> Self:
        if self.is_class_map and self.resampling not in (None, "nearest"):
            raise FieldError("resampling", "class codes cannot be blended. Use nearest.")
        if self.is_class_map and (self.scale != 1 or self.offset):
            raise FieldError("scale", "class codes take no scale or offset. Remove them.")
        if not self.scale:
            raise FieldError("scale", "0 would make all values equal. Give another.")
        return self


class ModalityLayer(RasterLayer):
    bands: tuple[str, ...] = ()
    per_pixel: bool = True
    missing: Numbers = ()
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


class RasterSettings(SourceSettings):
    kind: Literal["rasters"] = "rasters"
    grid: TileGrid
    modalities: Annotated[dict[Name, ModalityLayer], Field(min_length=1)]
    location: bool = True
    keep: tuple[TileFilter, ...] = ()
    expected_share: Annotated[Share, Field(exclude=True)] = 1  # of the grid, that `keep` leaves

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
        if unknown := sorted(set(selection.classes) - set(codes)):
            code = unknown[0]
            raise FieldError(f"{field}.classes", unknown_name("class", code, map(str, codes)))


class RasterTask(TaskSettings):
    kind: TaskKindName
    label: Label

    @property
    def credit(self) -> str:
        return self.label.credit

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in sorted(self.label.classes.items())))

    @model_validator(mode="after")
    def _label_suits_the_kind(self) -> Self:
        kind = TASK_KINDS[self.kind]
        if kind.has_one_class and not kind.per_pixel:
            raise FieldError("kind", "single labels come from `points`, with classes: true.")
        if isinstance(self.label.raster, tuple):
            raise FieldError("label.raster", "give one file. gdalbuildvrt joins several.")
        if kind.is_regression == bool(self.label.classes):
            raise FieldError(
                "label.classes",
                "multilabel and segmentation tasks need classes; no others take them.",
            )
        if len(self.label.classes) == 1:
            raise FieldError("label.classes", f"a {self.kind} task needs at least two classes.")
        if kind.is_class_map and len(self.class_names) == 1:
            raise FieldError("label.classes", "codes with one name are one class. Give two names.")
        if self.label.summary == "density" and (kind.per_pixel or not kind.is_regression):
            raise FieldError("label.summary", "density needs a tile_regression task.")
        if self.label.summary == "density" and self.label.resampling:
            raise FieldError("label.resampling", "counts are summed. Remove this setting.")
        if self.label.log and self.label.classes:
            raise FieldError("label.log", "classes have no logarithm. Remove this setting.")
        return self
