"""`Chip`, which every data set's reader returns, and the helpers that readers share.

A reader is a function `(folder, **options) -> list[Chip]`, which `importing` calls. It opens files
within `blame_file`, so that a damaged one gives an error that names it.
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
from earthadapt.tiles.geography import transformer
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL
from earthadapt.tiles.writer import Placement

SEED = 42
OFFICIAL_SPLITS = {"train": TRAIN, "val": VAL, "test": RANDOM_TEST}
UNPACKED = "unpacked"  # in a download's receipt, the key of the unpacked files' checksum
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError)


@dataclass(frozen=True)
class Footprint:
    """An image's place on the Earth, and its size in pixels."""

    crs: str
    transform: Affine
    height: int
    width: int


@dataclass(frozen=True)
class Mask:
    """A chip's label for each pixel."""

    codes: np.ndarray  # (y, x); a code of no class is ignored
    footprint: Footprint | None = None


@dataclass(frozen=True)
class Chip:
    """One image with its label. Pixels are read only when `images` or `mask` is called."""

    name: str
    split: str
    # Returns (bands, y, x) by modality, in the files' units, with NaN for no data.
    images: Callable[[], dict[str, np.ndarray]]
    # The whole chip's classes, by name or by code; or else its mask.
    classes: Sequence[str | int] = ()
    mask: Callable[[], Mask] | None = None
    footprint: Footprint | None = None
    date: float = nan  # days since 1970


def place_chips(footprints: Sequence[Footprint | None], size: int) -> Placement:
    """Return the grids and centres of chips with `size` pixels a side, or NaN for no footprint."""
    transforms = np.full((len(footprints), 6), np.nan)
    chip_crs = np.full(len(footprints), "", dtype=object)
    for row, footprint in enumerate(footprints):
        if footprint:
            scale = Affine.scale(footprint.width / size, footprint.height / size)
            transforms[row], chip_crs[row] = (footprint.transform @ scale)[:6], footprint.crs
    x, y = (transforms.reshape(-1, 2, 3) @ [size / 2, size / 2, 1]).T
    for crs in set(chip_crs) - {""}:
        rows = chip_crs == crs
        x[rows], y[rows] = transformer(crs).transform(x[rows].tolist(), y[rows].tolist())
    return Placement(size, x, y, list(chip_crs), transforms)


def sample_indices(count: int, share: float) -> set[int]:
    """Return a seeded random sample of this share of `range(count)`."""
    return set(np.random.default_rng(SEED).permutation(count)[: round(share * count)].tolist())


def hold_out(chips: Sequence[Chip], split: str, share: float) -> list[Chip]:
    """Return the chips, with a random share of the training ones moved to `split`."""
    training = [index for index, chip in enumerate(chips) if chip.split == TRAIN]
    moved = {training[index] for index in sample_indices(len(training), share)}
    return [replace(chip, split=split) if i in moved else chip for i, chip in enumerate(chips)]


def damage_error(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path}: {cause}. Restore it from the data set's archive. If the workflow fetched the "
        "data set, delete its folder under downloads/datasets/ and run again."
    )


@contextmanager
def blame_file(path: Path) -> Iterator[None]:
    """Turn an error from reading or parsing `path` into a UserError that names the file."""
    if not path.exists():
        raise damage_error(path, "there is no such file")
    try:
        yield
    except (*_READ_ERRORS, RasterioError) as error:
        raise damage_error(path, f"damaged, or not the published file ({error!r:.200})") from error


def read_photograph(path: Path) -> np.ndarray:
    """Return an RGB image as uint8, of shape (3, y, x)."""
    with blame_file(path), Image.open(path, formats=("JPEG", "PNG", "TIFF")) as image:
        return np.moveaxis(np.asarray(image.convert("RGB")), 2, 0)


def read_geotiffs(**files: tuple[Path, int]) -> dict[str, np.ndarray]:
    """Return a chip's images, given each modality's GeoTIFF and its number of bands."""
    images = {}
    for modality, (path, count) in files.items():
        with blame_file(path):
            images[modality] = read_bands(path, count)
    return images


def read_bands(file: Path | IO[bytes], count: int) -> np.ndarray:
    """Return a GeoTIFF's `count` bands as float32, of shape (count, y, x), with NaN for no data."""
    with _open_geotiff(file, count) as raster:
        values = raster.read(out_dtype=np.float32)
        values[(values == raster.nodata) | np.isinf(values)] = np.nan
        return values


def read_mask(path: Path) -> Mask:
    """Read a mask. A declared no-data value is not applied: it may be a class's code, such as 0."""
    with blame_file(path), _open_geotiff(path, 1) as raster:
        if not raster.crs:
            return Mask(raster.read(1))
        footprint = Footprint(raster.crs.to_string(), raster.transform, *raster.shape)
        return Mask(raster.read(1), footprint)


@contextmanager
def _open_geotiff(file: Path | IO[bytes], count: int) -> Iterator[rasterio.DatasetReader]:
    # GDAL would otherwise list a folder of thousands of chips for each one that it opens.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with rasterio.open(file, driver="GTiff") as raster:
            if raster.count != count:
                raise ValueError(f"{raster.count} bands, where {count} are expected")
            yield raster
