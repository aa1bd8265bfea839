"""What the sources `rasters` and `earth_engine` share for tasks with labels at points."""

from collections.abc import Mapping
from typing import Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs, missing_artifacts
from earthadapt.labels.settings import GediPoints, PointsOfAnyKind, TablePoints, WosisPoints
from earthadapt.sources.interface import SettingsT, Source, TaskSettings, download_recipe
from earthadapt.sources.release.settings import LABELS
from earthadapt.tiles.settings import TileGrid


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


class PointSource(Source[SettingsT, PointTask]):
    """A source that cuts one tile around each of the task's points."""

    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: SettingsT) -> PointTask:
        return PointTask.model_validate(entry)

    @property
    def points_file(self) -> TablePoints | None:
        return self.task.points if isinstance(self.task.points, TablePoints) else None

    def expected_tiles(self) -> int | None:
        points = self.task.points
        if isinstance(points, TablePoints):
            return super().expected_tiles()
        if isinstance(points, WosisPoints):
            return LABELS[f"soil_{points.property}"].tiles
        if isinstance(points, GediPoints):
            return points.tiles
        return points.species * (points.inside + points.outside)

    def check_files(self) -> None:
        due = missing_artifacts([self.tiles()])
        if self.points_file and any(artifact.stage is stages.POINTS for artifact in due):
            from earthadapt.labels.description import check_label_file

            check_label_file(self.points_file)

    def listed_points(self, side: int | None, grid: TileGrid | None = None) -> Artifact:
        """Return the recipe of the points in the user's file, or in WoSIS.

        If `side` is given, points are removed until squares of that many metres do not overlap.
        Polygons are sampled at the pixels of `grid`.
        """
        points = self.task.points
        settings: dict[str, Any] = {"settings": points, "side": side}
        if isinstance(points, WosisPoints):
            function = "earthadapt.labels.published:make_wosis_points"
            file = points.file or download_recipe(
                "wosis", ".zip", "fetch_url", {"url": points.url}, licence=points.credit
            )
            return Artifact(stages.POINTS, self.name, function, settings, {"file": file})
        assert isinstance(points, TablePoints)
        if points.pixels:
            settings["grid"] = grid
        function = "earthadapt.labels.reader:make_points"
        return points_recipe(self.name, function, settings, {"file": points.file}, points)


def points_recipe(
    task: str, function: str, settings: Mapping[str, Any], inputs: Inputs, reading: TablePoints
) -> Artifact:
    """Return the recipe of the points of a table, which is read as `reading` says."""
    corrections = ("the regions' names are stored",) if reading.regions else ()
    return Artifact(stages.POINTS, task, function, settings, inputs, corrections=corrections)


def ledger_recipe(tiles: Artifact, own_plots: bool) -> Artifact:
    """Return the recipe of the ledger of a store that has a tile for each listed point."""
    return Artifact(
        stages.LEDGER,
        tiles.name,
        "earthadapt.sources.rasters.point_tiles:make_ledger",
        {},
        {"listed points": tiles.inputs["listed points"], "tiles": tiles},
        options={"own_plots": own_plots},  # unkeyed, because the points' key implies it
        expected_bytes=0,
    )
