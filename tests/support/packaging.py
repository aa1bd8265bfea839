"""One raster, saved in each of the ways that people bring it."""

import zipfile
from pathlib import Path

import numpy as np
import pyproj
import rasterio
import xarray
from rasterio.transform import array_bounds

from tests.support.tiny import write_raster

MARKS = ("tag", "mask", "alpha", "setting", "nan")


class Packager:
    """`values` is (band, y, x) with NaN. A mask or alpha band needs the same gaps in all bands."""

    def __init__(self, values, transform, crs, dtype, mark):
        self.values, self.transform, self.crs, self.mark = values, transform, crs, mark
        self.fill = np.nan if mark == "nan" else 255 if dtype.startswith("u") else -9999
        self.stored = np.where(np.isnan(values), self.fill, values).astype(dtype)
        self.settings = {"missing": [self.fill]} if mark == "setting" else {}

    def every_way(self, folder):
        """Return the settings of a layer for each."""
        bands, (_, height, width) = range(len(self.values)), self.values.shape
        halves = [slice(0, width // 2 + 1), slice(width // 2 - 2, width)]
        rows = [slice(0, height // 3), slice(height // 3, height)]
        files = {
            "whole": self._tiff(folder / "whole.tif"),
            "mosaic": [
                self._tiff(folder / f"part{r}{c}.tif", rows=rows[r], columns=halves[c])
                for r, c in ((1, 1), (0, 0), (0, 1), (1, 0))
            ],
            "bands": [self._tiff(folder / f"B{b}.tif", slice(b, b + 1)) for b in bands],
        }
        files["vrt"] = self._vrt(folder / "stack.vrt", files["bands"])
        files["netcdf"] = self._gridded(folder / "grid.nc")
        files["zarr"] = self._gridded(folder / "grid.zarr")
        with zipfile.ZipFile(folder / "packed.zip", "w") as archive:
            archive.write(files["whole"], "download/whole.tif")
            archive.writestr("download/terms.txt", "")
        files["zipped"] = folder / "packed.zip"
        return {way: {"raster": path, **self.settings} for way, path in files.items()}

    def _tiff(self, path, bands=slice(None), rows=slice(0, None), columns=slice(0, None)):
        stored, known = self.stored[bands, rows, columns], ~np.isnan(self.values[0, rows, columns])
        moved = self.transform @ rasterio.Affine.translation(columns.start, rows.start)
        if self.mark == "alpha":
            stored = np.concatenate([stored, 100 * known[None].astype(stored.dtype)])
        tag = {"nodata": self.fill} if self.mark == "tag" else {}
        bounds = array_bounds(*known.shape, moved)
        write_raster(path, stored, bounds, self.crs, photometric="MINISBLACK", **tag)
        with rasterio.open(path, "r+") as file:
            if self.mark == "mask":
                file.write_mask(known)
            if self.mark == "alpha":
                file.colorinterp = [*file.colorinterp[:-1], rasterio.enums.ColorInterp.alpha]
        return path

    def _vrt(self, path, files):
        kind = rasterio.dtypes.typename_fwd[rasterio.dtypes.dtype_rev[self.stored.dtype.name]]
        tag = "" if self.mark == "setting" else f"<NoDataValue>{self.fill}</NoDataValue>"
        bands = "".join(
            f'<VRTRasterBand dataType="{kind}">{tag}<SimpleSource><SourceFilename>{file}'
            "</SourceFilename><SourceBand>1</SourceBand></SimpleSource></VRTRasterBand>"
            for file in files
        )
        _, height, width = self.values.shape
        Path(path).write_text(
            f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}"><SRS>{self.crs}</SRS>'
            f"<GeoTransform>{str(self.transform.to_gdal())[1:-1]}</GeoTransform>{bands}</VRTDataset>"
        )
        return path

    def _gridded(self, path):
        """As (x, y, band), with the south first."""
        _, height, width = self.values.shape
        x = self.transform.c + self.transform.a * (np.arange(width) + 0.5)
        y = self.transform.f + self.transform.e * (np.arange(height) + 0.5)
        attributes = {"grid_mapping": "crs"}
        if self.mark not in ("setting", "nan"):
            attributes["missing_value"] = self.stored.dtype.type(self.fill)
        variables = {
            "measured": (("x", "y", "band"), self.stored[:, ::-1].T, attributes),
            "crs": ((), 0, pyproj.CRS(self.crs).to_cf()),
        }
        grid = xarray.Dataset(variables, {"x": x, "y": y[::-1]})
        grid.to_netcdf(path) if path.suffix == ".nc" else grid.to_zarr(path, consolidated=False)
        return path
