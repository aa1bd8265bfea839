"""`Source`, the interface between a study and the origin of its tiles, and its base settings.

To add a source, subclass `Source`, `SourceSettings` and `TaskSettings`, and list it in `registry`.
Every job plans the study again, so a source's module imports slow libraries inside its functions.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from pydantic import Field

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.input_files import FolderCopy
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.settings import Caption, Settings, TrainingChanges
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import RESERVED_NAMES, SplitSettings
from earthadapt.tiles.task_kinds import TASK_KINDS

if TYPE_CHECKING:
    from earthadapt.labels.point_set import Points
    from earthadapt.labels.settings import TablePoints
    from earthadapt.labels.table import LabelTable
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor

ASSUMED_CLASS_COUNT = 10  # for a class map whose classes are known only once tiles are cut
DOWNLOAD_RECIPE = 1  # stands for the code in a download's key: raising it repeats every download
OWN_SPLITS = ("train", "val", "random_test")  # of a data set, or of the user's chips
OWN_SPLIT_SETTINGS = SplitSettings(prescribed=True).model_copy(update={"hold_out": None})


class DescribedModality(Protocol):
    """What is known of a modality before any tile is read."""

    @property
    def bands(self) -> tuple[str, ...]: ...
    @property
    def classes(self) -> Collection[object]: ...
    @property
    def per_pixel(self) -> bool: ...
    @property
    def units(self) -> str: ...
    @property
    def credit(self) -> str: ...
    @property
    def is_class_map(self) -> bool: ...


class FixedModality(Settings):
    """A modality whose bands or classes the source decides, and not the study."""

    bands: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()  # coded from 0
    per_pixel: bool = True
    no_data: float | None = None
    units: str = ""
    encodes: str = ""
    credit: Caption = ""

    @property
    def is_class_map(self) -> bool:
        return bool(self.classes)

    def as_stored(self, name: str) -> StoredModality:
        """Return the description of this modality in a tile store."""
        names = self.classes or self.bands
        return StoredModality(
            name,
            len(names),
            self.per_pixel,
            categorical=self.is_class_map,
            bands=names,
            codes=tuple(range(len(self.classes))),
            units=self.units,
            encodes=self.encodes,
        )


class SourceSettings(Settings):
    """An entry under `sources`. A subclass gives each of these as a field or a property."""

    if TYPE_CHECKING:

        @property
        def kind(self) -> str: ...

        @property
        def modalities(self) -> Mapping[str, DescribedModality]: ...

        @property
        def tile_size(self) -> int: ...

    @cached_property
    def checksums(self) -> dict[FolderCopy, str | None]:
        """The cache behind `checksum_of`, since many tasks share a source."""
        return {}

    def checksum_of(self, copy: FolderCopy) -> str | None:
        if copy not in self.checksums:
            self.checksums[copy] = copy.checksum()
        return self.checksums[copy]


class TaskSettings(Settings):
    """Every task takes these keys. Its source decides which others it takes.

    A subclass gives `kind` and `credit` as fields or properties.
    """

    source: Annotated[str, Field(exclude=True)]
    """The name of the source that its tiles come from."""
    description: Caption = ""
    """Text about the task, for the report."""
    training: TrainingChanges = {}
    """Changes to the study's `training` for this task."""

    if TYPE_CHECKING:

        @property
        def kind(self) -> str: ...

        @property
        def credit(self) -> str: ...


class MissingFiles(NamedTuple):
    """Files that the user has yet to provide."""

    message: str
    stores: set[Path]  # the tile stores that cannot be made without them


SettingsT = TypeVar("SettingsT", bound=SourceSettings)
TaskT = TypeVar("TaskT", bound=TaskSettings)


