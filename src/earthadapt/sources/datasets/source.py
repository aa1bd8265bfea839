"""The recipe of a published data set's tiles, and what it needs before any job starts."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.checksums import tell_jobs
from earthadapt.runtime.importing import require_library
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.datasets.settings import DatasetSettings, DatasetTask, FieldsTask
from earthadapt.sources.interface import MissingFiles, Source
from earthadapt.tiles.settings import SplitSettings

PACKAGE = "earthadapt.sources.datasets"
FETCH_RECIPE = 1


class DatasetSource(Source[DatasetSettings, DatasetTask]):
    settings_class = DatasetSettings

    @classmethod
    def read_task(cls, entry: Mapping[str, Any], settings: DatasetSettings) -> DatasetTask:
        task = (FieldsTask if settings.data_set.countries else DatasetTask).model_validate(entry)
        task._data_set = settings.data_set
        task.check()
        return task

    def tiles(self) -> Artifact:
        """Return the recipe. Fetched files are keyed by their request, and others by content."""
        source, task = self.settings, self.task
        reader = f"{PACKAGE}.{source.name}:chips"
        copies = [source.copy_of(part) for part in task.parts]
        fetched = task.parts if source.is_fetched else ()
        return Artifact(
            stages.TILES,
            self.name,
            f"{PACKAGE}.importing:import_chips",
            {
                "reader": reader,
                "reader_options": task.reader_options,
                "kind": task.kind,
                "tile_size": source.tile_size,
                # As lists, because their order is the store's.
                "layers": [*source.modalities.items()],
                "classes": [(own, task.renaming.get(own)) for own in source.data_set.classes],
                "class_names": task.class_names,
                "all_test": task.splits == "all_test",
                "splits": task.stored_splits,
                "checksums": None if fetched else [source.checksum_of(copy) for copy in copies],
            },
            {f"receipt {part}".strip(): _receipt(source.name, part) for part in fetched},
            also_uses=(reader,),
            options={"folder": source.location_of_files, "copies": copies},
            look_in="tiles/*",
        )

    def splits(self, asked: SplitSettings) -> SplitSettings:
        return SplitSettings(prescribed=True).model_copy(update={"hold_out": None})

    def own_splits(self) -> tuple[str, ...]:
        return self.task.stored_splits

    def class_names(self) -> tuple[str, ...]:
        return self.task.class_names

    def has_positions(self) -> bool:
        return self.settings.data_set.has_positions

    def before_jobs(self, due: Sequence[Artifact], check_libraries: bool) -> MissingFiles | None:
        source, data_set = self.settings, self.settings.data_set
        stores = [artifact for artifact in due if artifact.stage is stages.TILES]
        if check_libraries and stores and data_set.torchgeo_lists:
            require_library("torchgeo", f"sources.{self.task.source}")
        tell_jobs(source.checksums.items())
        lacking = {
            store.path: missing
            for store in ([] if source.is_fetched else stores)
            if (missing := [path for copy in store.options["copies"] for path in copy.missing])
        }
        if not lacking:
            return None
        first = next(iter(lacking.values()))[0]
        message = f"sources.{self.task.source}: there is no {first}. {_remedy(source)}"
        return MissingFiles(message, set(lacking))


@cache
def _receipt(name: str, country: str) -> Artifact:
    """Return a fetch's recipe. Its receipt lies among the files, and is deleted with them."""
    copy = DatasetSettings.model_validate({"kind": "dataset", "name": name}).copy_of(country)
    return Artifact(
        stages.DATA_SET,
        f"{name}/{country}",
        f"{PACKAGE}.fetching:fetch",
        {"country": country} if country else {},
        recipe_number=FETCH_RECIPE,
        options={"name": name, "copy": copy},
        expected_bytes=DATA_SETS[name].download_bytes,
        licence=DATA_SETS[name].credit,
    )


def _remedy(source: DatasetSettings) -> str:
    data_set, folder = source.data_set, source.location_of_files
    layout = ", ".join(data_set.needs).format(country="<country>")
    if data_set.by_hand:
        return (
            f"{data_set.title} has to be downloaded by hand ({data_set.licence}). "
            f"{data_set.by_hand}. Unzip it into {folder}/, which must then hold {layout}. For a "
            "copy elsewhere, give the source a `folder`."
        )
    holder = folder / "<country>" if data_set.countries else folder
    return f"{holder}/ must hold {layout}. Correct `folder`, or remove it to download the data."
