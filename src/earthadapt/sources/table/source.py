"""The source `table`: a user's own file, or a published set of field labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs, to_make
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import FieldError
from earthadapt.sources.interface import Source, TaskSettings, download
from earthadapt.sources.points import ledger_of_cut_points
from earthadapt.sources.table.settings import PublishedRows, TableSettings, TableTask
from earthadapt.tiles.settings import SplitSettings

if TYPE_CHECKING:
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor

OWN_FILES = "fetch the files yourself, check them, and name their folder under `points.folder`"


class TableSource(Source[TableSettings, TableTask]):
    settings_class = TableSettings

    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: TableSettings) -> TableTask:
        return TableTask.model_validate(entry)

    @classmethod
    def for_task(cls, task: TaskSettings) -> type[Source[Any, Any]]:
        assert isinstance(task, TableTask)
        return PublishedTable if isinstance(task.points, PublishedRows) else TableSource

    @property
    def own_file(self) -> TablePoints:
        return self.task.reading

    def tiles(self) -> Artifact:
        reading, file = self.own_file, {"file": self.own_file.file}
        function = "earthadapt.labels.reader:make_points"
        points = Artifact(
            stages.POINTS, self.name, function, {"settings": reading, "side": None}, file
        )
        return self._store("earthadapt.sources.table.rows:make_store", {"reading": reading}, points)

    def _store(self, function: str, settings: dict[str, Any], points: Artifact) -> Artifact:
        return Artifact(
            stages.TILES,
            self.name,
            function,
            {"source": self.settings, **settings},
            {"listed points": points, **points.inputs},
            look_in="tiles/*",
        )

    def ledger(self, tiles: Artifact) -> Artifact:
        return ledger_of_cut_points(tiles, own_plots=True)

    def splits(self, asked: SplitSettings) -> SplitSettings:
        return asked.for_own_points()

    def has_positions(self) -> bool:
        return self.own_file.positions

    def has_dates(self) -> bool:
        return bool(self.own_file.date)

    def class_names(self) -> tuple[str, ...]:
        from earthadapt.labels.reader import read_points

        return read_points(self.own_file).classes if self.own_file.classes else ()

    def expected_tiles(self) -> int | None:
        from earthadapt.labels.reader import read_points

        return len(read_points(self.own_file))

    def check_task(self) -> None:
        if self.own_file.pixels:
            message = "a row of a table is one tile. Remove this setting."
            raise FieldError(f"tasks.{self.name}.points.pixels", message)

    def check_files(self) -> None:
        if to_make([self.tiles()]):
            from earthadapt.labels.description import require_plain_labels
            from earthadapt.labels.files import read_table
            from earthadapt.labels.reader import read_points
            from earthadapt.sources.table.rows import require_columns

            table = read_table(self.own_file)
            read_points(self.own_file, table)
            require_plain_labels(table, self.own_file)
            require_columns(self.settings, self.own_file, table)

    def reading_of_places(self, given: TablePoints) -> TablePoints:
        """Read them as the plots were read. They need no positions."""
        from earthadapt.labels.files import read_table
        from earthadapt.labels.positions import has_positions

        reading = super().reading_of_places(given)
        is_placed = self.own_file.positions and has_positions(read_table(reading), reading)
        return reading.model_copy(update={"positions": is_placed})

    def cutter(self, request: "ExtractionRequest") -> "TileExtractor":
        from earthadapt.sources.table.rows import TableExtractor

        return TableExtractor(self.settings, self.own_file, request)


class PublishedTable(TableSource):
    @property
    def _rows(self) -> PublishedRows:
        assert isinstance(self.task.points, PublishedRows)
        return self.task.points

    @property
    def is_a_benchmark(self) -> bool:
        return True

    def tiles(self) -> Artifact:
        module, settings = "earthadapt.sources.table.field_data", {"rows": self._rows}
        points = Artifact(
            stages.POINTS, self.name, f"{module}:make_points", settings, self._files()
        )
        return self._store(f"{module}:make_store", settings, points)

    def _files(self) -> Inputs:
        data, folder = self._rows.data, self._rows.folder
        if folder:
            return {name: folder / f"{name}{data.suffix}" for name in data.checksums}
        return {
            name: download(
                f"{self._rows.kind}_{name}",
                data.suffix,
                "fetch_url",
                {"url": data.url.format(name)},
                options={"sha256": sha256, "remedy": OWN_FILES},
                licence=self.task.credit,
            )
            for name, sha256 in data.checksums.items()
        }

    def splits(self, asked: SplitSettings) -> SplitSettings:
        return asked.model_copy(update={"folds": self._rows.data.regions}).for_own_points()

    def class_names(self) -> tuple[str, ...]:
        return self._rows.data.classes

    def expected_tiles(self) -> int:
        data, most = self._rows.data, self._rows.rows_a_region
        return min(data.rows, most * data.regions) if most else data.rows

    def check_selected(self, other_tasks: Sequence[str]) -> None:
        files = self._files().values()
        if absent := [each for each in files if isinstance(each, Path) and not each.is_file()]:
            names = ", ".join(each.name for each in absent)
            raise FieldError(
                f"tasks.{self.name}.points.folder", f"{absent[0].parent} lacks {names}."
            )

    def check_files(self) -> None:
        """The files are read by jobs, since they may have to be fetched first."""
