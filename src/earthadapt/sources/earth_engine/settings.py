"""Settings of the source `earth_engine`."""

from datetime import date, timedelta
from operator import not_
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.locations import DOWNLOADS
from earthadapt.runtime.settings import Caption, Name, Names, Settings
from earthadapt.sources.earth_engine.dates import Window, whole_year
from earthadapt.sources.interface import FixedModality, SourceSettings
from earthadapt.sources.release.settings import MODALITIES, TILE_SIZE
from earthadapt.tiles.settings import LARGEST_TILE, RESERVED_NAMES

# A tile's request holds this stage's revision, so under a new one every tile is fetched again.
FETCH_TILES = "earthadapt.sources.earth_engine.shards:fetch_shard"
FOLDER = DOWNLOADS / "earth_engine"
FIRST_YEAR, FIRST_GEDI_YEAR = 2017, 2019
CLIMATE_DELAY = timedelta(days=100)
PIXEL_METRES = 10
MOST_LAYER_BANDS = 1024
NAMES_IN_THE_STORE = ("id", "sentinel2_scene", "biome_name", "ecoregion_name")

AssetId = Annotated[str, Field(pattern=r"^[\w./-]+$")]


class Assets(Settings):
    sentinel2: AssetId = "COPERNICUS/S2_SR_HARMONIZED"
    cloud_probability: AssetId = "COPERNICUS/S2_CLOUD_PROBABILITY"
    sentinel1: AssetId = "COPERNICUS/S1_GRD"
    elevation: AssetId = "projects/sat-io/open-datasets/ASTER/GDEM"
    canopy_height: AssetId = "users/nlang/ETH_GlobalCanopyHeight_2020_10m_v1"
    canopy_height_std: AssetId = "users/nlang/ETH_GlobalCanopyHeightSD_2020_10m_v1"
    dynamic_world: AssetId = "GOOGLE/DYNAMICWORLD/V1"
    worldcover_2020: AssetId = "ESA/WorldCover/v100"
    worldcover_2021: AssetId = "ESA/WorldCover/v200"
    climate: AssetId = "ECMWF/ERA5_LAND/MONTHLY_AGGR"
    ecoregions: AssetId = "RESOLVE/ECOREGIONS/2017"
    gedi: AssetId = "LARSE/GEDI/GEDI04_A_002"
    gedi_index: AssetId = "LARSE/GEDI/GEDI04_A_002_INDEX"


def finished_year(year: int) -> int:
    # Answers are kept for good, so none may be given while data is still to come.
    last = (date.today() - CLIMATE_DELAY).year - 1
    if not FIRST_YEAR <= year <= last:
        raise ValueError(
            f"give a year from {FIRST_YEAR}, when Sentinel-2's surface reflectance begins, to "
            f"{last}, the last that is over and whose climate is published."
        )
    return year


class CatalogueLayer(Settings):
    """A further layer: an image of the catalogue or, with a `reducer`, a collection."""

    asset: AssetId
    bands: Annotated[Names, Field(min_length=1, max_length=MOST_LAYER_BANDS)]
    reducer: Literal["mosaic", "mean", "median", "mode", "min", "max", "sum"] | None = None
    dates: tuple[date, date] | Literal["all"] | None = None  # None: the source's year
    classes: dict[int, str] = {}
    units: str = ""
    credit: Caption = ""

    def window(self, year: int) -> Window | None:
        """The first day, and the day after the last."""
        if self.dates == "all" or not self.reducer:
            return None
        return (self.dates[0], self.dates[1] + timedelta(1)) if self.dates else whole_year(year)

    @property
    def modality(self) -> FixedModality:
        names = tuple(self.classes[code] for code in sorted(self.classes))
        bands = () if names else self.bands
        return FixedModality(bands=bands, classes=names, units=self.units, credit=self.credit)

    @model_validator(mode="after")
    def _can_be_fetched(self) -> Self:
        if self.dates and not self.reducer:
            raise FieldError("dates", "they choose a collection's scenes. Give a `reducer` too.")
        if isinstance(self.dates, tuple) and not self.dates[0] <= self.dates[1] < date.today():
            raise FieldError("dates", "give the first and the last day, which must be over.")
        if self.classes and (len(self.bands) > 1 or self.reducer not in (None, "mosaic", "mode")):
            raise FieldError("classes", "they take one band, and the reducer mosaic or mode.")
        if len(set(self.bands)) < len(self.bands):
            raise FieldError("bands", "one stands twice. List each once.")
        return self


class EarthEngineSettings(SourceSettings):
    kind: Literal["earth_engine"]
    year: Annotated[int, AfterValidator(finished_year)] = 2020
    months: tuple[Annotated[int, Field(ge=1, le=12)], ...] = ()
    tile_size: Annotated[int, Field(ge=2, le=LARGEST_TILE)] = TILE_SIZE
    remove_overlaps: bool = True
    allow_failures: NonNegativeInt = 0
    assets: Assets = Assets()
    layers: Annotated[dict[Name, CatalogueLayer], Field(exclude_if=not_)] = {}

    @model_validator(mode="after")
    def _layers_have_names_of_their_own(self) -> Self:
        for name in self.layers:
            if name in (*MODALITIES, *RESERVED_NAMES, *NAMES_IN_THE_STORE) or name.endswith(
                "_band"
            ):
                raise FieldError(f"layers.{name}", "the tile store uses this name. Rename it.")
        return self

    @model_validator(mode="after")
    def _has_a_corner_at_its_centre(self) -> Self:
        if self.tile_size % 2:
            raise FieldError("tile_size", "a tile reaches as far each way. Give an even number.")
        return self

    @property
    def modalities(self) -> dict[str, FixedModality]:
        credit = f"ESA WorldCover {self.worldcover_year}, CC BY 4.0"
        cover = MODALITIES["ESA_WorldCover"].model_copy(update={"credit": credit})
        further = {name: layer.modality for name, layer in self.layers.items()}
        return MODALITIES | {"ESA_WorldCover": cover} | further

    @property
    def worldcover_year(self) -> int:
        return 2020 if self.year <= 2020 else 2021

    @property
    def outer_metres(self) -> int:
        """The side of the box that no other tile's may touch: a pixel more each way."""
        return (self.tile_size + 2) * PIXEL_METRES
