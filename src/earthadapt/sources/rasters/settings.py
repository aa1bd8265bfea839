"""Settings of the source `rasters`, and of tasks whose label is a raster."""

import re
from collections.abc import Mapping
from datetime import date
from itertools import pairwise
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from earthadapt.runtime.errors import FieldError, unknown_name_message
from earthadapt.runtime.formats import is_output
from earthadapt.runtime.settings import (
    Caption,
    Name,
    Names,
    Settings,
    Sha256,
    Share,
    existing_file,
    is_data,
)
from earthadapt.runtime.text import read_text
from earthadapt.sources.interface import SourceSettings, TaskSettings, refuse_reserved_names
from earthadapt.sources.rasters import sentinel2
from earthadapt.sources.rasters.atlas_catalogue import ATLAS, AtlasLayer
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import LOCATION, TileGrid
from earthadapt.tiles.task_kinds import TASK_KINDS, TaskKindName

ATLAS_PREFIX = "atlas:"
MAX_CLASS_CODE = 2**53
MAX_FILES = 10_000
MAX_STEPS = 1000
MAX_TIMELINE_BYTES = 1_000_000
LOCATION_MODALITY = StoredModality(
    LOCATION,
    channels=4,
    per_pixel=False,
    bands=("cos_lon", "sin_lon", "cos_lat", "sin_lat"),
    encodes=LOCATION,
)


def _read_timeline(entry: Any) -> tuple[date, ...]:
    """Read dates from a list, or from a file with one a line."""
    if isinstance(entry, Path):
        if existing_file(entry).stat().st_size > MAX_TIMELINE_BYTES:
            raise ValueError(f"{entry} has over {MAX_TIMELINE_BYTES:,} bytes, which is the limit.")
        entry = read_text(entry).split()
    dates = []
    for text in map(str, entry if isinstance(entry, list | tuple) else [entry]):
        try:
            dates.append(date.fromisoformat(text.strip("\"',")))
        except ValueError as error:
            raise ValueError(f"{text[:40]!r} is not a day such as 2021-06-30.") from error
    if len(dates) < 2 or any(earlier >= later for earlier, later in pairwise(dates)):
        raise ValueError("give two days or more, each after the one before.")
    return tuple(dates)


Timeline = Annotated[tuple[date, ...], PlainValidator(_read_timeline)]
Numbers = Annotated[
    tuple[int | float, ...],
    BeforeValidator(lambda entry: [entry] if isinstance(entry, int | float | str) else entry),
]


class Download(Settings):
    """A raster that is fetched by a job of its own."""

    url: Annotated[str, Field(pattern="^https?://")]
    """The file's address, over HTTP or HTTPS."""
    sha256: Sha256
    """The SHA-256 that the file must have, as 64 hex digits in lower case."""


def matching_files(pattern: Path) -> list[Path]:
    """Return the files that match * and ?, in the order of their names, with B2 before B10.

    earthadapt's outputs are skipped, since a map often lies beside the layers it was made from.
    """
    wildcards = [index for index, part in enumerate(pattern.parts) if "*" in part or "?" in part]
    if not wildcards or pattern.exists():
        return _files_of(pattern)
    rest = Path(*pattern.parts[wildcards[0] :]).as_posix().replace("[", "[[]")
    folder = Path(*pattern.parts[: wildcards[0]])
    paths = [path for path in folder.glob(rest) if is_data(path) or sentinel2.is_product(path)]
    if not paths:
        raise ValueError(f"no file matches {pattern}. Paths are relative to the study file.")
    if not (paths := [path for path in paths if not is_output(path)]):
        raise ValueError(f"{pattern} matches only earthadapt's outputs. List each file by name.")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
    return [file for path in paths for file in _files_of(path)]


def _files_of(path: Path) -> list[Path]:
    return sentinel2.band_files(path) if sentinel2.is_product(path) else [existing_file(path)]


def _read_raster_entry(entry: Any) -> AtlasLayer | Download | Path | tuple[Path, ...]:
    """Return what a `raster` setting names: a download, an atlas layer, or one or more files."""
    if isinstance(entry, Mapping):
        return Download.model_validate(entry)
    if not str(entry).startswith(ATLAS_PREFIX):
        patterns = entry if isinstance(entry, list | tuple) else [entry]
        files = tuple(file for pattern in patterns for file in matching_files(Path(str(pattern))))
        if not 0 < len(files) <= MAX_FILES:
            raise ValueError(f"give 1 to {MAX_FILES:,} files, or join them with gdalbuildvrt.")
        return files if len(files) > 1 else files[0]
    name = entry.removeprefix(ATLAS_PREFIX)
    if name not in ATLAS:
        raise ValueError(unknown_name_message("atlas layer", name, ATLAS))
    return ATLAS[name]


