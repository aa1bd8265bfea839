"""How the time and memory of fitting `forest` grow from 1,000 plots to 100,000.

Run `python -m benchmarks.forest_growth`. The plots are made up: 12 covariates, and a label that
also has a spatial field of its own. Each size is fitted in a new process, on one core. It exits
with 1 on a missed target.
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from time import perf_counter

import numpy as np
from sklearn.metrics import r2_score
from threadpoolctl import threadpool_limits

from earthadapt.methods import forest
from earthadapt.methods.interface import Context
from earthadapt.methods.settings import ForestSettings
from earthadapt.runtime.job import Job
from earthadapt.tiles.memory import ArrayStore
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import LabelledTiles, Tiles, TrainingData

SIZES = (1000, 10_000, 100_000)
TESTED = 2000
COVARIATES = 12
WAVES = 200
MAX_RATIO = 15
MAX_BYTES = 4e9


def made_up_plots(count: int) -> ArrayStore:
    generator = np.random.default_rng(0)
    frequencies = generator.standard_cauchy((2, WAVES)) * 20
    phases = generator.uniform(0, 2 * np.pi, WAVES)
    lon, lat = degrees = generator.random((2, count))
    field = np.cos(degrees.T @ frequencies + phases).sum(axis=1) * np.sqrt(2 / WAVES)
    table = generator.normal(size=(count, COVARIATES))
    labels = table[:, 0] + np.sin(2 * table[:, 1]) + field + generator.normal(0, 0.3, count)
    columns = StoredModality("columns", COVARIATES, False, bands=tuple("abcdefghijkl"))
    arrays = {"columns": table, "label": labels[:, None], "lon": lon, "lat": lat}
    label = StoredModality("label", 1, False)
    return ArrayStore("tile_regression", 1, {"columns": columns}, label, arrays=arrays)


def fit(count: int) -> tuple[float, int, float]:
    """Return the seconds of a fit, the process's peak bytes, and the R² at other plots."""
    store = made_up_plots(count + TESTED)
    train, tested = LabelledTiles(store, np.arange(count)), np.arange(count, count + TESTED)
    data = TrainingData(store.task_kind, store.label, train, train, {})
    with threadpool_limits(1):
        started = perf_counter()
        context = Context(Job.of_command("fit", {}), data, seed=0)
        predictor = forest.predictor(ForestSettings(kind="forest"), context)
        seconds = perf_counter() - started
    r2 = r2_score(store.read_labels(tested), predictor.predict_all(Tiles(store, tested)))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, r2


def main() -> int:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        results = list(pool.map(fit, SIZES))
    for count, (seconds, memory, r2) in zip(SIZES, results, strict=True):
        print(f"{count:,} plots: {seconds:.1f} s, {memory / 1e9:.2f} GB, R² {r2:.3f}")
    ratios = [larger[0] / smaller[0] for smaller, larger in pairwise(results)]
    print(
        f"ten times the plots: {' and '.join(f'{ratio:.1f}' for ratio in ratios)} times as long "
        f"(at most {MAX_RATIO}), in under {MAX_BYTES / 1e9:g} GB"
    )
    return int(max(ratios) > MAX_RATIO or results[-1][1] >= MAX_BYTES)


if __name__ == "__main__":
    sys.exit(main())
