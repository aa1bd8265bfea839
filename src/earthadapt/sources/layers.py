"""One raster as one modality."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.sources.lattice import Lattice
from earthadapt.sources.warping import WarpedRaster
from earthadapt.study.data_settings import LOCATION, ModalityLayer
from earthadapt.tiles.modality import StoredModality

LOCATION_MODALITY = StoredModality(
    LOCATION,
    channels=4,
    per_pixel=False,
    bands=("cos_lon", "sin_lon", "cos_lat", "sin_lat"),
    encodes=LOCATION,
)


def encode_location(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    lon, lat = np.radians(lon), np.radians(lat)
    return np.stack([np.cos(lon), np.sin(lon), np.cos(lat), np.sin(lat)], axis=1)


class Layer:
    """A per-tile modality is the tile's mean, or its commonest class."""

    def __init__(
        self, name: str, settings: ModalityLayer, path: Path, lattice: Lattice, opened: ExitStack
    ) -> None:
        codes = tuple(sorted(settings.classes))
        bands = tuple(settings.classes[code] for code in codes) or settings.bands or (name,)
        self.modality = StoredModality(
            name, len(bands), settings.per_pixel, bool(codes), bands, codes, settings.units
        )
        self._missing = settings.missing
        resampling = settings.resampling or ("nearest" if codes else "bilinear")
        if not (codes or settings.per_pixel):
            lattice, resampling = lattice.one_pixel_a_tile(), settings.resampling or "average"
        self._raster = WarpedRaster(path, f"modalities.{name}", lattice, resampling, opened)
        expected = 1 if codes else len(bands)
        if self._raster.band_count != expected:
            raise UserError(
                f"{self._raster.origin}: the raster has {self._raster.band_count} bands, and the "
                f"study describes {expected}. Name every band under `bands`."
            )

    def read(self, cells: np.ndarray) -> np.ndarray:
        values = self._raster.read(cells)
        if not self.modality.categorical:
            return values
        values = np.where(np.isin(values, self._missing), np.nan, values)[:, 0]
        unlisted = values[~np.isin(values, self.modality.codes) & ~np.isnan(values)]
        if len(unlisted):
            raise UserError(
                f"{self._raster.origin}: the raster holds the code {unlisted[0]:g}. List it under "
                "`classes`, or under `missing` if it means no data."
            )
        return values if self.modality.per_pixel else self._commonest(values)

    def _commonest(self, values: np.ndarray) -> np.ndarray:
        codes = np.array(self.modality.codes)
        counts = np.stack([(values == code).sum(axis=(1, 2)) for code in codes], axis=1)
        return np.where(counts.any(axis=1), codes[counts.argmax(axis=1)], np.nan)
