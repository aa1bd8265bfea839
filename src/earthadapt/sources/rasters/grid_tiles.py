"""The job that harmonises local rasters into a task's tile store."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job, numbered_inputs
from earthadapt.sources.rasters.labels import RasterLabels
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.layers import (
    Layer,
    in_blocks,
    open_layers,
    source_bands_of,
)
from earthadapt.sources.rasters.settings import LOCATION_MODALITY, RasterSettings, RasterTask
from earthadapt.tiles.geography import encode_location
from earthadapt.tiles.settings import LOCATION
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.writer import write_store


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
                job.say(f"note: {decision}")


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
