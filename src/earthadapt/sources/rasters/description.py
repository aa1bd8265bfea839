"""The description of a layer: its bands' order, its fill values, and if it holds classes or angles.

`init` writes a description into the study. Whatever a study leaves out is decided here, from a
sample that is spread over the layer's files. A model's new layers take what training decided.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby, product
from math import ceil, isqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rasterio.windows import Window

from earthadapt.labels.table import spelling
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.sources.rasters.atlas_catalogue import AtlasLayer
from earthadapt.sources.rasters.files import RasterFile, Stack, names_of_bands, open_files
from earthadapt.sources.rasters.settings import ModalityLayer, RasterLayer
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.quantities import (
    FILL_VALUES,
    among,
    fill_values_in_a_sample,
    full_turn_of,
    turn_of_angles,
    words_in,
    zero_stands_apart,
)

SAMPLED_VALUES, SAMPLED_SITES, WINDOWS_A_SIDE = 4_000_000, 16, 8
MOST_COLOURED_CLASSES = 64  # a colour table for more values is a ramp
SINE, COSINE = "_sin", "_cos"


class Training(NamedTuple):
    """What a fitted model knows of one of its layers."""

    modality: StoredModality
    # The bands' names in the files that it learnt from. A store before 0.3.0 does not give them.
    source_bands: Sequence[str] | None
    matches_by_name: bool


class LayerFile(RasterFile):
    """Some bands of a file, in source units, with NaN for no data and each angle as two bands."""

    def __init__(self, file: RasterFile, bands: list[int]) -> None:
        self.file, self.bands = file, bands
        self.path, self.origin, self.crs = file.path, file.origin, file.crs
        self.transform, self.height, self.width = file.transform, file.height, file.width
        self.descriptions = [file.descriptions[band] for band in bands]
        self.fills: list[list[float]] = [[] for _ in bands]
        self.turns: list[float | None] = [None] * len(bands)  # a full one, for a band of angles
        self.further_scale, self.further_offset = 1.0, 0.0

    @property
    def band_count(self) -> int:
        return len(self.bands) + sum(map(bool, self.turns))

    def stored(self, window: Window) -> np.ndarray:
        values = self.file.stored(window)
        return values if self.bands == list(range(len(values))) else values[self.bands]

    def read(self, window: Window) -> np.ndarray:
        values = self.stored(window)
        for band, fills in zip(values, self.fills, strict=True):
            if fills:
                band[among(band, fills)] = np.nan
        values = self.in_source_units(values, self.bands)
        if not any(self.turns):
            return values
        return np.concatenate([*map(_as_components, values, self.turns)])

    def in_source_units(self, values: np.ndarray, bands: list[int]) -> np.ndarray:
        scale, offset = (
            np.broadcast_to(factor, (self.file.band_count, 1, 1))[bands]
            for factor in (self.file.scale, self.file.offset)
        )
        if np.any(scale != 1) or np.any(offset):
            values = values * scale + offset
        if self.further_scale != 1 or self.further_offset:
            values = values * self.further_scale + self.further_offset
        return values


class Description:
    """A layer's open files, as `parts`: each gives some bands, as a mosaic of the same sites."""

    def __init__(
        self,
        name: str,
        settings: RasterLayer,
        paths: Sequence[Path],
        opened: ExitStack,
        training: Training | None = None,
    ) -> None:
        self._name, self._settings, self._training = name, settings, training
        modality = settings if isinstance(settings, ModalityLayer) else None
        self.is_a_series = bool(modality and modality.timeline)
        self.band_names = list(modality.bands) if modality and modality.bands else [name]
        self.expected = len(modality.timeline or self.band_names) if modality else 1
        self.files = open_files(paths, name, settings.variable or name, opened, self.expected)
        self.origin, self.categorical = self.files[0].origin, settings.is_class_map
        self.source_bands: list[str] = []  # as the files name them, if they do
        self.parts = self._in_order(Stack.of(self.files, self.expected))
        self.band_count = sum(len(part[0].bands) for part in self.parts)
        self.found_fills: list[float] = []  # those that the sample holds, and nothing marks
        self.angles: list[str] = []
        for file in (file for part in self.parts for file in part):
            file.fills = [list(settings.missing) for _ in file.bands]
            file.further_scale = settings.scale
            file.further_offset = settings.offset or self._offset_of_a_product(file)
        if self.band_count == self.expected and not isinstance(settings.raster, AtlasLayer):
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
        has_colours = any(file.has_colour_table for file in self.files)
        found = {
            "missing": [*self._settings.missing, *self.found_fills],
            "angles": self.angles,
            "categorical": self.categorical,
        }
        is_needed = {"categorical": has_colours}
        return {name: value for name, value in found.items() if value or is_needed.get(name)}

    def in_words(self) -> list[str]:
        """Say what was decided that the study did not state."""
        fills = " and ".join(f"{fill:.10g}" for fill in self.found_fills)
        stated_angles = getattr(self._settings, "angles", None)
        decisions = {
            f"{fills} is taken as no data, which `valid` (--valid-data) overrules": fills,
            "it has a colour table, and is taken as classes, which `categorical: false` "
            "(--numbers) overrules": self.categorical and not self._settings.is_class_map,
            f"{', '.join(self.angles)} is taken as an angle, and read as a sine and a cosine, "
            "which `angles: []` (--numbers) overrules": self.angles and not stated_angles,
        }
        return [f"{self._name}: {decision}." for decision, is_made in decisions.items() if is_made]

    def _in_order(self, stack: Stack) -> list[list[LayerFile]]:
        """Put every site's bands in one order, by their names where they have any."""
        training, sites = self._training, list[list[LayerFile]]()
        wanted, is_strict = self.band_names, False
        if training and training.source_bands:
            wanted, is_strict = list(training.source_bands), True
        by_name = self.expected > 1 and not self.is_a_series
        by_name &= not training or training.matches_by_name
        for files in zip(*stack.parts, strict=True):
            bands = [(file, band) for file in files for band in range(file.band_count)]
            if by_name and (own := names_of_bands(files)):
                order = _order_by_name(own, wanted, is_strict, files[0].origin, bool(training))
                if not sites:
                    wanted = self.source_bands = [own[place] for place in order]
                bands, is_strict = [bands[place] for place in order], False
            runs = groupby(bands, key=lambda band: band[0])
            sites.append([LayerFile(file, [band for _, band in run]) for file, run in runs])
        for site in sites:
            if [len(file.bands) for file in site] != [len(file.bands) for file in sites[0]]:
                raise UserError(f"{site[0].origin}: its bands are not those of {self.origin}.")
        return [list(part) for part in zip(*sites, strict=True)]

    def _offset_of_a_product(self, file: LayerFile) -> float:
        """A model of a release before 0.3.0 learnt from Sentinel-2's numbers without it."""
        is_earlier = self._training and self._training.source_bands is None
        return 0 if is_earlier else file.file.product_offset * self._settings.scale

    def _decide(self, modality: ModalityLayer | None) -> None:
        settings, training = self._settings, self._training
        samples = [] if self.categorical else [band for p in self.parts for band in _sample(p)]
        if training:
            self.categorical = training.modality.categorical
        elif modality and modality.may_hold_classes and self.files[0].has_colour_table:
            self.categorical = len(np.unique(samples[0])) <= MOST_COLOURED_CLASSES
        if self.categorical:
            listed = [*settings.classes, *(training.modality.codes if training else ())]
            fills = [[fill for fill in FILL_VALUES if fill not in listed]]
        else:
            fills = self._fill_values(samples)
        fills = [[fill for fill in own if fill not in settings.valid] for own in fills]
        pairs = list(zip(samples or [np.empty(0)], fills, strict=True))
        seen = {fill for sample, own in pairs for fill in own if among(sample, fill).any()}
        everywhere = (f for f in seen if all(f in o or not among(s, f).any() for s, o in pairs))
        self.found_fills = sorted(set(everywhere) - set(settings.missing))
        turns = self._turns(modality, [sample[~among(sample, own)] for sample, own in pairs])
        start = 0
        for part in self.parts:
            own = slice(start, start := start + len(part[0].bands))
            for file in part:
                file.fills = [[*settings.missing, *found] for found in fills[own]]
                file.turns = turns[own]

    def _fill_values(self, samples: list[np.ndarray]) -> list[list[float]]:
        settings = self._settings
        samples = [sample[~among(sample, settings.missing)] for sample in samples]
        fills = [fill_values_in_a_sample(sample) for sample in samples]
        is_untagged = not any(file.marks_its_gaps for file in self.files)
        is_earlier = self._training and self._training.source_bands is None
        if is_untagged and 0 not in settings.valid and not is_earlier:
            rest = (sample[~among(sample, own)] for sample, own in zip(samples, fills, strict=True))
            if all(map(zero_stands_apart, rest)):
                if len(samples) == 1 and not self._training:
                    raise UserError(
                        f"{self.origin}: it holds 0, far from its other values, and nothing says "
                        f"whether that means no data. Give --no-data {self._name}=0 or "
                        f"--valid-data {self._name}=0 (in a study, `missing` or `valid`)."
                    )
                fills = [[*own, 0] for own in fills]
        return fills

    def _turns(self, modality: ModalityLayer | None, samples: list[np.ndarray]) -> list[Any]:
        """Decide which bands hold angles, and return a full turn for each of those, or None."""
        turns: list[float | None] = [None] * len(samples)
        if not modality or self.categorical or self.is_a_series:
            return turns
        stated = modality.angles
        if self._training:
            learnt = self._training.modality.bands
            stated = tuple(band for band in self.band_names if band not in learnt)
        if unknown := sorted(set(stated or ()) - set(self.band_names)):
            raise UserError(
                f"{self.origin}: angles: {unknown_name('band', unknown[0], self.band_names)}"
            )
        firsts = [(part[0], place) for part in self.parts for place in range(len(part[0].bands))]
        for band, (name, (file, place)) in enumerate(zip(self.band_names, firsts, strict=True)):
            values = file.in_source_units(samples[band][None, None], [file.bands[place]])
            if stated is None:
                titles = [name, file.descriptions[place] or ""]
                titles += [file.path.stem] if file.file.band_count == 1 else []
                turns[band] = full_turn_of(" ".join(titles), values)
            elif name in stated:
                turns[band] = turn_of_angles(values)
        self.angles = [name for name, turn in zip(self.band_names, turns, strict=True) if turn]
        return turns


