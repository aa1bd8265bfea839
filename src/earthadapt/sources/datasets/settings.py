"""Settings of published data sets that come as chips with labels."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from earthadapt.keys import stages
from earthadapt.keys.checksums import FolderCopy
from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.runtime.settings import Names, as_list
from earthadapt.sources.datasets.catalogue import DATA_SETS, DataSet
from earthadapt.sources.interface import FixedModality, SourceSettings, TaskSettings
from earthadapt.tiles.settings import LARGEST_TILE
from earthadapt.tiles.task_kinds import TASK_KINDS, TaskKindName

SPLITS = ("train", "val", "random_test")


class DatasetSettings(SourceSettings):
    """A published data set of labelled chips."""

    kind: Literal["dataset"]
    """The kind of source."""
    name: str
    """Which data set it is. `ftw` is Fields of The World."""
    tile_size: Annotated[int, Field(ge=1, le=LARGEST_TILE)]
    """The side of a tile in pixels; by default the data set's own. Each chip is resized whole:
    images bilinearly, and masks by nearest neighbour."""
    folder: Annotated[Path | None, Field(exclude=True)] = None
    """Your own copy of the files. Nothing is then downloaded. By default they lie in
    `downloads/datasets/<name>`."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_size(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or "name" not in given:
            return given
        if (name := str(given["name"])) not in DATA_SETS:
            raise FieldError("name", unknown_name("data set", name, DATA_SETS))
        return {"tile_size": DATA_SETS[name].tile_size, **given}

    @property
    def data_set(self) -> DataSet:
        return DATA_SETS[self.name]

    @property
    def modalities(self) -> dict[str, FixedModality]:
        return self.data_set.modalities

    @property
    def location_of_files(self) -> Path:
        return self.folder or stages.DATA_SET.folder / self.name

    @property
    def is_fetched(self) -> bool:
        return not (self.folder or self.data_set.by_hand)

    def copy_of(self, country: str) -> FolderCopy:
        """Return the copy on this machine. `country` is empty unless the data set has them."""
        needs = tuple(name.format(country=country) for name in self.data_set.needs)
        return FolderCopy(self.location_of_files / country, needs, self.data_set.may_hold)

    @cached_property
    def checksums(self) -> dict[FolderCopy, str | None]:
        """The checksums that have been taken so far, since many tasks share a source."""
        return {}

    def checksum_of(self, copy: FolderCopy) -> str | None:
        if copy not in self.checksums:
            self.checksums[copy] = copy.checksum()
        return self.checksums[copy]


def _as_renaming(given: object) -> object:
    names = as_list(given)
    return {str(name): str(name) for name in names} if isinstance(names, list | tuple) else given


class DatasetTask(TaskSettings):
    """A task on a source of kind `dataset`."""

    classes: Annotated[
        dict[str, Annotated[str, Field(min_length=1)]] | None, BeforeValidator(_as_renaming)
    ] = None
    """A list of the data set's classes to keep, or a mapping from them to new names, which can
    merge them. Their order is the store's. By default all are kept. Other classes are removed from
    a tile's labels or ignored in its mask, and a chip with no kept class is dropped."""
    splits: str = "official"
    """`official` takes the data set's own splits, and `all_test` puts every chip in `random_test`.
    Two more are for `ftw` alone. `by_country` shuffles each country's chips with EarthShift's
    seeds, and cuts them 70/10/20. `cut_train` drops the official test chips, and tests on 200 in
    612 of the training chips."""
    only: Names = SPLITS
    """The splits to import. `[random_test]` makes a test set, which cannot be trained on."""
    _data_set: DataSet = PrivateAttr()

    @property
    def kind(self) -> TaskKindName:
        return self._data_set.kind

    @property
    def renaming(self) -> dict[str, str]:
        every = {name: name for name in self._data_set.classes}
        return every if self.classes is None else self.classes

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.renaming.values()))

    @property
    def stored_splits(self) -> tuple[str, ...]:
        made = ("random_test",) if self.splits == "all_test" else SPLITS
        return tuple(name for name in made if name in self.only)

    @property
    def credit(self) -> str:
        return self._data_set.credit

    @property
    def parts(self) -> tuple[str, ...]:
        """The folders within the data set's that are fetched, or checksummed, one by one."""
        return ("",)

    @property
    def reader_options(self) -> dict[str, Any]:
        return {}

    def check(self) -> None:
        _require_known("classes", "class", tuple(self.renaming), self._data_set.classes)
        if len(self.class_names) < (
            fewest := 1 if TASK_KINDS[self.kind].has_several_classes else 2
        ):
            raise FieldError("classes", f"too few are left. Keep at least {fewest}.")
        _require_known("splits", "scheme", (self.splits,), self._schemes())
        _require_known("only", "split", self.only, SPLITS)
        if not self.stored_splits:
            raise FieldError("only", "leaves no split to import. Name one, such as random_test.")

    def _schemes(self) -> tuple[str, ...]:
        return ("official", "all_test")


class FieldsTask(DatasetTask):
    """A task on the data set `ftw`, Fields of The World."""

    countries: Annotated[Names, Field(min_length=1)] = DATA_SETS["ftw"].countries
    """The countries to import; by default all 25."""
    windows: Literal["a", "b", "both"] = "both"
    """The season to import. With `both`, a chip gives two tiles, which lie in one split."""

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.countries)))

    @property
    def reader_options(self) -> dict[str, Any]:
        windows = ("a", "b") if self.windows == "both" else (self.windows,)
        return {"countries": self.parts, "windows": windows, "scheme": self.splits}

    def check(self) -> None:
        super().check()
        _require_known("countries", "country", self.countries, self._data_set.countries)

    def _schemes(self) -> tuple[str, ...]:
        return (*super()._schemes(), "by_country", "cut_train")


def _require_known(field: str, what: str, names: tuple[str, ...], known: tuple[str, ...]) -> None:
    for name in names:
        if name not in known:
            raise FieldError(field, unknown_name(what, name, known))
