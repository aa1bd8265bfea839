"""What a study asks of a source of tiles.

A source is a subclass of `Source`, with its settings, and one entry in `sources/registry.py`. Every
job plans again, so such a module imports heavy libraries only inside its functions.

Recipes of downloads. Each is keyed by its request.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from pydantic import Field

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.settings import Caption, Settings, TrainingChanges
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import SplitSettings
from earthadapt.tiles.task_kinds import TASK_KINDS

if TYPE_CHECKING:
    from earthadapt.labels.settings import TablePoints
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor


USUAL_CLASSES = 10  # assumed where only the tiles can tell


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


class SourceSettings(Settings):
    """An entry under `sources`. A subclass gives each of these as a field or a property."""

    if TYPE_CHECKING:

        @property
        def kind(self) -> str: ...

        @property
        def modalities(self) -> Mapping[str, DescribedModality]: ...

        @property
        def tile_size(self) -> int: ...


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
    message: str
    stores: set[Path]  # those that cannot be made without them


OfSource = TypeVar("OfSource", bound=SourceSettings)
OfTask = TypeVar("OfTask", bound=TaskSettings)


class Source(ABC, Generic[OfSource, OfTask]):
    """Where the tiles of one task come from. Only the abstract methods have to be written."""

    settings_class: ClassVar[type[SourceSettings]]
    own_budgets: ClassVar[tuple[int, ...]] = ()  # if its own splits have only some

    def __init__(self, name: str, task: OfTask, settings: OfSource, connection: Connection) -> None:
        self.name, self.task, self.settings, self.connection = name, task, settings, connection
        self.modalities, self.tile_size = settings.modalities, settings.tile_size
        self.task_kind = TASK_KINDS[task.kind]

    @classmethod
    @abstractmethod
    def read_task(cls, entry: Mapping[str, Any], settings: OfSource) -> OfTask:
        """Validate an entry under `tasks`."""

    @classmethod
    def for_task(cls, task: TaskSettings) -> type["Source[Any, Any]"]:
        """Return the class that serves this task, if the source has several."""
        return cls

    @abstractmethod
    def tiles(self) -> Artifact:
        """Return the recipe of the task's tile store."""

    @property
    def own_file(self) -> "TablePoints | None":
        """How to read the user's own file of points, if the task has one."""
        return None

    @property
    def label_bounds(self) -> tuple[float, float] | None:
        return self.own_file.bounds if self.own_file else None

    @property
    def is_a_benchmark(self) -> bool:
        """Whether the report compares methods, in place of answering a mapper's questions."""
        return not self.own_file

    def ledger(self, tiles: Artifact) -> Artifact | None:
        """Return the recipe of the list of points that got no tile, if there are points."""
        return None

    def splits(self, asked: SplitSettings) -> SplitSettings:
        """Return how this task is split, where the study asks for `asked`."""
        return asked

    def own_splits(self) -> tuple[str, ...]:
        """Return the names of the splits that come with the tiles."""
        return ()

    def modality_names(self) -> list[str]:
        """Return those of the store, which may add some to the described ones."""
        return list(self.modalities)

    def class_names(self) -> tuple[str, ...]:
        """Return the label's classes, if they are known before any job has run."""
        return ()

    def expected_modalities(self) -> list[StoredModality]:
        """Return modalities of the store's shape, before there is a store."""
        return [_expected(name, layer) for name, layer in self.modalities.items()]

    def expected_tiles(self) -> int | None:
        """Return about how many tiles the store will have, if that can be told."""
        return self.tiles_in_the_paper()

    def tiles_in_the_paper(self) -> int | None:
        """Return the published number of tiles, if the task is one of MMEarth-Bench's release."""
        return None

    def has_positions(self) -> bool:
        return True

    def has_dates(self) -> bool:
        return True

    def check_task(self) -> None:
        """Raise a FieldError if the task does not fit the source."""

    def check_selected(self, other_tasks: Sequence[str]) -> None:
        """Raise a FieldError for a fault that matters only if this task is to run."""

    def check_files(self) -> None:
        """Open the user's files, so that a faulty one is refused before any job starts."""

    def incomplete_files(self, to_be_made: Collection[Path]) -> list[Path]:
        """Return outputs of earlier jobs that have to be deleted and made again."""
        return []

    def before_jobs(self, due: Sequence[Artifact], check_libraries: bool) -> MissingFiles | None:
        """Check access and libraries, once for all tasks. `due` leads to the source's stores."""
        return None

    def fits_store(self, path: Path) -> bool:
        """Whether an earlier store was cut as these settings would cut it, whatever its values."""
        return False

    def reading_of_places(self, given: "TablePoints") -> "TablePoints":
        """Return how `predict` reads a file of places, from the options that were `given`."""
        from earthadapt.labels.description import like_the_plots

        return like_the_plots(given, self.own_file) if self.own_file else given

    def cutter(self, request: "ExtractionRequest") -> "TileExtractor":
        """Return what cuts tiles at new places, for `predict`."""
        raise UserError(f"{self.name} comes from a published data set, which has no other tiles.")


def _expected(name: str, layer: DescribedModality) -> StoredModality:
    codes = tuple(range(len(layer.classes) or USUAL_CLASSES)) if layer.is_class_map else ()
    bands = tuple(map(str, codes)) or layer.bands or (name,)
    encodes = layer.encodes if isinstance(layer, FixedModality) else ""
    return StoredModality(
        name, len(bands), layer.per_pixel, layer.is_class_map, bands, codes, encodes=encodes
    )


DOWNLOAD_RECIPE = 1


def download(
    name: str, suffix: str, function: str, request: dict[str, Any], **unkeyed: Any
) -> Artifact:
    return Artifact(
        stages.DOWNLOAD,
        re.sub(r"[^\w-]", "_", name) or "file",
        f"earthadapt.sources.downloads:{function}",
        request,
        recipe_number=DOWNLOAD_RECIPE,
        extension=suffix if suffix[1:].isalnum() else ".bin",
        **unkeyed,
    )
