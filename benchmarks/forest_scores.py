"""The scores of a finished study's `forest`, beside the script's random forest on the same folds.

Run `python -m benchmarks.forest_scores STUDY.yaml` where the study ran, with this repository on
PYTHONPATH. It exits with 1 if `forest` is more than 0.01 behind on any task.
"""

import sys

import numpy as np
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from benchmarks.map_script import forest_for
from earthadapt.evaluation.conformal import Errors, cross_validate_coverage
from earthadapt.evaluation.records import Record
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

MAX_DEFICIT = 0.01


def pixels_under_the_plots(tiles: Tiles) -> np.ndarray:
    """Return each band and class number under the point, and the per-tile modalities."""
    columns = []
    for name, modality in tiles.modalities.items():
        if modality.encodes:
            continue
        values = np.concatenate(
            [
                tiles.patches(name, batch, 0).sums(0).T
                if modality.per_pixel
                else tiles.read([name], batch)[name].reshape(len(batch), -1)
                for batch in tiles.batches(tiles.patch_batch_size)
            ]
        )
        is_absent = modality.categorical & (values == MISSING_CLASS)
        columns.append(np.where(is_absent, np.nan, values))
    return np.hstack(columns)


def main(study: str) -> int:
    is_behind = False
    for run, record in Plan(load_grid({"study": study})).records.items():
        if run.method != "forest":
            continue
        store = TileStore(record.input_paths["tiles"])
        splits = Splits.read(record.input_paths["splits"])
        columns = Record.read(record.path).splits[SPATIAL_CV]
        has_classes = store.label.categorical
        labels, by_forest = (
            columns[name].argmax(axis=1) if has_classes else columns[name][:, 0]
            for name in ("label", "prediction")
        )
        table = pixels_under_the_plots(Tiles(store, columns["row"]))
        folds = PredefinedSplit(splits.folds)
        by_script = cross_val_predict(forest_for(has_classes), table, labels, cv=folds)
        metric = accuracy_score if has_classes else r2_score
        scores = metric(labels, by_forest), metric(labels, by_script)
        print(f"{run.task}, {len(labels):,} points: forest {scores[0]:.3f}, script {scores[1]:.3f}")
        is_behind |= scores[0] < scores[1] - MAX_DEFICIT
        if not has_classes:
            covered = cross_validate_coverage(
                Errors.from_columns(columns), splits.folds, (-np.inf, np.inf)
            )
            by_third = np.array_split(np.argsort(by_forest), 3)
            thirds = (f"{covered[indices].mean():.1%}" for indices in by_third)
            print(f"  its interval covers {covered.mean():.1%}; by third, {', '.join(thirds)}")
    return int(is_behind)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
