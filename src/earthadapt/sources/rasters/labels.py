"""A task's labels from a raster."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.description import Description
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.raster import Raster
from earthadapt.sources.rasters.settings import RasterTask
from earthadapt.tiles.modality import LOGARITHM, StoredModality
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS


class RasterLabels:
    def __init__(self, task: RasterTask, path: Path, lattice: Lattice, opened: ExitStack) -> None:
        self._kind, self._settings, self._lattice = TASK_KINDS[task.kind], task.label, lattice
        self._codes = sorted(task.label.classes)
        names = tuple(task.label.classes[code] for code in self._codes) or (LABEL,)
        first_codes: dict[str, int] = {}
        if self._kind.is_class_map:
            # Codes that share a name are one class, under the least of them.
            self._stored_codes = [*map(first_codes.setdefault, names, self._codes)]
            names = tuple(first_codes)
        self.modality = StoredModality(
            LABEL,
            len(names),
            per_pixel=self._kind.per_pixel,
            categorical=bool(first_codes),
            bands=names,
            codes=tuple(first_codes.values()),
            units=task.label.units,
            encodes=LOGARITHM if task.label.log else "",
        )
        resampling: str = task.label.resampling or ("nearest" if self._codes else "bilinear")
        if task.label.summary == "density":
            resampling = "sum"
        self.described = Description(LABEL, task.label, [path], opened)
        if self.described.band_count != 1:
            raise UserError(f"{self.described.origin}: give a raster with one band.")
        self._raster = Raster(self.described, resampling, lattice, opened)

    def read(self, cells: np.ndarray, modalities: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the labels of these cells, with NaN where there is none."""
        values = self._raster.read_at(self._lattice.placement(cells))[:, 0]
        within = self._settings.within
        inside = np.full(values.shape, True)
        if within:
            inside = np.isin(modalities[within.modality], within.classes)
        counted = inside & ~np.isnan(values)
        if self._kind.has_several_classes:
            return self._presence(values, counted)
        if self._kind.is_class_map:
            return np.select(
                [counted & (values == c) for c in self._codes], self._stored_codes, np.nan
            )
        if self._kind.per_pixel:
            labels = np.where(counted, values, np.nan)
        elif self._settings.summary == "density":
            # Every count is kept: a coastal town often falls in a water pixel.
            labels = _ratio(np.nan_to_num(values), counted * self._lattice.pixel_km2(cells))
        else:
            labels = _ratio(np.where(counted, values, 0), counted)
        return self._logarithm(labels) if self._settings.log else labels

    def _presence(self, values: np.ndarray, counted: np.ndarray) -> np.ndarray:
        cover = np.stack([_ratio(counted & (values == c), counted) for c in self._codes], axis=1)
        return np.where(np.isnan(cover), np.nan, (cover > 0) & (cover >= self._settings.min_cover))

    def _logarithm(self, labels: np.ndarray) -> np.ndarray:
        if (labels <= -1).any():
            raise UserError(
                f"{self._raster.origin}.log: log10(1 + x) is undefined for {np.nanmin(labels):g}. "
                "Remove `log`, or set the raster's no-data value."
            )
        return np.log10(1 + labels)


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    above, below = numerator.sum(axis=(1, 2)), denominator.sum(axis=(1, 2))
    return np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
