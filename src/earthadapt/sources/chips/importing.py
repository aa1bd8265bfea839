"""Writes chips as a tile store, with the index's columns and raster layers beside them.

`make_points` and `make_store` are the jobs for the training chips. For `predict`, `ChipExtractor`
does the same with new ones.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from earthadapt.keys.input_files import InputChanged
from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.chips import files
from earthadapt.sources.chips.index import ChipIndex, read_mask
from earthadapt.sources.chips.settings import CHIP, IMAGE, ChipPoints, ChipSettings
from earthadapt.sources.chips.source import ChipFiles
from earthadapt.sources.datasets.chips import SEED, place_chips
from earthadapt.sources.extraction import UNLABELLED_TASK_KIND, ExtractionRequest
from earthadapt.sources.rasters.extraction import open_trained_layers, unknown_code_remarks
from earthadapt.sources.rasters.lattice import tiles_around
from earthadapt.sources.rasters.layers import Layer, make_batches, open_layers, source_bands_of
from earthadapt.sources.table.rows import ColumnReader, RowExtractor, check_columns
from earthadapt.tiles.settings import UTM, TileGrid
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL
from earthadapt.tiles.store import LABEL, PredefinedSplits
from earthadapt.tiles.writer import Placement, StoreWriter, open_store_writer

POINT_METRES = 10  # the side of a chip whose pixels have no known size
VAL_SHARE = 0.15


def make_points(job: Job, reading: ChipPoints, checksum: str) -> None:
    """Write the chips' labels and positions as points. `checksum` is that of their files."""
    ChipIndex(reading).points().finish(job, reading.file)
    _require_unchanged(reading, checksum)


def make_store(job: Job, source: ChipSettings, reading: ChipPoints, checksum: str) -> None:
    """Write the tile store of a task on the user's own chips."""
    write_training_chips(job, source, ChipIndex(reading), Points.read(job.inputs["listed points"]))
    _require_unchanged(reading, checksum)


def _require_unchanged(reading: ChipPoints, checksum: str) -> None:
    if ChipFiles.of(reading).current_checksum() != checksum:
        raise InputChanged(reading.file)


def place_and_check(
    source: ChipSettings, index: ChipIndex, points: Points, layers: Collection[str]
) -> Placement:
    """Return where the chips lie, and refuse them if they are not as the source describes them."""
    size, shape = source.tile_size, index.survey.shape
    if tuple(shape) != (expected := (len(source.bands), size, size)):
        raise UserError(
            f"{index.root / index.names.iloc[0]}: it has {files.describe_shape(*shape)}, and the "
            f"study's `tile_size` and `bands` are for {files.describe_shape(*expected)}. Chips are "
            "never resized or converted."
        )
    is_placed = index.reading.positions
    own = place_chips(index.footprints(points.ids) if is_placed else [None] * len(points), size)
    crs, transforms = np.array(own.crs, dtype=object), own.transforms
    plain = np.flatnonzero(crs == "")  # the chips without a grid of their own
    if layers and len(plain) and not (is_placed and source.resolution):
        raise UserError(
            f"{index.root / index.names[points.ids[plain[0]]]}: it is no GeoTIFF, so the layer "
            f"{min(layers)} needs its position in the index, and the source's `resolution`."
        )
    if is_placed and len(plain):
        metres = source.resolution or POINT_METRES / size
        grid = TileGrid(crs=UTM, resolution=metres, tile_size=size)
        around = tiles_around(grid, points.lon[plain], points.lat[plain])
        crs[plain], transforms[plain] = around.crs, around.transforms
    return Placement(size, points.lon, points.lat, list(crs), transforms, points.days)


def write_training_chips(job: Job, source: ChipSettings, index: ChipIndex, points: Points) -> None:
    """Write the chips that became these points as the job's output."""
    reading, groups = index.reading, source.column_groups
    placement = place_and_check(source, index, points, source.layers)
    check_columns(groups, reading, index.table)
    reader = ColumnReader(index.table, reading, points)
    # Sorted, since the study's order is no part of the key.
    columns = [reader.describe(name, groups[name]) for name in sorted(groups)]
    values = {modality.name: reader.values(modality, groups[modality.name]) for modality in columns}
    bands = source.bands if set(index.survey.bands) == set(source.bands) else index.survey.bands
    with ExitStack() as exit_stack:
        layers = open_layers(source.layers, job.inputs, None, exit_stack)
        for layer in layers.values():
            layer.find_classes(map(placement.of, _batches(placement)))
        modalities = [source.image.as_stored(IMAGE), *columns]
        modalities += [layer.modality for layer in layers.values()]
        kind, label = reading.task_kind, points.label(reading.task_kind)
        with open_store_writer(job.output, kind, placement, modalities, label) as store:
            _fill_store(job, store, index, points, placement, values, layers, bands)
            if reading.split:
                _own_splits(index.split_names(points.ids), points).write(store.file)
    notes = [note for layer in layers.values() for note in layer.description.notes()]
    if index.survey.is_rounded:
        notes.append("64-bit pixels are rounded to 32 bits, about 7 digits")
    for note in (*reader.remarks, *notes):
        job.log.note(note)


def _batches(placement: Placement) -> list[np.ndarray]:
    return make_batches(np.arange(len(placement.lon)), placement.tile_size)


