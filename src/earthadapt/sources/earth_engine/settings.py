"""Settings of the source `earth_engine`."""

from datetime import date, timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.locations import DOWNLOADS
from earthadapt.runtime.settings import Settings
from earthadapt.sources.interface import FixedModality, SourceSettings
from earthadapt.sources.release.settings import MODALITIES, TILE_SIZE
from earthadapt.tiles.settings import LARGEST_TILE

# A tile's request holds this stage's revision, so under a new one every tile is fetched again.
FETCH_TILES = "earthadapt.sources.earth_engine.shards:fetch_shard"
FOLDER = DOWNLOADS / "earth_engine"
FIRST_YEAR, FIRST_GEDI_YEAR = 2017, 2019
CLIMATE_DELAY = timedelta(days=100)
PIXEL_METRES = 10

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


class EarthEngineSettings(SourceSettings):
    kind: Literal["earth_engine"]
    year: Annotated[int, AfterValidator(finished_year)] = 2020
    months: tuple[Annotated[int, Field(ge=1, le=12)], ...] = ()
    tile_size: Annotated[int, Field(ge=2, le=LARGEST_TILE)] = TILE_SIZE
    remove_overlaps: bool = True
    allow_failures: NonNegativeInt = 0
    assets: Assets = Assets()

    @model_validator(mode="after")
    def _has_a_corner_at_its_centre(self) -> Self:
        if self.tile_size % 2:
            raise FieldError("tile_size", "a tile reaches as far each way. Give an even number.")
        return self

    @property
    def modalities(self) -> dict[str, FixedModality]:
        credit = f"ESA WorldCover {self.worldcover_year}, CC BY 4.0"
        cover = MODALITIES["ESA_WorldCover"].model_copy(update={"credit": credit})
        return MODALITIES | {"ESA_WorldCover": cover}

    @property
    def worldcover_year(self) -> int:
        return 2020 if self.year <= 2020 else 2021

    @property
    def outer_metres(self) -> int:
        """The side of the box that no other tile's may touch: a pixel more each way."""
        return (self.tile_size + 2) * PIXEL_METRES
