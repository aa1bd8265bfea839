"""Checks that a study's encoders, methods, splits and shifts suit each task.

`Grid` runs them on what the sources describe, before any tile is read. Each raises a `FieldError`
that names the setting to change.
"""

from collections.abc import Iterable, Mapping, Sequence

from earthadapt.methods.settings import TttSettings
from earthadapt.models.encoders.settings import RequiredInput
from earthadapt.runtime.errors import FieldError, require_known, unknown_name_message
from earthadapt.runtime.settings import prefix_field_errors
from earthadapt.sources.interface import DescribedModality
from earthadapt.study.schema import Study
from earthadapt.tiles.settings import COORDINATES
from earthadapt.tiles.shift_settings import NONE, Shift, StandIns
from earthadapt.tiles.task_kinds import TASK_KINDS

Layers = Mapping[str, DescribedModality]


def check_task(study: Study, task: str, encoders: Sequence[str], methods: Iterable[str]) -> None:
    """Check the encoders, methods, report options and splits against one task's tiles."""
    source = study.source_of(task)
    layers, modalities = source.modalities, source.modality_names()
    for name in encoders:
        encoder = study.encoders[name]
        for need in encoder.needs():
            _check_need(f"encoders.{name}", need, layers, modalities)
        if source.tile_size % encoder.patch_size:
            raise FieldError(
                f"encoders.{name}",
                f"takes multiples of {encoder.patch_size} px, and the tiles of {task} have "
                f"{source.tile_size}. Change tile_size.",
            )
    for name in methods:
        for method in map(study.settings_of, (name, *study.candidates[name])):
            without = set(method.without if isinstance(method, TttSettings) else ())
            require_known(f"methods.{name}.without", "modality", sorted(without), modalities)
            if without == set(modalities):
                raise FieldError(f"methods.{name}.without", "leaves no modality to adapt to.")
    maps = [name for name, layer in layers.items() if layer.per_pixel]
    shown = sorted(set(study.examples.modalities) - {"label"})
    require_known("examples.modalities", "per-pixel modality", shown, maps)
    for name, bands in study.examples.bands.items():
        need = RequiredInput("bands", name, "continuous per-pixel", bands)
        _check_need("examples", need, layers, [])
    class_maps = [name for name, layer in layers.items() if layer.is_class_map]
    if group_by := study.report.group_by:
        require_known("report.group_by", "categorical modality", [group_by], class_maps)
    source.check_selected([name for name in study.tasks if name != task])
    _check_splits(study, task)


def _check_need(owner: str, need: RequiredInput, layers: Layers, modalities: list[str]) -> None:
    """Check that the task has the modality and bands that `owner` reads, in the form it needs."""
    of_that_form = [name for name, layer in layers.items() if _form(layer).endswith(need.form)]
    of_any_form = {"any": modalities, "": [*modalities, *COORDINATES]}
    allowed = of_any_form.get(need.form, of_that_form)
    what = "modality" if need.form in of_any_form else f"{need.form} modality"
    require_known(f"{owner}.{need.field}", what, [need.modality], allowed)
    if need.bands:
        field = f"{owner}.{need.bands_field or need.field}"
        require_known(field, "band", need.bands, _bands(layers, need.modality))


def _form(layer: DescribedModality) -> str:
    values = "categorical" if layer.is_class_map else "continuous"
    return f"{values} per-{'pixel' if layer.per_pixel else 'tile'}"


def _check_splits(study: Study, task: str) -> None:
    source, splits = study.source_of(task), study.splits_of(task)
    if not study.can_train_on(task):
        message = "it has no training tiles. Name it in a shift's `test_on`."
        raise FieldError(f"tasks.{task}", message)
    plots = source.points_file
    if splits.map_area and (not splits.folds or (plots and plots.has_groups)):
        message = f"it lays out folds, so {task} needs splits.folds and no points.group or regions."
        raise FieldError("splits.map_area", message)
    if plots and plots.regions and splits.in_turn:
        message = f"{task} already holds out its points.regions in turn. Give one region, or none."
        raise FieldError("splits.hold_out", message)
    if plots and plots.regions and not splits.folds:
        message = "each region is one fold. Set splits.folds to their number."
        raise FieldError(f"tasks.{task}.points.regions", message)
    if plots and not plots.positions and source.has_positions():
        message = "only a source of kind table or chips does without them."
        raise FieldError(f"tasks.{task}.points.positions", message)
    if plots and not plots.positions and splits.regions:
        message = f"the rows of {task} have no positions. Name a column under points.regions."
        raise FieldError(f"splits.{next(iter(splits.regions))}", message)
    if splits.prescribed and not source.predefined_split_names():
        raise FieldError("splits.prescribed", f"the source of {task} has no splits of its own.")
    budgets = list(source.predefined_budgets)
    if splits.prescribed and budgets and set(study.budgets) - set(budgets):
        message = f"the released splits have {budgets}. Or set splits.prescribed: false."
        raise FieldError("budgets", message)


def check_shifts(study: Study, task: str, encoders: Iterable[str]) -> None:
    """Check each shift that applies to the task."""
    metrics = study.source_of(task).task_kind.metrics
    needed = {need.modality for name in encoders for need in study.encoders[name].needs()}
    for name, shift in study.shifts_of(task).items():
        with prefix_field_errors(f"shifts.{name}"):
            if shift.metric:
                require_known("metric", f"metric of {task}", [shift.metric], metrics)
            _check_selection(study, task, shift)
            _check_coarsening(study, task, shift)
            if shift.test_on:
                _check_other_task(study, task, shift.test_on, shift)
            _check_bands(study, task, shift, needed)


