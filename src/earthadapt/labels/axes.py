"""The usual names of the columns that hold a position."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import matches, without_units

_BEFORE = ("", "gps", "decimal", "site", "plot", "point", "center", "centre", "centroid", "dd")
_AFTER = ("", "dd", "dec", "decimal", "deg", "degrees", "dms", "wgs84", "lowestmode", "d")
GEOMETRY = ("geometry", "geom", "wkt", "thegeom", "wktgeom", "geo", "geojson")


def _spelt(*stems: str) -> set[str]:
    return {"".join(parts) for parts in product(_BEFORE, stems, _AFTER)}


@dataclass(frozen=True)
class Axis:
    setting: str
    sides: tuple[str, str]  # the positive one first
    stems: tuple[str, ...]
    others: tuple[str, ...]
    projected: tuple[str, ...]

    @property
    def names(self) -> list[set[str]]:
        """The usual names of its column, the likeliest first."""
        positive, negative = (
            {stem + end for stem in self.stems for end in (side[0], side)} for side in self.sides
        )
        spelt = _spelt(*self.stems) | positive
        return [set(self.stems), spelt, negative, set(self.others), set(self.projected)]

    @property
    def hemispheres(self) -> str:
        return "".join(side[0] for side in self.sides).upper()


LON = Axis(
    "lon",
    ("east", "west"),
    ("lon", "long", "longitude", "lng", "longitud", "lange", "langengrad", "longitudine"),
    ("x", "pointx", "xcoord", "coordx", "xcoordinate", "xlondd", "gpsx"),
    ("easting", "eastings", "east", "utmx", "xutm", "utme", "utmeasting", "rechtswert"),
)
LAT = Axis(
    "lat",
    ("north", "south"),
    ("lat", "latitude", "latitud", "breite", "breitengrad", "latitudine"),
    ("y", "pointy", "ycoord", "coordy", "ycoordinate", "ylatdd", "gpsy"),
    ("northing", "northings", "north", "utmy", "yutm", "utmn", "utmnorthing", "hochwert"),
)
_EVERY_NAME = {axis: set().union(*axis.names) for axis in (LON, LAT)}


def names_a_position(cells: Sequence[str], settings: TablePoints) -> bool:
    found = {without_units(cell) for cell in cells}
    return bool(found.intersection(GEOMETRY)) or all(
        matches(given, cells) if given else found & _EVERY_NAME[axis]
        for axis, given in ((LON, settings.lon), (LAT, settings.lat))
    )
