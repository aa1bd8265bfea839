"""The `Source` class for each `kind` of entry under a study's `sources`."""

from pathlib import Path
from typing import Any

from earthadapt.sources.chips.source import ChipSource
from earthadapt.sources.datasets.source import DatasetSource
from earthadapt.sources.earth_engine.source import EarthEngineSource
from earthadapt.sources.interface import Source, SourceSettings, TaskSettings
from earthadapt.sources.rasters.source import RasterSource
from earthadapt.sources.release.source import ReleaseSource
from earthadapt.sources.table.source import TableSource

SOURCE_KINDS: dict[str, type[Source[Any, Any]]] = {
    "rasters": RasterSource,  # type: ignore[type-abstract]
    "release": ReleaseSource,
    "earth_engine": EarthEngineSource,
    "dataset": DatasetSource,
    "table": TableSource,
    "chips": ChipSource,  # type: ignore[type-abstract]
}


def path_fields() -> set[str]:
    """Return the names of the sources' and tasks' own settings that hold a path."""
    classes = (*SourceSettings.__subclasses__(), *TaskSettings.__subclasses__())
    fields = (item for cls in classes for item in cls.model_fields.items())
    return {name for name, field in fields if field.annotation in (Path, Path | None)}
