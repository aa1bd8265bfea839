"""The recipes and checks of the source `chips`: a user's own chips, or those of EuroSAT."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, missing_artifacts
from earthadapt.keys.input_files import FolderCopy, pass_checksums_to_jobs
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import FieldError
from earthadapt.sources.chips.settings import (
    IMAGE,
    ChipPoints,
    ChipSettings,
    ChipTask,
    PublishedChips,
)
from earthadapt.sources.interface import (
    OWN_SPLIT_SETTINGS,
    OWN_SPLITS,
    Source,
    TaskSettings,
    check_own_copy,
    published_file,
)
from earthadapt.sources.points import ledger_recipe
from earthadapt.sources.rasters.source import check_layers, check_timelines, raster_inputs
from earthadapt.tiles.settings import SplitSettings

if TYPE_CHECKING:
    from earthadapt.labels.point_set import Points
    from earthadapt.labels.table import LabelTable
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor

EUROSAT_CHIPS = "https://github.com/TheAamirNasir/EuroSAT-LULC-Dataset/archive/b098c3133c1f1df36bb65838567f2a2b007f59a6.zip"
EUROSAT_INDEX = "https://raw.githubusercontent.com/pappoja/eurosat/1ff67976484da5f6427362c5887fa9016a18dfed/data/csv_data"
# GitHub's archives are not stable byte for byte, so the chips within are pinned.
EUROSAT_DIGEST = "040a5e6ffc42db7cae07986df17667cca6d3a9702ab1d7c279ba30d474e39856"
EUROSAT_CHECKSUMS = {
    "train_index.csv": "9c91407014676bf1aedcaf43e0b14517b403715efe88a4fed8f673160eb65770",
    "val_index.csv": "445b3b75d43febfa3a810735411b76add2e10f959413a441ee6d3d9ffbffbaf1",
    "test_index.csv": "ee3d97fff4061c54946ac93772033a5abee81cad8bcce6abc171795610f806ac",
}
EUROSAT_CLASSES = (
    "AnnualCrop", "Forest", "HerbaceousVegetation", "Highway", "Industrial", "Pasture",
    "PermanentCrop", "Residential", "River", "SeaLake",
)  # fmt: skip
EUROSAT_TILES = 8998
EUROSAT_BYTES = 92_000_000


@dataclass(frozen=True)
class ChipFiles(FolderCopy):
    """The files that a task's chips and labels are read from, for their checksum."""

    reading: ChipPoints = field(kw_only=True)

    @classmethod
    def of(cls, reading: ChipPoints) -> Self:
        file = reading.file
        return cls(file if file.is_dir() else file.parent, (), reading=reading)

    def files(self) -> list[Path]:
        from earthadapt.sources.chips.index import ChipIndex

        return ChipIndex(self.reading).files


class ChipSource(Source[ChipSettings, ChipTask]):
    """What the user's own chips and EuroSAT's share."""

    settings_class = ChipSettings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.modalities = {IMAGE: self.settings.image, **self.settings.modalities}

    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: ChipSettings) -> ChipTask:
        return ChipTask.model_validate(entry)

    @classmethod
    def for_task(cls, task: TaskSettings) -> type[Source[Any, Any]]:
        assert isinstance(task, ChipTask)
        return EuroSat if isinstance(task.points, PublishedChips) else OwnChips

    def has_dates(self) -> bool:
        return bool(self.points_file and self.points_file.date)

    def check_task(self) -> None:
        check_timelines(self, self.settings.layers)

    def check_files(self) -> None:
        check_layers(self.settings.layers)

    def before_jobs(self, due: Sequence[Artifact], check_libraries: bool) -> None:
        pass_checksums_to_jobs(self.settings.checksums.items())

    def read_points(self, settings: TablePoints) -> tuple["Points", "LabelTable"]:
        from earthadapt.sources.chips.index import ChipIndex

        assert isinstance(settings, ChipPoints)
        index = ChipIndex(settings)
        return index.points(), index.table

    def settings_for_new_points(self, options: TablePoints) -> TablePoints:
        """Return how `predict` reads chips: an index as in training, and positions if there are."""
        from earthadapt.labels.positions import has_positions
        from earthadapt.sources.chips.files import holds_chips
        from earthadapt.sources.chips.index import ChipIndex

        assert isinstance(options, ChipPoints)
        own = self.task.points
        reading: TablePoints = options
        if isinstance(own, ChipPoints) and own.chips and not holds_chips(options.file):
            is_own_index = own.file.exists() and own.file.samefile(options.file)
            folder = options.folder or (own.folder if is_own_index else None)
            inherited = {"chips": options.chips or own.chips, "folder": folder}
            reading = super().settings_for_new_points(options).model_copy(update=inherited)
        assert isinstance(reading, ChipPoints)
        is_placed = has_positions(ChipIndex(reading).table, reading)
        return reading.model_copy(update={"positions": is_placed})

    def make_extractor(self, request: "ExtractionRequest") -> "TileExtractor":
        from earthadapt.sources.chips.importing import ChipExtractor

        return ChipExtractor(self.settings, self.points_file, request)


