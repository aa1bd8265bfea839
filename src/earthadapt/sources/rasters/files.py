"""Opens a layer's raster files, and sorts them into bands and the parts of a mosaic.

`open_files` gives a `RasterFile` for each path: through GDAL, or through `gridded` for NetCDF and
Zarr. `BandStack` arranges them. `description` then decides what their values mean.
"""

import re
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.transform import Affine
from rasterio.windows import Window

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import ARCHIVES, archive_members, unpacked
from earthadapt.sources.rasters import sentinel2
from earthadapt.tiles.geography import (
    METRES_PER_EQUATORIAL_DEGREE,
    is_earth_crs,
    is_same_crs,
    transformer,
)

MAX_OPEN_FILES = 32
# Many files write float32's least value, and round it to -3.4e38 in their tag.
MAX_MAGNITUDE = np.float32(1e30)
HDF4_SIGNATURE = b"\x0e\x03\x13\x01"
MIN_SITE_IOU = 0.8  # files whose bounds overlap more than this cover the same site
GRIDDED = (".nc", ".nc4", ".cdf", ".netcdf", ".zarr")
IN_ARCHIVES = (*GRIDDED, ".tif", ".tiff", ".jp2", ".img", ".asc", ".bil", ".hgt", ".vrt", ".grd")
MAX_ALPHA_CHECKS = 16  # files, of a layer whose alpha band may hold data


class RasterFile(ABC):
    """One georeferenced raster. A value is its stored number times `scale`, plus `offset`."""

    path: Path
    origin: str  # the path and the layer's name, which begin each message
    crs: CRS
    transform: Affine
    height: int
    width: int
    descriptions: list[str | None]  # one for each band
    scale: np.ndarray | float = 1
    offset: np.ndarray | float = 0
    has_alpha = has_colour_table = declares_nodata = is_product = False
    product_offset = 0.0  # what a Sentinel-2 product's metadata adds to this band's numbers

    @abstractmethod
    def stored(self, window: Window) -> np.ndarray:
        """Return the stored numbers as float64 (band, y, x), with NaN where it has no data."""

    @property
    def band_count(self) -> int:
        return len(self.descriptions)

    @property
    def bounds(self) -> np.ndarray:
        """West, south, east and north, in its own CRS."""
        columns, rows = np.meshgrid([0, self.width], [0, self.height])
        x, y = self.transform @ (columns, rows)
        return np.array([x.min(), y.min(), x.max(), y.max()])

    def bounds_in(self, crs: str) -> np.ndarray:
        """Return its bounds in another CRS. In degrees, those across the date line pass 180."""
        if is_same_crs(crs, self.crs.to_wkt()):
            return self.bounds
        to_crs = transformer(self.crs.to_wkt(), crs)
        west, south, east, north = to_crs.transform_bounds(*self.bounds)
        return np.array([west, south, east + 360 if east < west else east, north])


