"""Decides what a layer's files hold: the bands' order, fill values, and classes or angles.

`init` writes these decisions into the study. Whatever a study leaves out is decided here, from a
sample that is spread over the files. Layers given to `predict` follow what training decided.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain, compress, groupby, product
from math import ceil, isqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rasterio.windows import Window

from earthadapt.labels.table import spelling
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.sources.rasters.atlas_catalogue import AtlasLayer
from earthadapt.sources.rasters.files import BandStack, RasterFile, open_files, read_band_names
from earthadapt.sources.rasters.settings import ModalityLayer, RasterLayer
from earthadapt.tiles import quantities
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.quantities import FILL_VALUES, is_zero_an_outlier, matches_any, split_words

SAMPLED_VALUES = 4_000_000
SAMPLED_SITES = 16
WINDOWS_PER_SIDE = 8
MAX_PALETTE_CLASSES = 64  # a colour table for more values is a ramp
SINE, COSINE = "_sin", "_cos"


class TrainedLayer(NamedTuple):
    """What a fitted model knows of one of its layers."""

    modality: StoredModality
    # The bands' names in the files that it learnt from. A store from before 0.3.0 has none.
    source_bands: Sequence[str] | None
    matches_by_name: bool


class LayerFile(RasterFile):
    """Some bands of a file, with what `LayerDescription` has decided about them."""

    def __init__(self, file: RasterFile, bands: list[int]) -> None:
        self.file, self.bands = file, bands
        self.path, self.origin = file.path, file.origin
        self.crs, self.transform = file.crs, file.transform
        self.height, self.width = file.height, file.width
        self.descriptions = [file.descriptions[band] for band in bands]
        self.fill_values: list[list[float]] = [[] for _ in bands]
        self.periods: list[float | None] = [None] * len(bands)  # 360 or 2π, for angles
        self.study_scale, self.study_offset = 1.0, 0.0

    @property
    def band_count(self) -> int:
        return len(self.bands) + sum(map(bool, self.periods))

    def stored(self, window: Window) -> np.ndarray:
        values = self.file.stored(window)
        return values if self.bands == list(range(len(values))) else values[self.bands]

    def read(self, window: Window) -> np.ndarray:
        """Return (band, y, x) in source units, with fill values as NaN and angles encoded."""
        values = self.stored(window)
        for band, fills in zip(values, self.fill_values, strict=True):
            if fills:
                band[matches_any(band, fills)] = np.nan
        values = self.in_source_units(values, self.bands)
        if not any(self.periods):
            return values
        return np.concatenate(list(map(_encode_angles, values, self.periods)))

    def in_source_units(self, values: np.ndarray, bands: list[int]) -> np.ndarray:
        """Apply the file's scale and offset to these bands' numbers, and then the study's."""
        shape = self.file.band_count, 1, 1
        scale = np.broadcast_to(self.file.scale, shape)[bands]
        offset = np.broadcast_to(self.file.offset, shape)[bands]
        if np.any(scale != 1) or np.any(offset):
            values = values * scale + offset
        if self.study_scale != 1 or self.study_offset:
            values = values * self.study_scale + self.study_offset
        return values


