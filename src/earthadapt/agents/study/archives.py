"""The settings and recipes of archives, and of their altered and placebo views."""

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

DATE_IN_PATH = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?!\d)")


def _dated_files(pattern: Any) -> dict[date, Path]:
    """Return the files that match a pattern, by the last date in each one's path."""
    by_date: dict[date, Path] = {}
    for file in matching_files(Path(str(pattern))):
        try:
            day = date(*map(int, DATE_IN_PATH.findall(file.as_posix())[-1]))
        except (IndexError, ValueError) as error:
            raise ValueError(f"the path {file} holds no date such as 2021-06-30.") from error
        if (first := by_date.setdefault(day, file)) != file:
            raise ValueError(f"{first} and {file} have one date. Give a series for each band.")
    return by_date


class Series(Settings):
    """One sensor's bands. Give one of `raster`, `files` and `table`."""

    sensor: Name
    """The sensor's name."""
    bands: Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(as_list)]
    """The names of its bands."""
    scale: float = 1
    """A value is the file's times `scale`, plus `offset`."""
    offset: float = 0
    """It is added after `scale`."""
    raster: OptionalFile = None
    """A raster of one band, with a layer for each date. It needs a `timeline`."""
    timeline: Timeline | None = None
    """The dates of the layers of `raster`, as a list or a file with one a line."""
    files: Annotated[dict[date, Path] | None, PlainValidator(_dated_files), Field(exclude=True)] = (
        None
    )
    """A pattern with `*`. Each file has all the `bands`, and a date such as `20210630` or
    `2021-06-30` in its path."""
    table: OptionalFile = None
    """The values of one pixel: a CSV file or workbook with a column for each band. Rows of one day
    are averaged."""
    date_column: str = "date"
    """The table's column of dates."""
    ordinal_dates: bool = False
    """The table's dates count days from year 1."""
    where: Conditions = ()
    """Conditions that a row of the table must all meet, as for a task's `points`."""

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
    """A class map of an archive's site, which holds for every date."""

    raster: Annotated[ExistingFile, Field(exclude=True)]
    """The raster of class codes."""
    classes: Annotated[dict[int, str], Field(min_length=1)]
    """The name of each code."""


class ArchiveSettings(Settings):
    """A site's rasters, indexed by sensor, date and band. An archive may have 100,000 rasters, and
    an input file 250,000,000 values."""

    readme: str = ""
    """Text about the archive, which agents read."""
    series: tuple[Series, ...] = ()
    """The sensors' data."""
    labels: LabelMap | None = None
    """A class map, for EO-Gym's detection. EarthRecord's agents never see it."""
    made_up: bool = False
    """Take the example's made-up valley, in place of `series`."""
    credit: Caption = ""
    """Whom to credit for the data in the report."""

    @model_validator(mode="after")
    def _has_rasters(self) -> Self:
        if self.made_up == bool(self.series):
            raise FieldError("series", "list at least one, or else set made_up: true.")
        return self


class ViewSettings(Settings):
    """An archive with one change: `rescale` or `remove`, which make an altered view, or
    `placebo`."""

    of: Annotated[str, Field(exclude=True)]
    """The archive that it changes."""
    questions: Annotated[Names | None, Field(exclude=True)] = None
    """The ids of the questions to put to it; by default all that are about its archive."""
    pushes: Annotated[int, Field(ge=-1, le=1, exclude=True)] = 0
    """-1 or 1, if the change pushes a trend down or up. Only the report uses it."""
    sensor: str | None = None
    """The sensor whose scenes are changed. `rescale` and `remove` need it."""
    dates: Period | None = None
    """Change only the scenes of a year, or between a first and a last day or year."""
    rescale: dict[str, float] = {}
    """By band, a factor to multiply those scenes by."""
    remove: bool = False
    """Leave those scenes out."""
    placebo: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Leave out this share of the clear scenes at random, and at least one. A scene is clear if
    half of its pixels have values."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The seed of the placebo's draw."""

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
    function = "earthadapt.agents.archives.building:make_view"
    return Artifact(stages.ARCHIVE, name, function, {"view": view}, {"of": archive})
