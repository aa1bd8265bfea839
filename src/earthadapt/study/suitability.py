"""Whether a study's encoders, methods and budgets suit a task's tiles."""

from collections.abc import Iterable, Mapping, Sequence

from earthadapt.runtime.errors import unknown_name
from earthadapt.study.base import FieldError
from earthadapt.study.data_settings import COORDINATES, LOCATION, ModalityLayer
from earthadapt.study.datasets import DatasetTask
from earthadapt.study.earth_engine import FIRST_GEDI_YEAR
from earthadapt.study.encoder_settings import Need, Published
from earthadapt.study.points import GediPoints, IucnPoints
from earthadapt.study.release import BUDGETS, ReleasedModality, ReleaseSource, local_files
from earthadapt.study.run_settings import TttSettings, TunedTttSettings
from earthadapt.study.schema import Study

Layers = Mapping[str, ModalityLayer | ReleasedModality]


def check_task(study: Study, task: str, encoders: Sequence[str], methods: Iterable[str]) -> None:
    source = study.source_of(task)
    layers: Layers = source.modalities
    every_modality = [*layers, *([LOCATION] if getattr(source, "location", False) else [])]
    for name in encoders:
        encoder = study.encoders[name]
        for need in encoder.needs():
            _check_need(f"encoders.{name}", need, layers, every_modality)
        for file in encoder.weight_files().values():
            if isinstance(file, Published) and file.on_hub and not file.revision:
                raise FieldError(
                    f"encoders.{name}.revision",
                    f"none is pinned for {file.origin}. Give a commit, or `weights`.",
                )
        if source.tile_size % encoder.patch_size:
            raise FieldError(
                f"encoders.{name}",
                f"takes multiples of {encoder.patch_size} px, and the tiles of {task} have "
                f"{source.tile_size}. Change tile_size.",
            )
    tested = [task, *filter(None, (shift.test_on for shift in study.shifts_of(task).values()))]
    sets = {name: getattr(study.source_of(name), "data_set", None) for name in tested}
    unplaced = [name for name, each in sets.items() if each and not each.has_positions]
    for name in methods:
        method = study.methods[name]
        if isinstance(method, TunedTttSettings) and not study.splits.tune_on:
            raise FieldError(
                f"methods.{name}",
                "it makes its choices in a region that no model trains on. Name one, as in "
                "splits: {tune_on: Oceania}.",
            )
        by_place = method.kind == "ttt_geo" or getattr(method, "batching", "random") != "random"
        if by_place and unplaced and encoders:
            raise FieldError(
                f"methods.{name}",
                f"it batches tiles by place, and those of {unplaced[0]} have none. Use ttt.",
            )
        without = set(method.without if isinstance(method, TttSettings) else ())
        for modality in sorted(without - set(every_modality)):
            message = unknown_name("modality", modality, every_modality)
            raise FieldError(f"methods.{name}.without", message)
        if without == set(every_modality):
            raise FieldError(f"methods.{name}.without", "leaves no modality to adapt to.")
    maps = [name for name, layer in layers.items() if layer.per_pixel]
    for name in set(study.examples.modalities) - set(maps):
        raise FieldError("examples.modalities", unknown_name("per-pixel modality", name, maps))
    for name, bands in study.examples.bands.items():
        _check_need("examples", Need("bands", name, "continuous per-pixel", bands), layers, [])
    of_classes = [name for name, layer in layers.items() if layer.is_class_map]
    if (group_by := study.report.group_by) and group_by not in of_classes:
        message = unknown_name("categorical modality", group_by, of_classes)
        raise FieldError("report.group_by", message)
    _check_release(study, task)
    _check_points(study, task)


def _check_points(study: Study, task: str) -> None:
    points, source = getattr(study.tasks[task], "points", None), study.source_of(task)
    if isinstance(points, IucnPoints) and not points.file.is_file():
        others = ", ".join(name for name in study.tasks if name != task)
        raise FieldError(
            f"tasks.{task}.points.file",
            f"there is no file {points.file}. IUCN's terms ask you to fetch the range maps "
            "yourself: sign in at https://www.iucnredlist.org/resources/spatial-data-download, "
            f"download the polygons of Terrestrial Mammals, and unzip them into "
            f"{points.file.parent}/, or name the .shp file here."
            + f' To run without this task, add --config "tasks=[{others}]".'
            * bool(others),
        )
    if isinstance(points, GediPoints) and getattr(source, "year", 0) < FIRST_GEDI_YEAR:
        field = f"sources.{study.tasks[task].source}.year"
        raise FieldError(field, f"GEDI's shots begin in {FIRST_GEDI_YEAR}. Give a later year.")


def _check_need(owner: str, need: Need, layers: Layers, every_modality: list[str]) -> None:
    fitting = [name for name, layer in layers.items() if _form(layer) == need.form]
    allowed = fitting if need.form else [*every_modality, *COORDINATES]
    if need.modality not in allowed:
        message = unknown_name(f"{need.form} modality".strip(), need.modality, allowed)
        raise FieldError(f"{owner}.{need.field}", message)
    for band in need.bands:
        bands = layers[need.modality].bands or (need.modality,)
        if band not in bands:
            field = need.bands_field or need.field
            raise FieldError(f"{owner}.{field}", unknown_name("band", band, bands))


def _form(layer: ModalityLayer | ReleasedModality) -> str:
    values = "categorical" if layer.is_class_map else "continuous"
    return f"{values} per-{'pixel' if layer.per_pixel else 'tile'}"


def _check_release(study: Study, task: str) -> None:
    source, settings = study.source_of(task), study.tasks[task]
    if isinstance(source, ReleaseSource) and source.folder:
        try:
            local_files(source.folder, getattr(settings, "id", task))
        except ValueError as error:
            raise FieldError(f"sources.{settings.source}.folder", str(error)) from error
    if isinstance(settings, DatasetTask):
        if "train" not in settings.stored_splits:
            raise FieldError(
                f"tasks.{task}", "it has no training tiles. Name it in a shift's `test_on`."
            )
        return
    if not study.splits.prescribed:
        return
    if not isinstance(source, ReleaseSource):
        raise FieldError("splits.prescribed", f"the source of {task} has no splits of its own.")
    if set(study.budgets) - set(BUDGETS):
        raise FieldError(
            "budgets", f"the released splits have {list(BUDGETS)}. Or set splits.prescribed: false."
        )
