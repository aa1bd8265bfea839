"""Files on one lattice, read as one raster in source units.

Resampling a mosaic onto any pixels, with GDAL's warper.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from rasterio._io import MemoryDataset
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.transform import Affine
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.description import LayerFile
from earthadapt.tiles.geography import is_same, near, transformer


class Mosaic:
    """Places are (row, column) in the first file's pixels. The first value that is found wins."""

    def __init__(self, first: LayerFile) -> None:
        self.first, self.crs = first, first.crs.to_wkt()
        self._files: list[LayerFile] = []
        self._extents = np.empty((0, 4), dtype=np.int64)  # top, left, bottom, right
        # In degrees, each file also stands a turn to the west and to the east.
        has_turns = first.crs.is_geographic and first.transform.a
        turn = round(360 / abs(first.transform.a)) if has_turns else 0
        self._turns = np.outer([0, -turn, turn] if turn else [0], [0, 1, 0, 1])[:, None]
        self.add(first)

    def add(self, file: LayerFile) -> bool:
        """Take the file in, if it lies on this lattice."""
        relative = ~self.first.transform @ file.transform
        corners = np.array([relative @ (0, 0), relative @ (file.width, file.height)])[:, ::-1]
        extent = np.round(corners[0]) + np.array([[0, 0], [file.height, file.width]])
        fits = np.allclose(corners, extent, rtol=0, atol=1e-3) and file.crs == self.first.crs
        if fits:
            self._files.append(file)
            self._extents = np.vstack([self._extents, extent.ravel().astype(np.int64)])
        return fits

    @property
    def bounds(self) -> np.ndarray:
        each = np.array([file.bounds for file in self._files])
        return np.concatenate([each[:, :2].min(axis=0), each[:, 2:].max(axis=0)])

    def meeting(self, start: np.ndarray, end: np.ndarray) -> list[tuple[LayerFile, np.ndarray]]:
        """Return the files in a window, each with its extent there."""
        extents = self._extents + self._turns
        meets = ((extents[..., :2] < end) & (extents[..., 2:] > start)).all(axis=2)
        return [(self._files[file], extents[turn, file]) for turn, file in np.argwhere(meets)]

    def read(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        values = np.full((self.first.band_count, *(end - start)), np.nan)
        for number, (file, extent) in enumerate(self.meeting(start, end)):
            low, high = np.maximum(start, extent[:2]), np.minimum(end, extent[2:])
            window = Window(*(low - extent[:2])[::-1].tolist(), *(high - low)[::-1].tolist())
            (top, left), (bottom, right) = low - start, high - start
            part = values[:, top:bottom, left:right]
            np.copyto(part, file.read(window), where=number == 0 or np.isnan(part))
        return values


def mosaics_of(files: Sequence[LayerFile]) -> list[Mosaic]:
    mosaics: list[Mosaic] = []
    by_lattice: dict[object, list[Mosaic]] = defaultdict(list)
    for file in files:
        shift = tuple(round(100 * each) % 100 for each in ~file.transform @ (0, 0))
        alike = by_lattice[file.crs.to_wkt(), shift]
        if not any(mosaic.add(file) for mosaic in alike):
            alike.append(Mosaic(file))
            mosaics.append(alike[-1])
    return mosaics


# In source pixels. GDAL's own 0.125 shifts class boundaries visibly.
REPROJECTION_TOLERANCE = 1e-4
VALUES_PER_READ, MOST_VALUES_UNDER_A_PIXEL = 16_000_000, 200_000_000
MOST_VALUES_BEFORE_A_WINDOW = 200_000_000
ON_AN_EDGE = 1e-6  # in pixels; a place this near to an edge counts as on it
SAMPLES = np.linspace(0, 1, 9)  # along each side, to find the source's pixels
NET = np.meshgrid(SAMPLES, SAMPLES, indexing="ij")


class Pixels(NamedTuple):
    """A window of the lattice that `transform` lays in `crs`."""

    crs: str
    transform: Affine
    top: int
    left: int
    height: int
    width: int

    def from_its_corner(self) -> "Pixels":
        moved = self.transform @ Affine.translation(self.left, self.top)
        return self._replace(transform=moved, top=0, left=0)

    def halves(self) -> tuple["Pixels", "Pixels", int]:
        """Return two windows, and the axis along which they join."""
        height, width = self.height // 2, self.width // 2
        if self.height >= self.width:
            lower = self._replace(top=self.top + height, height=self.height - height)
            return self._replace(height=height), lower, 1
        right = self._replace(left=self.left + width, width=self.width - width)
        return self._replace(width=width), right, 2

    def samples_in(self, crs: str) -> np.ndarray:
        """Return x and y of a net of places over it, from edge to edge."""
        net = self.left + self.width * NET[1], self.top + self.height * NET[0]
        x, y = self.transform @ net
        return np.array(
            (x, y) if is_same(self.crs, crs) else transformer(self.crs, crs).transform(x, y)
        )


def resampled(
    mosaic: Mosaic, target: Pixels, resampling: str, on_a_grid: bool
) -> np.ndarray | None:
    """Return (band, y, x), or None if the mosaic lies elsewhere."""
    first, same_crs = mosaic.first, is_same(target.crs, mosaic.crs)
    x, y = target.samples_in(mosaic.crs)
    if not (known := np.isfinite(x) & np.isfinite(y)).any():
        return None
    turn = middle = 0.0
    if first.crs.is_geographic:
        middle = x[known][known.sum() // 2]
        turn = near(middle, (first.transform @ (first.width / 2, 0))[0]) - middle
        x = turn + (x if same_crs else near(x, middle))
    places = np.where(known, np.array(~first.transform @ (x, y))[::-1], np.nan)
    shape, reach = (target.height, target.width), _source_pixels_a_pixel(places, target)
    covered = places.reshape(2, -1)
    if first.crs.is_geographic and not same_crs and np.ptp(x[known]) > 180:  # it lies on a pole
        rim = turn + middle + np.array([-180, 180]), np.copysign([90, 90], y[known].mean())
        covered = np.hstack([covered, np.array(~first.transform @ rim)[::-1]])
    low, high = np.fmin.reduce(covered, axis=1), np.fmax.reduce(covered, axis=1)
    # Bilinear weights reach one pixel of the coarser kind. Between samples, an edge may curve.
    margin = np.where(reach > 1, reach, 0.5) if resampling == "bilinear" else np.zeros(2)
    if not same_crs:
        margin += 1 + (high - low) * (0.02 if known.all() else 0.5)
    start = np.floor(low - margin + ON_AN_EDGE).astype(np.int64)
    end = np.maximum(start + 1, np.ceil(high + margin - ON_AN_EDGE).astype(np.int64))
    if not mosaic.meeting(start, end):
        return None
    size = first.band_count * np.prod(end - start, dtype=float)
    if size > VALUES_PER_READ and max(shape) > 1:
        return _in_halves(mosaic, target, resampling, on_a_grid)
    if size > MOST_VALUES_UNDER_A_PIXEL:
        raise UserError(
            f"{first.origin}: one value covers over {MOST_VALUES_UNDER_A_PIXEL:,} of the raster's, "
            "which is the limit. Use smaller tiles, or a coarser copy of the raster."
        )
    values = mosaic.read(start, end)
    if same_crs and first.transform.is_rectilinear and first.transform.a:
        ends = places[:, [0, -1], [0, -1]] - start[:, None]
        edges = [np.linspace(a, b, count + 1) for (a, b), count in zip(ends, shape, strict=True)]
        if (found := _without_warping(values, edges, resampling, on_a_grid)) is not None:
            return found
    gaps = np.isnan(values) if len(values) > 1 else np.zeros(1)
    corner = start
    # On a grid, windows keep their places in the whole raster and lattice. Values then round as
    # they do when GDAL reads the file itself, and stores that were cut so keep their digests.
    if on_a_grid and same_crs and len(values) * np.prod(np.abs(end)) < MOST_VALUES_BEFORE_A_WINDOW:
        corner, window = np.minimum(start, 0), values
        values = np.zeros((len(window), *(end - corner)))  # untouched pages take no memory
        _, height, width = window.shape
        values[:, -height - 2 :, -width - 2 :] = np.nan  # rounding may reach just beyond it
        values[:, -height:, -width:] = window
    source = Affine.translation(-turn, 0) @ first.transform @ Affine.translation(*corner[::-1])
    target = target if on_a_grid else target.from_its_corner()
    # GDAL takes a pixel for a gap only if all the bands that it warps together have one there.
    groups = [values] if (gaps == gaps[0]).all() else np.split(values, len(values))
    crs = _crs(mosaic.crs, centre=0 if same_crs else round(middle))
    warped = [_warp(each, crs, source, target, resampling, reach) for each in groups]
    return np.concatenate(warped)


def _in_halves(mosaic: Mosaic, target: Pixels, resampling: str, on_a_grid: bool) -> np.ndarray:
    *halves, axis = target.halves()
    parts = [
        (half, resampled(mosaic, half.from_its_corner(), resampling, on_a_grid)) for half in halves
    ]
    bands = mosaic.first.band_count
    return np.concatenate([nothing(bands, half) if p is None else p for half, p in parts], axis)


def _without_warping(
    values: np.ndarray, edges: list[np.ndarray], resampling: str, on_a_grid: bool
) -> np.ndarray | None:
    """Take the cases that are mere indexing or one mean. A call of GDAL costs a millisecond.

    `edges` are those of the wanted rows and columns, in the pixels of `values`.
    """
    rounded = np.round(
        np.concatenate([np.diff(each) for each in edges] + [e[:1] for e in edges]), 6
    )
    is_aligned = (np.abs(rounded[:-2]) == 1).all() and not (rounded[-2:] % 1).any()
    if resampling == "nearest" or (is_aligned and not on_a_grid):
        rows, columns = (np.floor((e[1:] + e[:-1]) / 2 + ON_AN_EDGE).astype(int) for e in edges)
        return values.take(rows, axis=1, mode="clip").take(columns, axis=2, mode="clip")
    if resampling == "average" and not on_a_grid and all(len(each) == 2 for each in edges):
        down, across = (
            np.diff(np.arange(count + 1).clip(*np.sort(each).round(6)))
            for each, count in zip(edges, values.shape[1:], strict=True)
        )
        total, area = (down @ each @ across for each in (np.nan_to_num(values), ~np.isnan(values)))
        return (total / np.where(area > 0, area, np.nan))[:, None, None]
    return None


def nothing(bands: int, target: Pixels) -> np.ndarray:
    return np.full((bands, target.height, target.width), np.nan)


def _source_pixels_a_pixel(places: np.ndarray, target: Pixels) -> np.ndarray:
    """Return how many of the source's rows and columns a pixel spans, to three digits."""
    down = np.abs(np.diff(places, axis=1))[:, :, 1:] / target.height
    across = np.abs(np.diff(places, axis=2))[:, 1:] / target.width
    spans = np.sort(np.fmax(down, across).reshape(2, -1) * (len(SAMPLES) - 1))  # NaN comes last
    medians = spans[:, np.isfinite(spans[0]).sum() // 2]
    return np.array([float(f"{each:.3g}") if each > 0 else 1 for each in medians])


def _warp(
    values: np.ndarray,
    crs: CRS,
    transform: Affine,
    target: Pixels,
    resampling: str,
    reach: np.ndarray,
) -> np.ndarray:
    with (
        warnings.catch_warnings(action="ignore"),  # that the array could be written to
        MemoryDataset(values, transform=transform) as source,
        WarpedVRT(
            source,
            src_crs=crs,
            src_nodata=np.nan,
            crs=_crs(target.crs),
            transform=target.transform,
            width=target.left + target.width,
            height=target.top + target.height,
            nodata=np.nan,
            resampling=Resampling[resampling],
            tolerance=REPROJECTION_TOLERANCE,
            # GDAL would work these out anew for each window.
            XSCALE=1 / reach[1],
            YSCALE=1 / reach[0],
        ) as view,
    ):
        return view.read(window=Window(target.left, target.top, target.width, target.height))


@cache
def _crs(text: str, centre: int = 0) -> CRS:
    """With a `centre`, GDAL gives longitudes within 180° of that, and so across the date line."""
    crs = CRS.from_user_input(text)
    if centre and (wkt := crs.to_wkt()).startswith("GEOGCS"):
        return CRS.from_wkt(f'{wkt[:-1]},EXTENSION["CENTER_LONG",{centre}]]')
    return crs
