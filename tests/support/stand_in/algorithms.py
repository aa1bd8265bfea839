"""The algorithms that the stand-in knows, under their names on the wire."""

import functools
import hashlib
import operator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

import numpy as np
import shapely

from tests.support.stand_in import geometry
from tests.support.stand_in.geometry import DEGREES, EARTH, relates
from tests.support.stand_in.rasters import (
    Band,
    EvaluationError,
    Grid,
    bilinear,
    centres,
    nearest,
    slope,
)


@dataclass(frozen=True)
class Element:
    """A feature, or with bands an image. Without a geometry it is everywhere."""

    properties: dict = field(default_factory=dict)
    geometry: object = None
    bands: tuple = ()

    def get(self, name):
        return self.geometry if name in (".geo", ".all") else self.properties.get(name)

    def each_band(self, function):
        return replace(self, bands=tuple(map(function, self.bands)))


class Collection(list):
    pass


def _select(input, bandSelectors, newNames=None):
    if input is None:
        raise EvaluationError("Image.select: Parameter 'input' is required.")
    known = {band.name: band for band in input.bands} | dict(enumerate(input.bands))
    for selector in set(bandSelectors) - set(known):
        raise EvaluationError(f"Image.select: Pattern '{selector}' did not match any bands.")
    chosen = replace(input, bands=tuple(known[selector] for selector in bandSelectors))
    return _rename(chosen, newNames) if newNames else chosen


def _rename(input, names):
    if len(names) != len(input.bands):
        raise EvaluationError("Image.rename: The number of names must match the number of bands.")
    bands = (replace(band, name=name) for band, name in zip(input.bands, names, strict=True))
    return replace(input, bands=tuple(bands))


def _add_bands(dstImg, srcImg):
    taken = {band.name for band in dstImg.bands}
    added = (replace(b, name=f"{b.name}_1") if b.name in taken else b for b in srcImg.bands)
    return replace(dstImg, bands=(*dstImg.bands, *added))


def _constant(value, name="constant"):
    return Band(name, lambda grid: np.full((grid.height, grid.width), float(value)))


def _link(input, imageCollection, linkedBands, matchPropertyName="system:index"):
    wanted = input.get(matchPropertyName)
    match = next(
        (image for image in imageCollection if image.get(matchPropertyName) == wanted), None
    )
    masked = tuple(_constant(np.nan, name) for name in linkedBands)
    return replace(
        input, bands=input.bands + (_select(match, linkedBands).bands if match else masked)
    )


def _within(shape, grid):
    lon, lat = centres(grid, DEGREES)
    return shapely.contains_xy(shape, geometry.near(lon, shape.centroid.x), lat)


def _unmask(input, value, sameFootprint=True):
    def fill(values, grid):
        filled = np.where(np.isnan(values), value.bands[0].read(grid), values)
        bounded = sameFootprint and input.geometry
        return np.where(_within(input.geometry, grid), filled, np.nan) if bounded else filled

    return input.each_band(lambda band: band.mapped(fill))


def _update_mask(image, mask):
    def hide(values, grid):
        return np.where(mask.bands[0].read(grid) > 0, values, np.nan)

    return image.each_band(lambda band: band.mapped(hide))


def _compare_pixels(test, image1, image2):
    def compare(values, grid):
        return np.where(np.isnan(values), np.nan, test(values, image2.bands[0].read(grid)))

    return image1.each_band(lambda band: band.mapped(compare, "u1"))


def _resample(image, mode):
    sample = {"bilinear": bilinear}[mode]
    return image.each_band(lambda band: band.through_own_grid(lambda values, _: values, sample))


def _projection(image):
    grids = {band.patches[0] for band in image.bands}
    if len(grids) != 1:
        raise EvaluationError("Image.projection: The bands have different projections.")
    return grids.pop()


