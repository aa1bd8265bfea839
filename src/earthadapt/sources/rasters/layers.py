"""A source's rasters as modalities."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import numbered_inputs
from earthadapt.sources.rasters.description import Description, Training
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.raster import Raster
from earthadapt.sources.rasters.settings import LARGEST_CODE, ModalityLayer, RasterSettings
from earthadapt.sources.rasters.warping import Pixels
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.writer import Placement

PIXELS_PER_BLOCK = 250_000
MOST_FOUND_CLASSES = 1000


def in_blocks(rows: np.ndarray, tile_size: int) -> list[np.ndarray]:
    size = max(1, PIXELS_PER_BLOCK // tile_size**2)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def open_layers(
    source: RasterSettings, inputs: Mapping[str, Path], lattice: Lattice | None, opened: ExitStack
) -> dict[str, "Layer"]:
    """Open the layers in the order of their names: the study's own order is no part of the key."""
    return {
        name: Layer(name, source.modalities[name], paths, lattice, opened)
        for name in sorted(source.modalities)
        if (paths := numbered_inputs(inputs, name))
    }


def source_bands_of(layers: Mapping[str, "Layer"]) -> dict[str, list[str]]:
    return {name: layer.described.source_bands for name, layer in layers.items()}


class Layer:
    """A raster as a modality. A per-tile one is the tile's mean, or its commonest class."""

    def __init__(
        self,
        name: str,
        settings: ModalityLayer,
        paths: Sequence[Path],
        lattice: Lattice | None,
        opened: ExitStack,
        training: Training | None = None,
    ) -> None:
        self.described = described = Description(name, settings, paths, opened, training)
        codes, categorical = tuple(sorted(settings.classes)), described.categorical
        if described.band_count != described.expected:
            remedy = "A class map has one." if categorical else "Name every band under `bands`."
            remedy = "The timeline needs a date for each." if settings.timeline else remedy
            raise UserError(
                f"{described.origin}: the raster has {described.band_count} bands, and the "
                f"study describes {described.expected}. {remedy}"
            )
        bands = tuple(settings.classes[code] for code in codes) or described.stored_bands
        self.modality = StoredModality(
            name, len(bands), settings.per_pixel, categorical, bands, codes, settings.units
        )
        self._timeline = settings.timeline
        self.unknown_codes: set[int] | None = None  # if a set, they gather here and are no error
        if training:
            self.modality, self.unknown_codes = training.modality, set()
        averaged = not (categorical or settings.per_pixel)
        blending = "average" if averaged else "bilinear"
        resampling = settings.resampling or ("nearest" if categorical else blending)
        self._averaged = averaged
        lattice = lattice.one_pixel_a_tile() if lattice and averaged else lattice
        self.raster = Raster(described, resampling, lattice, opened)

    def with_only(self, codes: Sequence[int]) -> "Layer":
        """Return this class map with these codes as its only classes, seen in training or not."""
        layer, names = copy(self), tuple(map(str, ordered := tuple(sorted(set(codes)))))
        layer.modality = replace(self.modality, channels=len(ordered), bands=names, codes=ordered)
        layer.unknown_codes = set()
        return layer

    def find_classes(self, blocks: Iterable[Placement]) -> None:
        """Take the codes on these tiles as the classes, if the study lists none."""
        if not self.modality.categorical or self.modality.codes:
            return
        found = np.empty(0)
        for tiles in blocks:
            values = self._codes(tiles)
            found = np.union1d(found, values[~np.isnan(values)])
            strange = found[(found % 1 != 0) | (np.abs(found) > LARGEST_CODE)]
            if len(strange) or len(found) > MOST_FOUND_CLASSES:
                cause = (
                    f"the value {strange[0]:g}"
                    if len(strange)
                    else f"over {MOST_FOUND_CLASSES:,} codes"
                )
                raise UserError(
                    f"{self.raster.origin}: the raster holds {cause}, so it is no class map. "
                    "Do not call it categorical, or set its no-data value."
                )
        codes = tuple(int(code) for code in found) or (0,)
        names = tuple(map(str, codes))
        self.modality = replace(self.modality, channels=len(codes), bands=names, codes=codes)

    def read(self, tiles: Placement) -> np.ndarray:
        if not self.modality.categorical:
            values = self.raster.read_at(_one_pixel_a_tile(tiles) if self._averaged else tiles)
            if self._timeline:
                assert tiles.date is not None  # the study is refused without
                values = from_each_date(values, self._timeline, tiles.date, self.modality.channels)
            return values if self.modality.per_pixel else values[..., 0, 0]
        values = self._of_listed_classes(self._codes(tiles))
        return values if self.modality.per_pixel else self._commonest(values)

    def read_window(self, window: Pixels, day: float | None) -> np.ndarray:
        """Return (band, y, x), pixel by pixel even if the layer is per tile."""
        values = self.raster.read(window.from_its_corner())
        if self._timeline:
            days = np.array([day])
            return from_each_date(values[None], self._timeline, days, self.modality.channels)[0]
        return self._of_listed_classes(values) if self.modality.categorical else values

    def _of_listed_classes(self, values: np.ndarray) -> np.ndarray:
        unlisted = ~np.isin(values, self.modality.codes) & ~np.isnan(values)
        if self.unknown_codes is not None:
            self.unknown_codes.update(int(code) for code in np.unique(values[unlisted]))
            values[unlisted] = np.nan
        elif unlisted.any():
            raise UserError(
                f"{self.raster.origin}: the raster holds the code {values[unlisted][0]:.16g}. "
                "List it under `classes`, or under `missing` if it means no data."
            )
        return values

    def _codes(self, tiles: Placement) -> np.ndarray:
        return self.raster.read_at(tiles)[:, 0]

    def _commonest(self, values: np.ndarray) -> np.ndarray:
        codes = np.array(self.modality.codes)
        counts = np.stack([(values == code).sum(axis=(1, 2)) for code in codes], axis=1)
        return np.where(counts.any(axis=1), codes[counts.argmax(axis=1)], np.nan)


def _one_pixel_a_tile(tiles: Placement) -> Placement:
    scales = np.array([tiles.tile_size, 1, 1, 1, tiles.tile_size, 1])
    return replace(tiles, tile_size=1, transforms=tiles.transforms * scales)


def from_each_date(
    values: np.ndarray, timeline: Sequence[date], days: np.ndarray, steps: int
) -> np.ndarray:
    """Cut (tiles, timeline, ...) to (tiles, steps, ...). Steps outside the timeline are NaN."""
    times = days_since_1970(timeline)
    # The series would have had earlier steps, at about its usual interval.
    early = np.floor((times[0] - days).clip(min=0) / np.median(np.diff(times))).astype(int)
    bands = (np.searchsorted(times, days) - early)[:, None] + np.arange(steps)
    chosen = values[np.arange(len(values))[:, None], bands.clip(0, len(times) - 1)]
    chosen[(bands < 0) | (bands >= len(times))] = np.nan
    return chosen
