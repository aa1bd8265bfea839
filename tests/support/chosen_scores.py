"""Made-up records of the tiny study's tile regression, with scores that a test chooses."""

from earthadapt.evaluation.records import Record
from earthadapt.report.content import Content
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from tests.support.tiny import build, splits_of, tiles_of


def write_records(plan, score_of):
    """Make each prediction too high by just as much as gives `score_of(run, split)` as its R²."""
    for run, artifact in plan.records.items():
        splits = Splits.read(build(splits_of(plan, run.task)))
        store, columns = TileStore(tiles_of(plan, run.task).path), {}
        for split in splits.test_splits:
            labels = store.read_labels(splits.rows[split]).astype(float)
            too_high = labels + labels.std() * (1 - score_of(run, split)) ** 0.5
            columns[split] = {"row": splits.rows[split], "label": labels, "prediction": too_high}
        artifact.path.parent.mkdir(parents=True, exist_ok=True)
        Record("tile_regression", columns, {"steps": run.seed + 2}).write(artifact.path)
    return plan


def content_of(plan, draw=False):
    """Return what the report of the finished runs is made from."""
    plan = Plan(plan.grid, finished_only=True)
    build(plan.report if draw else plan.scores)
    return Content.read(plan.report.settings["settings"], plan.report.input_paths)