def _sample(part: list[LayerFile]) -> list[np.ndarray]:
    """Return each band's stored numbers in windows all over some of the files, without NaN."""
    chosen = [f for f in part[:: ceil(len(part) / SAMPLED_SITES)] if not f.file.is_a_product]
    pieces = [np.empty((len(part[0].bands), 0))]
    for file in chosen:
        pixels = SAMPLED_VALUES // (len(chosen) * file.file.band_count)
        windows = [Window(0, 0, file.width, file.height)]
        if file.width * file.height > pixels:
            side = max(1, isqrt(pixels) // WINDOWS_A_SIDE)
            width, height = min(side, file.width), min(side, file.height)
            lefts, tops = (
                np.unique(np.linspace(0, free, WINDOWS_A_SIDE).astype(int)).tolist()
                for free in (file.width - width, file.height - height)
            )
            windows = [Window(left, top, width, height) for top, left in product(tops, lefts)]
        pieces += [file.stored(window).reshape(len(file.bands), -1) for window in windows]
    return [band[~np.isnan(band)] for band in np.concatenate(pieces, axis=1)]


def _as_components(band: np.ndarray, turn: float | None) -> np.ndarray:
    """Return (1, y, x), or the sine and cosine of angles. An aspect of -1 is flat ground."""
    if not turn:
        return band[None]
    radians = band * 2 * np.pi / turn
    return np.stack([np.sin(radians), np.cos(radians)]) * ~((band == -1) & (turn == 360))


def _order_by_name(
    own: list[str], wanted: Sequence[str], is_strict: bool, origin: str, is_new: bool
) -> list[int]:
    """Return the places of the `wanted` bands among `own`.

    Unless `is_strict`, other names are taken for other words for the same bands, in their order.
    """
    for forms in (
        [[*map(spelling, own)], [*map(spelling, wanted)]],
        map(_own_parts, (own, wanted)),
    ):
        ours, theirs = forms
        if (
            set(theirs) <= set(ours)
            and len(set(ours)) == len(own)
            and len(set(theirs)) == len(wanted)
        ):
            return [ours.index(name) for name in theirs]
    misplaced = any(name in ours and ours.index(name) != at for at, name in enumerate(theirs))
    if is_strict or misplaced:
        remedy = "give --as-given with the layer's name" if is_new else "rename them"
        raise UserError(
            f"{origin}: its bands are {', '.join(own[:20])}, where {', '.join(wanted[:20])} are "
            f"needed. If they are the same bands in the same order, {remedy}."
        )
    return list(range(len(own)))


def _own_parts(names: Sequence[str]) -> list[str]:
    """Drop the words that all names share, such as a scene's date, and take B04 as B4."""
    words = [[re.sub(r"(?<!\d)0+(?=\d)", "", word) for word in words_in(name)] for name in names]
    shared = set.intersection(*map(set, words))
    return [" ".join(word for word in own if word not in shared) for own in words]
