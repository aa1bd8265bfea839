"""The recipes and checks of the source `table`: a user's file, or a published set of labels."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs, missing_artifacts
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import FieldError
from earthadapt.sources.interface import Source, TaskSettings, check_own_copy, published_file
from earthadapt.sources.points import ledger_recipe, points_recipe
from earthadapt.sources.table.settings import PublishedRows, TableSettings, TableTask
from earthadapt.tiles.settings import SplitSettings

if TYPE_CHECKING:
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor


class TableSource(Source[TableSettings, TableTask]):
    """A task whose labels and modalities are all columns of the user's own file."""

    settings_class = TableSettings

    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: TableSettings) -> TableTask:
        return TableTask.model_validate(entry)

    @classmethod
    def for_task(cls, task: TaskSettings) -> type[Source[Any, Any]]:
        assert isinstance(task, TableTask)
        return PublishedTable if isinstance(task.points, PublishedRows) else TableSource

    @property
    def points_file(self) -> TablePoints:
        return self.task.reading

    def tiles(self) -> Artifact:
        reading = self.points_file
        function = "earthadapt.labels.reader:make_points"
        settings = {"settings": reading, "side": None}
        points = points_recipe(self.name, function, settings, {"file": reading.file}, reading)
        return self._store("earthadapt.sources.table.rows:make_store", {"reading": reading}, points)

    def _store(self, function: str, settings: dict[str, Any], points: Artifact) -> Artifact:
        settings = {"source": self.settings, **settings}
        inputs = {"listed points": points, **points.inputs}
        return Artifact(stages.TILES, self.name, function, settings, inputs, reuse_from="tiles/*")

    def ledger(self, tiles: Artifact) -> Artifact:
        return ledger_recipe(tiles, own_plots=True)

    def has_positions(self) -> bool:
        return self.points_file.positions

    def has_dates(self) -> bool:
        return bool(self.points_file.date)

    def check_task(self) -> None:
        if self.points_file.pixels:
            message = "a row of a table is one tile. Remove this setting."
            raise FieldError(f"tasks.{self.name}.points.pixels", message)

    def check_files(self) -> None:
        if missing_artifacts([self.tiles()]):
            from earthadapt.labels.description import check_label_file
            from earthadapt.sources.table.rows import check_columns

            table = check_label_file(self.points_file)
            check_columns(self.settings.modalities, self.points_file, table)

    def settings_for_new_points(self, options: TablePoints) -> TablePoints:
        """Return how `predict` reads a file: as the plots were read, but positions are optional."""
        from earthadapt.labels.files import read_table
        from earthadapt.labels.positions import has_positions

        reading = super().settings_for_new_points(options)
        is_placed = self.points_file.positions and has_positions(read_table(reading), reading)
        return reading.model_copy(update={"positions": is_placed})

    def make_extractor(self, request: "ExtractionRequest") -> "TileExtractor":
        from earthadapt.sources.table.rasters import ColumnRasters
        from earthadapt.sources.table.rows import TableExtractor

        if any(request.replacements.values()):
            return ColumnRasters(self.settings.modalities, request)
        return TableExtractor(self.settings, self.points_file, request)


class PublishedTable(TableSource):
    """A task on one of the published sets of field labels, whose files are downloaded."""

    is_a_benchmark = True

    @property
    def _rows(self) -> PublishedRows:
        assert isinstance(self.task.points, PublishedRows)
        return self.task.points

    def tiles(self) -> Artifact:
        module = "earthadapt.sources.table.field_data"
        settings, files = {"rows": self._rows}, self._files()
        points = points_recipe(
            self.name, f"{module}:make_points", settings, files, self.points_file
        )
        return self._store(f"{module}:make_store", settings, points)

    def _files(self) -> Inputs:
        data, folder = self._rows.data, self._rows.folder
        if folder:
            return {name: folder / f"{name}{data.suffix}" for name in data.checksums}
        download = partial(published_file, licence=self.task.credit)
        return {
            name: download(f"{self._rows.kind}_{name}{data.suffix}", data.url.format(name), sha256)
            for name, sha256 in data.checksums.items()
        }

    def splits(self, requested: SplitSettings) -> SplitSettings:
        return requested.model_copy(update={"folds": self._rows.data.regions}).for_own_points()

    def class_names(self) -> tuple[str, ...]:
        return self._rows.data.classes

    def expected_tiles(self) -> int:
        data, limit = self._rows.data, self._rows.rows_a_region
        return min(data.rows, limit * data.regions) if limit else data.rows

    def check_selected(self, other_tasks: Sequence[str]) -> None:
        data = self._rows.data
        check_own_copy(
            self.name, self._rows.folder, (name + data.suffix for name in data.checksums)
        )

    def check_files(self) -> None:
        """The files are read by jobs, since they may have to be fetched first."""
