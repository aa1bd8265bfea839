"""The job that imports one task of MMEarth-Bench's release into a tile store."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from earthadapt.runtime.files import hash_of
from earthadapt.runtime.job import Job
from earthadapt.sources.interface import FixedModality
from earthadapt.sources.release.json_files import (
    damaged,
    read_classes,
    read_no_data,
    read_prescription,
)
from earthadapt.sources.release.settings import (
    NO_DATA,
    TILES_IN_AFRICA,
    ReleasedLabel,
    published_split_sizes,
)
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.prescription import Prescription
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.tiles.writer import Placement, StoreWriter, writing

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
            job.say(
                f"warning: {file.count:,} tiles, where the published {task} has {label.tiles:,}"
            )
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
    job: Job, task: str, tiles: int, label: ReleasedLabel, given: Prescription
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
        job.say(f"warning: the splits differ from {origin}: {'; '.join(differences)}")
    else:
        job.say(f"the splits agree with {origin}")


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
