"""Whether a study's encoders, methods and budgets suit a task's tiles."""

from collections.abc import Iterable, Mapping, Sequence

from earthadapt.methods.settings import TttSettings, TunedTttSettings
from earthadapt.models.encoders.settings import Need
from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.sources.interface import DescribedModality
from earthadapt.study.schema import Study
from earthadapt.tiles.settings import COORDINATES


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
        if isinstance(method, TunedTttSettings) and not study.splits.tune_on:
            raise FieldError(
                f"methods.{name}",
                "it makes its choices in a region that no model trains on. Name one, as in "
                "splits: {tune_on: Oceania}.",
            )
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
