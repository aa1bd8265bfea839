"""The job that imports one task of a published data set into a tile store.

It lists the chips with the data set's reader, maps their classes to the task's, and resizes them.
The data set's splits are stored with the tiles.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from earthadapt.keys.input_files import FolderCopy
from earthadapt.labels.point_set import describe_label
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.sources.datasets.chips import (
    SEED,
    UNPACKED,
    Chip,
    Footprint,
    blame_file,
    damage_error,
    place_chips,
)
from earthadapt.sources.interface import FixedModality
from earthadapt.tiles.splits import RANDOM_TEST
from earthadapt.tiles.store import LABEL, PredefinedSplits
from earthadapt.tiles.writer import open_store_writer


def import_chips(
    job: Job,
    reader: str,
    reader_options: Mapping[str, Any],
    kind: str,
    tile_size: int,
    layers: Sequence[tuple[str, FixedModality]],
    classes: Sequence[tuple[str, str | None]],
    class_names: Sequence[str],
    all_test: bool,
    splits: Sequence[str],
    checksums: Sequence[str | None] | None,
    folder: Path,
    copies: Sequence[FolderCopy],
) -> None:
    """Write the tile store of the chips that `reader(folder, **reader_options)` lists.

    `classes` pairs each of the data set's classes, in the order of their codes, with one of the
    task's `class_names`, or with None to drop it. Only `splits` are imported. `checksums` are those
    of `copies`, or None if the workflow downloaded them: the job's inputs are then their receipts.
    """
    if missing := [path for copy in copies for path in copy.missing]:
        raise damage_error(missing[0], "there is no such file or folder")
    if checksums is None:
        checksums = list(map(_check_against_receipt, copies, job.inputs.values()))
    listed: list[Chip] = load(reader)(folder, **reader_options)
    if all_test:
        listed = [replace(chip, split=RANDOM_TEST) for chip in listed]
    listed = [chip for chip in listed if chip.split in splits]
    labels = _LabelEncoder(folder, kind, classes, class_names, tile_size)
    chips = []
    for done, chip in enumerate(listed, start=1):  # masks are read again later, to save memory
        _, has_kept_class, footprint = labels.encode(chip)
        if has_kept_class:
            chips.append(replace(chip, footprint=footprint))
        job.progress(done, len(listed), "label")
    rows = {name: np.flatnonzero([chip.split == name for chip in chips]) for name in splits}
    if empty := [name for name in splits if not len(rows[name])]:
        raise UserError(
            f"{folder}: no chip of the split {empty[0]} has one of the task's classes. Keep more "
            "`classes`, or check that the data set is whole."
        )
    commonest, count = Counter(chip.name for chip in chips).most_common(1)[0]
    if count > 1:
        raise damage_error(folder, f"its lists of splits name {commonest} more than once")
    modalities = [layer.as_stored(name) for name, layer in layers]
    placement = place_chips([chip.footprint for chip in chips], tile_size)
    if not np.isnan(dates := np.array([chip.date for chip in chips])).all():
        placement = replace(placement, date=dates)
    with open_store_writer(job.output, kind, placement, modalities, labels.stored) as store:
        PredefinedSplits.of(rows, np.random.default_rng(SEED)).write(store.file)
        names = np.array([chip.name for chip in chips], dtype=object)
        store.file.createVariable("chip", str, ("tile",))[:] = names
        for row, chip in enumerate(chips):
            for name, values in chip.images().items():
                store.put(name, row, _resize_image(values, tile_size)[None])
            store.put(LABEL, row, labels.encode(chip)[0][None])
            job.progress(row + 1, len(chips), "tile")
    if [copy.current_checksum() for copy in copies] != list(checksums):
        raise UserError(f"{folder}: its files changed after the run began. Start the run again.")
    sizes = ", ".join(f"{name} {len(members):,}" for name, members in rows.items())
    job.log.info(f"{sizes}; left out: {len(listed) - len(chips):,} without a kept class")


def _check_against_receipt(copy: FolderCopy, receipt: Path) -> str | None:
    """Return a download's checksum, and refuse files that were edited since they were fetched."""
    current = copy.current_checksum()
    with blame_file(receipt):
        recorded = json.loads(receipt.read_bytes()).get(UNPACKED)  # older receipts have none
    if recorded and recorded != current:
        raise UserError(
            f"{copy.folder}: its files have changed since they were downloaded. Delete this folder "
            "to download them again. To use them as they are, give the source a `folder`."
        )
    return current


class _LabelEncoder:
    """Maps the data set's classes to the task's, and describes the label as it is `stored`."""

    def __init__(
        self,
        folder: Path,
        kind: str,
        classes: Sequence[tuple[str, str | None]],
        names: Sequence[str],
        tile_size: int,
    ) -> None:
        self._folder = folder
        self._size = tile_size
        self._published = [published for published, _ in classes]
        # The task's class index for each code, or NaN. The last entry is for codes of no class.
        indices = [names.index(name) if name else np.nan for _, name in classes]
        self._index_by_code = np.array([*indices, np.nan], dtype=np.float32)
        self.stored = describe_label(kind, tuple(names))

    def encode(self, chip: Chip) -> tuple[np.ndarray, bool, Footprint | None]:
        """Return the chip's label, whether it has a kept class, and its footprint.

        The label is a (y, x) map of class indices, one class index, or a multi-hot vector.
        """
        if chip.mask:
            mask = chip.mask()
            codes = _resize_mask(mask.codes, self._size)
            is_class = (codes >= 0) & (codes < len(self._published))
            label = self._index_by_code[np.where(is_class, codes, len(self._published)).astype(int)]
            return label, not np.isnan(label).all(), mask.footprint
        indices = self._index_by_code[[self._code(chip, name) for name in chip.classes]]
        kept = indices[~np.isnan(indices)]
        multi_hot = np.isin(np.arange(self.stored.channels), kept).astype(np.float32)
        return kept if self.stored.categorical else multi_hot, len(kept) > 0, chip.footprint

    def _code(self, chip: Chip, name_or_code: str | int) -> int:
        if name_or_code in self._published:
            return self._published.index(str(name_or_code))
        if name_or_code in range(len(self._published)):
            return int(name_or_code)
        message = unknown_name_message("class", name_or_code, self._published)
        raise UserError(f"{self._folder}: {chip.name}: {message}")


def _resize_image(values: np.ndarray, size: int) -> np.ndarray:
    """Resize (bands, y, x) bilinearly, with antialiasing. A mostly NaN pixel becomes NaN."""
    values = values.astype(np.float32, copy=False)
    if values.shape[1:] == (size, size):
        return values
    return np.stack([_resize_band(band, size) for band in values])


def _resize_mask(codes: np.ndarray, size: int) -> np.ndarray:
    """Resize a mask. Each pixel takes the code at its centre."""
    rows, columns = ((2 * np.arange(size) + 1) * length // (2 * size) for length in codes.shape)
    return codes[np.ix_(rows, columns)]


def _resize_band(band: np.ndarray, size: int) -> np.ndarray:
    valid = ~np.isnan(band)
    if valid.all():
        return _bilinear(band, size)
    weight = _bilinear(valid.astype(np.float32), size)
    return _bilinear(np.nan_to_num(band), size) / np.where(weight >= 0.5, weight, np.nan)


def _bilinear(band: np.ndarray, size: int) -> np.ndarray:
    return np.asarray(Image.fromarray(band).resize((size, size), Image.Resampling.BILINEAR))
