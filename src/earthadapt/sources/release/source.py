"""The recipes that download a task of MMEarth-Bench's release, and import it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs
from earthadapt.runtime.errors import FieldError
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.sources.interface import Source, download_recipe
from earthadapt.sources.release import settings as release
from earthadapt.sources.release.settings import LABELS, ReleasedTask, ReleaseSettings

if TYPE_CHECKING:
    from earthadapt.sources.extraction import ExtractionRequest, TileExtractor


class ReleaseSource(Source[ReleaseSettings, ReleasedTask]):
    """Imports a task's tiles, splits and band statistics from the released files."""

    settings_class = ReleaseSettings
    predefined_budgets = release.BUDGETS

    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: ReleaseSettings) -> ReleasedTask:
        return ReleasedTask.model_validate(entry)

    def tiles(self) -> Artifact:
        task, folder = self.task.id, self.settings.folder
        files = release.local_files(folder, task) if folder else {}
        typical_size = LABELS[task].tiles * release.BYTES_PER_TILE
        size = files["tiles"].stat().st_size if files else typical_size
        return Artifact(
            stages.TILES,
            self.name,
            "earthadapt.sources.release.importing:import_task",
            # The layers are a list, because their order is the store's.
            {"task": task, "label": LABELS[task], "layers": [*release.MODALITIES.items()]},
            files or self._downloads(size),
            expected_bytes=round(release.MAX_STORE_TO_RELEASE_RATIO * size),
            reuse_from="tiles/*",
        )

    def _downloads(self, size: int) -> Inputs:
        label = LABELS[self.task.id]
        terms = f"{label.credit}, through MMEarth-Bench: {label.licence}"
        return {
            role: download_recipe(
                Path(name).stem,
                Path(name).suffix,
                "fetch_url",
                {"url": f"{self.settings.url.rstrip('/')}/{name}"},
                expected_bytes=size if role == "tiles" else 0,
                licence=terms if role == "tiles" else "",
            )
            for role, name in release.released_files(self.task.id).items()
        }

    def published_tile_count(self) -> int:
        return LABELS[self.task.id].tiles

    def predefined_split_names(self) -> tuple[str, ...]:
        return ("train", "val", "random_test", "geographic_test")

    def check_selected(self, other_tasks: Sequence[str]) -> None:
        try:
            if self.settings.folder:
                release.local_files(self.settings.folder, self.task.id)
        except ValueError as error:
            raise FieldError(f"sources.{self.task.source}.folder", str(error)) from error

    def make_extractor(self, request: "ExtractionRequest") -> "TileExtractor":
        from earthadapt.sources.earth_engine.extraction import EarthEngineExtractor

        # The release was made from Earth Engine, by the same recipe and for the same year.
        source = EarthEngineSettings(kind="earth_engine", tile_size=request.trained.tile_size)
        return EarthEngineExtractor(source, self.connection, request)