def resolve_stand_ins(study: Study, task: str, shift: Shift) -> StandIns:
    """Return the shift's `bands`, with each stand-in as a modality and band of the tested task."""
    trained = _continuous_layers(study, task)
    tested = _continuous_layers(study, shift.test_on or task)
    stand_ins: StandIns = {}
    for modality, pairs in shift.bands.items():
        require_known("bands", "continuous modality", [modality], trained)
        bands, per_pixel = _bands(trained, modality), trained[modality].per_pixel
        require_known(f"bands.{modality}", "band", sorted(pairs), bands)
        alike = {name: layer for name, layer in tested.items() if layer.per_pixel == per_pixel}
        stand_ins[modality] = {band: _find_band(pairs[band], modality, alike) for band in pairs}
    return stand_ins


def _find_band(text: str, modality: str, layers: Layers) -> tuple[str, str] | None:
    """Find `band` or `modality.band`. A bare name is looked for in the same modality first."""
    candidates = [(name, band) for name in layers for band in _bands(layers, name)]
    matches = [(name, band) for name, band in candidates if text in (band, f"{name}.{band}")]
    matches = [(name, band) for name, band in matches if name == modality] or matches
    if len(matches) == 1 or (text == NONE and not matches):
        return matches[0] if matches else None
    names = [f"{name}.{band}" for name, band in matches or candidates]
    ambiguous = f"{text!r} may be {' or '.join(names)}. Write it in full."
    message = ambiguous if matches else unknown_name_message("band", text, names)
    raise FieldError(f"bands.{modality}", message)


def _check_bands(study: Study, task: str, shift: Shift, needed: set[str]) -> None:
    """Check that each trained band has a tested one in the same units, or is set to `none`.

    `needed` holds the modalities that the encoders read, which may not be left empty.
    """
    other = shift.test_on or task
    trained, tested = _continuous_layers(study, task), _continuous_layers(study, other)
    stand_ins = resolve_stand_ins(study, task, shift)
    matched = set()
    for modality, layer in trained.items():
        shared = modality in tested and tested[modality].per_pixel == layer.per_pixel
        if not (shared or modality in needed or modality in stand_ins):
            continue
        same_name = {band: (modality, band) for band in _bands(tested, modality)} if shared else {}
        pairs = {**same_name, **stand_ins.get(modality, {})}
        if unmatched := [band for band in _bands(trained, modality) if band not in pairs]:
            available = "; ".join(f"{name}: {', '.join(_bands(tested, name))}" for name in tested)
            raise FieldError(
                "bands",
                f"{', '.join(unmatched)} of {modality} in {task} cannot be matched in {other}, "
                f"which has {available or 'no bands'}. Name a stand-in for each, or {NONE}, as in "
                f"bands: {{{modality}: {{{unmatched[0]}: {NONE}}}}}.",
            )
        for origin, band in filter(None, map(pairs.get, _bands(trained, modality))):
            matched.add(modality)
            units = layer.units, tested[origin].units
            if len(set(units)) > 1 and (all(units) or origin != modality) and not shift.rescale:
                raise FieldError(
                    "bands",
                    f"{origin}.{band} ({units[1] or 'no units'}) cannot be matched with {modality} "
                    f"({units[0] or 'no units'}) as it is. Set rescale: true.",
                )
    if empty := sorted((needed & trained.keys()) - matched):
        raise FieldError("bands", f"no band of {empty[0]} is left, and an encoder reads it.")
    layers = study.source_of(task).modalities.keys() & study.source_of(other).modalities.keys()
    if not (matched or layers - trained.keys()):
        raise FieldError("bands", f"no band of {task} is matched in {other}. Name stand-ins.")


def _check_other_task(study: Study, task: str, other: str, shift: Shift) -> None:
    kind, other_kind = study.tasks[task].kind, study.tasks[other].kind
    if kind != other_kind:
        raise FieldError("test_on", f"{task} is {kind}, and {other} is {other_kind}.")
    if shift.classes is not None and TASK_KINDS[kind].is_regression:
        raise FieldError("classes", f"{task} is a regression, and has none. Remove this setting.")
    size, other_size = study.source_of(task).tile_size, study.source_of(other).tile_size
    if size != other_size:
        raise FieldError(
            "test_on",
            f"the tiles of {task} have {size} px, and those of {other} {other_size}. Give both "
            "sources one tile_size.",
        )
    splits = study.source_of(other).predefined_split_names()
    if shift.split and not splits:
        raise FieldError("split", f"{other} prescribes none. Select by region or dates instead.")
    if shift.split:
        require_known("split", "split", [shift.split], splits)


def _check_selection(study: Study, task: str, shift: Shift) -> None:
    tested = shift.test_on or task
    if shift.selects and not shift.test_on and study.splits_of(task).prescribed:
        raise FieldError(
            "region" if shift.region else "dates",
            f"the splits of {task} are prescribed, so no tile can be held out of them. Set "
            "splits.prescribed: false, or use `test_on`.",
        )
    if shift.dates and not study.source_of(tested).has_dates():
        message = f"the tiles of {tested} have none. With `points`, name a column under `date`."
        raise FieldError("dates", message)


def _check_coarsening(study: Study, task: str, shift: Shift) -> None:
    maps = [name for name, layer in _continuous_layers(study, task).items() if layer.per_pixel]
    size = study.source_of(task).tile_size
    for modality, factor in shift.coarsen.items():
        require_known("coarsen", "continuous per-pixel modality", [modality], maps)
        if size % factor:
            raise FieldError(f"coarsen.{modality}", f"give a divisor of the tiles' {size} px.")


def _continuous_layers(study: Study, task: str) -> Layers:
    layers: Layers = study.source_of(task).modalities
    return {name: layer for name, layer in layers.items() if not layer.is_class_map}


def _bands(layers: Layers, modality: str) -> tuple[str, ...]:
    return layers[modality].bands or (modality,)
