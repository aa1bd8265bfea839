"""The job that imports one task of MMEarth-Bench's release into a tile store.

It copies the task's HDF5 file in blocks, and keeps the released splits and band statistics, which
are JSON. Every file is validated as it is read. `earthadapt import` calls the same function.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from earthadapt.labels.point_set import describe_label
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file
from earthadapt.runtime.job import Job
from earthadapt.sources.interface import FixedModality
from earthadapt.sources.release import settings
from earthadapt.sources.release.settings import BUDGETS, NO_DATA, TILES_IN_AFRICA, ReleasedLabel
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, TRAIN, VAL
from earthadapt.tiles.store import LABEL, PredefinedSplits
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.tiles.writer import Placement, StoreWriter, open_store_writer

MAX_JSON_BYTES = 50_000_000
MAX_BLOCK_BYTES = 200_000_000
MIN_TILES_PER_BLOCK = 256


def import_task(
    job: Job, task: str, label: ReleasedLabel, layers: Sequence[tuple[str, FixedModality]]
) -> None:
    """Write the task's tile store, from the files that `settings.released_files` names."""
    no_data = {name: layer.no_data for name, layer in layers} | {task: label.no_data}
    if NO_DATA in job.inputs:
        no_data |= _read_no_data(job.inputs[NO_DATA])
    kind = TASK_KINDS[label.kind]
    classes = _read_classes(job.inputs["classes"]) if kind.has_several_classes else ()
    modalities = [layer.as_stored(name) for name, layer in layers]
    stored_label = describe_label(label.kind, classes, label.units)
    with _open_hdf5(job.inputs["tiles"]) as hdf5:
        file = ReleasedFile(job.inputs["tiles"], hdf5, modalities)
        if classes:
            file.require(task, (), text=True)
        else:
            file.require(task, file.pixels if kind.per_pixel else (1,))
        splits = _read_splits(job.inputs["splits"], file.count, dict(layers))
        if file.count != label.tiles:
            job.log.warning(f"{file.count:,} tiles, where the published {task} has {label.tiles:,}")
        _compare_split_sizes(job, task, file.count, label, splits)
        with open_store_writer(
            job.output, label.kind, file.placement(), modalities, stored_label
        ) as store:
            splits.write(store.file)
            store.file.createVariable("id", "i8", ("tile",))[:] = file.read("id")
            if kind.per_pixel:
                _copy_maps(job, file, store, task, stored_label, no_data[task])
            else:
                store.put(LABEL, 0, file.read_labels(task, classes))
            for modality in modalities:
                name = modality.name
                if modality.per_pixel:
                    _copy_maps(job, file, store, name, modality, no_data[name])
                else:
                    store.put(name, 0, file.decode(modality, file.read(name), no_data[name]))
            store.file.source = f"MMEarth-Bench (arXiv:2602.06285), {task}.h5"
            store.file.source_sha256 = hash_file(file.path)


def _compare_split_sizes(
    job: Job, task: str, tiles: int, label: ReleasedLabel, splits: PredefinedSplits
) -> None:
    """Log whether the splits have the published sizes, or those of the authors' rule."""
    sizes = {name: len(rows) for name, rows in splits.rows.items()}
    sizes |= {f"train at {b}%": int(np.sum(splits.joins_at_budget <= b)) for b in (50, 5)}
    is_published = tiles == label.tiles and task in TILES_IN_AFRICA
    in_africa = TILES_IN_AFRICA[task] if is_published else sizes["geographic_test"]
    origin = "the published sizes" if is_published else "the authors' rule"
    differences = [
        f"{name} has {sizes[name]:,} tiles, not {expected:,}"
        for name, expected in settings.published_split_sizes(tiles, in_africa).items()
        if sizes[name] != expected
    ]
    if differences:
        job.log.warning(f"the splits differ from {origin}: {'; '.join(differences)}")
    else:
        job.log.info(f"the splits agree with {origin}")


