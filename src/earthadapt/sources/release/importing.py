"""The JSON files of MMEarth-Bench's release.

The job that imports one task of MMEarth-Bench's release into a tile store.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_of
from earthadapt.runtime.job import Job
from earthadapt.sources.interface import FixedModality
from earthadapt.sources.release.settings import (
    BUDGETS,
    NO_DATA,
    TILES_IN_AFRICA,
    ReleasedLabel,
    published_split_sizes,
)
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, TRAIN, VAL
from earthadapt.tiles.store import LABEL, PredefinedSplits
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.tiles.writer import Placement, StoreWriter, writing

LARGEST_FILE_BYTES = 50_000_000


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path}: {cause}. Delete this file and download it again.")


def read_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise damaged(path, f"over {LARGEST_FILE_BYTES:,} bytes, so not the released JSON file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"not JSON, or cut short ({error})") from error
    if not isinstance(content, dict):
        raise damaged(path, "expected a JSON object")
    return content


def read_classes(path: Path) -> tuple[str, ...]:
    numbers = read_object(path)
    if not numbers or sorted(map(repr, numbers.values())) != sorted(map(repr, range(len(numbers)))):
        raise damaged(path, "the classes must be numbered from 0, each with its own number")
    return tuple(sorted(numbers, key=numbers.__getitem__))


def read_no_data(path: Path) -> dict[str, float]:
    values = read_object(path)
    for name, value in values.items():
        if not isinstance(value, int | float):
            raise damaged(path, f"{name}: {value!r:.40} is no number")
    return values


def read_prescription(
    path: Path, tiles: int, layers: Mapping[str, FixedModality]
) -> PredefinedSplits:
    content = read_object(path)

    def entry(key: str) -> Any:
        if key not in content:
            raise damaged(path, f"the key {key} is missing")
        return content[key]

    def rows_of(name: str) -> np.ndarray:
        key = f"{name}_indices"
        listed = entry(key)
        if not isinstance(listed, list) or not listed:
            raise damaged(path, f"{key}: expected a list of rows")
        for row in listed:
            if type(row) is not int or not 0 <= row < tiles:
                raise damaged(path, f"{key}: index {row!r:.40} is out of range for {tiles:,} tiles")
        if len(set(listed)) < len(listed):
            raise damaged(path, f"{key}: a row is listed twice")
        return np.sort(listed)

    def statistic(key: str, bands: int) -> np.ndarray:
        try:
            return np.array(entry(key), dtype=np.float64).reshape(bands)  # null becomes NaN
        except (ValueError, TypeError) as error:
            raise damaged(path, f"{key}: expected {bands} numbers, one for each band") from error

    training = {budget: rows_of(f"train_{budget}%") for budget in BUDGETS}
    for smaller, larger in pairwise(BUDGETS):
        if not np.isin(training[smaller], training[larger]).all():
            raise damaged(path, f"train_{smaller}%_indices has rows outside train_{larger}%")
    rows = {TRAIN: training[BUDGETS[-1]]}
    rows |= {name: rows_of(name) for name in (VAL, RANDOM_TEST, GEOGRAPHIC_TEST)}
    for one, other in combinations(rows, 2):
        if len(shared := np.intersect1d(rows[one], rows[other])):
            raise damaged(path, f"row {shared[0]} is in both {one} and {other}")
    joins = np.select([np.isin(rows[TRAIN], training[budget]) for budget in BUDGETS], BUDGETS)
    moments = {
        name: np.array(
            [
                [statistic(f"{name}_train_{b}%_{of}", len(layer.bands)) for of in ("means", "stds")]
                for b in BUDGETS
            ]
        )
        for name, layer in layers.items()
        if layer.bands and not layer.encodes
    }
    return PredefinedSplits(rows, joins, np.array(BUDGETS), moments)


MOST_BLOCK_BYTES = 200_000_000
FEWEST_TILES_PER_BLOCK = 256


def import_task(
    job: Job, task: str, label: ReleasedLabel, layers: Sequence[tuple[str, FixedModality]]
) -> None:
    no_data = {name: layer.no_data for name, layer in layers} | {task: label.no_data}
    if NO_DATA in job.inputs:
        no_data |= read_no_data(job.inputs[NO_DATA])
    classes = (
        read_classes(job.inputs["classes"]) if TASK_KINDS[label.kind].has_several_classes else ()
    )
    modalities = [stored_modality(name, layer) for name, layer in layers]
    per_pixel = TASK_KINDS[label.kind].per_pixel
    stored_label = StoredModality(
        LABEL, len(classes) or 1, per_pixel, bands=classes or (LABEL,), units=label.units
    )
    with _opened(job.inputs["tiles"], modalities) as file:
        file.require(
            task, () if classes else file.pixels if per_pixel else (1,), text=bool(classes)
        )
        prescription = read_prescription(job.inputs["splits"], file.count, dict(layers))
        if file.count != label.tiles:
            job.log.warning(f"{file.count:,} tiles, where the published {task} has {label.tiles:,}")
        _compare_split_sizes(job, task, file.count, label, prescription)
        with writing(job.output, label.kind, file.placement(), modalities, stored_label) as store:
            prescription.write(store.file)
            store.file.createVariable("id", "i8", ("tile",))[:] = file.read("id")
            if per_pixel:
                _copy_maps(job, file, store, task, stored_label, no_data[task])
            else:
                store.put(LABEL, 0, file.classes(task, classes) if classes else file.values(task))
            for modality in modalities:
                name = modality.name
                if modality.per_pixel:
                    _copy_maps(job, file, store, name, modality, no_data[name])
                else:
                    store.put(name, 0, file.decoded(modality, file.read(name), no_data[name]))
            store.file.source = f"MMEarth-Bench (arXiv:2602.06285), {task}.h5"
            store.file.source_sha256 = hash_of(file.path)


def _compare_split_sizes(
    job: Job, task: str, tiles: int, label: ReleasedLabel, given: PredefinedSplits
) -> None:
    sizes = {name: len(rows) for name, rows in given.rows.items()}
    sizes |= {f"train at {b}%": int(np.sum(given.joins_at_budget <= b)) for b in (50, 5)}
    is_published = tiles == label.tiles and task in TILES_IN_AFRICA
    in_africa = TILES_IN_AFRICA[task] if is_published else sizes["geographic_test"]
    origin = "the published sizes" if is_published else "the authors' rule"
    differences = [
        f"{name} has {sizes[name]:,} tiles, not {expected:,}"
        for name, expected in published_split_sizes(tiles, in_africa).items()
        if sizes[name] != expected
    ]
    if differences:
        job.log.warning(f"the splits differ from {origin}: {'; '.join(differences)}")
    else:
        job.log.info(f"the splits agree with {origin}")


class ReleasedFile:
    """A released HDF5 file. Whatever is wrong with it is said in one message that names it."""

    def __init__(self, path: Path, file: h5py.File, modalities: Sequence[StoredModality]) -> None:
        self.path, self._file = path, file
        image = next(modality.name for modality in modalities if modality.per_pixel)
        shape = self.dataset(image).shape
        if len(shape) != 4 or not all(shape):
            raise damaged(path, f"{image} has the shape {shape}, not (tiles, bands, y, x)")
        self.count, self.pixels = shape[0], (shape[-1], shape[-1])
        for modality in modalities:
            if modality.per_pixel:
                bands = 1 if modality.categorical else modality.channels
                self.require(modality.name, (bands, *self.pixels))
            else:
                self.require(modality.name, () if modality.categorical else (modality.channels,))
        for name, each in (("id", ()), ("geolocation", (2,)), ("transform", (9,))):
            self.require(name, each)
        for name in ("crs", "sentinel2_date"):
            self.require(name, (), text=True)

    def dataset(self, name: str) -> h5py.Dataset:
        if not isinstance(dataset := self._file.get(name), h5py.Dataset):
            raise damaged(self.path, f"the key {name} is missing")
        return dataset

    def require(self, name: str, each: tuple[int, ...], text: bool = False) -> None:
        dataset, shape = self.dataset(name), (self.count, *each)
        if dataset.shape != shape:
            raise damaged(self.path, f"{name} has the shape {dataset.shape}, not {shape}")
        if not (h5py.check_string_dtype(dataset.dtype) if text else dataset.dtype.kind in "fiu"):
            raise damaged(self.path, f"{name} does not hold {'text' if text else 'numbers'}")

    def read(self, name: str, where: tuple[slice | int, ...] = ()) -> np.ndarray:
        dataset = self.dataset(name)
        try:
            is_text = h5py.check_string_dtype(dataset.dtype)
            return (dataset.asstr("utf-8") if is_text else dataset)[where]
        except (OSError, UnicodeError) as error:
            raise damaged(self.path, f"{name} cannot be read ({error})") from error

    def decoded(
        self, modality: StoredModality, values: np.ndarray, no_data: float | None
    ) -> np.ndarray:
        missing = values == no_data
        values = values.astype(np.float32, copy=False)
        values[missing] = np.nan
        if modality.categorical:
            strange = (values < 0) | (values >= modality.channels) | (values > np.floor(values))
            if strange.any():
                raise damaged(
                    self.path,
                    f"{modality.name}: class {values[strange][0]:g} is out of range for "
                    f"{modality.channels} classes",
                )
        return values

    def values(self, name: str) -> np.ndarray:
        values = self.read(name)
        if len(unlabelled := np.flatnonzero(~np.isfinite(values))):
            row = unlabelled[0]
            raise damaged(self.path, f"{name}: row {row} has no label")
        return values

    def classes(self, name: str, classes: Sequence[str]) -> np.ndarray:
        columns: Mapping[str, int] = {each: column for column, each in enumerate(classes)}
        present = np.zeros((self.count, len(classes)), dtype=np.float32)
        for row, text in enumerate(self.read(name)):
            try:
                present[row, [columns[each] for each in json.loads(text)]] = 1
            except (ValueError, TypeError, KeyError) as error:
                cause = f"{name}: row {row} is not a list of the labels file's names ({error})"
                raise damaged(self.path, cause) from error
        return present

    def placement(self) -> Placement:
        try:
            dates = self.read("sentinel2_date").astype("datetime64[D]")
        except ValueError as error:
            raise damaged(self.path, f"sentinel2_date: {error}") from error
        days = days_since_1970(dates)
        lon, lat = self.read("geolocation").T
        crs, transforms = list(self.read("crs")), self.read("transform")[:, :6]
        return Placement(self.pixels[0], lon, lat, crs, transforms, days)


@contextmanager
def _opened(path: Path, modalities: Sequence[StoredModality]) -> Iterator[ReleasedFile]:
    try:
        # Without a lock, which read-only and network folders may refuse.
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        raise damaged(path, f"not an HDF5 file, or cut short ({error})") from error
    with file:
        yield ReleasedFile(path, file, modalities)


def stored_modality(name: str, layer: FixedModality) -> StoredModality:
    names = layer.classes or layer.bands
    return StoredModality(
        name,
        len(names),
        layer.per_pixel,
        categorical=bool(layer.classes),
        bands=names,
        codes=tuple(range(len(layer.classes))),
        units=layer.units,
        encodes=layer.encodes,
    )


def _copy_maps(
    job: Job,
    file: ReleasedFile,
    store: StoreWriter,
    key: str,
    modality: StoredModality,
    no_data: float | None,
) -> None:
    """Copy a modality by rows of chunks, since a released chunk spans hundreds of tiles."""
    dataset = file.dataset(key)
    chunk = dataset.chunks[0] if dataset.chunks else 1
    fitting = max(1, MOST_BLOCK_BYTES // (dataset.dtype.itemsize * dataset.shape[-1] ** 2))
    step = min(chunk * max(1, FEWEST_TILES_PER_BLOCK // chunk), fitting)
    bands = [(band,) for band in range(dataset.shape[1])] if dataset.ndim == 4 else [()]
    for start in range(0, file.count, step):
        for band in bands:
            values = file.read(key, (slice(start, start + step), *band))
            position = band[0] if band and not modality.categorical else None
            store.put(modality.name, start, file.decoded(modality, values, no_data), position)
        job.progress(min(start + step, file.count), file.count, f"{key} tile")