def _reduce_region(image, reducer, geometry, crs, scale, maxPixels=10_000_000):
    """The default limit is the service's, which counts a pixel once for each band."""
    outline = geometry.exterior.xy
    lattice = Grid(crs, 0, 0, scale, 1, 1) if isinstance(crs, str) else crs._replace(step=scale)
    window = lattice.window(*_to(lattice.crs, *outline))
    inside = _within(geometry, window)
    if (found := inside.sum() * len(image.bands)) > maxPixels:
        raise EvaluationError(
            f"Image.reduceRegion: Too many pixels in the region. Found {found}, but maxPixels "
            f"allows only {maxPixels}."
        )
    values = {band.name: band.read(window)[inside] for band in image.bands}
    valid = {name: band[~np.isnan(band)] for name, band in values.items()}
    return {name: float(reducer(band)) if len(band) else None for name, band in valid.items()}


def _to(crs, lon, lat):
    return geometry.transformer(DEGREES, crs).transform(lon, lat)


def _mode(stack, axis):
    votes = (stack[None] == stack[:, None]).sum(axis=axis + 1)
    return np.nanmin(np.where(votes == votes.max(axis=axis), stack, np.nan), axis=axis)


def _sum(stack, axis):
    return np.where(np.isnan(stack).all(axis=axis), np.nan, np.nansum(stack, axis=axis))


def _composite(reduce, collection):
    def band(index, name):
        return Band(
            name, lambda g: reduce(np.stack([i.bands[index].read(g) for i in collection]), 0)
        )

    first = collection[0].bands if collection else ()
    return Element(bands=tuple(band(index, old.name) for index, old in enumerate(first)))


def _mosaic(stack, axis):
    """The last image that has a value lies on top."""
    return functools.reduce(lambda below, above: np.where(np.isnan(above), below, above), stack)


def _map(collection, baseAlgorithm):
    """Whatever the function does to an image's properties, its index stays."""
    mapped = ((element, baseAlgorithm(element)) for element in collection)
    return Collection(
        replace(new, properties=new.properties | {"system:index": old.get("system:index")})
        if isinstance(new, Element) and new.bands
        else new
        for old, new in mapped
    )


def _to_bands(collection):
    named = ((image.get("system:index"), band) for image in collection for band in image.bands)
    return Element(bands=tuple(replace(band, name=f"{i}_{band.name}") for i, band in named))


def _test(predicate, leftField=None, rightValue=None, rightField=None, leftValue=None):
    def passes(element):
        left = element.get(leftField) if leftField else leftValue
        right = element.get(rightField) if rightField else rightValue
        return left is not None and right is not None and predicate(left, right)

    return passes


def _spatial(predicate, leftField, rightValue):
    shape = rightValue.geometry if isinstance(rightValue, Element) else rightValue
    return lambda element: (
        element.geometry is None or relates(predicate, element.get(leftField), shape)
    )


def _milliseconds(value):
    if isinstance(value, str):
        return datetime.fromisoformat(value).replace(tzinfo=UTC).timestamp() * 1000
    return value


def _limit(collection, limit=None, key=None):
    return Collection(
        (sorted(collection, key=lambda element: element.get(key)) if key else collection)[:limit]
    )


def _random_column(collection, columnName, seed, rowKeys):
    def number(element):
        digest = hashlib.sha256(repr([seed, *map(element.get, rowKeys)]).encode()).digest()
        return int.from_bytes(digest[:6]) / 2**48

    return Collection(
        replace(e, properties=e.properties | {columnName: number(e)}) for e in collection
    )


def _rectangle(coordinates, crs, geodesic):
    if geodesic:
        raise EvaluationError("The stand-in has no geodesic rectangles.")
    return geometry.rectangle(np.ravel(coordinates), crs)


def _area(geometry, maxError):
    oriented = shapely.orient_polygons(shapely.segmentize(geometry, 0.1))
    return abs(EARTH.geometry_area_perimeter(oriented)[0]) if geometry.area else 0


