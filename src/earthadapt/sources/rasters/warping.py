"""Reading any raster as if it lay on the tiles' own grid."""

import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.transform import Affine
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.tiles.writer import Placement

# In source pixels. GDAL's own 0.125 shifts class boundaries visibly.
REPROJECTION_TOLERANCE = 1e-4


class WarpedRaster:
    """A raster that GDAL warps. Values are in source units, after scale and offset, with NaN."""

    def __init__(
        self, path: Path, field: str, lattice: Lattice, resampling: str, opened: ExitStack
    ) -> None:
        self.origin = f"{path}: {field}"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NotGeoreferencedWarning)
                source = opened.enter_context(rasterio.open(path))
        except RasterioError as error:
            raise UserError(f"{self.origin}: not a raster that GDAL reads ({error})") from error
        if source.crs is None or source.transform.is_identity:
            raise UserError(
                f"{self.origin}: the raster is not georeferenced. Give it a CRS and bounds, "
                "with `rio edit-info` or `gdal_edit` for instance."
            )
        self._tile_size = lattice.tile_size
        self._bands = [i for i in source.indexes if source.colorinterp[i - 1] != ColorInterp.alpha]
        self.band_count = len(self._bands)
        self._scale = np.array([source.scales[i - 1] for i in self._bands])[:, None, None]
        self._offset = np.array([source.offsets[i - 1] for i in self._bands])[:, None, None]
        untagged_floats = source.nodata is None and np.dtype(source.dtypes[0]).kind == "f"
        self._warp = partial(
            WarpedVRT,
            source,
            crs=lattice.crs,
            resampling=Resampling[resampling],
            tolerance=REPROJECTION_TOLERANCE,
            src_nodata=np.nan if untagged_floats else source.nodata,
            nodata=np.nan,
            dtype="float64",
        )
        width, height = (count * lattice.tile_size for count in (lattice.columns, lattice.rows))
        self._view = opened.enter_context(
            self._warp(transform=lattice.transform, width=width, height=height)
        )

    def read_at(self, tiles: Placement) -> np.ndarray:
        """Return (n, band, y, x), for tiles like the lattice's. They need not be on it."""
        try:
            values = np.stack([self._tile(left, top) for left, top in tiles.transforms[:, [2, 5]]])
        except RasterioError as error:
            cause = error.__cause__ or error
            raise UserError(f"{self.origin}: the raster is damaged ({cause})") from error
        return np.where(np.isfinite(values), values * self._scale + self._offset, np.nan)

    def _tile(self, left: float, top: float) -> np.ndarray:
        size, view = self._tile_size, self._view
        column, row = np.round(~view.transform @ (left, top), 4)
        inside = 0 <= column <= view.width - size and 0 <= row <= view.height - size
        if inside and column % 1 == row % 1 == 0:
            return view.read(self._bands, window=Window(column, row, size, size))
        shifted = view.transform @ Affine.translation(column, row)
        with self._warp(transform=shifted, width=size, height=size) as own:
            return own.read(self._bands)
