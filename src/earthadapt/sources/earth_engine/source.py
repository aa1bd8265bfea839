"""The recipes that lead from a task's points to its tile store, and the checks before they run.

The jobs are, in order: the points, shards that fetch their tiles, the ledger, and the store.
"""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.revisions import revision_of
from earthadapt.labels.settings import GediPoints, IucnPoints
from earthadapt.runtime.errors import FieldError
from earthadapt.sources.earth_engine.settings import FETCH_TILES, EarthEngineSettings
from earthadapt.sources.points import PointSource

if TYPE_CHECKING:
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor

FIRST_GEDI_YEAR = 2019
_FETCH_ECOREGIONS = "earthadapt.sources.earth_engine.fetching:fetch_ecoregions"
_SAMPLE_GEDI = "earthadapt.sources.earth_engine.biomass:sample_points"


class EarthEngineSource(PointSource[EarthEngineSettings]):
    """Fetches a tile from Earth Engine around each of the task's points."""

    settings_class = EarthEngineSettings

    def tiles(self) -> Artifact:
        source, points = self.settings, self._points()
        credits = dict.fromkeys(m.credit for m in source.modalities.values() if m.credit)
        revision = revision_of(FETCH_TILES)
        # How the work is divided changes no tile, so the shards are in no key below.
        shards = {
            f"shard {shard}": Artifact(
                stages.SHARD,
                f"{self.name}/{shard}",
                FETCH_TILES,
                {"source": source, "shard": shard, "shards": self.connection.shards},
                {"points": points},
                recipe_number=revision,
                options={"connection": self.connection},
                expected_bytes=0,
                licence=f"Earth Engine's terms of service, and those of: {'; '.join(credits)}",
            )
            for shard in range(self.connection.shards)
        }
        ledger = Artifact(
            stages.LEDGER,
            self.name,
            "earthadapt.sources.earth_engine.assembly:make_ledger",
            {"source": source, "recipe": revision},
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
        source, points = self.settings, self.task.points
        side = source.outer_metres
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
        if self.points_file and self.points_file.pixels:
            message = "polygons are sampled at the pixels of your own rasters only. Remove it."
            raise FieldError(f"tasks.{self.name}.points.pixels", message)
        if self.points_file and self.points_file.date:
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
        """Return the receipts that list a missing tile file, so that their shards run again."""
        tiles = self.tiles()
        ledger = self.ledger(tiles).path
        if tiles.path not in to_be_made and ledger not in to_be_made:
            return []
        incomplete = []
        for shard in tiles.unkeyed_inputs.values():
            if shard.path.exists():
                receipt = json.loads(shard.path.read_bytes())
                # Failures that the ledger has accepted are not retried.
                accepted = set(receipt["failures"]) if ledger.exists() else set()
                if not all(Path(file).exists() for file in set(receipt["files"]) - accepted):
                    incomplete.append(shard.path)
        return incomplete

    def before_jobs(self, due: Sequence[Artifact], check_libraries: bool) -> None:
        if any("connection" in artifact.options for artifact in due):
            from earthadapt.sources.earth_engine.live_check import check_access

            check_access(self.settings, self.connection)

    def make_extractor(self, request: "ExtractionRequest") -> "TileExtractor":
        from earthadapt.sources.earth_engine.extraction import EarthEngineExtractor

        return EarthEngineExtractor(self.settings, self.connection, request)
