"""How many tiles each run works on: from the splits, or expected before they are made."""

from functools import cache
from typing import NamedTuple

from earthadapt.study.plan import Plan

ASSUMED_TILES = 1000  # where the source cannot tell
SHARE_HELD_OUT = 0.2  # about Africa's share of the land


class Sizes(NamedTuple):
    train: float  # with all labels
    val: float
    test: float


class TaskSizes:
    def __init__(self, plan: Plan) -> None:
        self._study, self._recipes = plan.grid.study, plan.recipes
        self._whole = cache(self._sizes_before_folds)
        self.assumed: list[str] = []  # the tasks whose number of tiles is not known

    def of(self, task: str, fold: int | None) -> Sizes:
        whole, settings = self._whole(task), self._study.splits_of(task)
        if fold is None or not settings.folds:
            return whole
        test = whole.train / settings.folds
        val = (whole.train - test) * settings.val_percent / 100
        return Sizes(whole.train - test - val, val, test)

    def _sizes_before_folds(self, task: str) -> Sizes:
        file = self._recipes.splits(task).path
        if not file.exists():
            return self._expected(task)
        from earthadapt.tiles.splits import SPATIAL_CV, TRAIN, VAL, Splits

        splits = Splits.read(file)
        sizes = {name: len(rows) for name, rows in splits.rows.items()}
        test = sum(sizes[name] for name in splits.test_splits if name != SPATIAL_CV)
        altered = sum(shift.alters for shift in self._study.shifts_of(task).values())
        return Sizes(sizes[TRAIN], sizes[VAL], test + altered * sizes[VAL])

    def _expected(self, task: str) -> Sizes:
        settings, tiles = self._study.splits_of(task), self._study.source_of(task).expected_tiles()
        if not tiles:
            self.assumed.append(task)
        total = tiles or ASSUMED_TILES
        abroad = SHARE_HELD_OUT * total if settings.hold_out else 0
        home = total - abroad
        val = home * settings.val_percent / 100
        shifted = len(self._study.shifts_of(task)) * val
        if settings.folds:
            return Sizes(home, val, abroad + shifted)
        train = home * settings.train_percent / 100
        return Sizes(train, val, total - train - val + shifted)
