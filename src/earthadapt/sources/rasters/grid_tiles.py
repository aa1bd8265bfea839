"""A task's labels from a raster.

The job that harmonises local rasters into a task's tile store.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job, numbered_inputs
from earthadapt.sources.rasters.description import Description
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.layers import (
    Layer,
    Raster,
    in_blocks,
    open_layers,
    source_bands_of,
)
from earthadapt.sources.rasters.settings import LOCATION_MODALITY, RasterSettings, RasterTask
from earthadapt.tiles.geography import encode_location
from earthadapt.tiles.modality import LOGARITHM, StoredModality
from earthadapt.tiles.settings import LOCATION
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.tiles.writer import write_store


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


def cut_tiles(job: Job, source: RasterSettings, task: RasterTask) -> None:
    lattice = Lattice.of(source.grid)
    with ExitStack() as opened:
        layers = open_layers(source, job.inputs, lattice, opened)
        labels = RasterLabels(task, job.inputs[LABEL], lattice, opened)
        cells = _kept_cells(source, lattice, layers)
        for layer in layers.values():
            layer.find_classes(map(lattice.placement, in_blocks(cells, lattice.tile_size)))
        modalities = [layer.modality for layer in layers.values()]
        if source.location:
            modalities.append(LOCATION_MODALITY)

        def blocks() -> Iterator[dict[str, np.ndarray]]:
            done, without_values = 0, set(layers) | {LABEL}
            for part in in_blocks(cells, lattice.tile_size):
                block = {
                    name: layer.read(lattice.placement(part)) for name, layer in layers.items()
                }
                block[LABEL] = labels.read(part, block)
                block[LOCATION] = encode_location(*lattice.centres(part))
                without_values = {name for name in without_values if np.isnan(block[name]).all()}
                done += len(part)
                job.progress(done, len(cells), "tile")
                yield block
            if empty := sorted(without_values):
                name = empty[0]
                raise UserError(
                    f"{numbered_inputs(job.inputs, name)[0]}: {name}: the raster has no value "
                    "on any tile. Check its CRS and no-data value, and grid.bounds."
                )

        placement = lattice.placement(cells)
        bands = source_bands_of(layers)
        write_store(job.output, task.kind, placement, modalities, labels.modality, blocks(), bands)
        for described in (*(layer.described for layer in layers.values()), labels.described):
            for decision in described.in_words():
                job.log.note(decision)


def _kept_cells(
    source: RasterSettings, lattice: Lattice, layers: Mapping[str, Layer]
) -> np.ndarray:
    cells = lattice.cells()
    _, lat = lattice.centres(cells)
    south, north = source.grid.centre_latitudes
    cells = cells[(lat >= south) & (lat <= north)]
    for rule in source.keep:
        cover = np.array(
            [
                share
                for part in in_blocks(cells, lattice.tile_size)
                for share in np.isin(
                    layers[rule.modality].read(lattice.placement(part)), rule.classes
                ).mean((1, 2))
            ]
        )
        cells = cells[(cover >= rule.at_least) & (cover < (rule.below or np.inf))]
    if not len(cells):
        raise UserError("keep: no tile is left. Loosen `keep` or grid.centre_latitudes.")
    return cells
