"""The recipe of each artifact under data/."""

from functools import cache
from pathlib import Path
from typing import Any

from earthadapt.evaluation.settings import Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs, with_upstream
from earthadapt.methods.registry import method_kind
from earthadapt.methods.settings import AssimilationSettings, TrainedSettings
from earthadapt.models.encoders.settings import PublishedWeights
from earthadapt.models.registry import encoder_kind
from earthadapt.runtime.importing import Plugin
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.runtime.settings import PluginSettings, plugins_of
from earthadapt.sources.interface import download
from earthadapt.study.checks import stand_ins
from earthadapt.study.grid import Grid
from earthadapt.tiles.shift_settings import Selection, Shift, ShiftRecipe
from earthadapt.tiles.task_kinds import TASK_KINDS

WEIGHT_CHECK_RECIPE = 1
OWN_WEIGHTS = "fetch the file yourself, check it, and give it to the encoder under `weights`"


class Recipes:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._study = grid.study
        # Many runs share these, and each is hashed once.
        self.tiles = cache(self._tiles)
        self.splits = cache(self._splits)
        self.shifts = cache(self._shifts)
        self._fold = cache(self._fold_splits)
        self.summary = cache(self._summary)
        self.weights = cache(self._weights)
        self.checkpoint = cache(self._checkpoint)
        self.record = cache(self._record)
        self.examples = cache(self._examples)

    def _tiles(self, task: str) -> Artifact:
        return self._study.source_of(task).tiles()

    def ledger(self, task: str) -> Artifact | None:
        return self._study.source_of(task).ledger(self.tiles(task))

    def points(self, task: str) -> Artifact:
        upstream = with_upstream([self.tiles(task)])
        return next(each for each in upstream if each.stage is stages.POINTS)

    def folds(self, task: str) -> range:
        return range(self._study.splits_of(task).folds or 0)

    def _splits(self, task: str) -> Artifact:
        settings = self._study.splits_of(task)
        inputs: Inputs = {"tiles": self.tiles(task)}
        if settings.prescribed:
            function = "earthadapt.tiles.split_jobs:copy_splits"
            return Artifact(stages.SPLITS, task, function, {}, inputs, look_in="splits/*")
        regions = settings.regions | ({"map_area": settings.map_area} if settings.map_area else {})
        continents = {name: each for name, each in regions.items() if isinstance(each, str)}
        inputs |= {
            name: CONTINENT_OUTLINES if name in continents else Path(region)
            for name, region in regions.items()
        }
        own = {n: s for n, s in self._study.shifts_of(task).items() if s.selects and not s.test_on}
        selections = {name: _selection(shift) for name, shift in own.items()}
        arguments = {"settings": settings, "continents": continents, "selections": selections}
        inputs |= _regions(own)
        plots = self._study.source_of(task).own_file
        if plots and plots.has_groups:
            inputs["points"] = self.points(task)
        has_placed_groups = plots and plots.group and plots.positions and not plots.regions
        return Artifact(
            stages.SPLITS,
            task,
            "earthadapt.tiles.split_jobs:make_splits",
            arguments,
            inputs,
            corrections=("small groups lie inside blocks",) if has_placed_groups else (),
            options={"own_plots": bool(plots)},  # the key of the tiles says so already
            look_in="splits/*",
        )

    def _shifts(self, task: str) -> Artifact | None:
        study = self._study
        shifts = {name: shift for name, shift in study.shifts_of(task).items() if shift.alters}
        recipes = {
            name: ShiftRecipe(
                _viewed_split(name, shift, study.home_test_of(task)),
                _selection(shift),
                stand_ins(study, task, shift),
                shift.coarsen,
                shift.rescale,
                shift.classes,
            )
            for name, shift in shifts.items()
        }
        if not recipes:
            return None
        return Artifact(
            stages.SHIFTS,
            task,
            "earthadapt.tiles.shifts:make_shifted",
            {"recipes": recipes},
            self._data(task) | self._other_tiles(task) | _regions(shifts),
        )

    def _other_tiles(self, task: str) -> Inputs:
        shifts = self._study.shifts_of(task).items()
        return {f"tiles {name}": self.tiles(each.test_on) for name, each in shifts if each.test_on}

    def _shifted(self, task: str) -> dict[str, Artifact]:
        return {"shifts": shifts} if (shifts := self.shifts(task)) else {}

    def _fold_splits(self, task: str, fold: int) -> Artifact:
        return Artifact(
            stages.SPLITS,
            task,
            "earthadapt.tiles.split_jobs:make_fold",
            {"settings": self._study.splits_of(task), "fold": fold},
            self._data(task),
            fold=fold,
            look_in="splits/*",
        )

    def _summary(self, task: str) -> Artifact:
        folds = {f"fold {fold}": self._fold(task, fold) for fold in self.folds(task)}
        function = "earthadapt.tiles.summary:make_summary"
        settings = {"group_by": self._study.report.group_by}
        counted = ("each fold's training tiles are counted",) if folds else ()
        inputs = self._data(task) | folds
        return Artifact(stages.SUMMARY, task, function, settings, inputs, corrections=counted)

    def _checkpoint(self, run: Run, fold: int | None) -> Artifact:
        encoder, method = self._study.encoders[run.encoder], self._study.methods[run.method]
        kind = method_kind(method.kind)
        assert kind.train and isinstance(method, TrainedSettings)
        millions = encoder.millions_of_parameters() if kind.stores_encoder else 0.1
        training = self._study.training_of(run.task, run.encoder, method)
        return Artifact(
            stages.CHECKPOINT,
            run.slot,
            kind.train,
            {
                "encoder": encoder,
                "training": training,
                "budget": run.budget,
                "seed": run.seed,
                **method.training_options,
            },
            self._data(run.task, fold) | self.weights(run.encoder) | self._fold_records(run, fold),
            also_uses=self._builder(run),
            plugins=self._plugins(run),
            corrections=encoder.corrections_in_bfloat16 if training.precision == "bfloat16" else (),
            # A shift that cannot be made stops the study before training, and changes no model.
            unkeyed_inputs=self._shifted(run.task),
            workers=self._study.machine.workers,
            expected_bytes=round(4e6 * millions) if millions else None,
            fold=fold,
            look_in=_same_budget_and_seed("checkpoints", run),
        )

    def _record(self, run: Run, fold: int | None) -> Artifact:
        method = self._study.methods[run.method]
        predictor = method_kind(method.kind).predictor
        start = self._grid.starting_point(run)
        model = self._model(start, fold) if start else {}
        tested = {
            **self._shifted(run.task),
            **(self._other_tiles(run.task) if fold is None else {}),
        }
        # Without positions, only the groups of all folds tell the regions of the training tiles.
        is_placed = self._study.source_of(run.task).has_positions()
        sees_regions = isinstance(method, AssimilationSettings | PluginSettings) and not is_placed
        if (not start or sees_regions) and fold is not None:
            tested["whole splits"] = self.splits(run.task)
        return Artifact(
            stages.RECORD,
            run.slot,
            "earthadapt.evaluation.evaluate:make_record",
            {"predictor": predictor, "method": method, "budget": run.budget, "seed": run.seed}
            | self._authors_summaries(run, start),
            self._data(run.task, fold) | tested | model | self._fold_records(run, fold),
            also_uses=(predictor, *(self._builder(run) if start else ())),
            plugins=self._plugins(run),
            fold=fold,
            look_in=_same_budget_and_seed("records", run),
        )

    def _authors_summaries(self, run: Run, start: Run | None) -> dict[str, bool]:
        """Return what the report asks of this record beyond the usual, which is in its key."""
        options, kind = self._study.report, TASK_KINDS[self._study.tasks[run.task].kind]
        if not (start and method_kind(self._study.methods[start.method].kind).trains_decoder):
            return {}
        maps_numbers = kind.is_regression and kind.per_pixel
        is_drawn = not options.residual_seeds or run.seed in options.residual_seeds
        wanted = {
            "authors_scores": options.authors_reconstruction,
            "count_residuals": options.residual_boxes and maps_numbers and is_drawn,
        }
        return {name: True for name, is_wanted in wanted.items() if is_wanted}

    def _fold_records(self, run: Run, fold: int | None) -> Inputs:
        """Return the folds' records if this is the refit after them, whose `fold` is None."""
        folds = self.folds(run.task) if fold is None else ()
        return {f"fold {each}": self.record(run, each) for each in folds}

    def _examples(self, run: Run) -> Artifact:
        return Artifact(
            stages.EXAMPLES,
            run.slot,
            "earthadapt.evaluation.reconstruct:make_examples",
            {"settings": self._study.examples},
            self._data(run.task) | self._model(run),
            also_uses=self._builder(run),
            plugins=self._plugins(run),
            look_in=_same_budget_and_seed("examples", run),
        )

    def _data(self, task: str, fold: int | None = None) -> Inputs:
        splits = self.splits(task) if fold is None else self._fold(task, fold)
        return {"tiles": self.tiles(task), "splits": splits}

    def _model(self, run: Run, fold: int | None = None) -> Inputs:
        stored = method_kind(self._study.methods[run.method].kind).stores_encoder
        weights = {} if stored else self.weights(run.encoder)
        return {"checkpoint": self.checkpoint(run, fold), **weights}

    def _builder(self, run: Run) -> tuple[str]:
        return (encoder_kind(self._study.encoders[run.encoder].kind).build,)

    def _plugins(self, run: Run) -> tuple[Plugin, ...]:
        return plugins_of(self._study.encoders.get(run.encoder), self._study.methods[run.method])

    def weight_check(self, encoder: str, task: str) -> Artifact:
        source = self._study.source_of(task)
        return Artifact(
            stages.LOADED,
            encoder,
            "earthadapt.models.model:load_weights",
            {"encoder": self._study.encoders[encoder]},
            self.weights(encoder),
            recipe_number=WEIGHT_CHECK_RECIPE,
            options={"tile_size": source.tile_size, "modalities": source.expected_modalities()},
        )

    def _weights(self, encoder: str) -> Inputs:
        files = self._study.encoders[encoder].weight_files()
        return {role: _weights_file(file) for role, file in files.items()}


