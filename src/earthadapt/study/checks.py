"""Whether a study's encoders, methods and budgets suit a task's tiles.

Whether a shift suits a task, and which band stands in for which.
"""

from collections.abc import Iterable, Mapping, Sequence

from earthadapt.methods.settings import TttSettings
from earthadapt.models.encoders.settings import Need
from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.runtime.settings import fields_below
from earthadapt.sources.interface import DescribedModality
from earthadapt.study.schema import Study
from earthadapt.tiles.settings import COORDINATES
from earthadapt.tiles.shift_settings import NOTHING, Shift, StandIns
from earthadapt.tiles.task_kinds import TASK_KINDS


def check_task(study: Study, task: str, encoders: Sequence[str], methods: Iterable[str]) -> None:
    source = study.source_of(task)
    layers, every_modality = source.modalities, source.modality_names()
    for name in encoders:
        encoder = study.encoders[name]
        for need in encoder.needs():
            _check_need(f"encoders.{name}", need, layers, every_modality)
        if source.tile_size % encoder.patch_size:
            raise FieldError(
                f"encoders.{name}",
                f"takes multiples of {encoder.patch_size} px, and the tiles of {task} have "
                f"{source.tile_size}. Change tile_size.",
            )
    tested = study.with_their_test_sets([task])
    unplaced = [name for name in tested if not study.source_of(name).has_positions()]
    for name in methods:
        method = study.methods[name]
        if method.batches_by_place and unplaced and encoders:
            raise FieldError(
                f"methods.{name}",
                f"it batches tiles by place, and those of {unplaced[0]} have none. Use ttt.",
            )
        without = set(method.without if isinstance(method, TttSettings) else ())
        if unknown := sorted(without - set(every_modality)):
            modality = unknown[0]
            message = unknown_name("modality", modality, every_modality)
            raise FieldError(f"methods.{name}.without", message)
        if without == set(every_modality):
            raise FieldError(f"methods.{name}.without", "leaves no modality to adapt to.")
    maps = [name for name, layer in layers.items() if layer.per_pixel]
    if unknown := sorted(set(study.examples.modalities) - set(maps)):
        raise FieldError(
            "examples.modalities", unknown_name("per-pixel modality", unknown[0], maps)
        )
    for name, bands in study.examples.bands.items():
        _check_need("examples", Need("bands", name, "continuous per-pixel", bands), layers, [])
    of_classes = [name for name, layer in layers.items() if layer.is_class_map]
    if (group_by := study.report.group_by) and group_by not in of_classes:
        message = unknown_name("categorical modality", group_by, of_classes)
        raise FieldError("report.group_by", message)
    source.check_selected([name for name in study.tasks if name != task])
    _check_splits(study, task)


def _check_need(
    owner: str, need: Need, layers: Mapping[str, DescribedModality], every_modality: list[str]
) -> None:
    fitting = [name for name, layer in layers.items() if _form(layer).endswith(need.form)]
    unbound = {"any": every_modality, "": [*every_modality, *COORDINATES]}
    allowed = unbound.get(need.form, fitting)
    if need.modality not in allowed:
        what = "modality" if need.form in unbound else f"{need.form} modality"
        message = unknown_name(what, need.modality, allowed)
        raise FieldError(f"{owner}.{need.field}", message)
    for band in need.bands:
        bands = layers[need.modality].bands or (need.modality,)
        if band not in bands:
            field = need.bands_field or need.field
            raise FieldError(f"{owner}.{field}", unknown_name("band", band, bands))


def _form(layer: DescribedModality) -> str:
    values = "categorical" if layer.is_class_map else "continuous"
    return f"{values} per-{'pixel' if layer.per_pixel else 'tile'}"


