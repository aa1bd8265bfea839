"""The reader of Fields of The World: Sentinel-2 chips in two seasons ("windows"), with one mask.

torchgeo's class is not used: it hides chips with no split or no image, which seeded splits count.
"""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pyarrow import parquet

from earthadapt.sources.datasets.chips import (
    OFFICIAL_SPLITS,
    SEED,
    Chip,
    blame_file,
    read_geotiffs,
    read_mask,
    sample_indices,
)
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

TRAIN_SHARE, VAL_SHARE = 0.7, 0.1
CUT_SHARE = 200 / 612  # EarthShift tests on 200 of Germany's 612 training samples


def chips(
    folder: Path, countries: Sequence[str], windows: Sequence[str], scheme: str
) -> list[Chip]:
    """List a chip for each window. Both windows of a location fall in the same split."""
    return [
        Chip(
            f"{country}/{name}/{window}",
            split,
            partial(read_geotiffs, image=(_image_file(folder / country, name, window), 4)),
            mask=partial(read_mask, _mask_file(folder / country, name)),
        )
        for country in countries
        for name, split in _read_splits(folder / country, scheme).items()
        for window in windows
    ]


def _read_splits(folder: Path, scheme: str) -> dict[str, str]:
    """Return each chip's split by name. Some hundreds lack an image or a mask, and are left out."""
    table = folder / f"chips_{folder.name}.parquet"
    with blame_file(table):
        columns = parquet.read_table(table, columns=["aoi_id", "split"]).to_pydict()
        rows = sorted(zip(columns["aoi_id"], columns["split"], strict=True), key=lambda r: r[0])
    splits = {name: OFFICIAL_SPLITS.get(split, "") for name, split in rows}
    if scheme == "by_country":
        splits |= _shuffled_splits(folder.name, [name for name, _ in rows])
    # Both windows are required, so that tasks of either window hold the same chips.
    splits = {
        name: split
        for name, split in splits.items()
        if all(_image_file(folder, name, window).exists() for window in "ab")
        and _mask_file(folder, name).exists()
    }
    if scheme == "cut_train":
        splits = {name: split for name, split in splits.items() if split != RANDOM_TEST}
        training = [name for name, split in splits.items() if split == TRAIN]
        splits |= {training[i]: RANDOM_TEST for i in sample_indices(len(training), CUT_SHARE)}
    return splits


def _shuffled_splits(country: str, names: Sequence[str]) -> dict[str, str]:
    """Split a country's chips at random, with EarthShift's seed for that country."""
    digest = hashlib.md5(f"{SEED}_{country}".encode(), usedforsecurity=False).hexdigest()
    order = np.random.default_rng(int(digest, 16) % 2**32).permutation(len(names))
    cuts = np.cumsum([int(len(names) * TRAIN_SHARE), int(len(names) * VAL_SHARE)])
    parts = zip((TRAIN, VAL, RANDOM_TEST), np.split(order, cuts), strict=True)
    return {names[index]: split for split, indices in parts for index in indices}


def _image_file(folder: Path, name: str, window: str) -> Path:
    return folder / "s2_images" / f"window_{window}" / f"{name}.tif"


def _mask_file(folder: Path, name: str) -> Path:
    return folder / "label_masks" / "semantic_3class" / f"{name}.tif"
