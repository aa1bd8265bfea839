"""Resamples a layer's files onto any window of pixels, for `layers.Raster`.

Files whose pixels are aligned are joined into a `Mosaic` first, because warping each alone would
show seams. `resample` reads just the source pixels that it needs, and passes them to GDAL's warper.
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
from earthadapt.tiles.geography import is_same_crs, transformer, unwrap_longitude

# In source pixels. GDAL's own 0.125 shifts class boundaries visibly.
REPROJECTION_TOLERANCE = 1e-4
VALUES_PER_READ = 16_000_000  # a window that needs more is split
MAX_VALUES_PER_PIXEL = 200_000_000
MAX_PADDED_VALUES = 200_000_000  # see the padding in `resample`
EDGE_TOLERANCE = 1e-6  # in pixels; a position this near to an edge counts as on it
SAMPLES = np.linspace(0, 1, 9)  # along each side of a window, to find it in the source
MESH = np.meshgrid(SAMPLES, SAMPLES, indexing="ij")


class PixelWindow(NamedTuple):
    """A window of the pixel grid that `transform` defines in `crs`."""

    crs: str
    transform: Affine
    top: int
    left: int
    height: int
    width: int

    def at_origin(self) -> "PixelWindow":
        """Return the same pixels, with a transform that begins at the window's corner."""
        moved = self.transform @ Affine.translation(self.left, self.top)
        return self._replace(transform=moved, top=0, left=0)

    def halves(self) -> tuple["PixelWindow", "PixelWindow", int]:
        """Return two windows, and the axis along which they join."""
        height, width = self.height // 2, self.width // 2
        if self.height >= self.width:
            lower = self._replace(top=self.top + height, height=self.height - height)
            return self._replace(height=height), lower, 1
        right = self._replace(left=self.left + width, width=self.width - width)
        return self._replace(width=width), right, 2

    def samples_in(self, crs: str) -> np.ndarray:
        """Return (2, 9, 9): x and y in `crs` of a mesh of points, from edge to edge."""
        x, y = self.transform @ (self.left + self.width * MESH[1], self.top + self.height * MESH[0])
        if not is_same_crs(self.crs, crs):
            x, y = transformer(self.crs, crs).transform(x, y)
        return np.array([x, y])