class OwnChips(ChipSource):
    """A task on the user's own chips."""

    is_private = True

    @property
    def points_file(self) -> ChipPoints:
        assert isinstance(self.task.points, ChipPoints)
        return self.task.points

    @property
    def is_a_benchmark(self) -> bool:
        return self.points_file.masks  # the report on a user's points takes one label for each

    def tiles(self) -> Artifact:
        module = "earthadapt.sources.chips.importing"
        reading = self.points_file
        chips = {"reading": reading, "checksum": self.settings.checksum_of(ChipFiles.of(reading))}
        points = Artifact(stages.POINTS, self.name, f"{module}:make_points", chips)
        return Artifact(
            stages.TILES,
            self.name,
            f"{module}:make_store",
            {"source": self.settings, **chips},
            {"listed points": points, **raster_inputs(self.settings.layers)},
            reuse_from="tiles/*",
        )

    def ledger(self, tiles: Artifact) -> Artifact:
        return ledger_recipe(tiles, own_plots=True)

    def splits(self, requested: SplitSettings) -> SplitSettings:
        if not self.points_file.split:
            return super().splits(requested)
        for name in sorted(requested.model_fields_set - {"prescribed"}):
            if getattr(requested, name):
                raise FieldError(f"splits.{name}", f"{self.name} has its own points.split.")
        return OWN_SPLIT_SETTINGS

    def predefined_split_names(self) -> tuple[str, ...]:
        return OWN_SPLITS if self.points_file.split else ()

    def has_positions(self) -> bool:
        return self.points_file.positions

    def check_files(self) -> None:
        super().check_files()
        if missing_artifacts([self.tiles()]):
            from earthadapt.labels.description import check_label_file
            from earthadapt.sources.chips.importing import place_and_check
            from earthadapt.sources.chips.index import ChipIndex
            from earthadapt.sources.table.rows import check_columns

            reading = self.points_file
            index = ChipIndex(reading)
            place_and_check(self.settings, index, index.points(), self.settings.layers)
            check_columns(self.settings.column_groups, reading, index.table)
            if not reading.masks:
                check_label_file(reading, index.table)


class EuroSat(ChipSource):
    """The task of EuroSAT. Its key holds the pinned contents, and not where the files come from."""

    def tiles(self) -> Artifact:
        folder = self.task.points.folder
        return Artifact(
            stages.TILES,
            self.name,
            "earthadapt.sources.chips.eurosat:make_store",
            {"source": self.settings, "digest": EUROSAT_DIGEST, "checksums": EUROSAT_CHECKSUMS},
            raster_inputs(self.settings.layers),
            unkeyed_inputs={} if folder else self._downloads(),
            options={"folder": folder},
            reuse_from="tiles/*",
        )

    def _downloads(self) -> dict[str, Artifact]:
        download = partial(published_file, licence=self.task.credit)
        chips = download("eurosat_chips.zip", EUROSAT_CHIPS, None, expected_bytes=EUROSAT_BYTES)
        return {"chips.zip": chips} | {
            name: download(f"eurosat_{name}", f"{EUROSAT_INDEX}/{name}", sha256)
            for name, sha256 in EUROSAT_CHECKSUMS.items()
        }

    def class_names(self) -> tuple[str, ...]:
        return EUROSAT_CLASSES

    def expected_tiles(self) -> int:
        return EUROSAT_TILES

    def check_selected(self, other_tasks: Sequence[str]) -> None:
        check_own_copy(self.name, self.task.points.folder, EUROSAT_CHECKSUMS)