def _check_splits(study: Study, task: str) -> None:
    source, prescribed = study.source_of(task), study.splits_of(task).prescribed
    if not study.can_train_on(task):
        message = "it has no training tiles. Name it in a shift's `test_on`."
        raise FieldError(f"tasks.{task}", message)
    splits = study.splits_of(task)
    plots = source.own_file
    if splits.map_area and (not splits.folds or (plots and plots.has_groups)):
        message = f"it lays out folds, so {task} needs splits.folds and no points.group or regions."
        raise FieldError("splits.map_area", message)
    if plots and plots.regions and not splits.folds:
        message = "each region is one fold. Set splits.folds to their number."
        raise FieldError(f"tasks.{task}.points.regions", message)
    if plots and not plots.positions and source.has_positions():
        message = "only a source of kind table does without them."
        raise FieldError(f"tasks.{task}.points.positions", message)
    if plots and not plots.positions and splits.regions:
        message = f"the rows of {task} have no positions. Name a column under points.regions."
        raise FieldError(f"splits.{next(iter(splits.regions))}", message)
    if prescribed and not source.own_splits():
        raise FieldError("splits.prescribed", f"the source of {task} has no splits of its own.")
    if prescribed and source.own_budgets and set(study.budgets) - set(source.own_budgets):
        raise FieldError(
            "budgets",
            f"the released splits have {list(source.own_budgets)}. Or set "
            "splits.prescribed: false.",
        )


Layers = Mapping[str, DescribedModality]


def check_shifts(study: Study, task: str, encoders: Iterable[str]) -> None:
    read = {need.modality for name in encoders for need in study.encoders[name].needs()}
    for name, shift in study.shifts_of(task).items():
        with fields_below(f"shifts.{name}"):
            _check_metric(study, task, shift)
            _check_selection(study, task, shift)
            _check_coarsening(study, task, shift)
            if shift.test_on:
                _check_other_task(study, task, shift.test_on, shift)
            _check_bands(study, task, shift, read)


def stand_ins(study: Study, task: str, shift: Shift) -> StandIns:
    ours, theirs = (_measured(study, each) for each in (task, shift.test_on or task))
    found: StandIns = {}
    for modality, pairs in shift.bands.items():
        if modality not in ours:
            raise FieldError("bands", unknown_name("continuous modality", modality, ours))
        bands, per_pixel = _bands(ours, modality), ours[modality].per_pixel
        alike = {name: each for name, each in theirs.items() if each.per_pixel == per_pixel}
        if unknown := sorted(pairs.keys() - set(bands)):
            band = unknown[0]
            raise FieldError(f"bands.{modality}", unknown_name("band", band, bands))
        found[modality] = {band: _find(text, modality, alike) for band, text in pairs.items()}
    return found


def _find(text: str, modality: str, theirs: Layers) -> tuple[str, str] | None:
    """Find `band` or `modality.band`. A bare name is looked for in the same modality first."""
    every = [(name, band) for name in theirs for band in _bands(theirs, name)]
    found = [pair for pair in every if text in (pair[1], ".".join(pair))]
    found = [pair for pair in found if pair[0] == modality] or found
    if len(found) == 1 or (text == NOTHING and not found):
        return found[0] if found else None
    names = [".".join(pair) for pair in found or every]
    several = f"{text!r} may be {' or '.join(names)}. Write it in full."
    raise FieldError(f"bands.{modality}", several if found else unknown_name("band", text, names))


