"""The names of the files that go with a map.

Writing a Cloud Optimized GeoTIFF window by window, and whole or not at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil
from rasterio.errors import RasterioError
from rasterio.transform import Affine

from earthadapt.runtime.files import atomic_write


def preview_of(geotiff: Path) -> Path:
    return geotiff.with_suffix(".png")


def sidecar_of(geotiff: Path) -> Path:
    return geotiff.with_name(f"{geotiff.name}.aux.xml")


def whole_numbers_of(geotiff: Path) -> Path:
    return geotiff.with_stem(f"{geotiff.stem}_classes")


def areas_of(geotiff: Path) -> Path:
    return geotiff.with_name(f"{geotiff.stem}_areas.csv")


def side_files_of(geotiff: Path, has_classes: bool) -> list[Path]:
    """Return the files that are replaced or deleted when this map is written."""
    copy = whole_numbers_of(geotiff)
    of_classes = [copy, sidecar_of(copy), areas_of(geotiff)] if has_classes else []
    return [preview_of(geotiff), sidecar_of(geotiff), *of_classes]


SHARED = {"bigtiff": "if_safer", "num_threads": "all_cpus"}


@contextmanager
def writing_geotiff(
    out: Path,
    scratch: Path,
    crs: Any,
    transform: Affine,
    shape: tuple[int, int],
    bands: int,
    dtype: str,
    gap: float,
) -> Iterator[Any]:
    plain = scratch / "plain.tif"
    layout = {"tiled": True, "interleave": "band", "compress": "zstd", "zstd_level": 1, **SHARED}
    with rasterio.Env(GDAL_PAM_ENABLED="NO"):
        with rasterio.open(
            plain, "w", "GTiff", *shape[::-1], bands, crs, transform, dtype, gap, **layout
        ) as raster:
            yield raster
        with atomic_write(out) as partial:
            rasterio.shutil.copy(
                plain,
                partial,
                "COG",
                overview_resampling="nearest",
                compress="deflate",
                level=1,
                **SHARED,
            )
            for file in (plain, partial):
                _require_whole(file, out)


def _require_whole(file: Path, out: Path) -> None:
    """GDAL only logs a failure to flush to a full disk."""
    try:
        with rasterio.open(file) as raster:
            size = file.stat().st_size
            for band in raster.indexes:
                for (row, column), _ in raster.block_windows(band):
                    start, length = (
                        int(raster.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", band) or 0)
                        for item in ("OFFSET", "SIZE")
                    )
                    if not (length and start + length <= size):
                        raise OSError(f"{out} was not written whole")
    except RasterioError as error:
        raise OSError(f"{out} was not written whole") from error
