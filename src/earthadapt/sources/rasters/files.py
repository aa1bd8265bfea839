"""One raster file, with its place on the Earth and its gaps.

Opening a layer's files, and telling its bands from the parts of a mosaic.
"""

import re
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import rasterio
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.transform import Affine
from rasterio.windows import Window

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import ARCHIVES, members_of, unpacked
from earthadapt.sources.rasters import sentinel2
from earthadapt.tiles.geography import is_same, lies_on_the_earth, transformer

MOST_OPEN_FILES = 32
# Many files write float32's least value, and round it to -3.4e38 in their tag.
BEYOND_ANY_MEASUREMENT = np.float32(1e30)
HDF4_SIGNATURE = b"\x0e\x03\x13\x01"
Part = TypeVar("Part")


class OpenFiles:
    """The files that were read last. A mosaic can have more than a process may open."""

    def __init__(self) -> None:
        self._files: OrderedDict[str, Any] = OrderedDict()

    def get(self, address: str, opener: Callable[[str], Any] = rasterio.open) -> Any:
        if address not in self._files:
            with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
                self._files[address] = opener(address)
            if len(self._files) > MOST_OPEN_FILES:
                self._files.popitem(last=False)[1].close()
        self._files.move_to_end(address)
        return self._files[address]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class RasterFile(ABC):
    """A value is its stored number times `scale`, plus `offset`."""

    path: Path
    origin: str  # begins each message
    crs: CRS
    transform: Affine
    height: int
    width: int
    descriptions: list[str | None]  # one for each band
    scale: np.ndarray | float = 1
    offset: np.ndarray | float = 0
    has_alpha = has_colour_table = marks_its_gaps = is_a_product = False
    product_offset = 0.0  # what a Sentinel-2 product's metadata adds to this band's numbers

    @abstractmethod
    def stored(self, window: Window) -> np.ndarray:
        """Return the stored numbers as float64, with NaN where the file marks a gap."""

    @property
    def band_count(self) -> int:
        return len(self.descriptions)

    @property
    def bounds(self) -> np.ndarray:
        corners = np.array(self.transform @ (np.indices((2, 2)).T * [self.width, self.height]).T)
        return np.concatenate([corners.min(axis=(1, 2)), corners.max(axis=(1, 2))])

    def bounds_in(self, crs: str) -> np.ndarray:
        """In degrees, bounds across the date line reach past 180."""
        if is_same(crs, self.crs.to_wkt()):
            return self.bounds
        west, south, east, north = transformer(self.crs.to_wkt(), crs).transform_bounds(
            *self.bounds
        )
        return np.array([west, south, east + 360 * (east < west), north])


