"""The `shifts` section of a study, which adds sets of test tiles, and what jobs are told of it.

`map_classes` is here too, so that a study's checks can run it before any job.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from earthadapt.runtime.errors import FieldError, UserError, unknown_name_message
from earthadapt.runtime.settings import Caption, Names, Settings
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.settings import Region
from earthadapt.tiles.task_kinds import TASK_KINDS

ShiftKind = Literal["geographic", "temporal", "sensor", "scale", "source"]
SHIFT_KINDS = get_args(ShiftKind)
NONE = "none"  # in place of a band or a class
# By modality and trained band: the modality and band in its place, or None for no data.
StandIns = dict[str, dict[str, tuple[str, str] | None]]


def _parse_period(value: Any) -> Any:
    """Return the first and last day of a year, a day, or a pair of either."""
    ends = value if isinstance(value, list | tuple) else [value] * 2
    if len(ends) != 2:
        raise ValueError("give the first day and the last, as in [2021-01-01, 2021-06-30].")
    days = zip(map(str, ends), ("-01-01", "-12-31"), strict=True)
    try:
        first, last = (date.fromisoformat(end + day if len(end) == 4 else end) for end, day in days)
    except ValueError as error:
        raise ValueError("write each as a year, or as a day such as 2021-06-30.") from error
    if first > last:
        raise ValueError("give the earlier day first.")
    return first, last


Period = Annotated[tuple[date, date], BeforeValidator(_parse_period)]
Factor = Annotated[int, Field(ge=2)]


class Shift(Settings):
    """A further set of test tiles. It is a selection (`region`, `dates`), a view (`bands`,
    `rescale`, `coarsen`), another source (`test_on`, `split`, `classes`), or a combination of
    these."""

    kind: ShiftKind
    """It groups the results, and changes no tile."""
    description: Caption = ""
    """Text for the report."""
    tasks: Names = ()
    """The trained tasks that it applies to; by default all."""
    metric: str | None = None
    """The metric of `robustness.csv`; by default the task's main one. It may be any of the task's
    metrics but `rmse`."""
    region: Region = None
    """Select the tiles in a continent, some countries or a polygon file, as under `splits`. They
    are held out, so a new selection trains every model again."""
    dates: Period | None = None
    """Select the tiles of a year, or between a first and a last day or year, as in
    `[2011-09-01, 2013]`. Tiles have dates if they come from Earth Engine, the release,
    `bigearthnet`, `sen1floods11`, or points with a `date`."""
    bands: dict[str, dict[str, str]] = {}
    """By modality, a stand-in for each band to replace, as in
    `{s2: {B02: B05, B03: radar.VH, B04: none}}`. `none` means no data. With `test_on`, it matches
    the trained bands to the other source's."""
    rescale: bool = False
    """Bring each stand-in from its own mean and deviation to those of the trained band, both over
    the training tiles. With `test_on`, the stand-in's come from the tested tiles. It is required
    where the units differ."""
    coarsen: dict[str, Factor] = {}
    """By modality, a divisor of the tile size. Blocks of that many pixels a side are averaged, and
    resampled bilinearly to the tile's grid."""
    test_on: str | None = None
    """Another task, of the same kind and tile size, whose tiles are tested. It is not trained,
    unless a shift lists it under `tasks` or the study selects it."""
    split: str | None = None
    """With `test_on`: one of the splits that its source prescribes; by default all its tiles.
    `region` and `dates` narrow them further."""
    classes: dict[str, str] | None = None
    """With `test_on`: from its classes to the trained ones, or to `none`. Classes that match by
    name need no entry, and the rest are left out. Without this key, all must match by name."""

    @property
    def selects(self) -> bool:
        """Whether it chooses its tiles by region or by date."""
        return bool(self.region or self.dates)

    @property
    def alters(self) -> bool:
        """Whether its tiles are changed as they are read, or come from another store."""
        return bool(self.bands or self.coarsen or self.test_on)

    @model_validator(mode="before")
    @classmethod
    def _check_coarsen(cls, value: Any) -> Any:
        factor = value.get("coarsen", {}) if isinstance(value, Mapping) else {}
        if not isinstance(factor, Mapping):
            raise FieldError("coarsen", f"name the modality too, as in {{rgb: {factor}}}.")
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (self.selects or self.alters):
            raise ValueError("say what shifts: give region, dates, bands, coarsen or test_on.")
        for name in ("split", "classes"):
            if getattr(self, name) is not None and not self.test_on:
                raise FieldError(name, "this goes with `test_on`, which names the other task.")
        if self.rescale and not (self.bands or self.test_on):
            raise FieldError("rescale", "no band is replaced. Give bands or test_on.")
        if self.test_on in self.tasks:
            raise FieldError("test_on", "name another task than those that are trained.")
        return self


class Selection(NamedTuple):
    """What a job needs of a selection. A region's file is the job's input `region <shift>`."""

    continent: str | None
    dates: tuple[date, date] | None


class ShiftRecipe(NamedTuple):
    """What the job needs of a view or another source, whose store is the input `tiles <shift>`."""

    split: str | None
    selection: Selection
    stand_ins: StandIns
    coarsen: dict[str, int]
    rescale: bool
    classes: dict[str, str] | None


def map_classes(
    trained: Sequence[str],
    tested: Sequence[str],
    mapping: Mapping[str, str] | None,
    task_kind: str,
    shift: str,
) -> list[int]:
    """Return, for each tested class, its index among the trained ones, or -1 to leave it out.

    Classes match by name, unless `mapping`, which is the shift's `classes`, says otherwise.
    """
    field = f"shifts.{shift}.classes"
    targets = [_class_index(name, trained) for name in tested]
    for source, target in (mapping or {}).items():
        if (index := _class_index(source, tested)) == MISSING_CLASS:
            raise UserError(
                f"{field}: {unknown_name_message('class of the test set', source, tested)}"
            )
        targets[index] = _class_index(target, trained)
        if targets[index] == MISSING_CLASS and target != NONE:
            raise UserError(f"{field}: {unknown_name_message('trained class', target, trained)}")
    if mapping is None and MISSING_CLASS in targets:
        unknown = tested[targets.index(MISSING_CLASS)]
        raise UserError(
            f"{field}: the test set's class {unknown!r} was not trained. Map it to a class that "
            f"was, or leave it out, as in classes: {{{unknown}: {NONE}}}."
        )
    unmatched = [name for index, name in enumerate(trained) if index not in targets]
    # With several labels a tile, a class that the source never labels would count as absent.
    if len(unmatched) == len(trained) or (unmatched and TASK_KINDS[task_kind].has_several_classes):
        raise UserError(f"{field}: no class of the test set maps to {', '.join(unmatched)}.")
    return targets


def _class_index(name: str, classes: Sequence[str]) -> int:
    """Find a class by its exact name, or else whatever the case, spaces and underscores."""
    if name in classes:
        return classes.index(name)
    key, *keys = (re.sub(r"[\s_]", "", text).casefold() for text in (name, *classes))
    return keys.index(key) if keys.count(key) == 1 else MISSING_CLASS
