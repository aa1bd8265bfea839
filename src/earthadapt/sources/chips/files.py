"""Finds chips in a folder or an archive, and reads one with its pixels as they are stored."""

import os
import tarfile
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import PIL.Image
import rasterio
from rasterio.errors import RasterioError

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import MAX_UNPACKED_BYTES, archive_members, unpacked
from earthadapt.sources.chips.settings import ARCHIVE_ENDINGS, is_image
from earthadapt.sources.datasets.chips import Footprint
from earthadapt.tiles.geography import is_earth_crs
from earthadapt.tiles.settings import MAX_TILE_SIZE

COLOURS = ("red", "green", "blue", "alpha")
MAX_BANDS = 1000
READ_ERRORS = (OSError, ValueError, EOFError, RasterioError, PIL.Image.DecompressionBombError)


class Image(NamedTuple):
    """What a chip's file holds."""

    values: np.ndarray  # (bands, y, x), of the file's own type
    bands: tuple[str, ...] = ()  # their names, if the file gives them
    no_data: float | None = None
    footprint: Footprint | None = None


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(ARCHIVE_ENDINGS)


def holds_chips(path: Path) -> bool:
    """Whether it is a folder, an archive or one image, and not an index."""
    return path.is_dir() or is_archive(path) or is_image(path.name)


def list_images(root: Path) -> list[str]:
    """Return the sorted paths of the images within a folder or archive, but for hidden ones."""
    if root.is_dir():
        walk = os.walk(root, followlinks=True)
        names = [os.path.relpath(f"{at}/{file}", root) for at, _, files in walk for file in files]
    elif root.suffix.lower() == ".zip":
        names = archive_members(root)
    else:
        with _open_tar(root) as archive:
            names = [member.name for member in archive if member.isfile()]
    paths = (PurePosixPath(name) for name in names if is_image(name))
    return sorted(str(p) for p in paths if not any(part[0] in "./" for part in p.parts))


@contextmanager
def open_folder(root: Path) -> Iterator[Path]:
    """Yield the folder itself, or an archive's unpacked copy. Errors then name the archive."""
    if root.is_dir():
        yield root
        return
    with unpacked(root) if root.suffix.lower() == ".zip" else _untarred(root) as folder:
        try:
            yield folder
        except UserError as error:
            raise UserError(str(error).replace(str(folder), str(root))) from error


@contextmanager
def _untarred(path: Path) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        with _open_tar(path) as archive:
            members = [member for member in archive if member.isfile() and is_image(member.name)]
            if sum(member.size for member in members) > MAX_UNPACKED_BYTES:
                limit = f"{MAX_UNPACKED_BYTES:,} bytes"
                raise UserError(f"{path}: the limit is {limit}, unpacked. Unpack it yourself.")
            archive.extractall(folder, members, filter="data")
        yield Path(folder)