class GdalFile(RasterFile):
    def __init__(
        self, path: Path, address: str, origin: str, wanted: str, files: OpenFiles
    ) -> None:
        self.path, self.origin, self._files = path, origin, files
        try:
            if not (source := files.get(address)).count:
                parts = {each.rpartition(":")[2].strip("/"): each for each in source.subdatasets}
                source = files.get(address := chosen(parts, wanted, origin))
        except RasterioError as error:
            if _is_hdf4(path):
                raise UserError(
                    f"{origin}: it is an HDF4 file, which this GDAL cannot read. Convert it with "
                    "one that can, such as QGIS's: `gdalinfo FILE` lists its layers, and "
                    "`gdal_translate LAYER layer.tif` saves one."
                ) from error
            raise UserError(f"{origin}: not a raster that GDAL reads ({error})") from error
        self._address, self.crs, self.transform = address, source.crs, source.transform
        self.height, self.width = source.shape
        if not self.crs or self.transform.is_identity or not lies_on_the_earth(self.crs.to_wkt()):
            raise UserError(
                f"{origin}: the raster is not georeferenced. Give it a CRS and bounds, with "
                "`rio edit-info` or `gdal_edit` for instance; with control points, `gdalwarp` it."
            )
        if any("complex" in each for each in source.dtypes):
            raise UserError(
                f"{origin}: it holds complex numbers. Save their amplitude as a raster."
            )
        self.find_bands(alpha_is_data=False)

    def find_bands(self, alpha_is_data: bool) -> None:
        source = self._files.get(self._address)
        is_alpha = np.equal(source.colorinterp, ColorInterp.alpha) & (not alpha_is_data)
        self._bands, self._alphas = (np.flatnonzero(each) + 1 for each in (~is_alpha, is_alpha))
        self.descriptions = [source.descriptions[band - 1] for band in self._bands]
        self.scale, self.offset = (
            np.array(each, dtype=float)[self._bands - 1, None, None]
            for each in (source.scales, source.offsets)
        )
        self._no_data = np.array(source.nodatavals, dtype=float)[:, None, None]
        self._has_tag = not np.isnan(self._no_data).all()
        self.has_alpha, self.has_colour_table = (
            is_alpha.any(),
            ColorInterp.palette in source.colorinterp,
        )
        flags = {flag for of_band in source.mask_flag_enums for flag in of_band}
        flags = {MaskFlags.all_valid} if alpha_is_data and MaskFlags.alpha in flags else flags
        self.marks_its_gaps = self.has_alpha or flags != {MaskFlags.all_valid}
        # A no-data value is quicker to compare here, but rasterio cannot give one of 64 bits.
        has_long_integers = any("int64" in each for each in source.dtypes)
        self._needs_mask = MaskFlags.per_dataset in flags or has_long_integers
        # rasterio reads bands of one type at a time.
        bands = self._bands.tolist()
        self._groups = [bands] if len(set(source.dtypes)) == 1 else [[band] for band in bands]

    def has_data_as_alpha(self) -> bool:
        """Whether its alpha band is graded all over, where a mask is nearly all 0 or full.

        GDAL marks the fourth band of bytes as alpha by default, and that is often near infrared.
        """
        with suppress(RasterioError):  # reading the bands will say what is damaged
            alpha = self._files.get(self._address).read(int(self._alphas[0]), out_shape=(32, 32))
            shown = alpha[alpha != 0]
            return bool(len(shown) and np.mean(shown < shown.max()) > 0.5)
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
        values, gaps = stored.astype(float), []
        if self._has_tag:
            tags = self._no_data[np.subtract(bands, 1)]
            with np.errstate(over="ignore"):  # the tag is a double, and float32 holds it rounded
                gaps.append(
                    stored == tags.astype(stored.dtype)
                    if stored.dtype.kind == "f"
                    else values == tags
                )
        if stored.dtype.kind == "f":
            gaps.append(np.abs(stored) >= BEYOND_ANY_MEASUREMENT)
        elif stored.dtype.itemsize == 8:  # a tag at the type's end does not survive as a double
            gaps.append(np.abs(values) >= 2.0**63)
        if self._needs_mask:
            gaps.append(source.read_masks(bands, window=window) == 0)
        # GDAL heeds an alpha band only in some types, beside one band or three and without a tag.
        gaps += [source.read(alpha, window=window) == 0 for alpha in self._alphas.tolist()]
        for each in gaps:
            np.copyto(values, np.nan, where=each)
        return values


class Sentinel2Band(GdalFile):
    """A band's file in a Sentinel-2 product. Its name, gaps and offset are the product's."""

    def __init__(self, path: Path, address: str, origin: str, files: OpenFiles) -> None:
        super().__init__(path, address, origin, "", files)
        band = sentinel2.band_of(path)
        self.descriptions, self.product_offset = [band], sentinel2.offset_of(path)
        self.is_a_product = self.marks_its_gaps = self._has_tag = True
        self._no_data = np.zeros((1, 1, 1))


def _is_hdf4(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HDF4_SIGNATURE)) == HDF4_SIGNATURE


def chosen(parts: Mapping[str, Part], wanted: str, origin: str) -> Part:
    """Return a file's only raster, or the one that is named, whatever its case and punctuation."""
    if len(parts) == 1 or wanted in parts:
        return parts.get(wanted, next(iter(parts.values())))

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    # A layer's name begins with a letter, so `t_2t` stands for `2t`.
    for names in ({plain(wanted)}, {plain(wanted.partition("_")[2])}):
        found = [n for n in parts if names & {plain(n), plain(Path(n).name), plain(Path(n).stem)}]
        if len(found) == 1:
            return parts[found[0]]
    if not parts:
        raise UserError(f"{origin}: the file holds no raster.")
    raise UserError(
        f"{origin}: the file holds several rasters. Name the layer after one of them, or give its "
        f"`variable`: {', '.join(list(parts)[:20])}."
    )


SAME_GROUND = 0.8  # intersection over union
GRIDDED = (".nc", ".nc4", ".cdf", ".netcdf", ".zarr")
IN_ARCHIVES = (*GRIDDED, ".tif", ".tiff", ".jp2", ".img", ".asc", ".bil", ".hgt", ".vrt", ".grd")
MOST_SAMPLED = 16


