"""Opening a layer's files, and telling its bands from the parts of a mosaic."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earthadapt.runtime.archives import ARCHIVES, members_of, unpacked
from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.files import GdalFile, OpenFiles, RasterFile, chosen

SAME_GROUND = 0.8  # intersection over union
GRIDDED = (".nc", ".nc4", ".cdf", ".netcdf", ".zarr")
IN_ARCHIVES = (*GRIDDED, ".tif", ".tiff", ".jp2", ".img", ".asc", ".bil", ".hgt", ".vrt", ".grd")


def open_files(
    paths: Sequence[Path], layer: str, wanted: str, opened: ExitStack
) -> list[RasterFile]:
    """Open a layer's files. Of one that holds several rasters, `wanted` names the one to take."""
    handles = OpenFiles()
    files = [_open(path, f"{path}: {layer}", wanted, handles, opened) for path in paths]
    opened.callback(handles.close)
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
        """Descriptions, or else the files' names, or else numbers."""
        firsts = [part[0] for part in self.parts]
        described = [name or "" for file in firsts for name in file.descriptions]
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