class OpenFiles:
    """An LRU cache of file handles, since a mosaic can have more files than a process may open."""

    def __init__(self) -> None:
        self._files: OrderedDict[str, Any] = OrderedDict()

    def get(self, address: str, opener: Callable[[str], Any] = rasterio.open) -> Any:
        """Return the open handle of `address`. It may be closed by a later call."""
        if address not in self._files:
            with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
                self._files[address] = opener(address)
            if len(self._files) > MAX_OPEN_FILES:
                self._files.popitem(last=False)[1].close()
        self._files.move_to_end(address)
        return self._files[address]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class GdalFile(RasterFile):
    """A raster that GDAL opens at `address`. Of several subdatasets, it is `variable`."""

    def __init__(
        self, path: Path, address: str, origin: str, variable: str, files: OpenFiles
    ) -> None:
        self.path, self.origin = path, origin
        self._files = files
        try:
            if not (source := files.get(address)).count:
                parts = {name.rpartition(":")[2].strip("/"): name for name in source.subdatasets}
                address = parts[choose_raster(parts, variable, origin)]
                source = files.get(address)
        except RasterioError as error:
            if _is_hdf4(path):
                raise UserError(
                    f"{origin}: it is an HDF4 file, which this GDAL cannot read. Convert it with "
                    "one that can, such as QGIS's: `gdalinfo FILE` lists its layers, and "
                    "`gdal_translate LAYER layer.tif` saves one."
                ) from error
            raise UserError(f"{origin}: not a raster that GDAL reads ({error})") from error
        self._address = address
        self.crs, self.transform = source.crs, source.transform
        self.height, self.width = source.shape
        if not self.crs or self.transform.is_identity or not is_earth_crs(self.crs.to_wkt()):
            raise UserError(
                f"{origin}: the raster is not georeferenced. Give it a CRS and bounds, with "
                "`rio edit-info` or `gdal_edit` for instance; with control points, `gdalwarp` it."
            )
        if any("complex" in dtype for dtype in source.dtypes):
            raise UserError(
                f"{origin}: it holds complex numbers. Save their amplitude as a raster."
            )
        self.find_bands(alpha_is_data=False)

    def find_bands(self, alpha_is_data: bool) -> None:
        """Read which bands hold data, and their scales, offsets and marks of no data."""
        source = self._files.get(self._address)
        is_alpha = np.equal(source.colorinterp, ColorInterp.alpha) & (not alpha_is_data)
        indices = np.flatnonzero(~is_alpha)
        self._alphas = (np.flatnonzero(is_alpha) + 1).tolist()  # GDAL counts bands from 1
        self.descriptions = [source.descriptions[index] for index in indices]
        self.scale = np.array(source.scales, dtype=float)[indices, None, None]
        self.offset = np.array(source.offsets, dtype=float)[indices, None, None]
        self._no_data = np.array(source.nodatavals, dtype=float)[:, None, None]
        self.has_alpha = is_alpha.any()
        self.has_colour_table = ColorInterp.palette in source.colorinterp
        flags = {flag for band_flags in source.mask_flag_enums for flag in band_flags}
        flags = {MaskFlags.all_valid} if alpha_is_data and MaskFlags.alpha in flags else flags
        self.declares_nodata = self.has_alpha or flags != {MaskFlags.all_valid}
        # Comparing with the no-data value is quicker, but rasterio cannot give one of 64 bits.
        has_int64 = any("int64" in dtype for dtype in source.dtypes)
        self._needs_mask = MaskFlags.per_dataset in flags or has_int64
        # rasterio reads bands of one type at a time.
        bands = (indices + 1).tolist()
        self._groups = [bands] if len(set(source.dtypes)) == 1 else [[band] for band in bands]

    def has_data_as_alpha(self) -> bool:
        """Whether its alpha band is graded all over, where a mask is nearly all 0 or full.

        GDAL marks the fourth band of bytes as alpha by default, and that is often near infrared.
        """
        with suppress(RasterioError):  # reading the bands will say what is damaged
            alpha = self._files.get(self._address).read(self._alphas[0], out_shape=(32, 32))
            nonzero = alpha[alpha != 0]
            return bool(len(nonzero) and np.mean(nonzero < nonzero.max()) > 0.5)
        return False

    def stored(self, window: Window) -> np.ndarray:
        try:
            source = self._files.get(self._address)
            parts = [self._read(source, bands, window) for bands in self._groups]
        except RasterioError as error:
            cause = error.__cause__ or error
            raise UserError(f"{self.origin}: the raster is damaged ({cause})") from error
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _read(self, source: Any, bands: list[int], window: Window) -> np.ndarray:
        stored = source.read(bands, window=window)
        values, masks = stored.astype(float), []
        is_float = stored.dtype.kind == "f"
        if not np.isnan(self._no_data).all():
            tags = self._no_data[np.subtract(bands, 1)]
            with np.errstate(over="ignore"):  # the tag is a double, and float32 holds it rounded
                masks.append(stored == tags.astype(stored.dtype) if is_float else values == tags)
        if is_float:
            masks.append(np.abs(stored) >= MAX_MAGNITUDE)
        elif stored.dtype.itemsize == 8:  # a tag at the type's end does not survive as a double
            masks.append(np.abs(values) >= 2.0**63)
        if self._needs_mask:
            masks.append(source.read_masks(bands, window=window) == 0)
        # GDAL heeds an alpha band only in some types, beside one band or three and without a tag.
        masks += [source.read(alpha, window=window) == 0 for alpha in self._alphas]
        for mask in masks:
            np.copyto(values, np.nan, where=mask)
        return values


