"""Tasks whose labels lie at points, which rasters and Earth Engine both serve."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.labels.settings import GediPoints, PointsOfAnyKind, TablePoints, WosisPoints
from earthadapt.sources.interface import OfSource, Source, TaskSettings, download
from earthadapt.sources.release.settings import LABELS
from earthadapt.tiles.settings import SplitSettings, TileGrid


class PointTask(TaskSettings):
    """A task with a tile around each point, on a source of kind `rasters` or `earth_engine`."""

    points: PointsOfAnyKind
    """The points and their labels."""

    @property
    def kind(self) -> str:
        return self.points.task_kind

    @property
    def credit(self) -> str:
        return self.points.credit


class PointSource(Source[OfSource, PointTask]):
    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: OfSource) -> PointTask:
        return PointTask.model_validate(entry)

    @property
    def own_file(self) -> TablePoints | None:
        return self.task.points if isinstance(self.task.points, TablePoints) else None

    def splits(self, asked: SplitSettings) -> SplitSettings:
        return asked.for_own_points() if self.own_file else asked

    def class_names(self) -> tuple[str, ...]:
        from earthadapt.labels.reader import read_points

        return read_points(self.own_file).classes if self.own_file and self.own_file.classes else ()

    def expected_tiles(self) -> int | None:
        from earthadapt.labels.reader import read_points

        points = self.task.points
        if isinstance(points, TablePoints):
            return len(read_points(points).lon)
        if isinstance(points, WosisPoints):
            return LABELS[f"soil_{points.property}"].tiles
        if isinstance(points, GediPoints):
            return points.tiles
        return points.species * (points.inside + points.outside)

    def check_files(self) -> None:
        due = to_make([self.tiles()])
        if self.own_file and any(artifact.stage is stages.POINTS for artifact in due):
            from earthadapt.labels.description import require_plain_labels
            from earthadapt.labels.files import read_table
            from earthadapt.labels.reader import read_points

            table = read_table(self.own_file)
            read_points(self.own_file, table)
            require_plain_labels(table, self.own_file)

    def listed_points(self, side: int | None, grid: TileGrid | None = None) -> Artifact:
        """Return the recipe of points that a file lists. Boxes of `side` metres may not overlap."""
        settings = self.task.points
        assert isinstance(settings, TablePoints | WosisPoints)
        function = "earthadapt.labels.reader:make_points"
        file: Artifact | Path | None = settings.file
        if isinstance(settings, WosisPoints):
            function, request = (
                "earthadapt.labels.published:make_wosis_points",
                {"url": settings.url},
            )
            file = file or download("wosis", ".zip", "fetch_url", request, licence=settings.credit)
        assert file
        arguments: dict[str, Any] = {"settings": settings, "side": side}
        arguments |= {"grid": grid} if self.own_file and self.own_file.pixels else {}
        return Artifact(stages.POINTS, self.name, function, arguments, {"file": file})


def ledger_of_cut_points(tiles: Artifact, own_plots: bool) -> Artifact:
    """Return the recipe of the ledger of a store that has a tile for each listed point."""
    return Artifact(
        stages.LEDGER,
        tiles.name,
        "earthadapt.sources.rasters.point_tiles:make_ledger",
        {},
        {"listed points": tiles.inputs["listed points"], "tiles": tiles},
        options={"own_plots": own_plots},  # the key of the points says so already
        expected_bytes=0,
    )
