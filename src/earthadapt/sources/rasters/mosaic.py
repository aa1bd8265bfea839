"""Files on one lattice, read as one raster in source units."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from rasterio.windows import Window

from earthadapt.sources.rasters.description import LayerFile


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
