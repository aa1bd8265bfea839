"""The recipe of each artifact under data/: the function that makes it, its settings and inputs.

One run is the chain `tiles` -> `splits` -> `checkpoint` (training) -> `record` (evaluation). Each
method returns an `Artifact` whose inputs are the artifacts before it. Nothing is computed here: a
job later calls the artifact's function. Under cross-validation, the chain from `splits` on exists
once for each fold, and once more with `fold=None` for the refit on all tiles. A method with a
sweep has a checkpoint and a `validation` record for each candidate, and its own follow from those.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from itertools import product
from pathlib import Path
from typing import Any, TypeVar, cast

from earthadapt.evaluation.settings import VALIDATION_ROLE, Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs, with_upstream
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.methods.settings import AdaptationSettings, AssimilationSettings, TrainedSettings
from earthadapt.models.encoders.settings import PublishedWeights
from earthadapt.models.registry import encoder_kind
from earthadapt.runtime.importing import Plugin
from earthadapt.runtime.locations import CONTINENT_OUTLINES, COUNTRY_OUTLINES
from earthadapt.runtime.settings import PluginSettings, plugins_of
from earthadapt.sources.interface import download_recipe
from earthadapt.study.checks import resolve_stand_ins
from earthadapt.study.grid import Grid
from earthadapt.tiles.settings import CONTINENTS
from earthadapt.tiles.shift_settings import Selection, Shift, ShiftRecipe

WEIGHT_CHECK_RECIPE = 1
BUDGETED_VALIDATION = "the budget limits the validation tiles too"
WEIGHTS_REMEDY = "fetch the file yourself, check it, and give it to the encoder under `weights`"
Method = TypeVar("Method", bound=Callable[..., Any])


def _built_once(method: Method) -> Method:
    """Cache a method's results in its instance. `functools.cache` would keep every plan alive."""

    @wraps(method)
    def cached(self: "Recipes", *arguments: Hashable) -> Any:
        key = (method, *arguments)
        if key not in self._built:
            self._built[key] = method(self, *arguments)
        return self._built[key]

    return cast(Method, cached)


