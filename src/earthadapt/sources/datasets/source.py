"""The settings of a published data set and its tasks, and the recipes of its download and import.

Files that the workflow downloads are keyed by their request, and a user's own copy by its content.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.input_files import FolderCopy, pass_checksums_to_jobs
from earthadapt.runtime.errors import FieldError, unknown_name_message
from earthadapt.runtime.importing import require_library
from earthadapt.runtime.settings import Names, as_list
from earthadapt.sources.datasets.catalogue import DATA_SETS, DataSet
from earthadapt.sources.interface import (
    OWN_SPLIT_SETTINGS,
    OWN_SPLITS,
    FixedModality,
    MissingFiles,
    Source,
    SourceSettings,
    TaskSettings,
)
from earthadapt.tiles.settings import MAX_TILE_SIZE, SplitSettings
from earthadapt.tiles.task_kinds import TASK_KINDS, TaskKindName

READERS = {
    "bigearthnet": "earthadapt.sources.datasets.geobench:bigearthnet_chips",
    "deepglobe": "earthadapt.sources.datasets.torchgeo_readers:deepglobe_chips",
    "dfc2022": "earthadapt.sources.datasets.torchgeo_readers:dfc2022_chips",
    "eurosat": "earthadapt.sources.datasets.geobench:eurosat_chips",
    "ftw": "earthadapt.sources.datasets.ftw:chips",
    "resisc45": "earthadapt.sources.datasets.torchgeo_readers:resisc45_chips",
    "sen1floods11": "earthadapt.sources.datasets.sen1floods11:chips",
    "ucmerced": "earthadapt.sources.datasets.torchgeo_readers:ucmerced_chips",
}
FETCH_RECIPE = 1  # stands for the code in a download's key: raising it repeats every download


class DatasetSettings(SourceSettings):
    """A published data set of labelled chips."""

    kind: Literal["dataset"]
    """The kind of source."""
    name: str
    """Which data set it is. `ftw` is Fields of The World."""
    tile_size: Annotated[int, Field(ge=1, le=MAX_TILE_SIZE)]
    """The side of a tile in pixels; by default the data set's own. Each chip is resized whole:
    images bilinearly, and masks by nearest neighbour."""
    folder: Annotated[Path | None, Field(exclude=True)] = None
    """Your own copy of the files. Nothing is then downloaded. By default they lie in
    `downloads/datasets/<name>`."""

    @model_validator(mode="before")
    @classmethod
    def _default_tile_size(cls, value: Any) -> Any:
        if not isinstance(value, Mapping) or "name" not in value:
            return value
        if (name := str(value["name"])) not in DATA_SETS:
            raise FieldError("name", unknown_name_message("data set", name, DATA_SETS))
        return {"tile_size": DATA_SETS[name].tile_size, **value}

    @property
    def data_set(self) -> DataSet:
        return DATA_SETS[self.name]

    @property
    def modalities(self) -> dict[str, FixedModality]:
        return self.data_set.modalities

    @property
    def root(self) -> Path:
        return self.folder or stages.DATA_SET.folder / self.name

    @property
    def is_downloaded(self) -> bool:
        return not (self.folder or self.data_set.by_hand)

    def copy_of(self, country: str) -> FolderCopy:
        """Return the local files of one country; or, with "", of a data set that has none."""
        needs = tuple(name.format(country=country) for name in self.data_set.needs)
        return FolderCopy(self.root / country, needs, self.data_set.may_hold)


def _as_mapping(value: object) -> object:
    """Turn a list of classes to keep into a mapping from each to itself."""
    names = as_list(value)
    return {str(name): str(name) for name in names} if isinstance(names, list | tuple) else value


class DatasetTask(TaskSettings):
    """A task on a source of kind `dataset`."""

    classes: Annotated[
        dict[str, Annotated[str, Field(min_length=1)]] | None, BeforeValidator(_as_mapping)
    ] = None
    """A list of the data set's classes to keep, or a mapping from them to new names, which can
    merge them. Their order is the store's. By default all are kept. Other classes are removed from
    a tile's labels or ignored in its mask, and a chip with no kept class is dropped."""
    splits: str = "official"
    """`official` takes the data set's own splits, and `all_test` puts every chip in `random_test`.
    Two more are for `ftw` alone. `by_country` shuffles each country's chips with EarthShift's
    seeds, and cuts them 70/10/20. `cut_train` drops the official test chips, and tests on 200 in
    612 of the training chips."""
    only: Names = OWN_SPLITS
    """The splits to import. `[random_test]` makes a test set, which cannot be trained on."""
    _data_set: DataSet = PrivateAttr()
    _schemes: ClassVar[tuple[str, ...]] = ("official", "all_test")

    @property
    def kind(self) -> TaskKindName:
        return self._data_set.kind

    @property
    def renaming(self) -> dict[str, str]:
        """The task's name for each class that it keeps."""
        identity = {name: name for name in self._data_set.classes}
        return identity if self.classes is None else self.classes

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.renaming.values()))

    @property
    def stored_splits(self) -> tuple[str, ...]:
        available = ("random_test",) if self.splits == "all_test" else OWN_SPLITS
        return tuple(name for name in available if name in self.only)

    @property
    def credit(self) -> str:
        return self._data_set.credit

    @property
    def parts(self) -> tuple[str, ...]:
        """The folders within the data set's that are downloaded, or checksummed, one by one."""
        return ("",)

    @property
    def reader_options(self) -> dict[str, Any]:
        """The keyword arguments of the data set's reader."""
        return {}

    def check(self) -> None:
        """Raise a FieldError if the task does not fit its data set."""
        _require_known("classes", "class", tuple(self.renaming), self._data_set.classes)
        min_classes = 1 if TASK_KINDS[self.kind].has_several_classes else 2
        if len(self.class_names) < min_classes:
            raise FieldError("classes", f"too few are left. Keep at least {min_classes}.")
        _require_known("splits", "scheme", (self.splits,), self._schemes)
        _require_known("only", "split", self.only, OWN_SPLITS)
        if not self.stored_splits:
            raise FieldError("only", "leaves no split to import. Name one, such as random_test.")