ALGORITHMS = {
    "AggregateFeatureCollection.array": lambda collection, property: [
        element.get(property) for element in collection
    ],
    "Collection": lambda features: Collection(features),
    "Collection.filter": lambda collection, filter: Collection(e for e in collection if filter(e)),
    "Collection.first": lambda collection: next(iter(collection), None),
    "Collection.flatten": lambda collection: Collection(e for part in collection for e in part),
    "Collection.geometry": lambda collection, maxError: shapely.union_all(
        [element.geometry for element in collection]
    ),
    "Collection.limit": _limit,
    "Collection.map": _map,
    "Collection.randomColumn": _random_column,
    "Collection.reduceColumns": lambda collection, reducer, selectors: reducer(
        [[element.get(name) for name in selectors] for element in collection]
    ),
    "Collection.size": lambda collection: len(collection),
    "Collection.toList": lambda collection, count: list(collection[:count]),
    "Date": lambda value: _milliseconds(value),
    "DateRange": lambda start, end: (_milliseconds(start), _milliseconds(end)),
    "Element.get": lambda object, property: object.get(property),
    "ErrorMargin": lambda value: value,
    "Feature": lambda geometry: Element(geometry=geometry),
    "Feature.select": lambda input, propertySelectors, newProperties=None, retainGeometry=True: (
        Element({name: input.get(name) for name in propertySelectors}, input.geometry)
    ),
    "Filter.and": lambda filters: lambda element: all(passes(element) for passes in filters),
    "Filter.or": lambda filters: lambda element: any(passes(element) for passes in filters),
    "Filter.notNull": lambda properties: lambda element: None not in map(element.get, properties),
    "Filter.not": lambda filter: lambda element: not filter(element),
    "Filter.contains": partial(_spatial, shapely.contains),
    "Filter.intersects": partial(_spatial, shapely.intersects),
    "Filter.dateRangeContains": partial(_test, lambda span, time: span[0] <= time < span[1]),
    "Filter.equals": partial(_test, operator.eq),
    "Filter.greaterThan": partial(_test, operator.gt),
    "Filter.lessThan": partial(_test, operator.lt),
    "Geometry.area": _area,
    "Geometry.buffer": lambda **given: geometry.disc(given["geometry"], given["distance"]),
    "Geometry.intersection": lambda left, right, maxError: left & right,
    "GeometryConstructors.Point": lambda coordinates: shapely.Point(coordinates),
    "GeometryConstructors.Rectangle": _rectangle,
    "Image.addBands": _add_bands,
    "Image.bandNames": lambda image: [band.name for band in image.bands],
    "Image.constant": lambda value: Element(bands=(_constant(value),)),
    "Image.eq": partial(_compare_pixels, operator.eq),
    "Image.gte": partial(_compare_pixels, operator.ge),
    "Image.neq": partial(_compare_pixels, operator.ne),
    "Image.linkCollection": _link,
    "Image.projection": _projection,
    "Image.reduceRegion": _reduce_region,
    "Image.rename": _rename,
    "Image.resample": _resample,
    "Image.select": _select,
    "Image.toFloat": lambda value: value.each_band(lambda band: replace(band, dtype="f4")),
    "Image.unmask": _unmask,
    "Image.updateMask": _update_mask,
    "ImageCollection.mosaic": partial(_composite, _mosaic),
    "ImageCollection.toBands": _to_bands,
    "List.map": lambda list, baseAlgorithm, dropNulls=False: [*map(baseAlgorithm, list)],
    "Projection": lambda crs: crs,
    "Reducer.mean": lambda: np.mean,
    "Reducer.toList": lambda tupleSize: lambda rows: {"list": rows},
    "Terrain.slope": lambda input: _rename(
        input.each_band(lambda band: band.through_own_grid(slope, nearest)), ["slope"]
    ),
    "reduce.max": partial(_composite, np.nanmax),
    "reduce.mean": partial(_composite, np.nanmean),
    "reduce.median": partial(_composite, np.nanmedian),
    "reduce.min": partial(_composite, np.nanmin),
    "reduce.mode": partial(_composite, _mode),
    "reduce.sum": partial(_composite, _sum),
}