class Recipes:
    """Builds the artifacts of a grid. Each is built once, so that its key is hashed once."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._study = grid.study
        self._built: dict[Hashable, Any] = {}

    @_built_once
    def tiles(self, task: str) -> Artifact:
        """Return the task's tile store, whose recipe comes from its source."""
        return self._study.source_of(task).tiles()

    @_built_once
    def splits(self, task: str) -> Artifact:
        """Return the division of the task's tiles into training, validation and test sets."""
        settings = self._study.splits_of(task)
        inputs: Inputs = {"tiles": self.tiles(task)}
        if settings.prescribed:
            function = "earthadapt.tiles.split_jobs:copy_splits"
            return Artifact(stages.SPLITS, task, function, {}, inputs, reuse_from="splits/*")
        regions = settings.regions | ({"map_area": settings.map_area} if settings.map_area else {})
        continents = {name: region for name, region in regions.items() if isinstance(region, str)}
        inputs |= {name: _region_file(region) for name, region in regions.items()}
        shifts = self._study.shifts_of(task).items()
        held_out = {name: shift for name, shift in shifts if shift.selects and not shift.test_on}
        selections = {name: _selection(shift) for name, shift in held_out.items()}
        inputs |= _region_inputs(held_out)
        plots = self._study.source_of(task).points_file
        if plots and plots.has_groups:
            inputs["points"] = self.points(task)
        has_placed_groups = plots and plots.group and plots.positions and not plots.regions
        return Artifact(
            stages.SPLITS,
            task,
            "earthadapt.tiles.split_jobs:make_splits",
            settings={"settings": settings, "continents": continents, "selections": selections},
            inputs=inputs,
            corrections=("small groups lie inside blocks",) if has_placed_groups else (),
            options={"own_plots": bool(plots)},  # unkeyed, since the key of the tiles covers it
            reuse_from="splits/*",
        )

    @_built_once
    def fold_splits(self, task: str, fold: int) -> Artifact:
        """Return the splits of one fold of cross-validation, or of one region in turn."""
        splits, inputs = self._study.splits_of(task), self._data_inputs(task)
        function = "earthadapt.tiles.split_jobs:make_fold"
        settings: dict[str, Any] = {"settings": splits, "fold": fold}
        if splits.in_turn:
            name, region = sorted(splits.in_turn.items())[fold]
            function = "earthadapt.tiles.split_jobs:make_region_fold"
            named = region if isinstance(region, str) else None
            settings = {"name": name, "region": named, "seed": splits.seed}
            inputs["region"] = _region_file(region)
        return Artifact(
            stages.SPLITS,
            task,
            function,
            settings,
            inputs,
            fold=fold,
            is_inline=True,
            reuse_from="splits/*",
        )

    @_built_once
    def checkpoint(self, run: Run, fold: int | None) -> Artifact:
        """Return the trained model of a run, which the `train` function of its method makes."""
        encoder, method = self._study.encoders[run.encoder], self._study.settings_of(run.method)
        kind = self._study.kind_of(run.method)
        assert kind.train and isinstance(method, TrainedSettings)
        if method.sweep:
            return self._best_checkpoint(run, fold)
        training = self._study.training_of(run.task, run.encoder, method)
        settings = {"encoder": encoder, "training": training} | method.training_options
        inputs = self._data_inputs(run.task, fold) | self.weights(run.encoder)
        if self._study.splits_of(run.task).folds:  # no tile is left to validate the refit on
            inputs |= self._fold_records(run, fold)
        corrections = encoder.corrections_in_bfloat16 if training.precision == "bfloat16" else ()
        whole_validation = self._study.has_whole_validation(run.task)
        if run.budget < FULL_BUDGET and not whole_validation:
            corrections += (BUDGETED_VALIDATION,)
        million_parameters = encoder.millions_of_parameters() if kind.stores_encoder else 0.1
        return Artifact(
            stages.CHECKPOINT,
            run.slot,
            kind.train,
            settings=settings | {"budget": run.budget, "seed": run.seed},
            inputs=inputs,
            also_uses=self._encoder_builder(run),
            plugins=self._plugins(run),
            corrections=corrections,
            options={"whole_validation": whole_validation},  # the key of the splits covers it
            # A shift that cannot be made stops the study before training, and changes no model.
            unkeyed_inputs=self._shifts_input(run.task),
            workers=self._study.machine.workers,
            logger=self._study.machine.logger,
            expected_bytes=round(4e6 * million_parameters) if million_parameters else None,
            fold=fold,
            reuse_from=_reuse_glob("checkpoints", run),
        )

    def _best_checkpoint(self, run: Run, fold: int | None) -> Artifact:
        candidates = {
            f"checkpoint {name}": self.checkpoint(run._replace(method=name), fold)
            for name in self._study.candidates[run.method]
        }
        return Artifact(
            stages.CHECKPOINT,
            run.slot,
            "earthadapt.evaluation.sweeps:copy_best_checkpoint",
            settings={},
            inputs=candidates | self.validations(run, fold),
            expected_bytes=next(iter(candidates.values())).expected_bytes,
            fold=fold,
        )

    def validations(self, run: Run, fold: int | None) -> dict[str, Artifact]:
        """Return the records that choose among a run's candidates: those of all its seeds.

        The refit after cross-validation has no validation tiles, and takes those of the folds.
        """
        is_refit = fold is None and self._study.splits_of(run.task).folds
        folds = self.folds(run.task) if is_refit else [fold]
        names, seeds = self._study.candidates[run.method], self._grid.seeds_of(run.method)
        # A method that others start from is also trained with their seeds, which do not choose.
        seeds = seeds or [run.seed]
        candidates = [run._replace(method=name, seed=seed) for name, seed in product(names, seeds)]
        return {
            f"{VALIDATION_ROLE} {candidate.slot} {number}": self.validation(candidate, number)
            for candidate, number in product(candidates, folds)
        }

    @_built_once
    def validation(self, run: Run, fold: int | None) -> Artifact:
        """Return the results of a sweep's candidate on the validation tiles."""
        predictor = self._study.kind_of(run.method).predictor
        settings = {"predictor": predictor, "method": self._study.settings_of(run.method)}
        trained_run = self._grid.starting_point(run)
        inputs = self._data_inputs(run.task, fold)
        if fold is not None:
            inputs["whole splits"] = self.splits(run.task)
        return Artifact(
            stages.RECORD,
            run.slot,
            "earthadapt.evaluation.evaluate:make_validation_record",
            settings=settings | {"budget": run.budget, "seed": run.seed},
            inputs=inputs | (self._model_inputs(trained_run, fold) if trained_run else {}),
            also_uses=(predictor, *(self._encoder_builder(run) if trained_run else ())),
            plugins=self._plugins(run),
            fold=fold,
            reuse_from=_reuse_glob("records", run),
        )

    @_built_once
    def record(self, run: Run, fold: int | None) -> Artifact:
        """Return a run's results on every test tile, which its method's `predictor` gives."""
        method = self._study.methods[run.method]
        predictor = self._study.kind_of(run.method).predictor
        trained_run = self._grid.starting_point(run)  # None for a baseline
        settings: dict[str, Any] = {"predictor": predictor, "method": method}
        inputs = self._data_inputs(run.task, fold) | self._shifts_input(run.task)
        # A baseline learns from all tiles outside its fold, which only the task's splits list. And
        # without positions, only the groups in those splits tell the regions of the training tiles.
        has_positions = self._study.source_of(run.task).has_positions()
        uses_regions = isinstance(method, AssimilationSettings | PluginSettings)
        if fold is None:
            inputs |= self._other_stores(run.task)
        elif not trained_run or (uses_regions and not has_positions):
            inputs["whole splits"] = self.splits(run.task)
        if trained_run:
            inputs |= self._model_inputs(trained_run, fold)
            if self._study.kind_of(trained_run.method).trains_decoder:
                settings |= self._report_extras(run)
        if candidates := self._study.candidates[run.method]:
            settings["candidates"] = {name: swept.settings for name, swept in candidates.items()}
            inputs |= self.validations(run, fold)
        corrections = []
        if not trained_run and not self._study.splits_of(run.task).folds:
            corrections.append("baselines learn from the validation tiles too")
        if isinstance(method, AdaptationSettings) and run.budget < FULL_BUDGET:
            corrections.append(BUDGETED_VALIDATION)
        return Artifact(
            stages.RECORD,
            run.slot,
            "earthadapt.evaluation.evaluate:make_record",
            settings=settings | {"budget": run.budget, "seed": run.seed},
            inputs=inputs | self._fold_records(run, fold),
            also_uses=(predictor, *(self._encoder_builder(run) if trained_run else ())),
            plugins=self._plugins(run),
            corrections=tuple(corrections),
            fold=fold,
            is_inline=fold is not None and not trained_run,
            reuse_from=_reuse_glob("records", run),
        )

    @_built_once
    def few_shot(self, run: Run) -> Artifact:
        """Return a run's scores in each held-out region, when it is corrected by a few labels."""
        study, trained_run = self._study, self._grid.starting_point(run)
        assert study.local_labels
        folds, predictor = study.held_out_folds(run.task), study.kind_of(run.method).predictor
        inputs = self._data_inputs(run.task) | {"record": self.record(run, None)}
        if study.source_of(run.task).points_file:
            inputs["points"] = self.points(run.task)
        for fold in folds:
            own = {"splits": self._data_inputs(run.task, fold)["splits"]}
            own |= self._model_inputs(trained_run, fold) if trained_run else {}
            inputs |= {f"{fold} {role}": source for role, source in own.items()}
        methods = {name: swept.settings for name, swept in study.candidates[run.method].items()}
        embedding = "earthadapt.methods.networks:predictor"
        return Artifact(
            stages.FEW_SHOT,
            run.slot,
            "earthadapt.evaluation.few_shot:make_few_shot",
            settings={
                "predictor": embedding if trained_run else predictor,
                "methods": methods | {"": study.methods[run.method]},
                "budget": run.budget,
                "seed": run.seed,
                "counts": study.local_labels.counts,
                "draws": study.local_labels.draws,
                "folds": folds,
            },
            inputs=inputs,
            also_uses=(embedding, *self._encoder_builder(run)) if trained_run else (predictor,),
            plugins=plugins_of(study.encoders.get(run.encoder)),
            reuse_from=_reuse_glob("few_shot", run),
        )

    @_built_once
    def weights(self, encoder: str) -> Inputs:
        """Return an encoder's pretrained weights by role, as downloads or as the user's files."""
        files = self._study.encoders[encoder].weight_files()
        return {role: _weights_file(file) for role, file in files.items()}

    def weight_check(self, encoder: str, task: str) -> Artifact:
        """Return the job that loads an encoder's weights once, to fail before a long download."""
        source = self._study.source_of(task)
        return Artifact(
            stages.LOADED,
            encoder,
            "earthadapt.models.model:load_weights",
            settings={"encoder": self._study.encoders[encoder]},
            inputs=self.weights(encoder),
            recipe_number=WEIGHT_CHECK_RECIPE,
            options={"tile_size": source.tile_size, "modalities": source.expected_modalities()},
        )

    @_built_once
    def shifts(self, task: str) -> Artifact | None:
        """Return the task's test sets that alter tiles or use another store, if it has any."""
        of_task = self._study.shifts_of(task)
        shifts = {name: shift for name, shift in of_task.items() if shift.alters}
        if not shifts:
            return None
        recipes = {name: self._shift_recipe(task, name, shift) for name, shift in shifts.items()}
        inputs = self._data_inputs(task) | self._other_stores(task) | _region_inputs(shifts)
        function = "earthadapt.tiles.shifts:make_shifted"
        return Artifact(stages.SHIFTS, task, function, {"recipes": recipes}, inputs)

    @_built_once
    def summary(self, task: str) -> Artifact:
        """Return the statistics of the task's tiles, for the report."""
        folds = {f"fold {fold}": self.fold_splits(task, fold) for fold in self.folds(task)}
        return Artifact(
            stages.SUMMARY,
            task,
            "earthadapt.tiles.summary:make_summary",
            settings={"group_by": self._study.report.group_by},
            inputs=self._data_inputs(task) | folds,
            corrections=("each fold's training tiles are counted",) if folds else (),
        )

    @_built_once
    def examples(self, run: Run) -> Artifact:
        """Return a few tiles with a run's reconstructions of them, for the report."""
        kind = self._study.source_of(run.task).task_kind
        has_maps = kind.per_pixel and self._study.examples.draws_label
        return Artifact(
            stages.EXAMPLES,
            run.slot,
            "earthadapt.evaluation.reconstruct:make_examples",
            settings={"settings": self._study.examples},
            inputs=self._data_inputs(run.task) | self._model_inputs(run),
            also_uses=self._encoder_builder(run),
            plugins=self._plugins(run),
            corrections=("maps of the label are stored",) if has_maps else (),
            reuse_from=_reuse_glob("examples", run),
        )

    def points(self, task: str) -> Artifact:
        """Return the labelled points that the task's tiles lie around."""
        upstream = with_upstream([self.tiles(task)])
        return next(artifact for artifact in upstream if artifact.stage is stages.POINTS)

    def ledger(self, task: str) -> Artifact | None:
        """Return the table of which points were kept or dropped, if the task has points."""
        return self._study.source_of(task).ledger(self.tiles(task))

    def folds(self, task: str) -> range:
        return range(self._study.splits_of(task).fold_count)

    def _data_inputs(self, task: str, fold: int | None = None) -> Inputs:
        splits = self.splits(task) if fold is None else self.fold_splits(task, fold)
        return {"tiles": self.tiles(task), "splits": splits}

    def _model_inputs(self, run: Run, fold: int | None = None) -> Inputs:
        """Return the checkpoint, and the pretrained weights if it does not hold the encoder."""
        holds_encoder = self._study.kind_of(run.method).stores_encoder
        weights = {} if holds_encoder else self.weights(run.encoder)
        return {"checkpoint": self.checkpoint(run, fold), **weights}

    def _fold_records(self, run: Run, fold: int | None) -> Inputs:
        """Return the folds' records for the refit, which takes its epoch and steps from them."""
        folds = self.folds(run.task) if fold is None else ()
        record = self.record if run.method in self._study.methods else self.validation
        return {f"fold {number}": record(run, number) for number in folds}

    def _shifts_input(self, task: str) -> dict[str, Artifact]:
        return {"shifts": shifts} if (shifts := self.shifts(task)) else {}

    def _other_stores(self, task: str) -> Inputs:
        tested = {name: shift.test_on for name, shift in self._study.shifts_of(task).items()}
        return {f"tiles {name}": self.tiles(other) for name, other in tested.items() if other}

    def _shift_recipe(self, task: str, name: str, shift: Shift) -> ShiftRecipe:
        # A selection of the task's own tiles is a split that has the shift's name.
        own_split = name if shift.selects else self._study.in_distribution_split(task)
        split = shift.split if shift.test_on else own_split
        bands = resolve_stand_ins(self._study, task, shift)
        selection = _selection(shift)
        return ShiftRecipe(split, selection, bands, shift.coarsen, shift.rescale, shift.classes)

    def _report_extras(self, run: Run) -> dict[str, bool]:
        """Return the extra summaries that the report needs. Only those that are on are keyed."""
        report, kind = self._study.report, self._study.source_of(run.task).task_kind
        is_drawn = not report.residual_seeds or run.seed in report.residual_seeds
        extras = {"authors_scores": True} if report.authors_reconstruction else {}
        if report.residual_boxes and kind.is_regression and kind.per_pixel and is_drawn:
            extras["count_residuals"] = True
        return extras

    def _encoder_builder(self, run: Run) -> tuple[str]:
        return (encoder_kind(self._study.encoders[run.encoder].kind).build,)

    def _plugins(self, run: Run) -> tuple[Plugin, ...]:
        encoder = self._study.encoders.get(run.encoder)
        return plugins_of(encoder, self._study.settings_of(run.method))


