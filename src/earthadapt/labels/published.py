"""The job that makes a soil task's points from the WoSIS snapshot.

The job that draws the species task's points from IUCN range maps.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile, is_zipfile

import geopandas
import numpy as np
import pandas as pd
import shapely

from earthadapt.labels.ledger import DROPPED, MERGED, LedgerEntry
from earthadapt.labels.merging import depth_mean, overlapping
from earthadapt.labels.point_set import Points, outer_boxes, reach
from earthadapt.labels.settings import IucnPoints, WosisPoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import NAME_THE_ENCODING, decoded
from earthadapt.tiles.regions import read_region, touching

# Each property's code in the file names, and its units.
PROPERTIES = {
    "nitrogen": ("nitkjd", "g/kg"),
    "organic_carbon": ("orgc", "g/kg"),
    "pH": ("phaq", ""),
}
DEEPEST_CM = 5
PRECISE = "Circa 100 m"
NUMBERS = ["profile_id", "longitude", "latitude", "upper_depth", "lower_depth", "value_avg"]
UNCERTAINTY = "positional_uncertainty"


def make_wosis_points(job: Job, settings: WosisPoints, side: float | None) -> None:
    code, units = PROPERTIES[settings.property]
    layers = _read_snapshot(job.inputs["file"], code, settings.encoding)
    near_the_top = layers[(layers["upper_depth"] < DEEPEST_CM) | _is_topsoil(layers)]
    candidates = layers.loc[_is_topsoil(layers), "profile_id"].unique()
    job.log.info(
        f"{len(candidates):,} of {layers['profile_id'].nunique():,} profiles have a layer within "
        f"0 to {DEEPEST_CM} cm"
    )
    rows, ledger = [], []
    for _, profile in near_the_top[near_the_top["profile_id"].isin(candidates)].groupby(
        "profile_id"
    ):
        label, entry = _label(profile)
        if label is not None:
            rows.append((entry.id, entry.lon, entry.lat, label))
        if entry.cause:
            ledger.append(entry)
    ids, lon, lat, labels = np.array(rows, dtype=float).reshape(-1, 4).T
    points = Points(ids.astype(np.int64), lon, lat, labels, units=units)
    replace(points, ledger=tuple(ledger)).without_overlaps(side).finish(job, job.inputs["file"])


def _is_topsoil(layers: pd.DataFrame) -> pd.Series:
    top, bottom = layers["upper_depth"], layers["lower_depth"]
    return (top >= 0) & (top <= bottom) & (bottom <= DEEPEST_CM)


def _label(profile: pd.DataFrame) -> tuple[float | None, LedgerEntry]:
    number, lon, lat, top, bottom, values = profile[NUMBERS].to_numpy(float).T
    if not (abs(lon[0]) <= 180 and abs(lat[0]) <= 90):
        return None, LedgerEntry(int(number[0]), None, None, DROPPED, "no position")
    entry = LedgerEntry(int(number[0]), lon[0], lat[0], DROPPED, "")
    if (uncertainty := profile[UNCERTAINTY].iloc[0]) != PRECISE:
        return None, entry._replace(cause="imprecise position", detail=f"WoSIS says {uncertainty}")
    used = _is_topsoil(profile).to_numpy() & np.isfinite(values)
    if not used.any():
        return None, entry._replace(cause="no value")
    overlaps = overlapping(top, bottom)
    if overlaps or used.sum() > 1:
        entry = entry._replace(
            outcome=MERGED,
            cause="overlapping layers" if overlaps else "several layers",
            detail=f"averaged {used.sum()} of {len(used)} layers; {overlaps} overlap another",
        )
    return depth_mean(top[used], bottom[used], values[used]), entry


def _read_snapshot(path: Path, code: str, encoding: str | None) -> pd.DataFrame:
    """Read the snapshot's archive, or one property's file from it."""
    try:
        if path.suffix.lower() != ".zip" and not is_zipfile(path):
            if not path.name.endswith(f"_{code}.tsv"):
                raise ValueError(f"this property is in the file that ends in _{code}.tsv")
            content = path.read_bytes()
        else:
            with ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(f"_{code}.tsv")]
                if not names:
                    raise ValueError(f"no file in it ends in _{code}.tsv")
                content = archive.read(min(names, key=len))
        text = StringIO(decoded(content, path, encoding, NAME_THE_ENCODING)[0])
        layers = pd.read_csv(text, sep="\t", usecols=[*NUMBERS, UNCERTAINTY])
        return layers.astype(dict.fromkeys(NUMBERS, float))
    except (ValueError, BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path}: not the WoSIS snapshot, or cut short ({error}). Delete it and download it "
            "again."
        ) from error


NAME_COLUMNS = ("sci_name", "binomial")
EQUAL_AREA = "EPSG:6933"
DRAWS_PER_ROUND = 2048


class Range(NamedTuple):
    name: str
    whole: shapely.Geometry
    inside: shapely.Geometry
    outside: shapely.Geometry


def make_iucn_points(job: Job, settings: IucnPoints, side: float) -> None:
    path, region = job.inputs["ranges"], read_region(job.inputs["region"])
    ranges = list(
        islice(_shared_ranges(_read_ranges(path), region, settings.least_km2), settings.species)
    )
    if len(ranges) < settings.species:
        raise UserError(
            f"{path}: {len(ranges)} species have {settings.least_km2:,g} km² both inside and "
            f"outside {job.inputs['region'].stem}, and the study asks for {settings.species}. "
            "Check that these are all terrestrial mammals, or lower `species`."
        )
    generator, each = np.random.default_rng(settings.seed), settings.inside + settings.outside
    drawn: list[Points] = []
    for done, species in enumerate(ranges):
        parts = (species.inside, settings.inside), (species.outside, settings.outside)
        lon, lat = np.concatenate([draw(*part, side, generator) for part in parts]).T
        ids = done * each + np.arange(each)
        drawn.append(Points(ids, lon, lat, np.zeros(each)).without_overlaps(side))
        job.progress(done + 1, len(ranges), "species")
    ids, lon, lat = (
        np.concatenate([getattr(p, name) for p in drawn]) for name in ("ids", "lon", "lat")
    )
    ledger: tuple[LedgerEntry, ...] = tuple(entry for part in drawn for entry in part.ledger)
    points = Points(ids, lon, lat, np.zeros(len(ids)), ledger=ledger).without_overlaps(side)
    boxes = outer_boxes(points.lon, points.lat, side)
    present = np.stack([touching(boxes, species.whole) for species in ranges], axis=1)
    commonest_first = np.argsort(-present.sum(axis=0), kind="stable")
    names = tuple(ranges[column].name for column in commonest_first)
    replace(points, labels=present[:, commonest_first], classes=names).finish(job, path)


def draw(
    part: shapely.Geometry, count: int, side: float, generator: np.random.Generator
) -> np.ndarray:
    """Draw places, uniformly in degrees, among those in its bounds whose outer tile meets `part`.

    Candidates come from the boxes round its pieces, since a few islands fill little of the bounds.
    """
    west, south, east, north = part.bounds
    boxes = shapely.bounds(shapely.get_parts(part))
    across, up = reach(np.abs(boxes[:, [1, 3]]).max(axis=1), 1.1 * side)
    boxes += np.stack([-across, -up, across, up], axis=1)
    boxes = boxes.clip([west, south] * 2, [east, north] * 2)
    tree, areas = (
        shapely.STRtree(shapely.box(*boxes.T)),
        np.prod(boxes[:, 2:] - boxes[:, :2], axis=1),
    )
    shapely.prepare(part)
    found = np.empty((0, 2))
    while len(found) < count:
        chosen = boxes[generator.choice(len(boxes), DRAWS_PER_ROUND, p=areas / areas.sum())]
        places = generator.uniform(chosen[:, :2], chosen[:, 2:])
        # A place in several boxes is proposed several times as often.
        offers = np.bincount(tree.query(shapely.points(places))[0], minlength=len(places))
        places = places[generator.random(len(places)) * offers < 1]
        met = shapely.intersects(part, outer_boxes(places[:, 0], places[:, 1], side))
        found = np.concatenate([found, places[met]])
    return found[:count]


def _shared_ranges(
    table: geopandas.GeoDataFrame, region: shapely.Geometry, least_km2: float
) -> Iterator[Range]:
    """Yield ranges by name. Only species that may qualify are dissolved, which is the slow part."""
    shapely.prepare(region)
    shapes = table.geometry.to_numpy()
    reaching_in = table["name"][shapely.intersects(region, shapes)]
    reaching_out = table["name"][~shapely.contains(region, shapes)]
    for name in sorted(set(reaching_in) & set(reaching_out)):
        whole = shapely.union_all([_polygons(each) for each in shapes[table["name"] == name]])
        parts = [_polygons(whole & region), _polygons(whole - region)]
        # Long edges are straight in degrees, and not on the equal-area map.
        outlines = geopandas.GeoSeries(shapely.segmentize(parts, 1), crs=table.crs)
        if outlines.to_crs(EQUAL_AREA).area.min() >= least_km2 * 1e6:
            yield Range(name, whole, *parts)


def _polygons(shape: shapely.Geometry) -> shapely.Geometry:
    """Keep a shape's polygons. Repairs and cuts can leave lines and points, too."""
    pieces = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    return shapely.MultiPolygon(list(pieces[shapely.area(pieces) > 0]))


def _read_ranges(path: Path) -> geopandas.GeoDataFrame:
    try:
        table = geopandas.read_file(path).rename(columns=str.lower)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{path}: not a readable vector file ({error}). Keep the shapefile's parts together."
        ) from error
    column = next((name for name in NAME_COLUMNS if name in table), None)
    if column is None or not isinstance(table, geopandas.GeoDataFrame) or table.crs is None:
        raise UserError(
            f"{path}: range maps need polygons, a CRS and the column {NAME_COLUMNS[0]}. Give "
            "IUCN's shapefile, with its .dbf, .shx and .prj beside it."
        )
    named = table[[column, "geometry"]].dropna()
    return named.rename(columns={column: "name"}).to_crs("EPSG:4326")
