"""Opening a layer's files, and telling its bands from the parts of a mosaic."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.transform import Affine, array_bounds
from rasterio.windows import Window

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import from_degrees
from earthadapt.tiles.settings import WGS84

MOST_OPEN_FILES = 32
SAME_GROUND = 0.8  # intersection over union


class OpenFiles:
    """The files that were read last. A mosaic can have more than a process may open."""

    def __init__(self) -> None:
        self._files: OrderedDict[str, DatasetReader] = OrderedDict()

    def get(self, address: str) -> DatasetReader:
        if address not in self._files:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NotGeoreferencedWarning)
                self._files[address] = rasterio.open(address)
            if len(self._files) > MOST_OPEN_FILES:
                self._files.popitem(last=False)[1].close()
        self._files.move_to_end(address)
        return self._files[address]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class RasterFile:
    def __init__(self, path: Path, layer: str, files: OpenFiles) -> None:
        self.path, self.origin, self._files = path, f"{path}: {layer}", files
        self._address = str(path.absolute())
        try:
            if not files.get(self._address).count:
                self._address = self._variable_named(layer)
            source = files.get(self._address)
        except RasterioError as error:
            raise UserError(f"{self.origin}: not a raster that GDAL reads ({error})") from error
        self.transform: Affine = source.transform
        self.height, self.width = source.shape
        west, south, east, north = source.bounds
        # By its conventions, NetCDF needs no CRS for longitude and latitude.
        in_degrees = (
            source.driver == "netCDF" and max(abs(south), abs(north), (east - west) / 4) < 92
        )
        self.crs: CRS = source.crs or (CRS.from_user_input(WGS84) if in_degrees else None)
        if self.crs is None or self.transform.is_identity:
            raise UserError(
                f"{self.origin}: the raster is not georeferenced. Give it a CRS and bounds, with "
                "`rio edit-info` or `gdal_edit` for instance; with control points, `gdalwarp` it."
            )
        self._bands = [i for i in source.indexes if source.colorinterp[i - 1] != ColorInterp.alpha]
        self.has_alpha = len(self._bands) < source.count
        self.descriptions = [source.descriptions[i - 1] for i in self._bands]
        self._scale, self._offset, self._no_data = (
            np.array([each[i - 1] for i in self._bands], dtype=float)[:, None, None]
            for each in (source.scales, source.offsets, source.nodatavals)
        )
        self._has_mask = any(MaskFlags.per_dataset in flags for flags in source.mask_flag_enums)

    @property
    def band_count(self) -> int:
        return len(self._bands)

    @property
    def bounds(self) -> np.ndarray:
        west, south, east, north = array_bounds(self.height, self.width, self.transform)
        return np.array([min(west, east), min(south, north), max(west, east), max(south, north)])

    def holds(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        """Whether each point lies within its bounds."""
        x, y = np.array(from_degrees(self.crs.to_wkt()).transform(lon.tolist(), lat.tolist()))
        west, south, east, north = self.bounds
        if self.crs.is_geographic:
            x = west + (x - west) % 360
        return (west <= x) & (x <= east) & (south <= y) & (y <= north)

    def read(self, window: Window) -> np.ndarray:
        """Read a window in source units, with NaN for no data."""
        try:
            source = self._files.get(self._address)
            stored = source.read(self._bands, window=window)
            masked = self._has_mask and source.read_masks(self._bands, window=window) == 0
        except RasterioError as error:
            cause = error.__cause__ or error
            raise UserError(f"{self.origin}: the raster is damaged ({cause})") from error
        with np.errstate(over="ignore"):  # the tag is a double, and float32 holds it rounded
            no_data = (
                self._no_data.astype(stored.dtype) if stored.dtype.kind == "f" else self._no_data
            )
        # Many files write float32's least value, and around it to -3.4e38 in their tag.
        absent = masked | (stored == no_data) | ~(np.abs(stored) < np.float32(1e30))
        return np.where(absent, np.nan, stored * self._scale + self._offset)

    def _variable_named(self, layer: str) -> str:
        parts = {
            each.rpartition(":")[2].strip("/"): each
            for each in self._files.get(self._address).subdatasets
        }
        if layer not in parts:
            raise UserError(
                f"{self.origin}: the file holds several rasters. Name the layer after one of them: "
                f"{', '.join(list(parts)[:20])}."
            )
        return parts[layer]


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
        """Descriptions, or else the files' names, or else numbers."""
        firsts = [part[0] for part in self.parts]
        described = [name for file in firsts for name in file.descriptions]
        for names in (described, [file.path.stem for file in firsts]):
            if all(names) and len(set(names)) == len(described):
                return names
        return [f"band{number}" for number in range(1, len(described) + 1)]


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