def _reuse_glob(folder: str, run: Run) -> str:
    """Return where to look for a finished run whose task, encoder or method had another name."""
    return f"{folder}/{run._replace(task='*', encoder='*', method='*').slot}"


def _selection(shift: Shift) -> Selection:
    return Selection(shift.region if isinstance(shift.region, str) else None, shift.dates)


def _region_file(region: str | Path) -> Path:
    if isinstance(region, Path):
        return region
    return CONTINENT_OUTLINES if region in CONTINENTS else COUNTRY_OUTLINES


def _region_inputs(shifts: dict[str, Shift]) -> Inputs:
    return {f"region {name}": _region_file(s.region) for name, s in shifts.items() if s.region}


def _weights_file(weights: PublishedWeights | Path) -> Artifact | Path:
    """Return the user's own file, or else the download from a URL or from Hugging Face."""
    if isinstance(weights, Path):
        return weights
    file = Path(weights.file or weights.origin)
    name, function = file.stem, "fetch_url"
    request: dict[str, Any] = {"url": weights.origin}
    if weights.on_hub:
        name, function = weights.origin.rpartition("/")[2], "fetch_weights"
        request = {"repository": weights.origin, "file": weights.file, "revision": weights.revision}
    return download_recipe(
        name,
        file.suffix,
        function,
        request,
        options={"sha256": weights.sha256, "remedy": WEIGHTS_REMEDY} if weights.sha256 else {},
        expected_bytes=weights.megabytes and weights.megabytes * 1_000_000,
        licence=weights.licence and f"{weights.origin}: {weights.licence}",
    )
