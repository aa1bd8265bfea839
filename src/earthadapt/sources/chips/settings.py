"""Settings of the source `chips`, and of its tasks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, PositiveFloat, model_validator

from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Caption, Name, Names, Settings, as_mapping, existing_file
from earthadapt.sources.interface import (
    FixedModality,
    SourceSettings,
    TaskSettings,
    refuse_reserved_names,
)
from earthadapt.sources.rasters.settings import ModalityLayer
from earthadapt.sources.table.settings import ColumnGroup
from earthadapt.tiles.settings import MAX_TILE_SIZE
from earthadapt.tiles.task_kinds import TaskKindName

IMAGE = "image"
CHIP, CLASS, SPLIT = "chip", "class", "split"  # the columns of a folder that is read as a table
IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".npy")
UNREAD_SUFFIXES = (".bmp", ".gif", ".jp2", ".webp")  # such a chip is refused, and not overlooked
ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
FileOrFolder = Annotated[Path, AfterValidator(lambda p: p if p.is_dir() else existing_file(p))]


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + UNREAD_SUFFIXES)


def _read_modality_entry(entry: Any) -> Settings:
    return (ModalityLayer if "raster" in as_mapping(entry) else ColumnGroup).model_validate(entry)


class ChipSettings(SourceSettings):
    """Image files as tiles: GeoTIFF, PNG, JPEG or NumPy. They are the modality `image`."""

    kind: Literal["chips"]
    """The kind of source."""
    tile_size: Annotated[int, Field(ge=1, le=MAX_TILE_SIZE)]
    """The side of every chip, in pixels. Chips are never resized."""
    bands: Annotated[Names, Field(min_length=1)]
    """A name for each band of the chips, in the files' order."""
    resolution: PositiveFloat | None = None
    """The side of a pixel in metres, for chips that have a position and are no GeoTIFFs. They are
    then north-up squares around it. Without it they count as points, and take no raster layers."""
    units: str = ""
    """The units of the pixels, for the report."""
    credit: Caption = ""
    """Whom to credit for the chips in the report."""
    modalities: dict[
        Name, Annotated[ColumnGroup | ModalityLayer, PlainValidator(_read_modality_entry)]
    ] = {}
    """Further modalities, by name: columns of the index, or raster layers, which are resampled to
    each chip's pixels."""

    @property
    def image(self) -> FixedModality:
        return FixedModality(bands=self.bands, units=self.units, credit=self.credit)

    @property
    def column_groups(self) -> dict[str, ColumnGroup]:
        return {name: m for name, m in self.modalities.items() if isinstance(m, ColumnGroup)}

    @property
    def layers(self) -> dict[str, ModalityLayer]:
        return {name: m for name, m in self.modalities.items() if isinstance(m, ModalityLayer)}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        refuse_reserved_names("modalities", self.modalities, POINT_ID, IMAGE, CHIP, SPLIT, "budget")
        if len(set(self.bands)) < len(self.bands):
            raise FieldError("bands", "a band is named twice. Give each its own name.")
        return self


class ChipPoints(TablePoints):
    """Your own chips and their labels. An index is read as any table of points is, but its rows are
    never merged."""

    file: Annotated[FileOrFolder, Field(exclude=True)]
    """An index with a row for each chip; or a folder, zip or tar archive with a folder for each
    class, which is read as a table of the columns `chip`, `class` and `split`."""
    chips: str | None = None
    """The index's column that names the chips' files."""
    folder: Annotated[FileOrFolder | None, Field(exclude=True)] = None
    """The folder or archive that holds those files. By default it is the one with the index."""
    masks: bool = False
    """`value` names a file for each chip, with a label for every pixel. With `classes`, the codes
    in those files are the classes."""
    split: str | None = None
    """A column that puts each chip in `train`, `val` or `test`, in place of the study's `splits`.
    Without `test`, `val` is tested on. Where that leaves no `val`, it is 15% of `train`."""

    @property
    def task_kind(self) -> TaskKindName:
        if self.masks:
            return "segmentation" if self.classes else "pixel_regression"
        return super().task_kind

    @model_validator(mode="after")
    def _check_chips(self) -> Self:
        unfit = {
            "merge": self.merge != "keep",
            "depth": self.depth,
            "pixels": self.pixels,
            "log": self.masks and self.log,
            "censored": self.masks and self.censored,
            "regions": self.split and self.regions,
            "folder": self.folder and not self.chips,
        }
        if keys := [name for name, is_set in unfit.items() if is_set]:
            raise FieldError(keys[0], "it does not apply to these chips. Leave it out.")
        return self


class PublishedChips(Settings):
    """Every third chip of EuroSAT, with its class of land use and its position. Its columns are
    `elevation`, `slope`, `humidity`, `soil_moisture`, `temperature`, `ndvi`, `log_night_lights` and
    `log_population`."""

    kind: Literal["eurosat"]
    """The published set."""
    folder: Annotated[Path | None, Field(exclude=True)] = None
    """Your own copy in place of the download: the three index files, beside a zip archive of the
    chips or their folders."""
    task_kind: ClassVar[TaskKindName] = "single_label"
    credit: ClassVar[str] = (
        "EuroSAT by Helber et al. (2019), MIT licence, from a copy by TheAamirNasir; positions and "
        "Earth Engine variables from pappoja/eurosat. The terms of both repositories are "
        "unconfirmed"
    )


def _read_chips_entry(entry: Any) -> Settings:
    is_published = isinstance(entry, Mapping) and entry.get("kind", "table") != "table"
    return (PublishedChips if is_published else ChipPoints).model_validate(entry)


class ChipTask(TaskSettings):
    """A task on a source of kind `chips`."""

    points: Annotated[ChipPoints | PublishedChips, PlainValidator(_read_chips_entry)]
    """The chips and their labels."""

    @property
    def kind(self) -> str:
        return self.points.task_kind

    @property
    def credit(self) -> str:
        return self.points.credit
