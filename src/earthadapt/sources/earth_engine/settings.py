"""Settings of the source `earth_engine`, and the date windows in which scenes are sought."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from operator import not_
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.locations import DOWNLOADS
from earthadapt.runtime.settings import Caption, Name, Names, Settings
from earthadapt.sources.interface import FixedModality, SourceSettings, refuse_reserved_names
from earthadapt.sources.release.settings import MODALITIES, TILE_SIZE
from earthadapt.tiles.settings import MAX_TILE_SIZE

# A tile's file name depends on this stage's revision, so a new revision fetches every tile again.
FETCH_TILES = "earthadapt.sources.earth_engine.fetching:fetch_shard"
FOLDER = DOWNLOADS / "earth_engine"
FIRST_YEAR = 2017
CLIMATE_DELAY = timedelta(days=100)
PIXEL_METRES = 10
MAX_LAYER_BANDS = 1024
NAMES_IN_THE_STORE = ("id", "sentinel2_scene", "biome_name", "ecoregion_name")
NORTHERN_SEASON, SOUTHERN_SEASON = (5, 6, 7, 8, 9), (1, 2, 3, 11, 12)  # growing months

Window = tuple[date, date]  # the first day, and the day after the last, as in Earth Engine
AssetId = Annotated[str, Field(pattern=r"^[\w./-]+$")]


class Assets(Settings):
    """The ids of the assets that the paper's modalities and GEDI's labels come from. Give another
    id for one that has moved."""

    sentinel2: AssetId = "COPERNICUS/S2_SR_HARMONIZED"
    """Sentinel-2's surface reflectance, for `Sentinel2`."""
    cloud_probability: AssetId = "COPERNICUS/S2_CLOUD_PROBABILITY"
    """The cloud probabilities by which a Sentinel-2 scene is chosen."""
    sentinel1: AssetId = "COPERNICUS/S1_GRD"
    """The radar scenes, for `Sentinel1`."""
    elevation: AssetId = "projects/sat-io/open-datasets/ASTER/GDEM"
    """The elevation model, for `ASTER_GDEM`."""
    canopy_height: AssetId = "users/nlang/ETH_GlobalCanopyHeight_2020_10m_v1"
    """The canopy height, for `ETH_GCH`."""
    canopy_height_std: AssetId = "users/nlang/ETH_GlobalCanopyHeightSD_2020_10m_v1"
    """The standard deviation of the canopy height, for `ETH_GCH`."""
    dynamic_world: AssetId = "GOOGLE/DYNAMICWORLD/V1"
    """The land cover, for `DynamicWorld`."""
    worldcover_2020: AssetId = "ESA/WorldCover/v100"
    """The land cover for `ESA_WorldCover`, up to the year 2020."""
    worldcover_2021: AssetId = "ESA/WorldCover/v200"
    """The land cover for `ESA_WorldCover`, from the year 2021 on."""
    climate: AssetId = "ECMWF/ERA5_LAND/MONTHLY_AGGR"
    """The monthly climate, for `precipitation` and `temperature`."""
    ecoregions: AssetId = "RESOLVE/ECOREGIONS/2017"
    """The polygons, for `biome` and `ecoregion`."""
    gedi: AssetId = "LARSE/GEDI/GEDI04_A_002"
    """The folder of GEDI L4A's tables of shots, for biomass labels."""
    gedi_index: AssetId = "LARSE/GEDI/GEDI04_A_002_INDEX"
    """The index of those tables."""


def _require_finished_year(year: int) -> int:
    # Tiles are cached for good, so none may be fetched while data is still to come.
    last = (date.today() - CLIMATE_DELAY).year - 1
    if not FIRST_YEAR <= year <= last:
        raise ValueError(
            f"give a year from {FIRST_YEAR}, when Sentinel-2's surface reflectance begins, to "
            f"{last}, the last that is over and whose climate is published."
        )
    return year


