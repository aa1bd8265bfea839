"""From a file's stored numbers to values, with an eye for gaps that nothing marks."""

import numpy as np
from rasterio.windows import Window

from earthadapt.sources.rasters.files import RasterFile
from earthadapt.sources.rasters.settings import RasterLayer

USUAL_FILLS = (-999999, -99999, -32768, -32767, -9999, -999, -99, 0, 255, 9999, 32767, 65535)
LEAST_LEAP = 20  # from a fill value to the nearest other one


class Values:
    def __init__(self, settings: RasterLayer) -> None:
        self._settings = settings
        self._watches = not settings.is_class_map and bool(settings.local_files)
        self._leaps: dict[float, float] = {}  # the least that was seen, for each suspect

    def read(self, file: RasterFile, window: Window) -> np.ndarray:
        """Return a window in source units, with NaN for no data."""
        stored, settings = file.stored(window), self._settings
        for value in settings.missing:
            # A float32 raster holds a fraction rounded.
            rounded = np.float32(value) if value % 1 else value
            stored[(stored == value) | (stored == rounded)] = np.nan
        if self._watches:
            self._watch(stored, file)
        if np.any(file.scale != 1) or np.any(file.offset):
            stored = stored * file.scale + file.offset
        if settings.scale != 1 or settings.offset:
            stored = stored * settings.scale + settings.offset
        return stored

    def suspected_fills(self) -> list[float]:
        return [value for value, leap in self._leaps.items() if leap >= LEAST_LEAP]

    def _watch(self, stored: np.ndarray, file: RasterFile) -> None:
        """Note how near other values come to a usual fill value that is the window's extreme."""
        for extreme in (np.fmin.reduce(stored, axis=None), np.fmax.reduce(stored, axis=None)):
            is_usual = extreme in USUAL_FILLS and not (extreme in (0, 255) and file.marks_its_gaps)
            if is_usual and self._leaps.get(extreme, np.inf) >= LEAST_LEAP:
                leaps = np.abs(stored - extreme)
                least = leaps.min(where=leaps > 0, initial=self._leaps.get(extreme, np.inf))
                # A window of nothing but 0 or 255 shows no leap.
                if np.isfinite(least) or extreme not in (0, 255):
                    self._leaps[float(extreme)] = least