class ReleasedFile:
    """A released HDF5 file. Its layout is checked first, and every error names the file."""

    def __init__(self, path: Path, file: h5py.File, modalities: Sequence[StoredModality]) -> None:
        self.path = path
        self._file = file
        image = next(modality.name for modality in modalities if modality.per_pixel)
        shape = self.dataset(image).shape
        if len(shape) != 4 or not all(shape):
            raise _damaged(path, f"{image} has the shape {shape}, not (tiles, bands, y, x)")
        self.count = shape[0]
        self.pixels = (shape[-1], shape[-1])
        for modality in modalities:
            if modality.per_pixel:
                bands = 1 if modality.categorical else modality.channels
                self.require(modality.name, (bands, *self.pixels))
            else:
                self.require(modality.name, () if modality.categorical else (modality.channels,))
        self.require("id", ())
        self.require("geolocation", (2,))
        self.require("transform", (9,))
        self.require("crs", (), text=True)
        self.require("sentinel2_date", (), text=True)

    def dataset(self, name: str) -> h5py.Dataset:
        if not isinstance(dataset := self._file.get(name), h5py.Dataset):
            raise _damaged(self.path, f"the key {name} is missing")
        return dataset

    def require(self, name: str, tile_shape: tuple[int, ...], text: bool = False) -> None:
        """Raise unless the dataset `name` holds numbers, or text, of this shape for each tile."""
        dataset, shape = self.dataset(name), (self.count, *tile_shape)
        if dataset.shape != shape:
            raise _damaged(self.path, f"{name} has the shape {dataset.shape}, not {shape}")
        if not (h5py.check_string_dtype(dataset.dtype) if text else dataset.dtype.kind in "fiu"):
            raise _damaged(self.path, f"{name} does not hold {'text' if text else 'numbers'}")

    def read(self, name: str, where: tuple[slice | int, ...] = ()) -> np.ndarray:
        dataset = self.dataset(name)
        try:
            is_text = h5py.check_string_dtype(dataset.dtype)
            return (dataset.asstr("utf-8") if is_text else dataset)[where]
        except (OSError, UnicodeError) as error:
            raise _damaged(self.path, f"{name} cannot be read ({error})") from error

    def decode(
        self, modality: StoredModality, values: np.ndarray, no_data: float | None
    ) -> np.ndarray:
        """Return the values as float32, with NaN for `no_data`, and check any class codes."""
        missing = values == no_data
        values = values.astype(np.float32, copy=False)
        values[missing] = np.nan
        if modality.categorical:
            invalid = (values < 0) | (values >= modality.channels) | (values > np.floor(values))
            if invalid.any():
                raise _damaged(
                    self.path,
                    f"{modality.name}: class {values[invalid][0]:g} is out of range for "
                    f"{modality.channels} classes",
                )
        return values

    def read_labels(self, name: str, classes: Sequence[str]) -> np.ndarray:
        """Return per-tile labels: (tiles, 1) values, or (tiles, classes) multi-hot vectors."""
        values = self.read(name)
        if not classes:
            if len(unlabelled := np.flatnonzero(~np.isfinite(values))):
                raise _damaged(self.path, f"{name}: row {unlabelled[0]} has no label")
            return values
        columns = {class_name: column for column, class_name in enumerate(classes)}
        multi_hot = np.zeros((self.count, len(classes)), dtype=np.float32)
        for row, text in enumerate(values):
            try:
                multi_hot[row, [columns[class_name] for class_name in json.loads(text)]] = 1
            except (ValueError, TypeError, KeyError) as error:
                cause = f"{name}: row {row} is not a list of the labels file's names ({error})"
                raise _damaged(self.path, cause) from error
        return multi_hot

    def placement(self) -> Placement:
        try:
            days = days_since_1970(self.read("sentinel2_date"))
        except ValueError as error:
            raise _damaged(self.path, f"sentinel2_date: {error}") from error
        lon, lat = self.read("geolocation").T
        crs = list(self.read("crs"))
        transforms = self.read("transform")[:, :6]
        return Placement(self.pixels[0], lon, lat, crs, transforms, days)


def _open_hdf5(path: Path) -> h5py.File:
    try:
        # Without a lock, which read-only and network folders may refuse.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        raise _damaged(path, f"not an HDF5 file, or cut short ({error})") from error


