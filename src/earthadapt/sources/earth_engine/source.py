"""The recipes between a task's points and its tile store."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.revisions import revision_of
from earthadapt.labels.settings import GediPoints, IucnPoints
from earthadapt.runtime.errors import FieldError
from earthadapt.sources.earth_engine.settings import (
    FETCH_TILES,
    FIRST_GEDI_YEAR,
    EarthEngineSettings,
)
from earthadapt.sources.points import PointSource

if TYPE_CHECKING:
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor

_FETCH_ECOREGIONS = "earthadapt.sources.earth_engine.fetching:fetch_names"
_SAMPLE_GEDI = "earthadapt.sources.earth_engine.biomass:sample_points"


class EarthEngineSource(PointSource[EarthEngineSettings]):
    settings_class = EarthEngineSettings

    def tiles(self) -> Artifact:
        source, points, count = self.settings, self._points(), self.connection.shards
        credits = dict.fromkeys(each.credit for each in source.modalities.values() if each.credit)
        recipe = revision_of(FETCH_TILES)
        # How the work is divided changes no tile, so the shards are in no key below.
        shards = {
            f"shard {shard}": Artifact(
                stages.SHARD,
                f"{self.name}/{shard}",
                FETCH_TILES,
                {"source": source, "shard": shard, "shards": count},
                {"points": points},
                recipe_number=recipe,
                options={"connection": self.connection},
                expected_bytes=0,
                licence=f"Earth Engine's terms of service, and those of: {'; '.join(credits)}",
            )
            for shard in range(count)
        }
        ledger = Artifact(
            stages.LEDGER,
            self.name,
            "earthadapt.sources.earth_engine.assembly:make_ledger",
            {"source": source, "recipe": recipe},
            {"points": points},
            unkeyed_inputs=shards,
            expected_bytes=0,
        )
        return Artifact(
            stages.TILES,
            self.name,
            "earthadapt.sources.earth_engine.assembly:make_store",
            {"source": source, "task_kind": self.task.kind, "layers": [*source.modalities.items()]},
            {"points": points, "ledger": ledger, "ecoregions": self._ecoregions()},
            unkeyed_inputs=shards,
        )

    def ledger(self, tiles: Artifact) -> Artifact:
        return cast(Artifact, tiles.inputs["ledger"])

    def _ecoregions(self) -> Artifact:
        return Artifact(
            stages.DOWNLOAD,
            "ecoregions",
            _FETCH_ECOREGIONS,
            {"asset": self.settings.assets.ecoregions},
            recipe_number=revision_of(_FETCH_ECOREGIONS),
            options={"connection": self.connection},
            extension=".json",
            expected_bytes=0,
        )

    def _points(self) -> Artifact:
        source, points, side = self.settings, self.task.points, self.settings.outer_metres
        if isinstance(points, GediPoints):
            return Artifact(
                stages.POINTS,
                self.name,
                _SAMPLE_GEDI,
                {"settings": points, "year": source.year, "side": side, "assets": source.assets},
                {"ecoregions": self._ecoregions()},
                recipe_number=revision_of(_SAMPLE_GEDI),
                options={"connection": self.connection},
            )
        if isinstance(points, IucnPoints):
            function = "earthadapt.labels.published:make_iucn_points"
            settings = {"settings": points, "side": side}
            files = {"ranges": points.file, "region": points.region}
            return Artifact(stages.POINTS, self.name, function, settings, files)
        return self.listed_points(side if source.remove_overlaps else None)

    def check_task(self) -> None:
        if self.own_file and self.own_file.pixels:
            message = "polygons are sampled at the pixels of your own rasters only. Remove it."
            raise FieldError(f"tasks.{self.name}.points.pixels", message)
        if self.own_file and self.own_file.date:
            message = "Earth Engine's tiles have their scenes' dates. Remove this setting."
            raise FieldError(f"tasks.{self.name}.points.date", message)

    def check_selected(self, other_tasks: Sequence[str]) -> None:
        points = self.task.points
        if isinstance(points, IucnPoints) and not points.file.is_file():
            without = f' To run without this task, add --config "tasks=[{", ".join(other_tasks)}]".'
            raise FieldError(
                f"tasks.{self.name}.points.file",
                f"there is no file {points.file}. IUCN's terms ask you to fetch the range maps "
                "yourself: sign in at https://www.iucnredlist.org/resources/spatial-data-download, "
                f"download the polygons of Terrestrial Mammals, and unzip them into "
                f"{points.file.parent}/, or name the .shp file here."
                + (without if other_tasks else ""),
            )
        if isinstance(points, GediPoints) and self.settings.year < FIRST_GEDI_YEAR:
            message = f"GEDI's shots begin in {FIRST_GEDI_YEAR}. Give a later year."
            raise FieldError(f"sources.{self.task.source}.year", message)

    def incomplete_files(self, to_be_made: Collection[Path]) -> list[Path]:
        tiles = self.tiles()
        ledger = self.ledger(tiles).path
        if tiles.path not in to_be_made and ledger not in to_be_made:
            return []
        receipts = (shard.path for shard in tiles.unkeyed_inputs.values())
        return [each for each in receipts if is_incomplete(each, ledger.exists())]

    def before_jobs(self, due: Sequence[Artifact], check_libraries: bool) -> None:
        if any("connection" in artifact.options for artifact in due):
            from earthadapt.sources.earth_engine.live_check import check_access

            check_access(self.settings, self.connection)

    def cutter(self, request: "ExtractionRequest") -> "TileExtractor":
        from earthadapt.sources.earth_engine.extraction import EarthEngineExtractor

        return EarthEngineExtractor(self.settings, self.connection, request)


def is_incomplete(receipt: Path, failures_are_settled: bool) -> bool:
    """Whether it lists a tile that is absent. Its shard then has to run again, for just those."""
    if not receipt.exists():
        return False
    listed = json.loads(receipt.read_bytes())
    files = set(listed["files"]) - set(listed["failures"] if failures_are_settled else ())
    return not all(Path(file).exists() for file in files)
