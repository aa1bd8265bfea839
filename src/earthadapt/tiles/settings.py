"""The settings `grid` and `splits` of a study, and the names that tile stores reserve."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, PositiveFloat, model_validator

from earthadapt.runtime.errors import FieldError, unknown_name_message
from earthadapt.runtime.settings import Settings, existing_file

CONTINENTS = ("Africa", "Antarctica", "Asia", "Europe", "North America", "Oceania", "South America")
WGS84 = "EPSG:4326"
UTM = "utm"  # each tile in the zone of its point
LOCATION = "location"
# Encoders may read these beside the modalities: degrees, and days since 1970. NaN where unknown.
COORDINATES = ("lon", "lat", "date")
RESERVED_NAMES = (*COORDINATES, "tile", "x", "y", "label", "crs", "transform", "affine", LOCATION)
MAX_TILE_SIZE = 1024
MAX_UTM_TILE_METRES = 2_000_000
DEFAULT_FOLDS = 5
MAX_FOLDS = 20
MAX_GRID_TILES = 1_000_000
REGIONS = ("hold_out", "tune_on", "leave_out")  # the settings that keep tiles out of training
Bounds = tuple[float, float, float, float]


def _parse_region(value: Any) -> str | Path | None:
    if str(value).lower() == "none":
        return None
    if isinstance(value, Path):
        return existing_file(value)
    for continent in CONTINENTS:
        if continent.lower() == str(value).lower().replace("_", " "):
            return continent
    raise ValueError(
        f"{unknown_name_message('continent', value, CONTINENTS)} A polygon file works too."
    )


def _check_crs(text: str) -> str:
    if text != WGS84:
        import pyproj  # every job plans again, and most need no more than the default

        try:
            crs = pyproj.CRS(text)
        except pyproj.exceptions.CRSError as error:
            raise ValueError(f"{text!r} is no CRS. Give a code such as EPSG:32633.") from error
        if not (crs.is_geographic or crs.is_projected):
            raise ValueError(f"{text!r} is no CRS of a map. Give a code such as EPSG:32633.")
    return text


def _check_crs_or_utm(text: str) -> str:
    return UTM if text.lower() == UTM else _check_crs(text)


Crs = Annotated[str, AfterValidator(_check_crs)]
Region = Annotated[str | Path | None, PlainValidator(_parse_region), Field(exclude=True)]


class TileGrid(Settings):
    """The pixels that every layer is resampled to, and the size of a tile."""

    crs: Annotated[str, AfterValidator(_check_crs_or_utm)] = WGS84
    """The tiles' coordinate reference system. For tiles around points, `utm` puts each tile in its
    point's own zone, where it may be at most 2,000 km wide."""
    bounds: Bounds | None = None
    """West, south, east and north, in the units of the CRS. Whole tiles are laid from the
    north-west corner, up to 1,000,000 before `keep`. A task with a label raster needs bounds.
    Around points they limit nothing, and only fix where the pixels begin. `utm` takes none."""
    resolution: PositiveFloat
    """The side of a pixel, in the units of the CRS."""
    tile_size: Annotated[int, Field(ge=1, le=MAX_TILE_SIZE)]
    """The side of a tile, in pixels."""
    centre_latitudes: tuple[float, float] = (-90, 90)
    """Keep only the tiles whose centre lies between these latitudes, with the southern one first.
    It does not apply to tiles around points."""
    origin: Annotated[tuple[float, float], Field(exclude_if=lambda xy: not any(xy))] = (0, 0)
    """For tiles around points without `bounds`: x and y of any corner of a pixel. `init` and
    `tiles` take it from a layer in UTM, so that Landsat is not blurred."""

    @property
    def corner(self) -> tuple[float, float]:
        """A corner of the lattice that the pixels of every tile lie on."""
        return (self.bounds[0], self.bounds[3]) if self.bounds else self.origin

    @model_validator(mode="after")
    def _check_extent(self) -> Self:
        if self.crs == UTM and self.bounds:
            raise FieldError("bounds", f"with {UTM}, every zone has its own. Remove them.")
        if self.bounds and any(self.origin):
            raise FieldError("origin", "the pixels begin at the bounds. Remove one of the two.")
        side = self.resolution * self.tile_size
        if self.crs == UTM and side > MAX_UTM_TILE_METRES:
            raise FieldError(
                "resolution",
                f"a tile would be {side / 1000:,g} km wide, and the limit in a UTM zone is "
                f"{MAX_UTM_TILE_METRES // 1000:,} km. Use smaller or fewer pixels.",
            )
        if self.crs == WGS84 and side > 180 and not self.bounds:
            raise FieldError("resolution", f"it is in degrees. For metres, set crs: {UTM}.")
        return self

    def require_whole_tiles(self) -> None:
        """Refuse bounds that a task with a label raster cannot fill with whole tiles."""
        if not self.bounds:
            raise FieldError("bounds", "is required where labels come from a raster. Add it.")
        west, south, east, north = self.bounds
        if self.crs == WGS84 and (south < -90 or north > 90):
            raise FieldError("bounds", "latitudes end at 90. Give west, south, east, north.")
        if self.centre_latitudes[0] > self.centre_latitudes[1]:
            raise FieldError("centre_latitudes", "give the southern one first.")
        side = self.resolution * self.tile_size * (1 - 1e-9)
        if min(east - west, north - south) < side:
            raise FieldError("bounds", "no whole tile fits. Give west, south, east, north.")
        if (east - west) * (north - south) > MAX_GRID_TILES * side * side:
            raise FieldError(
                "resolution",
                f"the grid has over {MAX_GRID_TILES:,} tiles. Resolution and bounds are in the "
                "units of the CRS; use a coarser one or a smaller area.",
            )


