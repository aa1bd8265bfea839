"""The settings `grid` and `splits` of a study, and the names that tile stores reserve."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, PositiveFloat, model_validator

from earthadapt.runtime.errors import FieldError, unknown_name_message
from earthadapt.runtime.locations import COUNTRY_OUTLINES
from earthadapt.runtime.settings import Settings, existing_file

CONTINENTS = ("Africa", "Antarctica", "Asia", "Europe", "North America", "Oceania", "South America")
COUNTRY_SEPARATOR = ", "  # a region of several countries is held as one text
SEVERAL_REGIONS = "held-out regions"  # what the report calls them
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
    return existing_file(value) if isinstance(value, Path) else parse_names(value)


def parse_names(value: Any) -> str:
    """Return a continent's name, or the usual names of some countries as one text."""
    for continent in CONTINENTS:
        if _spelling(continent) == _spelling(value):
            return continent
    names = value if isinstance(value, list | tuple) else str(value).split(",")
    countries = _country_names()
    if not names:
        raise ValueError("the list is empty. Name a country, or give none.")
    for name in names:
        if _spelling(name) in map(_spelling, CONTINENTS):
            raise ValueError(f"{name} is a continent, and a list takes countries alone.")
        if _spelling(name) not in countries:
            known = dict.fromkeys([*CONTINENTS, *countries.values()])
            message = unknown_name_message("continent or country", str(name).strip(), known)
            raise ValueError(f"{message} A polygon file works too.")
    return COUNTRY_SEPARATOR.join(sorted({countries[_spelling(name)] for name in names}))


def _parse_hold_out(value: Any) -> str | Path | dict[str, str | Path] | None:
    if not isinstance(value, Mapping):
        return _parse_region(value)
    regions = {}
    for name, entry in value.items():
        try:
            if region := _parse_region(entry):
                regions[str(name)] = region
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    if not 2 <= len(regions) <= MAX_FOLDS or "" in regions:
        raise ValueError(f"name 2 to {MAX_FOLDS} regions to hold out in turn, or give one alone.")
    return regions


def _spelling(name: object) -> str:
    return str(name).replace("_", " ").strip().casefold()


@cache
def _country_names() -> dict[str, str]:
    """Return each country's usual name, by the `_spelling` of its names and ISO codes."""
    features = json.loads(COUNTRY_OUTLINES.read_bytes())["features"]
    return {
        _spelling(name): names["country"]
        for names in (feature["properties"] for feature in features)
        for name in (names["country"], *names["also"])
    }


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
HoldOut = Annotated[
    str | Path | dict[str, str | Path] | None, PlainValidator(_parse_hold_out), Field(exclude=True)
]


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
    """How each task's tiles are divided. A region is a continent, a country, a list of countries,
    `none`, or a file that OGR reads, in any CRS. The polygons of all the file's layers count, and
    may cross the date line or surround a pole. The continents are Africa, Antarctica, Asia, Europe,
    North America, Oceania and South America. A country goes by its English name or ISO code."""

    prescribed: bool = False
    """Use the splits and band statistics that come with the source, such as the release's. The
    other keys here must then keep their defaults. A source of kind `dataset` always uses its
    own."""
    hold_out: HoldOut = "Africa"
    """The region of the geographic test. No model trains on a tile whose bounding box touches it.
    Several regions by name, as in `{north: [Sweden, Finland], south: Italy}`, are each held out in
    turn, by a model of their own. For a task from your own points, the default is `none`."""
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
    def in_turn(self) -> dict[str, str | Path]:
        """The regions that are each held out in turn, by name."""
        return self.hold_out if isinstance(self.hold_out, dict) else {}

    @property
    def regions(self) -> dict[str, str | Path]:
        """Every region by its setting, such as `tune_on`, or `hold_out.north` for one in turn."""
        single = {key: getattr(self, key) for key in REGIONS}
        regions = {key: region for key, region in single.items() if isinstance(region, str | Path)}
        return regions | {f"hold_out.{name}": region for name, region in self.in_turn.items()}

    @property
    def hold_out_name(self) -> str:
        """What the report calls the geographic test's region. It is empty if there is none."""
        if isinstance(self.hold_out, str):
            return " and ".join(self.hold_out.rsplit(COUNTRY_SEPARATOR, 1))
        if isinstance(self.hold_out, Path):
            return self.hold_out.stem
        return SEVERAL_REGIONS if self.hold_out else ""

    @property
    def fold_count(self) -> int:
        """How many models a run fits beside the final one: one for each fold or region in turn."""
        return self.folds or len(self.in_turn)

    def for_own_points(self) -> Self:
        """Return splits for the user's plots: folds, and no hold-out unless one is named."""
        folds = DEFAULT_FOLDS if self.folds is None and not self.in_turn else self.folds
        region = self.hold_out if "hold_out" in self.model_fields_set else None
        return self.model_copy(update={"folds": folds, "hold_out": region})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.train_percent + self.val_percent >= 100:
            raise ValueError("train_percent and val_percent must add up to less than 100.")
        owners: dict[str | Path, str] = {}
        for key, region in self.regions.items():
            parts = region.split(COUNTRY_SEPARATOR) if isinstance(region, str) else [region]
            for part in parts:
                if owners.setdefault(part, key) != key:
                    raise ValueError(f"{owners[part]}, {key} must each name another region.")
        if self.in_turn and self.folds:
            raise FieldError("folds", "the regions of hold_out take their place. Remove this key.")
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
