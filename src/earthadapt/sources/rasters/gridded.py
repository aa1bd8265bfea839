"""A variable of a NetCDF file or Zarr store as a `RasterFile`, read by the CF conventions.

`files.open_files` tries this first for such files, and falls back on GDAL.
"""

import warnings
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import xarray
from rasterio.crs import CRS
from rasterio.transform import Affine
from rasterio.windows import Window

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.files import MAX_MAGNITUDE, OpenFiles, RasterFile, choose_raster
from earthadapt.tiles.settings import WGS84

# What a dimension, or its `standard_name`, `units` or `axis`, may say. EAST and NORTH are degrees.
EAST = ("lon", "long", "longitude", "degrees_east", "degree_east", "degrees_e", "degree_e")
NORTH = ("lat", "latitude", "degrees_north", "degree_north", "degrees_n", "degree_n")
X = (*EAST, "x", "easting", "rlon", "grid_longitude", "projection_x_coordinate")
Y = (*NORTH, "y", "northing", "rlat", "grid_latitude", "projection_y_coordinate")
KILOMETRES = ("km", "kilometer", "kilometers", "kilometre", "kilometres")
MAX_SPACING_ERROR = 0.05  # of a cell; the rows of a Gaussian grid stay within this


class NoCfGrid(Exception):
    """The file does not place its variable by the conventions. GDAL may know another way."""


class GriddedFile(RasterFile):
    """A variable with a band for each combination of its non-spatial dimensions."""

    def __init__(
        self, path: Path, address: str, origin: str, variable_name: str, files: OpenFiles
    ) -> None:
        self.path, self.origin = path, origin
        self._tree = partial(files.get, f"xarray {address}", lambda _: _open(address, origin))
        variables = {
            f"{group.path}/{name}".strip("/"): group[name]
            for group in self._tree().subtree
            for name in group.data_vars
            if _dimension(group[name], X) and _dimension(group[name], Y)
        }
        if not variables:
            raise NoCfGrid
        self._name = choose_raster(variables, variable_name, origin)
        variable = variables[self._name]
        self._x, self._y = _dimension(variable, X), _dimension(variable, Y)
        self.height, self.width = variable.sizes[self._y], variable.sizes[self._x]
        self.descriptions = [None] * (prod(variable.shape) // (self.height * self.width))
        self.declares_nodata = any(n in variable.attrs for n in ("_FillValue", "missing_value"))
        crs = self._crs_of(variable)
        left, x_step = self._axis(variable[self._x], crs)
        top, y_step = self._axis(variable[self._y], crs)
        self.crs = CRS.from_wkt(crs.to_wkt())
        self.transform = Affine(x_step, 0, left, 0, y_step, top)

    def stored(self, window: Window) -> np.ndarray:
        """Return (band, y, x), with NaN for no data. xarray applies the scale and offset here."""
        part = dict(zip((self._y, self._x), window.toslices(), strict=True))
        try:
            raw = self._tree()[self._name].variable[part].load().transpose(..., self._y, self._x)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"{self.origin}: the raster is damaged ({error})") from error
        with warnings.catch_warnings(action="ignore"):  # xarray warns of several fill values
            decoded = xarray.conventions.decode_cf_variable("", raw, decode_times=False)
            values = decoded.to_numpy().astype(float)
        values[np.abs(values) >= MAX_MAGNITUDE] = np.nan
        # xarray ignores the valid range. A float limit on integers refers to the scaled values.
        limits = raw.attrs.get("valid_min"), raw.attrs.get("valid_max")
        low, high = raw.attrs.get("valid_range", limits)
        for limit, is_beyond in ((low, np.less), (high, np.greater)):
            if limit is not None:
                is_scaled = raw.dtype.kind != "f" and np.asarray(limit).dtype.kind == "f"
                values[is_beyond(values if is_scaled else raw.to_numpy(), limit)] = np.nan
        return values.reshape(-1, *values.shape[-2:])

    def _crs_of(self, variable: xarray.DataArray) -> pyproj.CRS:
        group = self._tree()[self._name.rpartition("/")[0] or "/"]
        mapping = str(variable.attrs.get("grid_mapping", "spatial_ref")).partition(":")[0]
        for holder in (group, *group.parents):
            if mapping in holder.variables:
                try:
                    return pyproj.CRS.from_cf(holder[mapping].attrs)
                except (pyproj.exceptions.CRSError, KeyError):
                    break
        if _words(variable[self._x]) & set(EAST) and _words(variable[self._y]) & set(NORTH):
            return pyproj.CRS(WGS84)
        raise NoCfGrid

    def _axis(self, axis: xarray.DataArray, crs: pyproj.CRS) -> tuple[float, float]:
        """Return where the first cell begins, and the step, in the units of the CRS."""
        centres = xarray.conventions.decode_cf_variable("", axis.variable).to_numpy().astype(float)
        units = str(axis.attrs.get("units", "")).lower()
        if len(centres) < 2 or units.startswith("rad"):
            raise NoCfGrid
        if crs.is_geographic:
            centres = np.unwrap(centres, period=360)
        elif units in KILOMETRES:
            centres *= 1000 / crs.axis_info[0].unit_conversion_factor
        even, step = np.linspace(centres[0], centres[-1], len(centres), retstep=True)
        if not np.abs(centres - even).max() < MAX_SPACING_ERROR * abs(step):
            raise UserError(
                f"{self.origin}: its {axis.name} is not evenly spaced. Interpolate it onto a "
                "regular grid first, with xarray's `interp` or `cdo remapbil` for instance."
            )
        return centres[0] - step / 2, float(step)


def _open(address: str, origin: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            engine = "zarr" if Path(address).is_dir() else "netcdf4"
            return xarray.open_datatree(address, engine=engine, decode_cf=False, cache=False)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{origin}: not a raster that xarray reads ({error})") from error


def _dimension(variable: xarray.DataArray, words: tuple[str, ...]) -> str:
    """Return the dimension with coordinates that these words describe, or ""."""
    indexed = (name for name in variable.dims if name in variable.coords)
    return next((str(name) for name in indexed if _words(variable[name]) & set(words)), "")


def _words(axis: xarray.DataArray) -> set[str]:
    """Return what an axis is called, by its name and its attributes, in lower case."""
    attributes = (axis.attrs.get(name, "") for name in ("standard_name", "units", "axis"))
    return {str(word).lower() for word in (axis.name, *attributes)}