class SplitSettings(Settings):
    """How each task's tiles are divided. A region is a continent, `none`, or a file that OGR reads,
    in any CRS. The polygons of all the file's layers count, and may cross the date line or surround
    a pole. The continents are Africa, Antarctica, Asia, Europe, North America, Oceania and South
    America."""

    prescribed: bool = False
    """Use the splits and band statistics that come with the source, such as the release's. The
    other keys here must then keep their defaults. A source of kind `dataset` always uses its
    own."""
    hold_out: Region = "Africa"
    """The region of the geographic test. No model trains on a tile whose bounding box touches it.
    For a task from your own points, the default is `none`."""
    tune_on: Region = None
    """Another region that no model trains on and that is not scored. It is left free for tuning a
    method by hand."""
    leave_out: Region = None
    """A region that is in no split at all."""
    map_area: Region = None
    """The region that you mean to map. The block size is then chosen so that test plots are as far
    from their training plots as this region is from all plots. It needs folds, and excludes
    `block_km`."""
    train_percent: Annotated[int, Field(ge=1, le=98)] = 70
    """The training tiles, in percent of the tiles outside those regions."""
    val_percent: Annotated[int, Field(ge=1, le=98)] = 15
    """The validation tiles, in percent of the same tiles. What `train_percent` and this leave is
    the random test, so the two must add up to less than 100."""
    seed: Annotated[int, Field(ge=0)] = 42
    """The seed of that division, and of the tiles in each budget."""
    folds: Annotated[int, Field(ge=0, le=MAX_FOLDS)] | None = None
    """The folds of spatial cross-validation, which then replaces the random test. Give 2 or more,
    or 0 for none. The default is 5 for a task from your own points, and otherwise 0."""
    block_km: Annotated[float, Field(ge=1e-3, le=20_000)] | None = None
    """The side of the folds' square blocks, in km. By default it follows from the plots' spread.
    Given without folds, it sends whole blocks to training, validation and the random test, and no
    training tile overlaps a test tile."""

    @property
    def regions(self) -> dict[str, str | Path]:
        return {name: region for name in REGIONS if (region := getattr(self, name))}

    def for_own_points(self) -> Self:
        """Return splits for the user's plots: folds, and no hold-out unless one is named."""
        folds = DEFAULT_FOLDS if self.folds is None else self.folds
        region = self.hold_out if "hold_out" in self.model_fields_set else None
        return self.model_copy(update={"folds": folds, "hold_out": region})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.train_percent + self.val_percent >= 100:
            raise ValueError("train_percent and val_percent must add up to less than 100.")
        if len(set(self.regions.values())) < len(self.regions):
            raise ValueError(f"{', '.join(self.regions)} must each name another region.")
        if self.map_area and (self.block_km or self.folds == 0):
            raise FieldError(
                "map_area", "it sets the blocks of folds. Remove block_km or folds: 0."
            )
        if self.folds == 1:
            raise FieldError("folds", "give at least 2, or 0 for a random test in their place.")
        for name, field in type(self).model_fields.items():
            if self.prescribed and name != "prescribed" and getattr(self, name) != field.default:
                raise FieldError(name, "the source's own splits are in use. Set prescribed: false.")
        return self
