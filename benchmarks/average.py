"""Whether a plain average of `assimilate` and the tree methods beats `trees` where held out.

Run `python -m benchmarks.average atlas_dev` after that study. It would have to lead by 0.02 in the
mean to be worth a method of its own.
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd

from earthadapt.evaluation.metrics import main_metric, score, task_metrics
from earthadapt.evaluation.records import tile_columns
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.prediction.runs import StudyModel
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

BLENDS = (
    ["trees"],
    ["forest"],
    ["assimilate"],
    ["assimilate", "trees"],
    ["trees", "forest"],
    ["assimilate", "trees", "forest"],
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    plan = Plan(load_grid({"study": parser.parse_args().study}))

    def held_out(task: str) -> tuple[TileStore, np.ndarray]:
        splits = Splits.read(plan.recipes.splits(task).path)
        return TileStore(plan.tiles(task).path), splits.rows[GEOGRAPHIC_TEST]

    @cache
    def predictions(run: Run) -> np.ndarray:
        return StudyModel(plan, run).predict(Tiles(*held_out(run.task)))

    scores = []
    for run in (run for run in plan.records if run.method == "assimilate"):
        store, rows = held_out(run.task)
        metric = task_metrics(store.task_kind)[main_metric(store.task_kind)]
        runs = {name: run._replace(method=name, encoder=NO_ENCODER) for name in ("trees", "forest")}
        for blend in BLENDS:
            mean = np.mean([predictions(runs.get(name, run)) for name in blend], axis=0)
            value = score(metric, {"row": rows} | tile_columns(store.read_labels(rows), mean))
            scores.append((" + ".join(blend), run.task, value))
    table = pd.DataFrame(scores, columns=["average of", "task", "score"])
    table = table.pivot_table("score", "average of", "task", sort=False)
    print(table.assign(mean=table.mean(axis=1)).round(3).to_string())


if __name__ == "__main__":
    main()
