"""The job that imports one task of a published data set into a tile store."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine
from PIL import Image

from earthadapt.keys.input_files import FolderCopy
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.sources.datasets.chips import SEED, UNPACKED, Chip, damaged, reading
from earthadapt.sources.interface import FixedModality
from earthadapt.tiles.geography import transformer
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import RANDOM_TEST
from earthadapt.tiles.store import LABEL, PredefinedSplits
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.tiles.writer import Placement, writing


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
    """Write the store. `classes` pairs the data set's names, by their codes, with ours."""
    if missing := [path for copy in copies for path in copy.missing]:
        raise damaged(missing[0], "there is no such file or folder")
    if checksums is None:  # the files were fetched, and the job's inputs are their receipts
        checksums = [*map(_checksum_as_fetched, copies, job.inputs.values())]
    listed: list[Chip] = load(reader)(folder, **reader_options)
    listed = [replace(chip, split=RANDOM_TEST) for chip in listed] if all_test else listed
    listed = [chip for chip in listed if chip.split in splits]
    labels = _Labels(folder, kind, classes, class_names, tile_size)
    chips = _with_a_kept_class(job, listed, labels)
    rows = {name: np.flatnonzero([chip.split == name for chip in chips]) for name in splits}
    if empty := [name for name in splits if not len(rows[name])]:
        name = empty[0]
        raise UserError(
            f"{folder}: no chip of the split {name} has one of the task's classes. Keep more "
            "`classes`, or check that the data set is whole."
        )
    _require_one_split_each(folder, chips)
    modalities = [
        StoredModality(name, len(layer.bands), True, bands=layer.bands, units=layer.units)
        for name, layer in layers
    ]
    with writing(
        job.output, kind, _placement(chips, tile_size), modalities, labels.stored
    ) as store:
        PredefinedSplits.of(rows, np.random.default_rng(SEED)).write(store.file)
        names = np.array([chip.name for chip in chips], dtype=object)
        store.file.createVariable("chip", str, ("tile",))[:] = names
        for row, chip in enumerate(chips):
            for name, values in chip.images().items():
                store.put(name, row, resized_image(values, tile_size)[None])
            store.put(LABEL, row, labels.of(chip)[0][None])
            job.progress(row + 1, len(chips), "tile")
    if [copy.current_checksum() for copy in copies] != list(checksums):
        raise UserError(f"{folder}: its files changed after the run began. Start the run again.")
    sizes = ", ".join(f"{name} {len(members):,}" for name, members in rows.items())
    job.log.info(f"{sizes}; left out: {len(listed) - len(chips):,} without a kept class")


def _checksum_as_fetched(copy: FolderCopy, receipt: Path) -> str | None:
    """Return a download's checksum, and refuse files that were edited since they were fetched."""
    found = copy.current_checksum()
    with reading(receipt):
        recorded = json.loads(receipt.read_bytes()).get(UNPACKED)  # older receipts have none
    if recorded and recorded != found:
        raise UserError(
            f"{copy.folder}: its files have changed since they were downloaded. Delete this folder "
            "to download them again. To use them as they are, give the source a `folder`."
        )
    return found


class _Labels:
    """Turns the data set's classes into the task's."""

    def __init__(
        self,
        folder: Path,
        kind: str,
        classes: Sequence[tuple[str, str | None]],
        names: Sequence[str],
        tile_size: int,
    ) -> None:
        self._folder, self._size = folder, tile_size
        self._own = [own for own, _ in classes]
        # The last entry is for codes that are no class's.
        positions = [names.index(name) if name else np.nan for _, name in classes]
        self._positions = np.array([*positions, np.nan], dtype=np.float32)
        exclusive = TASK_KINDS[kind].has_one_class
        self.stored = StoredModality(
            LABEL,
            len(names),
            per_pixel=TASK_KINDS[kind].per_pixel,
            categorical=exclusive,
            bands=tuple(names),
            codes=tuple(range(len(names))) if exclusive else (),
        )

    def of(self, chip: Chip) -> tuple[np.ndarray, Chip | None]:
        """Return the label to store and, if it has a kept class, the chip with its footprint."""
        if chip.mask:
            mask = chip.mask()
            codes = resized_mask(mask.codes, self._size)
            known = (codes >= 0) & (codes < len(self._own))
            label = self._positions[np.where(known, codes, len(self._own)).astype(int)]
            return label, None if np.isnan(label).all() else replace(chip, footprint=mask.footprint)
        positions = self._positions[[self._code(chip, each) for each in chip.classes]]
        kept = positions[~np.isnan(positions)]
        present = np.isin(np.arange(self.stored.channels), kept).astype(np.float32)
        return kept if self.stored.categorical else present, chip if len(kept) else None

    def _code(self, chip: Chip, given: str | int) -> int:
        if given in self._own:
            return self._own.index(str(given))
        if given in range(len(self._own)):
            return int(given)
        raise UserError(f"{self._folder}: {chip.name}: {unknown_name('class', given, self._own)}")


def _with_a_kept_class(job: Job, listed: Sequence[Chip], labels: _Labels) -> list[Chip]:
    """Keep the chips with a wanted class. Masks are read again later, so that none is held."""
    kept = []
    for done, chip in enumerate(listed, start=1):
        if placed := labels.of(chip)[1]:
            kept.append(placed)
        job.progress(done, len(listed), "label")
    return kept


def _require_one_split_each(folder: Path, chips: Sequence[Chip]) -> None:
    name, count = Counter(chip.name for chip in chips).most_common(1)[0]
    if count > 1:
        raise damaged(folder, f"its lists of splits name {name} more than once")


def _placement(chips: Sequence[Chip], size: int) -> Placement:
    transforms, systems = np.full((len(chips), 6), np.nan), np.full(len(chips), "", dtype=object)
    for row, chip in enumerate(chips):
        if where := chip.footprint:
            scaled = where.transform @ Affine.scale(where.width / size, where.height / size)
            transforms[row], systems[row] = scaled[:6], where.crs
    x, y = (transforms.reshape(-1, 2, 3) @ [size / 2, size / 2, 1]).T
    for crs in set(systems) - {""}:
        here = systems == crs
        x[here], y[here] = transformer(crs).transform(x[here].tolist(), y[here].tolist())
    dates = np.array([chip.date for chip in chips])
    return Placement(
        size, x, y, list(systems), transforms, None if np.isnan(dates).all() else dates
    )


def resized_image(values: np.ndarray, size: int) -> np.ndarray:
    """Resize bilinearly, with antialiasing. A pixel is NaN if most of what it covers is."""
    values = values.astype(np.float32, copy=False)
    if values.shape[1:] == (size, size):
        return values
    return np.stack([_resized_band(band, size) for band in values])


def resized_mask(codes: np.ndarray, size: int) -> np.ndarray:
    """Resize a mask. Each pixel takes the code at its centre."""
    rows, columns = ((2 * np.arange(size) + 1) * length // (2 * size) for length in codes.shape)
    return codes[np.ix_(rows, columns)]


def _resized_band(band: np.ndarray, size: int) -> np.ndarray:
    valid = ~np.isnan(band)
    if valid.all():
        return _bilinear(band, size)
    weight = _bilinear(valid.astype(np.float32), size)
    return _bilinear(np.nan_to_num(band), size) / np.where(weight >= 0.5, weight, np.nan)


def _bilinear(band: np.ndarray, size: int) -> np.ndarray:
    return np.asarray(Image.fromarray(band).resize((size, size), Image.Resampling.BILINEAR))