class RasterLayer(Settings):
    """Modalities and labels from rasters share these keys."""

    # The plan keys a raster by its content or its download, never by where it lies.
    raster: Annotated[
        AtlasLayer | Download | Path | tuple[Path, ...],
        PlainValidator(_read_raster_entry),
        Field(exclude=True),
    ]
    """A georeferenced file that GDAL reads, a NetCDF file or a Zarr folder, in any CRS, also in a
    `.zip` or `.gz`; a Sentinel-2 product's `.SAFE` folder or `MTD` file; a download;
    or `atlas:NAME` for a layer of the atlas. A modality may also list
    up to 10,000 files, with `*` and `?`, which pass over earthadapt's own outputs. Those that cover
    the same ground are bands, and the others form a mosaic."""
    resampling: Literal["nearest", "bilinear", "average"] | None = None
    """How it is resampled to the tiles' pixels; by default `bilinear`. Classes always use
    `nearest`."""
    classes: dict[Annotated[int, Field(ge=-MAX_CLASS_CODE, le=MAX_CLASS_CODE)], str] = {}
    """The name of each code. This makes a modality categorical, and a code that is neither here nor
    under `missing` is then an error. The label of a `multilabel` or `segmentation` task needs two
    or more. In a segmentation, codes with one name are one class, and any other code is ignored."""
    units: str = ""
    """The units of the values. They are kept in the store, and shown in the report."""
    credit: Caption = ""
    """Whom to credit for the layer in the report."""
    # The rest is in a key only if it is set.
    variable: Annotated[str, Field(exclude_if=not_)] = ""
    """Of a file or archive with several rasters, the one to read. By default it is the one that is
    named like the layer."""
    missing: Annotated[Numbers, Field(exclude_if=not_)] = ()
    """Stored numbers that mean no data, besides those that the file marks and the usual fill
    values. The commands take them as `--no-data NAME=VALUE`."""
    valid: Annotated[Numbers, Field(exclude_if=not_)] = ()
    """Stored numbers that are real, although they look like fill values, such as -9999. The
    commands take them as `--valid-data NAME=VALUE`."""
    scale: Annotated[float, Field(exclude_if=lambda scale: scale == 1)] = 1
    """A value is the file's times `scale`, plus `offset`. It may not be 0, and classes take
    none."""
    offset: Annotated[float, Field(exclude_if=not_)] = 0
    """It is added after `scale`. Without it, the bands of a Sentinel-2 product get the product's
    own. Taken out of their `.SAFE` folder, those of processing baseline 04.00 on need -1000."""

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
    def _check_resampling_and_scale(self) -> Self:
        if self.is_class_map and self.resampling not in (None, "nearest"):
            raise FieldError("resampling", "class codes cannot be blended. Use nearest.")
        if self.is_class_map and (self.scale != 1 or self.offset):
            raise FieldError("scale", "class codes take no scale or offset. Remove them.")
        if not self.scale:
            raise FieldError("scale", "0 would make all values equal. Give another.")
        return self


class ModalityLayer(RasterLayer):
    """A modality from rasters."""

    bands: tuple[str, ...] = ()
    """A name for every band. They are needed when there are several. A class map takes none."""
    per_pixel: bool = True
    """`false` gives one value a tile: the mean, or the commonest class."""
    missing: Numbers = ()
    categorical: Annotated[bool | None, PlainSerializer(bool, return_type=bool)] = None
    """Take the classes from the codes on the tiles, if `classes` lists none. There may be up to
    1,000, of any integers within ±2^53. By default, a raster holds classes if it has a colour table
    and up to 64 values."""
    angles: Annotated[Names | None, Field(exclude_if=lambda angles: angles is None)] = None
    """The bands that hold directions, in degrees or radians. A layer of one band gives its own
    name. Each becomes the two bands `<name>_sin` and `<name>_cos`. By default, they are those with
    a name such as `aspect`, and a range that fits."""
    timeline: Timeline | None = None
    """For a raster with a band for each date: those dates in order, as a list or a file with one a
    line. It goes with `steps`. `earthadapt predict` then takes `--date`."""
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] | None = None
    """How many of the timeline's bands a tile takes, from its point's `date` on. They are called
    `step1`, `step2` and so on, unless `bands` names them. Steps outside the timeline have no
    data."""

    @model_validator(mode="before")
    @classmethod
    def _name_steps(cls, entry: Any) -> Any:
        steps = str(entry.get("steps")) if isinstance(entry, Mapping) else ""
        if not steps.isdecimal() or int(steps) > MAX_STEPS:
            return entry
        return {"bands": [f"step{number + 1}" for number in range(int(steps))], **entry}

    @property
    def is_class_map(self) -> bool:
        return bool(self.categorical or self.classes)

    @property
    def may_hold_classes(self) -> bool:
        """Whether the file decides if it holds classes, because no setting implies numbers."""
        is_numeric = self.bands or self.angles or self.units or self.offset or self.scale != 1
        return self.categorical is None and not is_numeric and self.resampling in (None, "nearest")

    @model_validator(mode="after")
    def _check_bands(self) -> Self:
        if bool(self.timeline) != bool(self.steps):
            absent = "steps" if self.timeline else "timeline"
            raise FieldError(absent, "give both timeline and steps.")
        if self.steps and (self.is_class_map or len(self.bands) != self.steps):
            message = "a series is continuous, and `bands` names each step or none."
            raise FieldError("steps", message)
        if self.is_class_map and self.bands:
            raise FieldError("bands", "a class map has no bands. Give either bands or classes.")
        if len(set(self.bands)) < len(self.bands):
            raise FieldError("bands", "a band is named twice. Give each its own name.")
        return self


