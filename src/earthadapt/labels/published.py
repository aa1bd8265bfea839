"""The jobs that make MMEarth-Bench's points from published surveys.

The soil tasks take the topsoil of WoSIS profiles. The species task draws points within IUCN's range
maps. GEDI's points need Earth Engine, and are made in `sources/earth_engine/biomass.py`.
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
from earthadapt.labels.merging import count_overlapping_layers, depth_mean
from earthadapt.labels.point_set import Points, half_side_degrees, outer_boxes
from earthadapt.labels.settings import IucnPoints, WosisPoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import NAME_THE_ENCODING, decode
from earthadapt.tiles.regions import intersects_region, read_region
from earthadapt.tiles.settings import WGS84

# Each property's code in the file names, and its units.
PROPERTIES = {
    "nitrogen": ("nitkjd", "g/kg"),
    "organic_carbon": ("orgc", "g/kg"),
    "pH": ("phaq", ""),
}
MAX_DEPTH_CM = 5
PRECISE = "Circa 100 m"  # the only positional uncertainty that is accepted
NUMERIC_COLUMNS = ["profile_id", "longitude", "latitude", "upper_depth", "lower_depth", "value_avg"]
UNCERTAINTY = "positional_uncertainty"
NAME_COLUMNS = ("sci_name", "binomial")
EQUAL_AREA = "EPSG:6933"
DRAWS_PER_ROUND = 2048


def make_wosis_points(job: Job, settings: WosisPoints, side: float | None) -> None:
    """Write a point for each usable profile. Boxes of `side` metres around them may not meet."""
    code, units = PROPERTIES[settings.property]
    layers = _read_snapshot(job.inputs["file"], code, settings.encoding)
    candidates = layers.loc[_is_topsoil(layers), "profile_id"].unique()
    job.log.info(
        f"{len(candidates):,} of {layers['profile_id'].nunique():,} profiles have a layer within "
        f"0 to {MAX_DEPTH_CM} cm"
    )
    shallow = layers[(layers["upper_depth"] < MAX_DEPTH_CM) | _is_topsoil(layers)]
    rows, ledger = [], []
    for _, profile in shallow[shallow["profile_id"].isin(candidates)].groupby("profile_id"):
        label, entry = _label_profile(profile)
        if label is not None:
            rows.append((entry.id, entry.lon, entry.lat, label))
        if entry.cause:
            ledger.append(entry)
    ids, lon, lat, labels = np.array(rows, dtype=float).reshape(-1, 4).T
    points = Points(ids.astype(np.int64), lon, lat, labels, units=units, ledger=tuple(ledger))
    points.without_overlaps(side).finish(job, job.inputs["file"])


def _is_topsoil(layers: pd.DataFrame) -> pd.Series:
    top, bottom = layers["upper_depth"], layers["lower_depth"]
    return (top >= 0) & (top <= bottom) & (bottom <= MAX_DEPTH_CM)


def _label_profile(profile: pd.DataFrame) -> tuple[float | None, LedgerEntry]:
    """Return a profile's label or None, and its entry, whose cause is "" if all went well."""
    number, lon, lat, top, bottom, values = profile[NUMERIC_COLUMNS].to_numpy(float).T
    if not (abs(lon[0]) <= 180 and abs(lat[0]) <= 90):
        return None, LedgerEntry(int(number[0]), None, None, DROPPED, "no position")
    entry = LedgerEntry(int(number[0]), lon[0], lat[0], DROPPED, "")
    if (uncertainty := profile[UNCERTAINTY].iloc[0]) != PRECISE:
        return None, entry._replace(cause="imprecise position", detail=f"WoSIS says {uncertainty}")
    used = _is_topsoil(profile).to_numpy() & np.isfinite(values)
    if not used.any():
        return None, entry._replace(cause="no value")
    overlaps = count_overlapping_layers(top, bottom)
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
        text = StringIO(decode(content, path, encoding, NAME_THE_ENCODING)[0])
        layers = pd.read_csv(text, sep="\t", usecols=[*NUMERIC_COLUMNS, UNCERTAINTY])
        return layers.astype(dict.fromkeys(NUMERIC_COLUMNS, float))
    except (ValueError, BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path}: not the WoSIS snapshot, or cut short ({error}). Delete it and download it "
            "again."
        ) from error


class _Range(NamedTuple):
    """A species' range, and its parts inside and outside the region."""

    name: str
    everywhere: shapely.Geometry
    inside: shapely.Geometry
    outside: shapely.Geometry