def _check_bands(study: Study, task: str, shift: Shift, read: set[str]) -> None:
    other = shift.test_on or task
    ours, theirs, named = (
        _measured(study, task),
        _measured(study, other),
        stand_ins(study, task, shift),
    )
    served = set()
    for modality, layer in ours.items():
        shared = modality in theirs and theirs[modality].per_pixel == layer.per_pixel
        if not (shared or modality in read or modality in named):
            continue
        pairs: dict[str, tuple[str, str] | None] = {
            band: (modality, band) for band in (_bands(theirs, modality) if shared else ())
        }
        pairs |= named.get(modality, {})
        if unmatched := [band for band in _bands(ours, modality) if band not in pairs]:
            offered = "; ".join(f"{name}: {', '.join(_bands(theirs, name))}" for name in theirs)
            raise FieldError(
                "bands",
                f"{', '.join(unmatched)} of {modality} in {task} cannot be matched in {other}, "
                f"which has {offered or 'no bands'}. Name a stand-in for each, or {NOTHING}, as in "
                f"bands: {{{modality}: {{{unmatched[0]}: {NOTHING}}}}}.",
            )
        for origin, band in filter(None, map(pairs.get, _bands(ours, modality))):
            served.add(modality)
            units = layer.units, theirs[origin].units
            if len(set(units)) > 1 and (all(units) or origin != modality) and not shift.rescale:
                raise FieldError(
                    "bands",
                    f"{origin}.{band} ({units[1] or 'no units'}) cannot be matched with {modality} "
                    f"({units[0] or 'no units'}) as it is. Set rescale: true.",
                )
    if unserved := sorted((read & ours.keys()) - served):
        modality = unserved[0]
        raise FieldError("bands", f"no band of {modality} is left, and an encoder reads it.")
    layers = study.source_of(task).modalities.keys() & study.source_of(other).modalities.keys()
    if not (served or layers - ours.keys()):
        raise FieldError("bands", f"no band of {task} is matched in {other}. Name stand-ins.")


def _check_other_task(study: Study, task: str, other: str, shift: Shift) -> None:
    kinds = [study.tasks[each].kind for each in (task, other)]
    if kinds[0] != kinds[1]:
        raise FieldError("test_on", f"{task} is {kinds[0]}, and {other} is {kinds[1]}.")
    if shift.classes is not None and TASK_KINDS[kinds[0]].is_regression:
        raise FieldError("classes", f"{task} is a regression, and has none. Remove this setting.")
    sizes = [study.source_of(each).tile_size for each in (task, other)]
    if sizes[0] != sizes[1]:
        raise FieldError(
            "test_on",
            f"the tiles of {task} have {sizes[0]} px, and those of {other} {sizes[1]}. Give both "
            "sources one tile_size.",
        )
    splits = study.source_of(other).own_splits()
    if shift.split and not splits:
        raise FieldError("split", f"{other} prescribes none. Select by region or dates instead.")
    if shift.split and shift.split not in splits:
        raise FieldError("split", unknown_name("split", shift.split, splits))


def _check_selection(study: Study, task: str, shift: Shift) -> None:
    chosen = shift.test_on or task
    if shift.selects and not shift.test_on and study.splits_of(task).prescribed:
        raise FieldError(
            "region" if shift.region else "dates",
            f"the splits of {task} are prescribed, so no tile can be held out of them. Set "
            "splits.prescribed: false, or use `test_on`.",
        )
    if shift.dates and not study.source_of(chosen).has_dates():
        raise FieldError(
            "dates", f"the tiles of {chosen} have none. With `points`, name a column under `date`."
        )


def _check_coarsening(study: Study, task: str, shift: Shift) -> None:
    maps = [name for name, layer in _measured(study, task).items() if layer.per_pixel]
    size = study.source_of(task).tile_size
    for modality, factor in shift.coarsen.items():
        if modality not in maps:
            raise FieldError(
                "coarsen", unknown_name("continuous per-pixel modality", modality, maps)
            )
        if size % factor:
            raise FieldError(f"coarsen.{modality}", f"give a divisor of the tiles' {size} px.")


def _check_metric(study: Study, task: str, shift: Shift) -> None:
    known = study.source_of(task).task_kind.metrics
    if shift.metric and shift.metric not in known:
        raise FieldError("metric", unknown_name(f"metric of {task}", shift.metric, known))


def _measured(study: Study, task: str) -> Layers:
    layers: Layers = study.source_of(task).modalities
    return {name: layer for name, layer in layers.items() if not layer.is_class_map}


def _bands(layers: Layers, modality: str) -> tuple[str, ...]:
    return layers[modality].bands or (modality,)
