"""Photographs in a folder for each class, as torchgeo lists them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from earthadapt.sources.datasets.chip import OFFICIAL_SPLITS, Chip
from earthadapt.sources.datasets.files import damaged, read_photograph, reading


def scene_chips(folder: Path, data_set: Callable[..., Any], images: str, lists: str) -> list[Chip]:
    """List the chips. `lists` is the name of each split's list of files, with {} for the split."""
    present = {path.name for path in (folder / images).glob("*/*")}
    chips = []
    for theirs, split in OFFICIAL_SPLITS.items():
        listing = folder / lists.format(theirs)
        with reading(listing):
            named = set(listing.read_text("utf-8").split())
        # torchgeo would leave it out without a word.
        if missing := sorted(named - present):
            name = missing[0]
            raise damaged(folder / images, f"it lacks {name}, which {listing.name} lists")
        with reading(listing):
            listed = data_set(str(folder), theirs)
        chips += [
            Chip(Path(file).stem, split, partial(_images, Path(file)), [listed.classes[code]])
            for file, code in listed.samples
        ]
    return chips


def _images(path: Path) -> dict[str, np.ndarray]:
    return {"image": read_photograph(path)}