def _copy_maps(
    job: Job,
    file: ReleasedFile,
    store: StoreWriter,
    key: str,
    modality: StoredModality,
    no_data: float | None,
) -> None:
    """Copy a per-pixel modality in whole HDF5 chunks, each of which spans hundreds of tiles."""
    dataset = file.dataset(key)
    chunk = dataset.chunks[0] if dataset.chunks else 1
    max_tiles = max(1, MAX_BLOCK_BYTES // (dataset.dtype.itemsize * dataset.shape[-1] ** 2))
    step = min(chunk * max(1, MIN_TILES_PER_BLOCK // chunk), max_tiles)
    bands = [(band,) for band in range(dataset.shape[1])] if dataset.ndim == 4 else [()]
    for start in range(0, file.count, step):
        for band in bands:
            values = file.read(key, (slice(start, start + step), *band))
            band_index = band[0] if band and not modality.categorical else None
            store.put(modality.name, start, file.decode(modality, values, no_data), band_index)
        job.progress(min(start + step, file.count), file.count, f"{key} tile")


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path}: {cause}. Delete this file and download it again.")


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise _damaged(path, f"over {MAX_JSON_BYTES:,} bytes, so not the released JSON file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"not JSON, or cut short ({error})") from error
    if not isinstance(content, dict):
        raise _damaged(path, "expected a JSON object")
    return content


def _read_classes(path: Path) -> tuple[str, ...]:
    numbers = _read_json(path)
    if not numbers or sorted(map(repr, numbers.values())) != sorted(map(repr, range(len(numbers)))):
        raise _damaged(path, "the classes must be numbered from 0, each with its own number")
    return tuple(sorted(numbers, key=numbers.__getitem__))


def _read_no_data(path: Path) -> dict[str, float]:
    values = _read_json(path)
    for name, value in values.items():
        if not isinstance(value, int | float):
            raise _damaged(path, f"{name}: {value!r:.40} is no number")
    return values


def _read_splits(path: Path, tiles: int, layers: Mapping[str, FixedModality]) -> PredefinedSplits:
    """Read the split file: each split's rows, and the bands' statistics at each training budget."""
    content = _read_json(path)

    def entry(key: str) -> Any:
        if key not in content:
            raise _damaged(path, f"the key {key} is missing")
        return content[key]

    def rows_of(name: str) -> np.ndarray:
        key = f"{name}_indices"
        listed = entry(key)
        if not isinstance(listed, list) or not listed:
            raise _damaged(path, f"{key}: expected a list of rows")
        for row in listed:
            if type(row) is not int or not 0 <= row < tiles:
                cause = f"{key}: index {row!r:.40} is out of range for {tiles:,} tiles"
                raise _damaged(path, cause)
        if len(set(listed)) < len(listed):
            raise _damaged(path, f"{key}: a row is listed twice")
        return np.sort(listed)

    def statistic(name: str, budget: int, kind: str) -> np.ndarray:
        key, bands = f"{name}_train_{budget}%_{kind}", len(layers[name].bands)
        try:
            return np.array(entry(key), dtype=np.float64).reshape(bands)  # null becomes NaN
        except (ValueError, TypeError) as error:
            raise _damaged(path, f"{key}: expected {bands} numbers, one for each band") from error

    training = {budget: rows_of(f"train_{budget}%") for budget in BUDGETS}
    for smaller, larger in pairwise(BUDGETS):
        if not np.isin(training[smaller], training[larger]).all():
            raise _damaged(path, f"train_{smaller}%_indices has rows outside train_{larger}%")
    rows = {TRAIN: training[BUDGETS[-1]]}
    rows |= {name: rows_of(name) for name in (VAL, RANDOM_TEST, GEOGRAPHIC_TEST)}
    for one, other in combinations(rows, 2):
        if len(shared := np.intersect1d(rows[one], rows[other])):
            raise _damaged(path, f"row {shared[0]} is in both {one} and {other}")
    is_in_budget = [np.isin(rows[TRAIN], training[budget]) for budget in BUDGETS]
    first_budget = np.select(is_in_budget, BUDGETS)
    moments = {  # (budget, mean or std, band)
        name: np.array([[statistic(name, b, "means"), statistic(name, b, "stds")] for b in BUDGETS])
        for name, layer in layers.items()
        if layer.bands and not layer.encodes
    }
    return PredefinedSplits(rows, first_budget, np.array(BUDGETS), moments)