class CatalogueLayer(Settings):
    """A further modality from Earth Engine's catalogue: an image or, with a `reducer`, a
    collection. It is resampled by nearest neighbour, and no cloud is masked."""

    asset: AssetId
    """The id of the image or collection."""
    bands: Annotated[Names, Field(min_length=1, max_length=MAX_LAYER_BANDS)]
    """The names of the bands to fetch."""
    reducer: Literal["mosaic", "mean", "median", "mode", "min", "max", "sum"] | None = None
    """How a collection's scenes become one image. A single image takes none."""
    dates: tuple[date, date] | Literal["all"] | None = None
    """The first and last day of a collection's scenes, or `all`. By default they are those of the
    source's `year`."""
    classes: dict[int, str] = {}
    """For one band of classes, the name of each code. Other codes are no data. A collection of
    classes takes the reducer `mosaic` or `mode`."""
    units: str = ""
    """The units of the values, for the report."""
    credit: Caption = ""
    """Whom to credit for the layer in the report."""

    def window(self, year: int) -> Window | None:
        """Return the dates of the scenes to reduce, or None if dates do not restrict them."""
        if self.dates == "all" or not self.reducer:
            return None
        return (self.dates[0], self.dates[1] + timedelta(1)) if self.dates else whole_year(year)

    @property
    def modality(self) -> FixedModality:
        names = tuple(self.classes[code] for code in sorted(self.classes))
        bands = () if names else self.bands
        return FixedModality(bands=bands, classes=names, units=self.units, credit=self.credit)

    @model_validator(mode="after")
    def _check_layer(self) -> Self:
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
    """The paper's 12 modalities around any points, fetched from Earth Engine."""

    kind: Literal["earth_engine"]
    """The kind of source."""
    year: Annotated[int, AfterValidator(_require_finished_year)] = 2020
    """The year of the scenes, from 2017 on. It must have been over for 100 days, so that its
    climate is published. Sentinel-2 is not global before 2019, and canopy height is always that of
    2020."""
    months: tuple[Annotated[int, Field(ge=1, le=12)], ...] = ()
    """The months in which to look for scenes, such as `[1, 2, 12]`; by default the growing
    season."""
    tile_size: Annotated[int, Field(ge=2, le=MAX_TILE_SIZE)] = TILE_SIZE
    """The side of a tile, in pixels of 10 m. It must be even."""
    remove_overlaps: bool = True
    """Thin the points of a table or of WoSIS until no two tiles meet."""
    allow_failures: NonNegativeInt = 0
    """How many of a task's tiles may fail, and be left out of its store."""
    assets: Assets = Assets()
    """Other ids for assets that have moved."""
    layers: Annotated[dict[Name, CatalogueLayer], Field(exclude_if=not_)] = {}
    """Further modalities from the catalogue, by name."""

    @model_validator(mode="after")
    def _check_names_and_size(self) -> Self:
        refuse_reserved_names("layers", self.layers, *MODALITIES, *NAMES_IN_THE_STORE)
        if self.tile_size % 2:
            raise FieldError("tile_size", "a tile reaches as far each way. Give an even number.")
        return self

    @property
    def modalities(self) -> dict[str, FixedModality]:
        credit = f"ESA WorldCover {self.worldcover_year}, CC BY 4.0"
        cover = MODALITIES["ESA_WorldCover"].model_copy(update={"credit": credit})
        extra = {name: layer.modality for name, layer in self.layers.items()}
        return MODALITIES | {"ESA_WorldCover": cover} | extra

    @property
    def worldcover_year(self) -> int:
        return 2020 if self.year <= 2020 else 2021

    @property
    def outer_metres(self) -> int:
        """The side of a tile plus a pixel each way, which is the square tested for overlaps."""
        return (self.tile_size + 2) * PIXEL_METRES


def month_start(day: date, months_later: int = 0) -> date:
    """Return the first day of the month of `day`, or of one that many months later."""
    year, month = divmod(12 * day.year + day.month - 1 + months_later, 12)
    return date(year, month + 1, 1)


def date_of(milliseconds: float) -> date:
    """Return the UTC date of an Earth Engine timestamp."""
    return datetime.fromtimestamp(milliseconds / 1000, UTC).date()


def whole_year(year: int) -> Window:
    return date(year, 1, 1), date(year + 1, 1, 1)


def months_up_to(day: date, count: int) -> Window:
    """Return the window of `count` months that ends with the month of `day`."""
    return month_start(day, 1 - count), month_start(day, 1)


def month_windows(year: int, months: Iterable[int]) -> tuple[Window, ...]:
    """Return the windows that cover these months of a year, where 1 is January."""
    return _merge_windows(months_up_to(date(year, month, 1), 1) for month in months)


def leaf_windows(year: int, seasons: Iterable[tuple[int, int]]) -> tuple[Window, ...]:
    """Return windows from each season's first and last day of the year, where 1 is 1 January."""
    start, end = whole_year(year)
    return _merge_windows(
        (start + timedelta(max(int(first), 1) - 1), min(start + timedelta(int(last)), end))
        for first, last in seasons
    )


def _merge_windows(windows: Iterable[Window]) -> tuple[Window, ...]:
    """Sort the windows, join those that touch or overlap, and drop empty ones."""
    merged: list[Window] = []
    for start, end in sorted(windows):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return tuple(merged)
