"""The `shifts` section of a study: further sets of test tiles."""

from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Caption, Names, Settings
from earthadapt.tiles.settings import Region

ShiftKind = Literal["geographic", "temporal", "sensor", "scale", "source"]
SHIFT_KINDS = get_args(ShiftKind)
NOTHING = "none"  # in place of a band or a class
# By modality and trained band: the modality and band in its place, or None for no data.
StandIns = dict[str, dict[str, tuple[str, str] | None]]


def _period(given: Any) -> Any:
    ends = given if isinstance(given, list | tuple) else [given] * 2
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


Period = Annotated[tuple[date, date], BeforeValidator(_period)]
Factor = Annotated[int, Field(ge=2)]


class Shift(Settings):
    kind: ShiftKind
    description: Caption = ""
    tasks: Names = ()
    metric: str | None = None
    # A selection.
    region: Region = None
    dates: Period | None = None
    # A view. Bands go by modality, then from the trained band to its stand-in.
    bands: dict[str, dict[str, str]] = {}
    rescale: bool = False
    coarsen: dict[str, Factor] = {}
    # Another source. Classes go from that task's to this one's.
    test_on: str | None = None
    split: str | None = None
    classes: dict[str, str] | None = None

    @property
    def selects(self) -> bool:
        return bool(self.region or self.dates)

    @property
    def alters(self) -> bool:
        """Whether its tiles are more than some rows of the task's own store."""
        return bool(self.bands or self.coarsen or self.test_on)

    @model_validator(mode="before")
    @classmethod
    def _coarsens_by_modality(cls, given: Any) -> Any:
        factor = given.get("coarsen", {}) if isinstance(given, Mapping) else {}
        if not isinstance(factor, Mapping):
            raise FieldError("coarsen", f"name the modality too, as in {{rgb: {factor}}}.")
        return given

    @model_validator(mode="after")
    def _makes_a_test_set(self) -> Self:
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
