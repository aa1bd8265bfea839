"""A tile store as a shift shows it: with the modalities, bands and classes of the trained task."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.shift_settings import StandIns
from earthadapt.tiles.statistics import Moments
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.wavelengths import wavelength_of

Statistics = Mapping[str, Moments]


@dataclass(frozen=True)
class BandView:
    stand_ins: StandIns
    coarsen: Mapping[str, int]
    rescale: bool = False
    classes: list[int] | None = None  # for each class of the other store, the trained one or -1


class ViewedStore:
    """A store that reads as `trained` does, from the tiles of `store`. What it lacks is missing."""

    def __init__(
        self,
        trained: TileStore,
        store: TileStore,
        view: BandView,
        statistics: tuple[Statistics, Statistics] = ({}, {}),  # of each, for rescaling
    ) -> None:
        self.modalities, self.label = trained.modalities, trained.label
        self.tile_size, self.lon, self.lat = store.tile_size, store.lon, store.lat
        self._store, self._view, self._statistics = store, view, statistics

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name not in self.modalities:
            return self._store.read(name, rows)
        modality = self.modalities[name]
        if modality.categorical:
            return self._classes(modality, rows)
        values = self._bands(modality, rows)
        return coarsened(values, factor) if (factor := self._view.coarsen.get(name)) else values

    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        return self._store.grids()

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        labels = self._store.read_labels(rows)
        if self._view.classes is None:
            return labels
        targets = np.array(self._view.classes)
        members = (labels[:, targets == place] == 1 for place in range(self.label.channels))
        mapped = np.stack([each.any(axis=1) for each in members], axis=1)
        known = (mapped if self.label.categorical else ~np.isnan(labels)).any(axis=1, keepdims=True)
        return np.where(known, mapped, np.nan).astype(np.float32)

    def _origins(self, modality: StoredModality) -> list[tuple[str, str] | None]:
        theirs = self._alike(modality)
        shared = {band: (modality.name, band) for band in (theirs.bands if theirs else ())}
        pairs = {**shared, **self._view.stand_ins.get(modality.name, {})}
        return [pairs.get(band) for band in modality.bands]

    def _alike(self, modality: StoredModality) -> StoredModality | None:
        theirs = self._store.modalities.get(modality.name)
        form = modality.per_pixel, modality.categorical
        return theirs if theirs and (theirs.per_pixel, theirs.categorical) == form else None

    def _bands(self, modality: StoredModality, rows: np.ndarray) -> np.ndarray:
        origins = self._origins(modality)
        layers = {name: self._store.read(name, rows) for name in dict(filter(None, origins))}
        shape = len(rows), modality.channels, *self._pixels(modality)
        values, (ours, theirs) = np.full(shape, np.nan, np.float32), self._statistics
        for place, origin in enumerate(origins):
            if origin is None:
                continue
            name, band = origin[0], self._store.modalities[origin[0]].bands.index(origin[1])
            values[:, place] = layers[name][:, band]
            if self._view.rescale and modality.name in ours and name in theirs:
                scores = (values[:, place] - theirs[name].mean[band]) / theirs[name].std[band]
                wanted = ours[modality.name]
                values[:, place] = scores * wanted.std[place] + wanted.mean[place]
        return values

    def _classes(self, modality: StoredModality, rows: np.ndarray) -> np.ndarray:
        theirs = self._alike(modality)
        if not theirs:
            return np.full((len(rows), *self._pixels(modality)), MISSING_CLASS)
        values = self._store.read(modality.name, rows)
        if theirs.bands == modality.bands:
            return values
        places = {name: place for place, name in enumerate(modality.bands)}
        # The last entry is where a missing class, -1, leads.
        return np.array([*(places.get(n, MISSING_CLASS) for n in theirs.bands), MISSING_CLASS])[
            values
        ]

    def stand_in_wavelengths(self, modality: StoredModality) -> np.ndarray:
        """Return, for each band, the wavelength of the one in its place. NaN if it is itself."""
        pairs = zip(modality.bands, self._origins(modality), strict=True)
        found = [wavelength_of(o[1]) if o and o[1] != band else np.nan for band, o in pairs]
        return np.array(found, np.float32)

    def _pixels(self, modality: StoredModality) -> tuple[int, ...]:
        return (self.tile_size, self.tile_size) if modality.per_pixel else ()


def coarsened(values: np.ndarray, factor: int) -> np.ndarray:
    """Means of blocks of pixels, brought back bilinearly, as a coarser raster would be read."""
    from scipy.ndimage import zoom

    known = np.isfinite(values)
    side = values.shape[-1] // factor
    totals, counts = (
        part.reshape(-1, side, factor, side, factor).sum(axis=(2, 4), dtype=np.float64)
        for part in (np.where(known, values, 0), known)
    )
    spread = zoom(np.eye(side), (factor, 1), order=1, mode="nearest", grid_mode=True)
    blend, weight = (
        (spread @ part @ spread.T).reshape(values.shape)
        for part in (totals / np.maximum(counts, 1), counts > 0)
    )
    return np.where(known, blend / np.where(known, weight, 1), np.nan).astype(np.float32)
