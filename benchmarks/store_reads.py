"""Random reads and size: the tile store against the release's layout.

Run `python -m benchmarks.store_reads`. It exits with 1 if a ratio misses its target.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import h5py
import numpy as np
from h5py._hl.filters import guess_chunk
from scipy.ndimage import gaussian_filter, zoom

from earthadapt.tiles.store import TileStore
from tests.support.release import made_up_arrays, split_data, write_arrays

TASK = "soil_pH"
TILES = 250
SIZE = 128
CHUNKED_AS = 2000  # the release's chunks are those of a file with this many tiles
READS = 15
SPEED_TARGET = 40
MAX_SIZE_RATIO = 1.2
SENTINEL2_METRES = (60, 10, 10, 10, 20, 20, 20, 10, 20, 60, 20, 20)


def realistic_maps() -> dict[str, np.ndarray]:
    """Made up, with the grain of real tiles: landscape, sensor noise, speckle and resampling."""
    generator = np.random.default_rng(0)

    def field(smoothness: float, side: int = SIZE) -> np.ndarray:
        noise = generator.standard_normal((TILES, side, side), dtype=np.float32)
        smooth = gaussian_filter(noise, (0, smoothness, smoothness))
        return smooth / smooth.std()

    def measured(metres: int, mean: float, spread: float) -> np.ndarray:
        """Whole numbers at the sensor's resolution, resampled bilinearly."""
        side = round(SIZE * 10 / metres)
        level = mean * generator.uniform(0.5, 1.5, (TILES, 1, 1))
        values = (level + spread * (field(3, side) + 0.3 * field(0.5, side))).clip(0).round()
        return zoom(values, (1, SIZE / side, SIZE / side), order=1)

    radar = np.full((TILES, 8, SIZE, SIZE), -9999.0)
    for band in (0, 1, 4, 5):
        radar[:, band] = -11 - 7 * (band % 2) + 2 * field(4) + 1.7 * field(0.7)
    radar[::2, :2] = -9999  # many places are seen from one direction only
    elevation = measured(30, 600, 25)
    slope = np.degrees(np.arctan(np.hypot(*np.gradient(elevation, 10, axis=(1, 2)))))
    maps = {
        "Sentinel2": np.stack([measured(metres, 1800, 350) for metres in SENTINEL2_METRES], 1),
        "Sentinel1": radar,
        "ASTER_GDEM": np.stack([elevation, slope], 1),
        "ETH_GCH": np.stack([measured(10, 12, 6), measured(10, 5, 2)], 1),
        "DynamicWorld": (3 + 1.2 * field(5)).round().clip(0, 8)[:, None],
        "ESA_WorldCover": (3 + 1.2 * field(3)).round().clip(0, 10)[:, None],
    }
    return {name: values.astype(np.float32) for name, values in maps.items()}


def compare(maps: Mapping[str, np.ndarray]) -> int:
    arrays = made_up_arrays(TASK, TILES, SIZE) | dict(maps)
    with TemporaryDirectory() as name:
        released, imported = Path(name, TASK, f"{TASK}.h5"), Path(name, "store.nc")
        released.parent.mkdir()
        write_arrays(released, arrays, level=9, chunks=_chunks_of_a_larger_file)
        released.with_name(f"{TASK}_split_data.json").write_text(json.dumps(split_data(arrays)))
        command = ["-m", "earthadapt", "import", name, "--task", TASK, "--out", str(imported)]
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        store, seconds = TileStore(imported), []
        with h5py.File(released) as file:
            for row in np.random.default_rng(0).permutation(TILES)[:READS]:
                start = perf_counter()
                [file[name][row] for name in store.modalities]
                middle = perf_counter()
                [store.read(name, np.array([row])) for name in store.modalities]
                seconds.append((middle - start, perf_counter() - middle))
        release_bytes, store_bytes = (path.stat().st_size for path in (released, imported))
    release_time, store_time = map(median, zip(*seconds, strict=True))
    speedup, size_ratio = release_time / store_time, store_bytes / release_bytes
    times = f"release {1e3 * release_time:.0f} ms, store {1e3 * store_time:.1f} ms"
    sizes = f"release {release_bytes / 1e6:.0f} MB, store {store_bytes / 1e6:.0f} MB"
    print(f"a tile: {times}: {speedup:.0f} times")
    print(f"size: {sizes}: {size_ratio:.2f} times")
    return int(speedup < SPEED_TARGET or size_ratio > MAX_SIZE_RATIO)


def _chunks_of_a_larger_file(values: np.ndarray) -> tuple[int, ...]:
    return guess_chunk((CHUNKED_AS, *values.shape[1:]), None, values.dtype.itemsize)


if __name__ == "__main__":
    sys.exit(compare(realistic_maps()))