class LayerDescription:
    """Opens a layer's files, and decides what the settings leave open.

    `parts` holds the files as `BandStack` arranges them. If `band_count` is not `expected_bands`,
    nothing is decided, and the caller refuses the layer.
    """

    def __init__(
        self,
        name: str,
        settings: RasterLayer,
        paths: Sequence[Path],
        exit_stack: ExitStack,
        training: TrainedLayer | None = None,
    ) -> None:
        self._name, self._settings = name, settings
        self._training = training
        modality = settings if isinstance(settings, ModalityLayer) else None
        self.is_series = bool(modality and modality.timeline)
        self.band_names = list(modality.bands) if modality and modality.bands else [name]
        self.expected_bands = len(modality.timeline or self.band_names) if modality else 1
        variable = settings.variable or name
        self.files = open_files(paths, name, variable, exit_stack, self.expected_bands)
        self.origin = self.files[0].origin
        self.categorical = settings.is_class_map
        # A model from before 0.3.0 learnt without products' offsets, and with 0 as a value.
        self._is_legacy = training is not None and training.source_bands is None
        self.source_bands: list[str] = []  # as the files name them, if they do
        self.parts = self._order_bands(BandStack.of(self.files, self.expected_bands))
        self.band_count = sum(len(part[0].bands) for part in self.parts)
        self.detected_fills: list[float] = []  # those that the sample holds, and nothing marks
        self.angles: list[str] = []
        for file in chain.from_iterable(self.parts):
            file.fill_values = [list(settings.missing) for _ in file.bands]
            product_offset = 0 if self._is_legacy else file.file.product_offset * settings.scale
            file.study_scale, file.study_offset = settings.scale, settings.offset or product_offset
        if self.band_count == self.expected_bands and not isinstance(settings.raster, AtlasLayer):
            self._decide(modality)

    @property
    def stored_bands(self) -> tuple[str, ...]:
        """The names of the bands that are read, where an angle is a sine and a cosine."""
        return tuple(
            band + ending
            for band in self.band_names
            for ending in ((SINE, COSINE) if band in self.angles else ("",))
        )

    def as_settings(self) -> dict[str, Any]:
        """Return the decisions that `init` writes into a study."""
        lists = {"missing": [*self._settings.missing, *self.detected_fills], "angles": self.angles}
        settings: dict[str, Any] = {name: values for name, values in lists.items() if values}
        if self.categorical or any(file.has_colour_table for file in self.files):
            settings["categorical"] = self.categorical
        return settings

    def notes(self) -> list[str]:
        """Return a sentence for each decision that the study did not state."""
        notes = []
        if fills := " and ".join(f"{fill:.10g}" for fill in self.detected_fills):
            notes.append(f"{fills} is taken as no data, which `valid` (--valid-data) overrules")
        if self.categorical and not self._settings.is_class_map:
            notes.append(
                "it has a colour table, and is taken as classes, which `categorical: false` "
                "(--numbers) overrules"
            )
        if self.angles and not getattr(self._settings, "angles", None):
            notes.append(
                f"{', '.join(self.angles)} is taken as an angle, and read as a sine and a cosine, "
                "which `angles: []` (--numbers) overrules"
            )
        return [f"{self._name}: {note}." for note in notes]

    def _order_bands(self, stack: BandStack) -> list[list[LayerFile]]:
        """Put every site's bands in one order, by their names where they have any."""
        training = self._training
        trained_names = list(training.source_bands or ()) if training else []
        target = trained_names or self.band_names
        is_strict = bool(trained_names)
        by_name = self.expected_bands > 1 and not self.is_series
        by_name &= not training or training.matches_by_name
        sites: list[list[LayerFile]] = []
        for files in zip(*stack.parts, strict=True):
            bands = [(file, band) for file in files for band in range(file.band_count)]
            if by_name and (names := read_band_names(files)):
                order = _order_by_name(names, target, is_strict, files[0].origin, bool(training))
                if not sites:  # the other sites follow the first
                    target = self.source_bands = [names[index] for index in order]
                bands, is_strict = [bands[index] for index in order], False
            runs = groupby(bands, key=lambda band: band[0])
            sites.append([LayerFile(file, [band for _, band in run]) for file, run in runs])
        for site in sites:
            if [len(file.bands) for file in site] != [len(file.bands) for file in sites[0]]:
                raise UserError(f"{site[0].origin}: its bands are not those of {self.origin}.")
        return [list(part) for part in zip(*sites, strict=True)]

    def _decide(self, modality: ModalityLayer | None) -> None:
        """Decide on classes, fill values and angles from a sample, and tell the files."""
        settings, training = self._settings, self._training
        samples = [] if self.categorical else [*chain.from_iterable(map(_sample_bands, self.parts))]
        if training:
            self.categorical = training.modality.categorical
        elif modality and modality.may_hold_classes and self.files[0].has_colour_table:
            self.categorical = len(np.unique(samples[0])) <= MAX_PALETTE_CLASSES
        if self.categorical:
            codes = [*settings.classes, *(training.modality.codes if training else ())]
            band_fills = [[fill for fill in FILL_VALUES if fill not in codes]]
        else:
            band_fills = self._find_fills(samples)
        band_fills = [[f for f in fills if f not in settings.valid] for fills in band_fills]
        bands = list(zip(samples or [np.empty(0)], band_fills, strict=True))
        # `missing` applies to all bands, so a fill value that is real in one is not reported.
        present: set[float] = set()
        real: set[float] = set()
        for sample, fills in bands:
            present.update(fill for fill in fills if matches_any(sample, fill).any())
        for sample, fills in bands:
            real.update(fill for fill in present - set(fills) if matches_any(sample, fill).any())
        self.detected_fills = sorted(present - real - set(settings.missing))
        valid_samples = [sample[~matches_any(sample, fills)] for sample, fills in bands]
        periods = self._find_angles(modality, valid_samples)
        start = 0
        for part in self.parts:
            end = start + len(part[0].bands)
            for file in part:
                file.fill_values = [[*settings.missing, *fills] for fills in band_fills[start:end]]
                file.periods = periods[start:end]
            start = end

    def _find_fills(self, samples: list[np.ndarray]) -> list[list[float]]:
        """Return each band's fill values. 0 is one if it is an outlier in all of several bands."""
        samples = [sample[~matches_any(sample, self._settings.missing)] for sample in samples]
        band_fills = [quantities.detect_raster_fill_values(sample) for sample in samples]
        declares_nodata = any(file.declares_nodata for file in self.files)
        if declares_nodata or 0 in self._settings.valid or self._is_legacy:
            return band_fills
        bands = zip(samples, band_fills, strict=True)
        valid_samples = (sample[~matches_any(sample, fills)] for sample, fills in bands)
        if not all(map(is_zero_an_outlier, valid_samples)):
            return band_fills
        if len(samples) == 1 and not self._training:
            raise UserError(
                f"{self.origin}: it holds 0, far from its other values, and nothing says whether "
                f"that means no data. Give --no-data {self._name}=0 or --valid-data {self._name}=0 "
                "(in a study, `missing` or `valid`)."
            )
        return [[*fills, 0] for fills in band_fills]

    def _find_angles(self, modality: ModalityLayer | None, samples: list[np.ndarray]) -> list[Any]:
        """Set `angles`, and return for each band 360 or 2π if it holds angles, or else None."""
        periods: list[float | None] = [None] * len(samples)
        if not modality or self.categorical or self.is_series:
            return periods
        stated = modality.angles
        if self._training:
            learnt = self._training.modality.bands
            stated = tuple(band for band in self.band_names if band not in learnt)
        if unknown := sorted(set(stated or ()) - set(self.band_names)):
            cause = unknown_name_message("band", unknown[0], self.band_names)
            raise UserError(f"{self.origin}: angles: {cause}")
        sources = [(part[0], index) for part in self.parts for index in range(len(part[0].bands))]
        for band, (name, (file, index)) in enumerate(zip(self.band_names, sources, strict=True)):
            values = file.in_source_units(samples[band][None, None], [file.bands[index]])
            if stated is None:
                titles = [name, file.descriptions[index] or ""]
                titles += [file.path.stem] if file.file.band_count == 1 else []
                periods[band] = quantities.detect_angle_period(" ".join(titles), values)
            elif name in stated:
                periods[band] = quantities.angle_period(values)
        self.angles = list(compress(self.band_names, periods))
        return periods


