"""What a reader returns: `chips(folder, **options) -> list[Chip]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import nan

import numpy as np
from affine import Affine

from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

SEED = 42
VAL_SHARE = 0.1
OFFICIAL_SPLITS = {"train": TRAIN, "val": VAL, "test": RANDOM_TEST}


@dataclass(frozen=True)
class Footprint:
    crs: str
    transform: Affine
    height: int
    width: int


@dataclass(frozen=True)
class Mask:
    codes: np.ndarray  # (y, x). Any that is no class's is ignored.
    footprint: Footprint | None = None


@dataclass(frozen=True)
class Chip:
    """One image with its label. Listing chips reads no pixels."""

    name: str
    split: str
    # By modality: (bands, y, x) in source units, with NaN.
    images: Callable[[], dict[str, np.ndarray]]
    # The whole chip's classes, by name or by code; or else its mask.
    classes: Sequence[str | int] = ()
    mask: Callable[[], Mask] | None = None
    footprint: Footprint | None = None
    date: float = nan  # days since 1970


def drawn(count: int, share: float) -> set[int]:
    """Positions at random, always the same."""
    return set(np.random.default_rng(SEED).permutation(count)[: round(share * count)].tolist())


def carved(chips: Sequence[Chip], split: str, share: float) -> list[Chip]:
    """Return the chips, with a share of the training ones moved to `split`."""
    training = [position for position, chip in enumerate(chips) if chip.split == TRAIN]
    moved = {training[position] for position in drawn(len(training), share)}
    return [replace(chip, split=split) if i in moved else chip for i, chip in enumerate(chips)]
