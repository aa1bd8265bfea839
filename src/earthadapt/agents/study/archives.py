"""Settings of archives, and of their altered and placebo views."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.labels.settings import Conditions
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import (
    Caption,
    ExistingFile,
    Name,
    Names,
    OptionalFile,
    Settings,
    as_list,
)
from earthadapt.sources.rasters.settings import Timeline, matching_files
from earthadapt.tiles.shift_settings import Period

DATE_IN_A_NAME = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?!\d)")


def _dated_files(given: Any) -> dict[date, Path]:
    found: dict[date, Path] = {}
    for file in matching_files(Path(str(given))):
        try:
            day = date(*map(int, DATE_IN_A_NAME.findall(file.as_posix())[-1]))
        except (IndexError, ValueError) as error:
            raise ValueError(f"the path {file} holds no date such as 2021-06-30.") from error
        if found.setdefault(day, file) != file:
            raise ValueError(f"{found[day]} and {file} have one date. Give a series for each band.")
    return found


class Series(Settings):
    """One sensor's bands: from a raster with a layer a date, a file a date, or a table."""

    sensor: Name
    bands: Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(as_list)]
    scale: float = 1
    offset: float = 0
    raster: OptionalFile = None
    timeline: Timeline | None = None
    files: Annotated[dict[date, Path] | None, PlainValidator(_dated_files), Field(exclude=True)] = (
        None
    )
    table: OptionalFile = None
    date_column: str = "date"
    ordinal_dates: bool = False
    where: Conditions = ()

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(map(bool, (self.raster, self.files, self.table))) != 1:
            raise ValueError("give one of raster, files and table.")
        if bool(self.raster) != bool(self.timeline):
            raise FieldError("timeline", "it goes with `raster`, whose layers it dates.")
        if self.raster and len(self.bands) > 1:
            raise FieldError("bands", "the raster's layers are dates. Give a series for each band.")
        if self.where and not self.table:
            raise FieldError("where", "it selects the rows of a table. Remove this setting.")
        return self


class LabelMap(Settings):
    raster: Annotated[ExistingFile, Field(exclude=True)]
    classes: Annotated[dict[int, str], Field(min_length=1)]


class ArchiveSettings(Settings):
    readme: str = ""  # agents read this
    series: tuple[Series, ...] = ()
    labels: LabelMap | None = None
    made_up: bool = False
    credit: Caption = ""

    @model_validator(mode="after")
    def _has_rasters(self) -> Self:
        if self.made_up == bool(self.series):
            raise FieldError("series", "list at least one, or else set made_up: true.")
        return self


class ViewSettings(Settings):
    """A `sensor` that is rescaled or removed, or else a placebo."""

    of: Annotated[str, Field(exclude=True)]
    questions: Annotated[Names | None, Field(exclude=True)] = None
    # Which way it pushes a trend: for the report only.
    pushes: Annotated[int, Field(ge=-1, le=1, exclude=True)] = 0
    sensor: str | None = None
    dates: Period | None = None
    rescale: dict[str, float] = {}
    remove: bool = False
    placebo: Annotated[float, Field(gt=0, lt=1)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if sum(map(bool, (self.rescale, self.remove, self.placebo))) != 1:
            raise ValueError("give one of rescale, remove and placebo.")
        if not (self.placebo or self.sensor):
            raise FieldError("sensor", "is required. Name the sensor to alter.")
        return self


def archive_artifact(name: str, settings: ArchiveSettings) -> Artifact:
    inputs = {"labels": settings.labels.raster} if settings.labels else {}
    for number, series in enumerate(settings.series):
        inputs |= {f"{number} {day}": file for day, file in (series.files or {}).items()}
        inputs |= {str(number): file for file in (series.raster, series.table) if file}
    function = "earthadapt.agents.archives.building:make_archive"
    return Artifact(stages.ARCHIVE, name, function, {"settings": settings}, inputs)


def view_artifact(name: str, view: ViewSettings, archive: Artifact) -> Artifact:
    function = "earthadapt.agents.archives.altering:make_view"
    return Artifact(stages.ARCHIVE, name, function, {"view": view}, {"of": archive})