class ClassSelection(Settings):
    """The pixels of some classes of a class map."""

    modality: str
    """A per-pixel modality that lists its `classes`."""
    classes: Annotated[tuple[int, ...], Field(min_length=1)]
    """The codes of the classes."""


class TileFilter(ClassSelection):
    """A rule on the share of a tile that some classes cover."""

    at_least: Share = 0
    """Keep a tile only if they cover at least this share of it."""
    below: Annotated[float, Field(gt=0, le=1)] | None = None
    """Keep a tile only if they cover less than this share of it."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.below and self.below <= self.at_least:
            raise FieldError("below", f"must be more than at_least ({self.at_least}).")
        return self


class Label(RasterLayer):
    """A task's label from one raster."""

    within: ClassSelection | None = None
    """Only these pixels count. For a density they give the area, and all counts are kept."""
    summary: Literal["mean", "density"] = "mean"
    """How a `tile_regression` label is made from the pixels. With `density`, the raster holds
    counts, and the label is their sum over the area in km²."""
    log: bool = False
    """Model and score log10(1 + label)."""
    min_cover: Share = 0.01
    """In a `multilabel` task, the share of a tile that a class must cover to be present."""


class RasterSettings(SourceSettings):
    """Tiles from your own rasters or the atlas, on a grid or around points."""

    kind: Literal["rasters"] = "rasters"
    """The kind of source. It may be left out."""
    grid: TileGrid
    """The tiles' CRS, pixels and size."""
    modalities: Annotated[dict[Name, ModalityLayer], Field(min_length=1)]
    """The layers, by name. The tile store keeps the names `tile`, `x`, `y`, `lon`, `lat`, `date`,
    `label`, `crs`, `transform`, `affine`, `location` and `*_band` for itself, and around points
    `id` too."""
    location: bool = True
    """Add the modality `location`: the cosine and sine of longitude and latitude."""
    keep: tuple[TileFilter, ...] = ()
    """Rules that a tile of the grid must all meet. They do not apply to tiles around points."""
    expected_share: Annotated[Share, Field(exclude=True)] = 1
    """About what share of the grid's tiles is kept. Only `earthadapt rehearse` uses it, before the
    tiles exist."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        refuse_reserved_names("modalities", self.modalities)
        for index, rule in enumerate(self.keep):
            self.check_selection(rule, f"keep.{index}")
        return self

    @property
    def tile_size(self) -> int:
        return self.grid.tile_size

    def check_selection(self, selection: ClassSelection, field: str) -> None:
        """Raise a FieldError at `field` unless the selection names a class map and its codes."""
        maps = {n: m for n, m in self.modalities.items() if m.classes and m.per_pixel}
        if selection.modality not in maps:
            message = unknown_name_message("per-pixel class map", selection.modality, maps)
            raise FieldError(f"{field}.modality", message)
        codes = maps[selection.modality].classes
        if unknown := sorted(set(selection.classes) - set(codes)):
            message = unknown_name_message("class", unknown[0], map(str, codes))
            raise FieldError(f"{field}.classes", message)


class RasterTask(TaskSettings):
    """A task on a grid of tiles, on a source of kind `rasters`."""

    kind: TaskKindName
    """What the label is: the raster's pixels (`pixel_regression`), their mean or density
    (`tile_regression`), the classes that are present in the tile (`multilabel`), or each pixel's
    class (`segmentation`). The main metric is R² for a regression, mAP for `multilabel` and mIoU
    for `segmentation`."""
    label: Label
    """The raster of labels."""

    @property
    def credit(self) -> str:
        return self.label.credit

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in sorted(self.label.classes.items())))

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        kind = TASK_KINDS[self.kind]
        if kind.has_one_class and not kind.per_pixel:
            raise FieldError("kind", "single labels come from `points`, with classes: true.")
        if isinstance(self.label.raster, tuple):
            raise FieldError("label.raster", "give one file. gdalbuildvrt joins several.")
        if kind.is_regression == bool(self.label.classes):
            message = "multilabel and segmentation tasks need classes; no others take them."
            raise FieldError("label.classes", message)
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
