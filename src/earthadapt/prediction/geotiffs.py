"""Writing a Cloud Optimized GeoTIFF window by window, and whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil
from rasterio.errors import RasterioError
from rasterio.transform import Affine

from earthadapt.runtime.files import replacing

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
        with replacing(out) as partial:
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