def open_files(
    paths: Sequence[Path], layer: str, wanted: str, opened: ExitStack, bands: int | None = None
) -> list[RasterFile]:
    """Open a layer's files. Of one that holds several rasters, `wanted` names the one to take.

    An alpha band that holds data is a band, unless the layer has all its `bands` without it.
    """
    handles = OpenFiles()
    files = [_open(path, f"{path}: {layer}", wanted, handles, opened) for path in paths]
    opened.callback(handles.close)
    with_alpha = [file for file in files if isinstance(file, GdalFile) and file.has_alpha]
    is_complete = bands in (files[0].band_count, sum(file.band_count for file in files))
    if not is_complete and any(file.has_data_as_alpha() for file in with_alpha[:MOST_SAMPLED]):
        for file in with_alpha:
            file.find_bands(alpha_is_data=True)
    return files


def _open(
    path: Path, origin: str, wanted: str, handles: OpenFiles, opened: ExitStack
) -> RasterFile:
    address = str(path.absolute())
    if path.suffix.lower() in ARCHIVES:
        rasters = {name: name for name in members_of(path) if name.lower().endswith(IN_ARCHIVES)}
        # Without a member, GDAL takes an archive's only file, or a product that it knows.
        member = chosen(rasters, wanted, origin) if rasters else ""
        if member.lower().endswith(GRIDDED):  # the NetCDF library cannot look into archives
            address = str(opened.enter_context(unpacked(path)) / member)
        elif path.suffix.lower() == ".gz":
            address = f"/vsigzip/{address}"
        elif member:
            address = f"/vsizip/{address}/{member}"
    if address.lower().endswith(GRIDDED):
        from earthadapt.sources.rasters.gridded import GriddedFile, NoCfGrid  # xarray is slow

        with suppress(NoCfGrid):
            return GriddedFile(path, address, origin, wanted, handles)
    if sentinel2.band_of(path):
        return Sentinel2Band(path, address, origin, handles)
    return GdalFile(path, address, origin, wanted, handles)


@dataclass(frozen=True)
class Stack:
    """A layer's files. Each part gives some bands, as a mosaic in which the first value wins."""

    parts: list[list[RasterFile]]

    @classmethod
    def of(cls, files: Sequence[RasterFile], band_count: int | None) -> "Stack":
        """Sort files into parts. Those of one ground are bands, unless each has `band_count`."""
        sites = _by_ground(files)
        even = len({len(site) for site in sites}) == 1
        counts = {file.band_count for file in files}
        if counts == {band_count} or (not even and band_count is None and counts != {1}):
            parts = [list(files)]
        else:
            parts = [list(part) for part in zip(*sites, strict=False)]
            if not even:
                few, many = min(sites, key=len), max(sites, key=len)
                raise UserError(
                    f"{few[0].origin}: {len(few)} files cover this ground, and {len(many)} that of "
                    f"{many[0].path}. Give each place the same bands."
                )
        for first, *others in parts:
            if unlike := [each for each in others if each.band_count != first.band_count]:
                other = unlike[0]
                raise UserError(
                    f"{other.origin}: it has {other.band_count} bands, and {first.path} has "
                    f"{first.band_count}. The parts of a mosaic need the same bands."
                )
        return cls(parts)

    @property
    def band_names(self) -> list[str]:
        """The first site's names, or else numbers."""
        firsts = [part[0] for part in self.parts]
        count = sum(file.band_count for file in firsts)
        return names_of_bands(firsts) or [f"band{number}" for number in range(1, count + 1)]


def names_of_bands(files: Sequence[RasterFile]) -> list[str] | None:
    """Return one site's bands by their descriptions or their files' names, if those differ."""
    described = [name or "" for file in files for name in file.descriptions]
    for names in (described, [file.path.stem for file in files]):
        only_count = all(
            re.fullmatch(rf"(?i)(band|layer)[ _]?0*{number}", name)
            for number, name in enumerate(names, start=1)
        )
        if all(names) and len(set(names)) == len(described) and not only_count:
            return names
    return None


def _by_ground(files: Sequence[RasterFile]) -> list[list[RasterFile]]:
    sites: list[list[RasterFile]] = []
    boxes = np.empty((len(files), 4))
    for file in files:
        known, box = boxes[: len(sites)], file.bounds
        sides = np.minimum(known[:, 2:], box[2:]) - np.maximum(known[:, :2], box[:2])
        shared = sides.clip(min=0).prod(axis=1)
        union = (known[:, 2:] - known[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
        alike = (sites[i] for i in np.flatnonzero(shared > SAME_GROUND * union))
        if site := next((each for each in alike if each[0].crs == file.crs), None):
            site.append(file)
        else:
            boxes[len(sites)] = box
            sites.append([file])
    return sites