@contextmanager
def _open_tar(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as archive:
            yield archive
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        cause = str(error).partition(":")[0]
        raise UserError(f"{path}: not a readable archive ({cause}). Pack it again.") from error


def read_image(path: Path, is_mask: bool = False) -> Image:
    """Read a file by its content, whatever its ending. A mask keeps the codes of a palette."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            start = file.read(6)
            if start == b"\x93NUMPY":
                return _read_array(path)
            if start.startswith(b"\xff\xd8"):
                return _read_jpeg(path)
            # GDAL reads PNG too, because Pillow cuts colours of 16 bits down to 8.
            return _read_raster(path, "PNG" if start.startswith(b"\x89PNG") else "GTiff", is_mask)
    except READ_ERRORS as error:
        raise UserError(
            f"{path}: not a readable GeoTIFF, PNG, JPEG or NumPy file "
            f"({error.__cause__ or error!s:.200}). Replace it, or leave it out."
        ) from error


def _read_array(path: Path) -> Image:
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    shape = values.shape
    is_cube = len(shape) == 3 and len(set(shape)) == 1 and values.size > 1
    if len(shape) not in (2, 3) or is_cube:
        raise UserError(
            f"{path}: its shape is {shape}. Save one chip in each file, as (y, x), or as "
            "(bands, y, x) or (y, x, bands) with another number of bands than of rows."
        )
    if len(shape) == 2:
        values = values[None]
    elif abs(shape[0] - shape[1]) < abs(shape[1] - shape[2]):  # the sides are the closer pair
        values = np.moveaxis(values, 2, 0)
    _check_shape(path, *values.shape)
    return Image(np.array(values))


def _read_jpeg(path: Path) -> Image:
    with PIL.Image.open(path, formats=("JPEG",)) as image:
        _check_shape(path, len(image.getbands()), image.height, image.width)
        values = np.moveaxis(np.atleast_3d(np.asarray(image)), 2, 0)
        return Image(values, COLOURS[:3] if image.mode == "RGB" else ())


def _read_raster(path: Path, driver: str, is_mask: bool) -> Image:
    # Sidecar files are in no checksum. GDAL's quick path for PNG overlooks a truncated file.
    options = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO"}
    with rasterio.Env(**options), rasterio.open(path.absolute(), driver=driver) as raster:
        if raster.subdatasets:
            raise UserError(f"{path}: it has several pages. Save them as the bands of one image.")
        _check_shape(path, raster.count, *raster.shape)
        values = raster.read()
        meanings = tuple(meaning.name for meaning in raster.colorinterp)
        if meanings == ("palette",) and driver == "PNG" and not is_mask:
            palette = np.array(list(raster.colormap(1).values()), np.uint8)
            rgb = palette[values[0].clip(max=len(palette) - 1), :3]
            return Image(np.moveaxis(rgb, 2, 0), COLOURS[:3])
        if driver == "PNG":
            return Image(values, meanings if set(meanings) <= set(COLOURS) else ())
        names = raster.descriptions
        is_named = all(names) and len(set(names)) == len(names)
        # GDAL calls any fourth band of 8 bits alpha, although it is usually near infrared.
        colours = meanings if meanings == COLOURS[:3] else ()
        crs = raster.crs.to_string() if raster.crs else ""
        is_placed = crs and is_earth_crs(crs) and not raster.transform.is_identity
        footprint = Footprint(crs, raster.transform, *raster.shape) if is_placed else None
        return Image(values, names if is_named else colours, raster.nodata, footprint)


def _check_shape(path: Path, bands: int, height: int, width: int) -> None:
    if height != width or not (0 < width <= MAX_TILE_SIZE and 0 < bands <= MAX_BANDS):
        raise UserError(
            f"{path}: it has {describe_shape(bands, height, width)}. A chip must be square, with "
            f"up to {MAX_TILE_SIZE:,} pixels a side and {MAX_BANDS:,} bands. Crop it, or leave it "
            "out."
        )


def describe_shape(bands: int, height: int, width: int) -> str:
    return f"{width} x {height} pixels and {bands} {'band' if bands == 1 else 'bands'}"


def pixels_of(image: Image, path: Path, bands: Sequence[str] = ()) -> np.ndarray:
    """Return float32 with NaN for no data. Bands that the file names come in this order."""
    values = image.values
    if bands and image.bands:
        values = values[[image.bands.index(band) for band in bands]]
    if values.dtype.kind not in "biuf":
        raise UserError(f"{path}: it holds {values.dtype}, and a chip must hold real numbers.")
    is_missing = ~np.isfinite(values)
    if image.no_data is not None:
        is_missing |= values == image.no_data
    with np.errstate(over="ignore", invalid="ignore"):
        pixels = values.astype(np.float32)
        if values.dtype.kind == "f":
            is_lost = np.isinf(pixels) & ~is_missing
        else:
            is_lost = (pixels.astype(values.dtype) != values) & ~is_missing
    if is_lost.any():
        raise UserError(
            f"{path}: it holds {values[is_lost][0]}, which tiles cannot, since they are 32-bit "
            "floats. Scale the chips, or mark that value as their no-data value."
        )
    return np.where(is_missing, np.float32(np.nan), pixels)