class FieldsTask(DatasetTask):
    """A task on the data set `ftw`, Fields of The World."""

    countries: Annotated[Names, Field(min_length=1)] = DATA_SETS["ftw"].countries
    """The countries to import; by default all 25."""
    windows: Literal["a", "b", "both"] = "both"
    """The season to import. With `both`, a chip gives two tiles, which lie in one split."""
    _schemes: ClassVar[tuple[str, ...]] = ("official", "all_test", "by_country", "cut_train")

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


def _require_known(field: str, what: str, names: tuple[str, ...], known: tuple[str, ...]) -> None:
    for name in names:
        if name not in known:
            raise FieldError(field, unknown_name_message(what, name, known))


class DatasetSource(Source[DatasetSettings, DatasetTask]):
    """Imports a task's tiles, with their splits, from a published data set."""

    settings_class = DatasetSettings

    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: DatasetSettings) -> DatasetTask:
        task = (FieldsTask if settings.data_set.countries else DatasetTask).model_validate(entry)
        task._data_set = settings.data_set
        task.check()
        return task

    def tiles(self) -> Artifact:
        source, task = self.settings, self.task
        reader = READERS[source.name]
        copies = [source.copy_of(part) for part in task.parts]
        downloaded = task.parts if source.is_downloaded else ()
        return Artifact(
            stages.TILES,
            self.name,
            "earthadapt.sources.datasets.importing:import_chips",
            {
                "reader": reader,
                "reader_options": task.reader_options,
                "kind": task.kind,
                "tile_size": source.tile_size,
                # As lists, because their order is the store's.
                "layers": [*source.modalities.items()],
                "classes": [(name, task.renaming.get(name)) for name in source.data_set.classes],
                "class_names": task.class_names,
                "all_test": task.splits == "all_test",
                "splits": task.stored_splits,
                "checksums": None if downloaded else [source.checksum_of(copy) for copy in copies],
            },
            {f"receipt {part}".strip(): download_receipt(source.name, part) for part in downloaded},
            also_uses=(reader,),
            options={"folder": source.root, "copies": copies},
            reuse_from="tiles/*",
        )

    def splits(self, requested: SplitSettings) -> SplitSettings:
        return OWN_SPLIT_SETTINGS

    def predefined_split_names(self) -> tuple[str, ...]:
        return self.task.stored_splits

    def class_names(self) -> tuple[str, ...]:
        return self.task.class_names

    def has_positions(self) -> bool:
        return self.settings.data_set.has_positions

    def before_jobs(self, due: Sequence[Artifact], check_libraries: bool) -> MissingFiles | None:
        source, data_set = self.settings, self.settings.data_set
        stores = [artifact for artifact in due if artifact.stage is stages.TILES]
        if check_libraries and stores and data_set.needs_torchgeo:
            require_library("torchgeo", f"sources.{self.task.source}")
        pass_checksums_to_jobs(source.checksums.items())
        missing = {}
        for store in [] if source.is_downloaded else stores:
            if paths := [path for copy in store.options["copies"] for path in copy.missing]:
                missing[store.path] = paths[0]
        if not missing:
            return None
        first = next(iter(missing.values()))
        message = f"sources.{self.task.source}: there is no {first}. {_advice(source)}"
        return MissingFiles(message, set(missing))


@cache
def download_receipt(name: str, country: str) -> Artifact:
    """Return a download's recipe. Its output, the receipt, lies in the data set's folder."""
    copy = DatasetSettings.model_validate({"kind": "dataset", "name": name}).copy_of(country)
    return Artifact(
        stages.DATA_SET,
        f"{name}/{country}",
        "earthadapt.sources.datasets.fetching:fetch",
        {"country": country} if country else {},
        recipe_number=FETCH_RECIPE,
        options={"name": name, "copy": copy},
        expected_bytes=DATA_SETS[name].download_bytes,
        licence=DATA_SETS[name].credit,
    )


def _advice(source: DatasetSettings) -> str:
    """Tell the user how to provide a data set's missing files."""
    data_set, folder = source.data_set, source.root
    layout = ", ".join(data_set.needs).format(country="<country>")
    if data_set.by_hand:
        return (
            f"{data_set.title} has to be downloaded by hand ({data_set.licence}). "
            f"{data_set.by_hand}. Unzip it into {folder}/, which must then hold {layout}. For a "
            "copy elsewhere, give the source a `folder`."
        )
    holder = folder / "<country>" if data_set.countries else folder
    return f"{holder}/ must hold {layout}. Correct `folder`, or remove it to download the data."
