"""What MMEarth-Bench's released files hold, and the settings of the source `release`.

`MODALITIES` lists the paper's 12 modalities, which the source `earth_engine` fetches too.
"""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from earthadapt.labels.settings import GEDI_TERMS, WOSIS_TERMS
from earthadapt.runtime.errors import unknown_name_message
from earthadapt.runtime.settings import Caption, Settings
from earthadapt.sources.interface import FixedModality, SourceSettings, TaskSettings
from earthadapt.tiles.modality import TWELVE_BANDS
from earthadapt.tiles.task_kinds import TASK_KINDS, TaskKindName

URL = "https://sid.erda.dk/share_redirect/cbMhbwV1yP/mmearth-bench-data/"
TILE_SIZE = 128
BUDGETS = (5, 50, 100)
BYTES_PER_TILE = 767_000  # the release's 59 GB over all its tiles; sizes by file are not published
MAX_STORE_TO_RELEASE_RATIO = 1.2  # the most that a tile store takes, as benchmarks/ checks
TILES_IN_AFRICA = {"biomass": 3_156}  # published for this task only
NO_DATA = "no_data"  # the role of the one file that an import can do without


class ReleasedLabel(Settings):
    """A released task's label, its published number of tiles, and its terms of use."""

    kind: TaskKindName
    units: str = ""
    no_data: float | None = None
    tiles: int
    credit: Caption
    licence: Caption


def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name} {code}" for code in range(count))


_PERIODS = ("previous_month", "month", "year")
_SENTINEL = "Copernicus Sentinel data"
_ERA5 = "ERA5-Land, Copernicus Climate Change Service"
_RESOLVE = "RESOLVE Ecoregions 2017, CC BY 4.0"
MODALITIES = {
    "Sentinel2": FixedModality(bands=TWELVE_BANDS, no_data=65535, units="1e-4", credit=_SENTINEL),
    "Sentinel1": FixedModality(
        bands=tuple(
            f"{orbit}_{polarisation}"
            for orbit in ("ascending", "descending")
            for polarisation in ("VV", "VH", "HH", "HV")
        ),
        no_data=-9999,
        units="dB",
        credit=_SENTINEL,
    ),
    "ASTER_GDEM": FixedModality(
        bands=("elevation", "slope"), no_data=-9999, credit="ASTER GDEM, NASA and METI"
    ),
    "ETH_GCH": FixedModality(
        bands=("height", "height_std"),
        no_data=255,
        units="m",
        credit="ETH Global Canopy Height 2020, CC BY 4.0",
    ),
    "DynamicWorld": FixedModality(
        classes=(
            "water", "trees", "grass", "flooded vegetation", "crops",
            "shrub and scrub", "built", "bare", "snow and ice",
        ),
        no_data=9,
        credit="Dynamic World, CC BY 4.0",
    ),
    "ESA_WorldCover": FixedModality(
        classes=(
            "tree", "shrub", "grass", "crop", "built", "bare or sparse", "snow and ice",
            "water", "herbaceous wetland", "mangrove", "moss and lichen",
        ),
        no_data=11,
        credit="ESA WorldCover 2020, CC BY 4.0",
    ),
    "precipitation": FixedModality(
        bands=_PERIODS, per_pixel=False, no_data=-9999, units="m", credit=_ERA5
    ),
    "temperature": FixedModality(
        bands=tuple(f"{period}_{stat}" for period in _PERIODS for stat in ("max", "mean", "min")),
        per_pixel=False,
        no_data=-9999,
        units="K",
        credit=_ERA5,
    ),
    "geolocation_encoding": FixedModality(
        bands=("cos_lon", "sin_lon", "cos_lat", "sin_lat"), per_pixel=False, encodes="location"
    ),
    "month_encoding": FixedModality(bands=("cos", "sin"), per_pixel=False, encodes="month"),
    # The release does not say which name goes with which code.
    "biome": FixedModality(
        classes=_numbered("biome", 14), per_pixel=False, no_data=14, credit=_RESOLVE
    ),
    "ecoregion": FixedModality(
        classes=_numbered("ecoregion", 846), per_pixel=False, no_data=846, credit=_RESOLVE
    ),
}  # fmt: skip