class Source(ABC, Generic[SettingsT, TaskT]):
    """The origin of one task's tiles. A subclass must implement `read_task` and `tiles`.

    `name` is the task's name, `task` its entry under `tasks`, and `settings` its source's entry
    under `sources`. Most methods are called during planning, before any tile exists.
    """

    settings_class: ClassVar[type[SourceSettings]]
    predefined_budgets: ClassVar[tuple[int, ...]] = ()  # the only ones that its splits offer

    def __init__(self, name: str, task: TaskT, settings: SettingsT, connection: Connection) -> None:
        self.name = name
        self.task = task
        self.settings = settings
        self.connection = connection
        self.modalities: Mapping[str, DescribedModality] = settings.modalities
        self.tile_size = settings.tile_size
        self.task_kind = TASK_KINDS[task.kind]

    @classmethod
    @abstractmethod
    def read_task(cls, entry: Mapping[str, Any], settings: SettingsT) -> TaskT:
        """Validate an entry under `tasks`."""

    @classmethod
    def for_task(cls, task: TaskSettings) -> type["Source[Any, Any]"]:
        """Return the class that serves this task, if the source has several."""
        return cls

    @abstractmethod
    def tiles(self) -> Artifact:
        """Return the recipe of the task's tile store."""

    @property
    def points_file(self) -> "TablePoints | None":
        """How to read the user's own file of points, if the task has one."""
        return None

    @property
    def label_bounds(self) -> tuple[float, float] | None:
        """The least and greatest possible label, if the study states them."""
        return self.points_file.bounds if self.points_file else None

    @property
    def is_a_benchmark(self) -> bool:
        """Whether the report compares methods, rather than assessing a map of the user's points."""
        return not self.points_file

    @property
    def is_private(self) -> bool:
        """Whether its results give the positions and values of the user's own plots or chips."""
        return not self.is_a_benchmark

    def read_points(self, settings: "TablePoints") -> tuple["Points", "LabelTable"]:
        """Return the points of the task's own file, or of one to predict at, and their table."""
        from earthadapt.labels.files import read_table
        from earthadapt.labels.reader import read_points

        table = read_table(settings)
        return read_points(settings, table), table

    def ledger(self, tiles: Artifact) -> Artifact | None:
        """Return the recipe of the list of points that got no tile, if there are points."""
        return None

    def splits(self, requested: SplitSettings) -> SplitSettings:
        """Return this task's split settings, given those that the study requests."""
        return requested.for_own_points() if self.points_file else requested

    def predefined_split_names(self) -> tuple[str, ...]:
        """Return the names of the splits that come with the tiles."""
        return ()

    def modality_names(self) -> list[str]:
        """Return the names of the store's modalities, which may be more than the study lists."""
        return list(self.modalities)

    def class_names(self) -> tuple[str, ...]:
        """Return the label's classes, if they are known before any job has run."""
        if self.points_file and self.points_file.classes:
            return self.read_points(self.points_file)[0].classes
        return ()

    def expected_modalities(self) -> list[StoredModality]:
        """Return placeholders with the shapes of the store's modalities, before it exists."""
        return [_expected_modality(name, layer) for name, layer in self.modalities.items()]

    def expected_tiles(self) -> int | None:
        """Return about how many tiles the store will have, if that is known."""
        if self.points_file:
            return len(self.read_points(self.points_file)[0])
        return self.published_tile_count()

    def published_tile_count(self) -> int | None:
        """Return the published number of tiles, if the task is one of MMEarth-Bench's release."""
        return None

    def has_positions(self) -> bool:
        return True

    def has_dates(self) -> bool:
        return True

    def check_task(self) -> None:
        """Raise a FieldError if the task does not fit the source."""

    def check_selected(self, other_tasks: Sequence[str]) -> None:
        """Raise a FieldError for a mistake that matters only if this task is to run."""

    def check_files(self) -> None:
        """Open the user's files, so that a faulty one is refused before any job starts."""

    def incomplete_files(self, to_be_made: Collection[Path]) -> list[Path]:
        """Return outputs of earlier jobs that have to be deleted and made again."""
        return []

    def before_jobs(self, due: Sequence[Artifact], check_libraries: bool) -> MissingFiles | None:
        """Check access and libraries, once per source. `due` is what its stores still need."""
        return None

    def fits_store(self, path: Path) -> bool:
        """Whether an earlier store was cut as these settings would cut it, whatever its values."""
        return False

    def settings_for_new_points(self, options: "TablePoints") -> "TablePoints":
        """Return how `predict` reads a file of new points, given the command's `options`."""
        from earthadapt.labels.description import inherit_read_settings

        return inherit_read_settings(options, self.points_file) if self.points_file else options

    def make_extractor(self, request: "ExtractionRequest") -> "TileExtractor":
        """Return the extractor that cuts tiles at new locations, for `predict`."""
        raise UserError(f"{self.name} comes from a published data set, which has no other tiles.")


def refuse_reserved_names(field: str, names: Collection[str], *also_reserved: str) -> None:
    """Raise a FieldError under `field` for a modality's name that the tile store uses itself."""
    for name in names:
        if name in (*RESERVED_NAMES, *also_reserved) or name.endswith("_band"):
            raise FieldError(f"{field}.{name}", "the tile store uses this name. Rename it.")


def _expected_modality(name: str, layer: DescribedModality) -> StoredModality:
    codes = tuple(range(len(layer.classes) or ASSUMED_CLASS_COUNT)) if layer.is_class_map else ()
    bands = tuple(map(str, codes)) or layer.bands or (name,)
    encodes = layer.encodes if isinstance(layer, FixedModality) else ""
    return StoredModality(
        name, len(bands), layer.per_pixel, layer.is_class_map, bands, codes, encodes=encodes
    )


def download_recipe(
    name: str, suffix: str, function: str, request: dict[str, Any], **unkeyed: Any
) -> Artifact:
    """Return the recipe of a download, which calls `downloads.<function>(job, **request)`.

    Its key depends on `request` alone. `unkeyed` holds further fields of the `Artifact`.
    """
    return Artifact(
        stages.DOWNLOAD,
        re.sub(r"[^\w-]", "_", name) or "file",
        f"earthadapt.sources.downloads:{function}",
        request,
        recipe_number=DOWNLOAD_RECIPE,
        extension=suffix if suffix[1:].isalnum() else ".bin",
        **unkeyed,
    )


def published_file(name: str, url: str, sha256: str | None, **unkeyed: Any) -> Artifact:
    """Return the download of one file of a published set of points, with its ending in `name`."""
    file = Path(name)
    remedy = "fetch the files yourself, check them, and name their folder under `points.folder`"
    unkeyed["options"] = {"sha256": sha256, "remedy": remedy}
    return download_recipe(file.stem, file.suffix, "fetch_url", {"url": url}, **unkeyed)


def check_own_copy(task: str, folder: Path | None, names: Iterable[str]) -> None:
    """Raise a FieldError if the task names a `points.folder` that lacks one of these files."""
    if folder and (absent := [name for name in names if not (folder / name).is_file()]):
        raise FieldError(f"tasks.{task}.points.folder", f"{folder} lacks {', '.join(absent)}.")