def _same_budget_and_seed(stage: str, run: Run) -> str:
    """A glob that also finds a run whose task, encoder or method had another name."""
    return f"{stage}/{run._replace(task='*', encoder='*', method='*').slot}"


def _viewed_split(name: str, shift: Shift, home_test: str) -> str | None:
    if shift.test_on:
        return shift.split
    return name if shift.selects else home_test


def _selection(shift: Shift) -> Selection:
    return Selection(shift.region if isinstance(shift.region, str) else None, shift.dates)


def _regions(shifts: dict[str, Shift]) -> Inputs:
    return {
        f"region {name}": shift.region if isinstance(shift.region, Path) else CONTINENT_OUTLINES
        for name, shift in shifts.items()
        if shift.region
    }


def _weights_file(origin: PublishedWeights | Path) -> Artifact | Path:
    if isinstance(origin, Path):
        return origin
    file = Path(origin.file or origin.origin)
    name, function = file.stem, "fetch_url"
    request: dict[str, Any] = {"url": origin.origin}
    if origin.on_hub:
        name, function = origin.origin.rpartition("/")[2], "fetch_weights"
        request = {"repository": origin.origin, "file": origin.file, "revision": origin.revision}
    return download(
        name,
        file.suffix,
        function,
        request,
        options={"sha256": origin.sha256, "remedy": OWN_WEIGHTS} if origin.sha256 else {},
        expected_bytes=origin.megabytes and origin.megabytes * 1_000_000,
        licence=origin.licence and f"{origin.origin}: {origin.licence}",
    )
