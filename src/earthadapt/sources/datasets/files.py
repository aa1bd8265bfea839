"""Reading a data set's files. Whatever is wrong with one is said in one message that names it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import rasterio
from PIL import Image
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from earthadapt.runtime.errors import UserError
from earthadapt.sources.datasets.chip import Footprint, Mask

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
