"""The names of a map's side files, and the atomic writing of a Cloud Optimized GeoTIFF (COG)."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil
from rasterio.errors import RasterioError

from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.formats import is_output

GDAL_OPTIONS = {"bigtiff": "if_safer", "num_threads": "all_cpus"}
DRAFT_OPTIONS = {"tiled": True, "interleave": "band", "compress": "zstd", "zstd_level": 1}
COG_OPTIONS = {"overview_resampling": "nearest", "compress": "deflate", "level": 1}


def preview_path(geotiff: Path) -> Path:
    return geotiff.with_suffix(".png")


def sidecar_path(geotiff: Path) -> Path:
    return geotiff.with_name(f"{geotiff.name}.aux.xml")


def classes_path(geotiff: Path) -> Path:
    return geotiff.with_stem(f"{geotiff.stem}_classes")


def areas_path(geotiff: Path) -> Path:
    return geotiff.with_name(f"{geotiff.stem}_areas.csv")


def zones_path(geotiff: Path) -> Path:
    return geotiff.with_name(f"{geotiff.stem}_zones.csv")


def sample_path(geotiff: Path) -> Path:
    """Return the path of a drawn sample. The user fills it in, so it is never replaced."""
    return geotiff.with_name(f"{geotiff.stem}_sample.csv")


def side_files(geotiff: Path, has_classes: bool, has_zones: bool) -> list[Path]:
    """Return the files that are replaced or deleted when this map is written."""
    classes = classes_path(geotiff)
    class_files = [classes, sidecar_path(classes), areas_path(geotiff)] if has_classes else []
    # An earlier map's table of zones goes with it. A file of the user's under that name stays.
    zones = [zones_path(geotiff)] if has_zones or is_output(zones_path(geotiff)) else []
    return [preview_path(geotiff), sidecar_path(geotiff), *class_files, *zones]


@contextmanager
def open_cog(out: Path, scratch: Path, **profile: Any) -> Iterator[Any]:
    """Yield a rasterio dataset with this profile, which becomes the COG `out` if all goes well.

    GDAL cannot write a COG window by window, so the dataset is a draft in `scratch`.
    """
    draft = scratch / "plain.tif"
    with rasterio.Env(GDAL_PAM_ENABLED="NO"):
        with rasterio.open(draft, "w", **profile, **DRAFT_OPTIONS, **GDAL_OPTIONS) as raster:
            yield raster
        with atomic_write(out) as partial:
            rasterio.shutil.copy(draft, partial, "COG", **COG_OPTIONS, **GDAL_OPTIONS)
            if not (_is_complete(draft) and _is_complete(partial)):
                raise OSError(f"{out} was not written whole")


def _is_complete(file: Path) -> bool:
    """Whether every block is within the file. GDAL only logs a failure to flush to a full disk."""
    try:
        with rasterio.open(file) as raster:
            size = file.stat().st_size
            for band in raster.indexes:
                for (row, column), _ in raster.block_windows(band):
                    start = raster.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", band)
                    length = raster.get_tag_item(f"BLOCK_SIZE_{column}_{row}", "TIFF", band)
                    if not 0 < int(length or 0) <= size - int(start or 0):
                        return False
    except RasterioError:
        return False
    return True
