"""Opening a layer's files, and telling its bands from the parts of a mosaic."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earthadapt.runtime.archives import ARCHIVES, members_of, unpacked
from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters import sentinel2
from earthadapt.sources.rasters.files import GdalFile, OpenFiles, RasterFile, Sentinel2Band, chosen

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