class Mosaic:
    """Files with aligned pixels, read as one raster. Where they overlap, the first value wins.

    Positions are (row, column) in the pixels of the `first` file.
    """

    def __init__(self, first: LayerFile) -> None:
        self.first, self.crs = first, first.crs.to_wkt()
        self._files: list[LayerFile] = []
        self._extents = np.empty((0, 4), dtype=np.int64)  # top, left, bottom, right
        # In degrees, each file is repeated 360° to the west and to the east.
        wraps = first.crs.is_geographic and first.transform.a
        period = round(360 / abs(first.transform.a)) if wraps else 0
        self._shifts = np.outer([0, -period, period] if period else [0], [0, 1, 0, 1])[:, None]
        self.add(first)

    def add(self, file: LayerFile) -> bool:
        """Add the file if its pixels are aligned with the mosaic's, and return whether they are."""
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
        boxes = np.array([file.bounds for file in self._files])
        return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])

    def files_in(self, start: np.ndarray, end: np.ndarray) -> list[tuple[LayerFile, np.ndarray]]:
        """Return the files in a window, each with its extent there."""
        extents = self._extents + self._shifts
        meets = ((extents[..., :2] < end) & (extents[..., 2:] > start)).all(axis=2)
        return [(self._files[file], extents[shift, file]) for shift, file in np.argwhere(meets)]

    def read(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return (band, y, x) from the pixel `start` up to `end`, with NaN outside the files."""
        values = np.full((self.first.band_count, *(end - start)), np.nan)
        for number, (file, extent) in enumerate(self.files_in(start, end)):
            low, high = np.maximum(start, extent[:2]), np.minimum(end, extent[2:])
            window = Window(*(low - extent[:2])[::-1].tolist(), *(high - low)[::-1].tolist())
            (top, left), (bottom, right) = low - start, high - start
            part = values[:, top:bottom, left:right]
            np.copyto(part, file.read(window), where=number == 0 or np.isnan(part))
        return values


def build_mosaics(files: Sequence[LayerFile]) -> list[Mosaic]:
    """Group files into mosaics of aligned pixels."""
    mosaics: list[Mosaic] = []
    by_phase: dict[object, list[Mosaic]] = defaultdict(list)
    for file in files:
        phase = tuple(round(100 * offset) % 100 for offset in ~file.transform @ (0, 0))
        candidates = by_phase[file.crs.to_wkt(), phase]
        if not any(mosaic.add(file) for mosaic in candidates):
            candidates.append(Mosaic(file))
            mosaics.append(candidates[-1])
    return mosaics


def resample(mosaic: Mosaic, target: PixelWindow, resampling: str, on_grid: bool) -> np.ndarray:
    """Return the mosaic's values on the target's pixels as (band, y, x), with NaN for none.

    `on_grid` says that the target is a block of a `Lattice`, and not a tile around a point.
    """
    first = mosaic.first
    same_crs = is_same_crs(target.crs, mosaic.crs)
    shape = target.height, target.width
    x, y = target.samples_in(mosaic.crs)
    if not (finite := np.isfinite(x) & np.isfinite(y)).any():
        return np.full((first.band_count, *shape), np.nan)
    lon_shift = centre = 0.0
    if first.crs.is_geographic:  # move the target by multiples of 360°, to the mosaic's longitudes
        centre = x[finite][finite.sum() // 2]
        lon_shift = unwrap_longitude(centre, (first.transform @ (first.width / 2, 0))[0]) - centre
        x = lon_shift + (x if same_crs else unwrap_longitude(x, centre))
    mesh = np.where(finite, np.array(~first.transform @ (x, y))[::-1], np.nan)  # source row, column
    factors = _scale_factors(mesh, target)
    covered = mesh.reshape(2, -1)
    if first.crs.is_geographic and not same_crs and np.ptp(x[finite]) > 180:  # it lies on a pole
        pole = lon_shift + centre + np.array([-180, 180]), np.copysign([90, 90], y[finite].mean())
        covered = np.hstack([covered, np.array(~first.transform @ pole)[::-1]])
    low, high = np.fmin.reduce(covered, axis=1), np.fmax.reduce(covered, axis=1)
    # Bilinear weights reach one pixel of the coarser kind. Between samples, an edge may curve.
    margin = np.where(factors > 1, factors, 0.5) if resampling == "bilinear" else np.zeros(2)
    if not same_crs:
        margin += 1 + (high - low) * (0.02 if finite.all() else 0.5)
    start = np.floor(low - margin + EDGE_TOLERANCE).astype(np.int64)
    end = np.maximum(start + 1, np.ceil(high + margin - EDGE_TOLERANCE).astype(np.int64))
    if not mosaic.files_in(start, end):
        return np.full((first.band_count, *shape), np.nan)

    size = first.band_count * np.prod(end - start, dtype=float)
    if size > VALUES_PER_READ and max(shape) > 1:
        *halves, axis = target.halves()
        parts = [resample(mosaic, half.at_origin(), resampling, on_grid) for half in halves]
        return np.concatenate(parts, axis)
    if size > MAX_VALUES_PER_PIXEL:
        raise UserError(
            f"{first.origin}: one value covers over {MAX_VALUES_PER_PIXEL:,} of the raster's, "
            "which is the limit. Use smaller tiles, or a coarser copy of the raster."
        )
    values = mosaic.read(start, end)
    if same_crs and first.transform.is_rectilinear and first.transform.a:
        ends = mesh[:, [0, -1], [0, -1]] - start[:, None]
        rows, columns = (np.linspace(a, b, n + 1) for (a, b), n in zip(ends, shape, strict=True))
        if (result := _resample_directly(values, rows, columns, resampling, on_grid)) is not None:
            return result

    # GDAL takes a pixel for a gap only if all the bands that it warps together have one there.
    gaps_agree = len(values) == 1 or (np.isnan(values) == np.isnan(values[0])).all()
    # On a grid, pad the source back to the raster's own origin. Values then round as they do when
    # GDAL reads the file itself, on which the digests of existing stores depend.
    corner = start
    if on_grid and same_crs and len(values) * np.prod(np.abs(end)) < MAX_PADDED_VALUES:
        corner, window = np.minimum(start, 0), values
        values = np.zeros((len(window), *(end - corner)))  # untouched pages take no memory
        _, height, width = window.shape
        values[:, -height - 2 :, -width - 2 :] = np.nan  # rounding may reach just beyond it
        values[:, -height:, -width:] = window
    source = Affine.translation(-lon_shift, 0) @ first.transform @ Affine.translation(*corner[::-1])
    target = target if on_grid else target.at_origin()
    crs = _parse_crs(mosaic.crs, centre=0 if same_crs else round(centre))
    groups = [values] if gaps_agree else np.split(values, len(values))
    return np.concatenate([_warp(g, crs, source, target, resampling, factors) for g in groups])


def _scale_factors(mesh: np.ndarray, target: PixelWindow) -> np.ndarray:
    """Return how many of the source's rows and columns a target pixel spans, to three digits."""
    down = np.abs(np.diff(mesh, axis=1))[:, :, 1:] / target.height
    across = np.abs(np.diff(mesh, axis=2))[:, 1:] / target.width
    spans = np.sort(np.fmax(down, across).reshape(2, -1) * (len(SAMPLES) - 1))  # NaN comes last
    medians = spans[:, np.isfinite(spans[0]).sum() // 2]
    return np.array([float(f"{median:.3g}") if median > 0 else 1 for median in medians])


def _resample_directly(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, resampling: str, on_grid: bool
) -> np.ndarray | None:
    """Resample by mere indexing or one mean if possible, since a call of GDAL costs a millisecond.

    `rows` and `columns` are the edges of the target's pixels, in the pixels of `values`.
    """
    edges = rows, columns
    steps = np.concatenate([np.diff(rows), np.diff(columns)]).round(6)
    is_aligned = (np.abs(steps) == 1).all() and not (np.round([rows[0], columns[0]], 6) % 1).any()
    if resampling == "nearest" or (is_aligned and not on_grid):
        y, x = (np.floor((e[1:] + e[:-1]) / 2 + EDGE_TOLERANCE).astype(int) for e in edges)
        return values.take(y, axis=1, mode="clip").take(x, axis=2, mode="clip")
    if resampling == "average" and not on_grid and len(rows) == len(columns) == 2:
        row_weights, col_weights = (
            np.diff(np.arange(count + 1).clip(*np.sort(span).round(6)))
            for span, count in zip(edges, values.shape[1:], strict=True)
        )
        return area_mean(values, row_weights, col_weights)[:, None, None]
    return None


def area_mean(values: np.ndarray, row_weights: np.ndarray, col_weights: np.ndarray) -> np.ndarray:
    """Average (band, y, x) with weights for y and for x, ignoring NaN.

    Weights of shape (rows, y) and (columns, x) give (band, rows, columns), and vectors (band,).
    """
    total = row_weights @ np.nan_to_num(values) @ col_weights.T
    area = row_weights @ ~np.isnan(values) @ col_weights.T
    return total / np.where(area > 0, area, np.nan)


def _warp(
    values: np.ndarray,
    crs: CRS,
    transform: Affine,
    target: PixelWindow,
    resampling: str,
    factors: np.ndarray,
) -> np.ndarray:
    """Warp (band, y, x) values onto the target's pixels. `_scale_factors` gives the `factors`."""
    with (
        warnings.catch_warnings(action="ignore"),  # rasterio warns of a writable array
        MemoryDataset(values, transform=transform) as source,
        WarpedVRT(
            source,
            src_crs=crs,
            src_nodata=np.nan,
            crs=_parse_crs(target.crs),
            transform=target.transform,
            width=target.left + target.width,
            height=target.top + target.height,
            nodata=np.nan,
            resampling=Resampling[resampling],
            tolerance=REPROJECTION_TOLERANCE,
            # GDAL would work these out anew for each window.
            XSCALE=1 / factors[1],
            YSCALE=1 / factors[0],
        ) as view,
    ):
        return view.read(window=Window(target.left, target.top, target.width, target.height))


@cache
def _parse_crs(text: str, centre: int = 0) -> CRS:
    """With a `centre`, GDAL gives longitudes within 180° of that, and so across the date line."""
    crs = CRS.from_user_input(text)
    if centre and (wkt := crs.to_wkt()).startswith("GEOGCS"):
        return CRS.from_wkt(f'{wkt[:-1]},EXTENSION["CENTER_LONG",{centre}]]')
    return crs