def _fill_store(
    job: Job,
    store: StoreWriter,
    index: ChipIndex,
    points: Points,
    placement: Placement,
    values: Mapping[str, np.ndarray],
    layers: Mapping[str, Layer],
    bands: Sequence[str],
) -> None:
    """Write every tile. A modality that is neither in `values` nor in `layers` is missing.

    Files that name their bands are read in the order of `bands`.
    """
    names = index.names[points.ids].to_numpy(object)
    store.file.source_bands = json.dumps(source_bands_of(layers) | {IMAGE: list(bands)})
    store.file.createVariable(POINT_ID, "i8", ("tile",))[:] = points.ids
    store.file.createVariable(CHIP, str, ("tile",))[:] = names
    if not index.reading.masks:
        values = {**values, LABEL: points.labels}
    for name, array in values.items():
        store.put(name, 0, array)
    with files.open_folder(index.root) as folder:
        for rows in _batches(placement):
            paths = [folder / name for name in names[rows]]
            block = {name: layer.read(placement.of(rows)) for name, layer in layers.items()}
            block[IMAGE] = np.stack([files.pixels_of(files.read_image(p), p, bands) for p in paths])
            if index.reading.masks:
                block[LABEL] = _read_masks(folder, index, points, rows)
            for name in store.unwritten.keys() - values.keys():
                shape = len(rows), *store.file[name].shape[1:]
                store.put(name, rows[0], block.get(name, np.broadcast_to(np.nan, shape)))
            job.progress(rows[-1] + 1, len(points), "chip")


def _read_masks(folder: Path, index: ChipIndex, points: Points, rows: np.ndarray) -> np.ndarray:
    """Return (rows, y, x) of numbers, or of indices into the points' classes."""
    size, missing = index.survey.shape[1], index.reading.missing
    masks = np.stack([read_mask(folder / n, size, missing) for n in index.masks[points.ids[rows]]])
    if not points.classes:
        return masks
    return np.where(np.isnan(masks), np.nan, np.searchsorted(np.array(points.classes, int), masks))


def _own_splits(names: np.ndarray, points: Points) -> PredefinedSplits:
    """Return the user's splits. Validation chips that they lack are whole groups from training."""
    generator = np.random.default_rng(SEED)
    if RANDOM_TEST not in names:
        names = np.where(names == VAL, RANDOM_TEST, names)
    if VAL not in names:
        groups = points.ids if points.groups is None else points.groups
        shuffled = generator.permutation(np.unique(groups[names == TRAIN]))
        chosen = shuffled[: max(1, round(VAL_SHARE * len(shuffled)))]
        names = np.where((names == TRAIN) & np.isin(groups, chosen), VAL, names)
    rows = {split: np.flatnonzero(names == split) for split in (TRAIN, VAL, RANDOM_TEST)}
    if small := [split for split, members in rows.items() if len(members) < 2]:
        raise UserError(f"points.split: it leaves fewer than 2 chips in {small[0]}. Add some.")
    return PredefinedSplits.of(rows, generator)


class ChipExtractor(RowExtractor):
    """The `TileExtractor` of the source `chips`: it takes the chips that `predict` was given."""

    def __init__(
        self, source: ChipSettings, plots: TablePoints | None, request: ExtractionRequest
    ) -> None:
        super().__init__(source.column_groups, plots, request)
        for name, paths in request.replacements.items():
            if name == IMAGE or (paths and name not in source.layers):
                raise UserError(f"{name}: it comes with the chips, so no option replaces it.")
        self._source, self._job = source, request.job
        self._is_as_given = IMAGE in request.as_given
        self._layers = open_trained_layers(source.layers, request)
        self.needs_dates = any(source.layers[name].timeline for name in self._layers)

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        """Write a tile for each of the chips that `predict` has read `lon` and `lat` from."""
        assert isinstance(self._reading, ChipPoints)
        index = ChipIndex(self._reading)
        points = self._with_days(index.points(), days)
        if self._groups and not self._reading.chips:
            raise UserError(
                f"{self._reading.file}: the model learnt from columns too. Give an index that has "
                f"them, or {' '.join(f'--without {name}' for name in self._groups)}."
            )
        placement = place_and_check(self._source, index, points, self._layers)
        values = self._read_columns(index.table, points)
        bands = self._band_order(index)
        kind, modalities = UNLABELLED_TASK_KIND, list(self._trained.modalities.values())
        with open_store_writer(path, kind, placement, modalities, points.label(kind)) as store:
            _fill_store(self._job, store, index, points, placement, values, self._layers, bands)
        self._remarks += unknown_code_remarks(self._layers)
        return np.arange(len(points))

    def _band_order(self, index: ChipIndex) -> Sequence[str]:
        """Return the new files' names for the model's bands, or none to take them in order."""
        named, trained = index.survey.bands, (self._trained.source_bands or {})[IMAGE]
        if self._is_as_given or not named:
            return ()
        for bands in (trained, self._source.bands):
            if set(named) == set(bands):
                return bands
        if trained:
            raise UserError(
                f"{index.root / index.names.iloc[0]}: its bands are {', '.join(named)}, and those "
                f"of training {', '.join(trained)}. If they are the same, give --as-given {IMAGE}."
            )
        return named