class Sentinel2Band(GdalFile):
    """One band's file in a Sentinel-2 product, where 0 is no data."""

    def __init__(self, path: Path, address: str, origin: str, files: OpenFiles) -> None:
        super().__init__(path, address, origin, "", files)
        self.descriptions = [sentinel2.band_of(path)]
        self.product_offset = sentinel2.offset_of(path)
        self.is_product = self.declares_nodata = True
        self._no_data = np.zeros((1, 1, 1))


def open_files(
    paths: Sequence[Path],
    layer: str,
    variable: str,
    exit_stack: ExitStack,
    bands: int | None = None,
) -> list[RasterFile]:
    """Open a layer's files, until `exit_stack` closes. Of several rasters in one, take `variable`.

    An alpha band that holds data counts as a band, unless the layer has all its `bands` without it.
    """
    handles = OpenFiles()
    files = [_open_file(path, f"{path}: {layer}", variable, handles, exit_stack) for path in paths]
    exit_stack.callback(handles.close)
    with_alpha = [file for file in files if isinstance(file, GdalFile) and file.has_alpha]
    is_complete = bands in (files[0].band_count, sum(file.band_count for file in files))
    if not is_complete and any(file.has_data_as_alpha() for file in with_alpha[:MAX_ALPHA_CHECKS]):
        for file in with_alpha:
            file.find_bands(alpha_is_data=True)
    return files


def _open_file(
    path: Path, origin: str, variable: str, handles: OpenFiles, exit_stack: ExitStack
) -> RasterFile:
    address = str(path.absolute())
    if path.suffix.lower() in ARCHIVES:
        rasters = [name for name in archive_members(path) if name.lower().endswith(IN_ARCHIVES)]
        # Without a member, GDAL takes an archive's only file, or a product that it knows.
        member = choose_raster(rasters, variable, origin) if rasters else ""
        if member.lower().endswith(GRIDDED):  # the NetCDF library cannot look into archives
            address = str(exit_stack.enter_context(unpacked(path)) / member)
        elif path.suffix.lower() == ".gz":
            address = f"/vsigzip/{address}"
        elif member:
            address = f"/vsizip/{address}/{member}"
    if address.lower().endswith(GRIDDED):
        from earthadapt.sources.rasters.gridded import GriddedFile, NoCfGrid  # xarray is slow

        with suppress(NoCfGrid):
            return GriddedFile(path, address, origin, variable, handles)
    if sentinel2.band_of(path):
        return Sentinel2Band(path, address, origin, handles)
    return GdalFile(path, address, origin, variable, handles)


def choose_raster(rasters: Collection[str], name: str, origin: str) -> str:
    """Return the name of a file's only raster, or of the one that matches `name` loosely."""
    names = list(dict.fromkeys(rasters))  # an archive may list a name twice
    if not names:
        raise UserError(f"{origin}: the file holds no raster.")
    if len(names) == 1 or name in names:
        return name if name in names else names[0]

    def normalise(text: str) -> str:
        return re.sub(r"[\W_]", "", text.casefold())

    # A layer's name begins with a letter, so `t_2t` stands for `2t`.
    for key in map(normalise, (name, name.partition("_")[2])):
        matched = [n for n in names if key in map(normalise, (n, Path(n).name, Path(n).stem))]
        if len(matched) == 1:
            return matched[0]
    raise UserError(
        f"{origin}: the file holds several rasters. Name the layer after one of them, or give its "
        f"`variable`: {', '.join(names[:20])}."
    )


def _is_hdf4(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HDF4_SIGNATURE)) == HDF4_SIGNATURE