def make_iucn_points(job: Job, settings: IucnPoints, side: float) -> None:
    """Draw points in each species' range, and label each with all the species that it meets."""
    path, region = job.inputs["ranges"], read_region(job.inputs["region"])
    eligible = _eligible_ranges(_read_ranges(path), region, settings.least_km2)
    ranges = list(islice(eligible, settings.species))
    if len(ranges) < settings.species:
        raise UserError(
            f"{path}: {len(ranges)} species have {settings.least_km2:,g} km² both inside and "
            f"outside {job.inputs['region'].stem}, and the study asks for {settings.species}. "
            "Check that these are all terrestrial mammals, or lower `species`."
        )
    generator = np.random.default_rng(settings.seed)
    count = settings.inside + settings.outside
    drawn: list[Points] = []
    for index, species in enumerate(ranges):
        inside = draw_locations(species.inside, settings.inside, side, generator)
        outside = draw_locations(species.outside, settings.outside, side, generator)
        lon, lat = np.concatenate([inside, outside]).T
        ids = index * count + np.arange(count)
        drawn.append(Points(ids, lon, lat, np.zeros(count)).without_overlaps(side))
        job.progress(index + 1, len(ranges), "species")
    ids = np.concatenate([part.ids for part in drawn])
    lon, lat = np.hstack([(part.lon, part.lat) for part in drawn])
    ledger = tuple(entry for part in drawn for entry in part.ledger)
    points = Points(ids, lon, lat, np.zeros(len(ids)), ledger=ledger).without_overlaps(side)
    boxes = outer_boxes(points.lon, points.lat, side)
    present = np.stack([intersects_region(boxes, species.everywhere) for species in ranges], axis=1)
    commonest_first = np.argsort(-present.sum(axis=0), kind="stable")
    names = tuple(ranges[column].name for column in commonest_first)
    replace(points, labels=present[:, commonest_first], classes=names).finish(job, path)


def draw_locations(
    part: shapely.Geometry, count: int, side: float, generator: np.random.Generator
) -> np.ndarray:
    """Return (count, 2) locations whose boxes of `side` metres meet `part`, uniform in degrees.

    Candidates come from the boxes around its pieces, since a few islands fill little of its bounds.
    """
    west, south, east, north = part.bounds
    boxes = shapely.bounds(shapely.get_parts(part))
    half_width, half_height = half_side_degrees(np.abs(boxes[:, [1, 3]]).max(axis=1), 1.1 * side)
    boxes += np.stack([-half_width, -half_height, half_width, half_height], axis=1)
    boxes = boxes.clip([west, south] * 2, [east, north] * 2)
    tree = shapely.STRtree(shapely.box(*boxes.T))
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    shapely.prepare(part)
    accepted = np.empty((0, 2))
    while len(accepted) < count:
        chosen = boxes[generator.choice(len(boxes), DRAWS_PER_ROUND, p=areas / areas.sum())]
        proposed = generator.uniform(chosen[:, :2], chosen[:, 2:])
        # A location in several boxes is proposed several times as often.
        box_counts = np.bincount(tree.query(shapely.points(proposed))[0], minlength=len(proposed))
        proposed = proposed[generator.random(len(proposed)) * box_counts < 1]
        met = shapely.intersects(part, outer_boxes(proposed[:, 0], proposed[:, 1], side))
        accepted = np.concatenate([accepted, proposed[met]])
    return accepted[:count]


def _eligible_ranges(
    table: geopandas.GeoDataFrame, region: shapely.Geometry, least_km2: float
) -> Iterator[_Range]:
    """Yield, by name, the ranges with `least_km2` both inside and outside the region.

    Only species that reach both sides are dissolved, because that is slow.
    """
    shapely.prepare(region)
    shapes = table.geometry.to_numpy()
    reaching_in = table["name"][shapely.intersects(region, shapes)]
    reaching_out = table["name"][~shapely.contains(region, shapes)]
    for name in sorted(set(reaching_in) & set(reaching_out)):
        union = shapely.union_all([_polygons(shape) for shape in shapes[table["name"] == name]])
        parts = [_polygons(union & region), _polygons(union - region)]
        # Long edges are straight in degrees, and not on the equal-area map.
        outlines = geopandas.GeoSeries(shapely.segmentize(parts, 1), crs=table.crs)
        if outlines.to_crs(EQUAL_AREA).area.min() >= least_km2 * 1e6:
            yield _Range(name, union, *parts)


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
    return named.rename(columns={column: "name"}).to_crs(WGS84)
