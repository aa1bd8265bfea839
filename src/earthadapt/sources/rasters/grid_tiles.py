"""The job that cuts a task's tile store on a regular grid, with labels from a raster.

`cut_tiles` keeps the cells of the `Lattice` that pass the source's filters, and writes them in
batches. `RasterLabels` makes each kind of task's labels from the label raster.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job, numbered_inputs
from earthadapt.sources.rasters.description import LayerDescription
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.layers import (
    Layer,
    Raster,
    make_batches,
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


def cut_tiles(job: Job, source: RasterSettings, task: RasterTask) -> None:
    """Write the tile store of a task on a grid."""
    lattice = Lattice.of(source.grid)
    with ExitStack() as exit_stack:
        layers = open_layers(source.modalities, job.inputs, lattice, exit_stack)
        labels = RasterLabels(task, job.inputs[LABEL], lattice, exit_stack)
        cells = _select_cells(source, lattice, layers)
        batches = make_batches(cells, lattice.tile_size)
        for layer in layers.values():
            layer.find_classes(map(lattice.placement, batches))
        modalities = [layer.modality for layer in layers.values()]
        if source.location:
            modalities.append(LOCATION_MODALITY)

        def blocks() -> Iterator[dict[str, np.ndarray]]:
            done, empty = 0, {*layers, LABEL}
            for batch in batches:
                tiles = lattice.placement(batch)
                block = {name: layer.read(tiles) for name, layer in layers.items()}
                block[LABEL] = labels.read(batch, block)
                block[LOCATION] = encode_location(tiles.lon, tiles.lat)
                empty = {name for name in empty if np.isnan(block[name]).all()}
                done += len(batch)
                job.progress(done, len(cells), "tile")
                yield block
            if empty:
                name = min(empty)
                raise UserError(
                    f"{numbered_inputs(job.inputs, name)[0]}: {name}: the raster has no value "
                    "on any tile. Check its CRS and no-data value, and grid.bounds."
                )

        placement = lattice.placement(cells)
        bands = source_bands_of(layers)
        write_store(job.output, task.kind, placement, modalities, labels.modality, blocks(), bands)
        for description in (*(layer.description for layer in layers.values()), labels.description):
            for decision in description.notes():
                job.log.note(decision)


def _select_cells(
    source: RasterSettings, lattice: Lattice, layers: Mapping[str, Layer]
) -> np.ndarray:
    """Return the cells within `grid.centre_latitudes` that meet all the rules under `keep`."""
    cells = lattice.cells()
    _, lat = lattice.centres(cells)
    south, north = source.grid.centre_latitudes
    cells = cells[(lat >= south) & (lat <= north)]
    for rule in source.keep:
        shares: list[float] = []
        for batch in make_batches(cells, lattice.tile_size):
            codes = layers[rule.modality].read(lattice.placement(batch))
            shares.extend(np.isin(codes, rule.classes).mean((1, 2)))
        cover = np.array(shares)
        cells = cells[(cover >= rule.at_least) & (cover < (rule.below or np.inf))]
    if not len(cells):
        raise UserError("keep: no tile is left. Loosen `keep` or grid.centre_latitudes.")
    return cells


class RasterLabels:
    """Reads a task's labels: pixel values, their mean or density, or the classes present."""

    def __init__(
        self, task: RasterTask, path: Path, lattice: Lattice, exit_stack: ExitStack
    ) -> None:
        self._kind = TASK_KINDS[task.kind]
        self._settings = task.label
        self._lattice = lattice
        self._codes = sorted(task.label.classes)
        names = tuple(task.label.classes[code] for code in self._codes) or (LABEL,)
        first_codes: dict[str, int] = {}
        if self._kind.is_class_map:
            # Codes that share a name are one class, under the least of them.
            self._stored_codes = list(map(first_codes.setdefault, names, self._codes))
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
        self.description = LayerDescription(LABEL, task.label, [path], exit_stack)
        if self.description.band_count != 1:
            raise UserError(f"{self.description.origin}: give a raster with one band.")
        self._raster = Raster(self.description, resampling, lattice, exit_stack)

    def read(self, cells: np.ndarray, modalities: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the cells' labels, with NaN for none. `modalities` are the same cells' layers."""
        values = self._raster.read_at(self._lattice.placement(cells))[:, 0]
        counted = ~np.isnan(values)
        if within := self._settings.within:
            counted &= np.isin(modalities[within.modality], within.classes)
        if self._kind.has_several_classes:
            return self._presence(values, counted)
        if self._kind.is_class_map:
            masks = [counted & (values == code) for code in self._codes]
            return np.select(masks, self._stored_codes, np.nan)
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
    """Divide each tile's sums of two (tile, y, x) arrays. It is NaN where the second sum is 0."""
    above, below = numerator.sum(axis=(1, 2)), denominator.sum(axis=(1, 2))
    return np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