@dataclass(frozen=True)
class BandStack:
    """A layer's files, as `parts`. Each part gives some of the bands, with a file for each site.

    A site is a piece of ground. The sites form a mosaic, in which the first valid value wins.
    """

    parts: list[list[RasterFile]]

    @classmethod
    def of(cls, files: Sequence[RasterFile], band_count: int | None) -> "BandStack":
        """Sort files into parts. Those of one site are bands, unless each has `band_count`."""
        sites = _group_by_site(files)
        smallest, largest = min(sites, key=len), max(sites, key=len)
        is_even = len(smallest) == len(largest)
        counts = {file.band_count for file in files}
        if counts == {band_count} or (not is_even and band_count is None and counts != {1}):
            parts = [list(files)]
        elif is_even:
            parts = [list(part) for part in zip(*sites, strict=True)]
        else:
            raise UserError(
                f"{smallest[0].origin}: {len(smallest)} files cover this ground, and "
                f"{len(largest)} that of {largest[0].path}. Give each place the same bands."
            )
        for first, *others in parts:
            for other in others:
                if other.band_count != first.band_count:
                    raise UserError(
                        f"{other.origin}: it has {other.band_count} bands, and {first.path} has "
                        f"{first.band_count}. The parts of a mosaic need the same bands."
                    )
        return cls(parts)

    @property
    def band_names(self) -> list[str]:
        """The names of the first site's bands, or else band1, band2 and so on."""
        firsts = [part[0] for part in self.parts]
        count = sum(file.band_count for file in firsts)
        return read_band_names(firsts) or [f"band{number}" for number in range(1, count + 1)]


def native_grid(files: list[RasterFile]) -> dict[str, Any]:
    """Return the grid of a layer's own pixels, or just their size if its files share none."""
    by_pixel = sorted(files, key=lambda file: abs(file.transform.determinant))
    # Among bands the finest counts, and among the chips of a mosaic the usual one.
    finest = by_pixel[0 if len(BandStack.of(files, None).parts) > 1 else len(files) // 2]
    across, shear, _, tilt, down, _ = finest.transform[:6]
    square = not (shear or tilt) and abs(across + down) < 1e-6 * across
    if square and len({file.crs.to_wkt() for file in files}) == 1:
        # A code that only resembles the CRS may have another datum.
        code = finest.crs.to_epsg(confidence_threshold=100)
        crs = f"EPSG:{code}" if code else finest.crs.to_wkt()
        return {"crs": crs, "resolution": across, "bounds": finest.bounds.tolist()}
    is_degrees = finest.crs.is_geographic
    unit = METRES_PER_EQUATORIAL_DEGREE if is_degrees else finest.crs.linear_units_factor[1]
    return {"resolution": float(f"{unit * abs(finest.transform.determinant) ** 0.5:.2g}")}


def read_band_names(files: Sequence[RasterFile]) -> list[str] | None:
    """Return the names of one site's bands, from their descriptions or else their files' names.

    Return None if neither names each band distinctly, or if they only number the bands.
    """
    descriptions = [name or "" for file in files for name in file.descriptions]
    for names in (descriptions, [file.path.stem for file in files]):
        are_numbered = all(
            re.fullmatch(rf"(?i)(band|layer)[ _]?0*{number}", name)
            for number, name in enumerate(names, start=1)
        )
        if all(names) and len(set(names)) == len(descriptions) and not are_numbered:
            return names
    return None


def _group_by_site(files: Sequence[RasterFile]) -> list[list[RasterFile]]:
    """Group the files that have the same CRS and nearly the same bounds."""
    sites: list[list[RasterFile]] = []
    boxes = np.empty((len(files), 4))
    for file in files:
        known, box = boxes[: len(sites)], file.bounds
        sides = np.minimum(known[:, 2:], box[2:]) - np.maximum(known[:, :2], box[:2])
        shared = sides.clip(min=0).prod(axis=1)
        union = (known[:, 2:] - known[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
        overlapping = (sites[i] for i in np.flatnonzero(shared > MIN_SITE_IOU * union))
        if site := next((group for group in overlapping if group[0].crs == file.crs), None):
            site.append(file)
        else:
            boxes[len(sites)] = box
            sites.append([file])
    return sites