def _soil(units: str, tiles: int) -> ReleasedLabel:
    credit, licence = WOSIS_TERMS
    return ReleasedLabel(
        kind="tile_regression", units=units, tiles=tiles, credit=credit, licence=licence
    )


LABELS = {
    "biomass": ReleasedLabel(
        kind="pixel_regression",
        units="Mg/ha",
        no_data=-9999,
        tiles=18_393,
        credit=GEDI_TERMS[0],
        licence=GEDI_TERMS[1],
    ),
    "soil_nitrogen": _soil("g/kg", 5_643),
    "soil_organic_carbon": _soil("g/kg", 7_982),
    "soil_pH": _soil("", 8_508),
    "species": ReleasedLabel(
        kind="multilabel",
        tiles=36_410,
        credit="IUCN Red List 2025-1, mammal ranges",
        licence="IUCN Red List terms 3.1, non-commercial use only",
    ),
}


def released_files(task: str) -> dict[str, str]:
    """Return a task's files by their role in the import, relative to the release's root."""
    files = {
        "tiles": f"{task}/{task}.h5",
        "splits": f"{task}/{task}_split_data.json",
        NO_DATA: "no_data_values.json",
    }
    has_classes = TASK_KINDS[LABELS[task].kind].has_several_classes
    return files | ({"classes": f"{task}/{task}_labels.json"} if has_classes else {})


def published_split_sizes(tiles: int, in_africa: int) -> dict[str, int]:
    """Return the split sizes that the authors' rule gives, with their rounding."""
    elsewhere = tiles - in_africa
    train, train_and_val = int(0.7 * elsewhere), int(0.85 * elsewhere)
    half = round(0.5 * train)
    return {
        "train": train,
        "train at 50%": half,
        "train at 5%": round(0.1 * half),
        "val": train_and_val - train,
        "random_test": elsewhere - train_and_val,
        "geographic_test": in_africa,
    }


def local_files(folder: Path, task: str) -> dict[str, Path]:
    """Return a task's files in a local copy, by role. Raise ValueError if one is missing."""
    _require_known_task(task)
    paths = {role: folder / name for role, name in released_files(task).items()}
    for role, path in paths.items():
        if role != NO_DATA and not path.is_file():
            raise ValueError(f"there is no file {path}. Give the folder that holds {task}/.")
    return {role: path for role, path in paths.items() if path.is_file()}


def _require_known_task(task: str) -> str:
    if task not in LABELS:
        raise ValueError(unknown_name_message("released task", task, LABELS))
    return task


class ReleaseSettings(SourceSettings):
    """MMEarth-Bench's released tiles, with their splits and band statistics."""

    kind: Literal["release"]
    """The kind of source."""
    url: Annotated[str, Field(pattern="^https?://")] = URL
    """Where the files are downloaded from. Give another to use a mirror."""
    folder: Path | None = None
    """Files that you have already, in place of the download. It holds `biomass/biomass.h5`, and so
    on. They are keyed by content, so their keys differ from those of a download."""
    modalities: ClassVar[dict[str, FixedModality]] = MODALITIES
    tile_size: ClassVar[int] = TILE_SIZE


class ReleasedTask(TaskSettings):
    """A task on a source of kind `release`."""

    id: Annotated[str, AfterValidator(_require_known_task)]
    """Which of the released tasks it is."""

    @property
    def kind(self) -> TaskKindName:
        return LABELS[self.id].kind

    @property
    def credit(self) -> str:
        return f"{LABELS[self.id].credit}, through MMEarth-Bench; {LABELS[self.id].licence}"