def _sample_bands(part: list[LayerFile]) -> list[np.ndarray]:
    """Return each band's stored numbers in windows all over some of the files, without NaN."""
    files = [f for f in part[:: ceil(len(part) / SAMPLED_SITES)] if not f.file.is_product]
    pieces = [np.empty((len(part[0].bands), 0))]
    for file in files:
        pixels = SAMPLED_VALUES // (len(files) * file.file.band_count)
        windows = [Window(0, 0, file.width, file.height)]
        if file.width * file.height > pixels:
            side = max(1, isqrt(pixels) // WINDOWS_PER_SIDE)
            width, height = min(side, file.width), min(side, file.height)
            lefts, tops = (
                np.unique(np.linspace(0, free, WINDOWS_PER_SIDE).astype(int)).tolist()
                for free in (file.width - width, file.height - height)
            )
            windows = [Window(left, top, width, height) for top, left in product(tops, lefts)]
        pieces += [file.stored(window).reshape(len(file.bands), -1) for window in windows]
    return [band[~np.isnan(band)] for band in np.concatenate(pieces, axis=1)]


def _encode_angles(band: np.ndarray, period: float | None) -> np.ndarray:
    """Return a band as (1, y, x), or its angles' sine and cosine. An aspect of -1 gives 0, 0."""
    if not period:
        return band[None]
    radians = band * 2 * np.pi / period
    return np.stack([np.sin(radians), np.cos(radians)]) * ~((band == -1) & (period == 360))


def _order_by_name(
    names: list[str], target: Sequence[str], is_strict: bool, origin: str, is_predicting: bool
) -> list[int]:
    """Return the index in `names` of each band of `target`.

    Unless `is_strict`, names that do not match are taken for synonyms, in the same order.
    """
    spellings = list(map(spelling, names)), list(map(spelling, target))
    for keys, target_keys in (spellings, (_distinctive_words(names), _distinctive_words(target))):
        are_distinct = len(set(keys)) == len(names) and len(set(target_keys)) == len(target)
        if are_distinct and set(target_keys) <= set(keys):
            return [keys.index(key) for key in target_keys]
    misplaced = any(key in keys and keys.index(key) != i for i, key in enumerate(target_keys))
    if is_strict or misplaced:
        remedy = "give --as-given with the layer's name" if is_predicting else "rename them"
        raise UserError(
            f"{origin}: its bands are {', '.join(names[:20])}, where {', '.join(target[:20])} are "
            f"needed. If they are the same bands in the same order, {remedy}."
        )
    return list(range(len(names)))


def _distinctive_words(names: Sequence[str]) -> list[str]:
    """Drop the words that all names share, such as a scene's date, and take B04 as B4."""
    split = [[re.sub(r"(?<!\d)0+(?=\d)", "", word) for word in split_words(name)] for name in names]
    shared = set.intersection(*map(set, split))
    return [" ".join(word for word in words if word not in shared) for words in split]
