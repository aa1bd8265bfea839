"""What a reader returns: `chips(folder, **options) -> list[Chip]`.

Reading a data set's files. Whatever is wrong with one is said in one message that names it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import nan
from pathlib import Path
from typing import IO

import numpy as np
import rasterio
from affine import Affine
from PIL import Image
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from earthadapt.runtime.errors import UserError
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


UNPACKED = "unpacked"  # the entry of a receipt with the checksum of the unpacked files
_FAULTS = (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError, RasterioError)


def damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path}: {cause}. Restore it from the data set's archive. If the workflow fetched the "
        "data set, delete its folder under downloads/datasets/ and run again."
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    if not path.exists():
        raise damaged(path, "there is no such file")
    try:
        yield
    except _FAULTS as error:
        raise damaged(path, f"damaged, or not the published file ({error!r:.200})") from error


def read_photograph(path: Path) -> np.ndarray:
    """Return bytes of shape (3, y, x)."""
    with reading(path), Image.open(path, formats=("JPEG", "PNG", "TIFF")) as image:
        return np.moveaxis(np.asarray(image.convert("RGB")), 2, 0)


def read_bands(path: Path, count: int) -> np.ndarray:
    with reading(path):
        return decode_bands(path, count)


def decode_bands(file: Path | IO[bytes], count: int) -> np.ndarray:
    with _geotiff(file, count) as raster:
        values = raster.read(out_dtype=np.float32)
        values[(values == raster.nodata) | np.isinf(values)] = np.nan
        return values


def read_mask(path: Path) -> Mask:
    """Read a mask. A declared no-data value is not applied: it may be a class's code, such as 0."""
    with reading(path), _geotiff(path, 1) as raster:
        placed = raster.crs and Footprint(raster.crs.to_string(), raster.transform, *raster.shape)
        return Mask(raster.read(1), placed or None)


@contextmanager
def _geotiff(file: Path | IO[bytes], count: int) -> Iterator[rasterio.DatasetReader]:
    # GDAL would otherwise list a folder of thousands of chips for each one that it opens.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with rasterio.open(file, driver="GTiff") as raster:
            if raster.count != count:
                raise ValueError(f"{raster.count} bands, where {count} are expected")
            yield raster
