"""Checks that need to open files or build a model, made before any job starts."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

from earthadapt.cli.shift_preflight import check_shift_files
from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.plugins import ENCODER_ARGUMENTS, METHOD_ARGUMENTS
from earthadapt.study.code import code_digest
from earthadapt.study.data_settings import RasterSource, Task
from earthadapt.study.earthshift_encoders import ResizedSettings
from earthadapt.study.encoder_settings import TimmSettings
from earthadapt.study.grid import Run
from earthadapt.study.locations import SCRATCH
from earthadapt.study.plan import Plan, to_make
from earthadapt.study.points import TablePoints
from earthadapt.study.run_settings import PluginSettings
from earthadapt.study.schema import Source, Study


def check_unfinished_runs(plan: Plan) -> None:
    study = plan.grid.study
    unfinished = [run for run, record in plan.records.items() if not record.path.exists()]
    tasks = dict.fromkeys(run.task for run in unfinished)
    others = (shift.test_on for task in tasks for shift in study.shifts_of(task).values())
    for name in dict.fromkeys([*tasks, *filter(None, others)]):
        source, task = study.source_of(name), study.tasks[name]
        if isinstance(source, RasterSource):
            _check_local_rasters(source, task if isinstance(task, Task) else None)
    for points in (each for each in to_make(plan.ledgers) if each.folder.match("points/*")):
        if isinstance(settings := points.settings["settings"], TablePoints):
            from earthadapt.sources.labels.reader import read_points

            read_points(settings)
    for name in tasks:
        check_shift_files(plan.grid, name)
    for name, region in study.splits.regions.items():
        if unfinished and isinstance(region, Path):
            from earthadapt.tiles.regions import read_polygons

            read_polygons(region, f"splits.{name}")
    if study.report.published_scores:
        from earthadapt.report.published_scores import read_published_scores

        read_published_scores(study.report.published_scores, plan.grid.runs)
    for field, fault in _faults_of_entries(study, unfinished):
        if fault:
            raise UserError(f"{plan.grid.file}: {field}.{fault}")


def _faults_of_entries(study: Study, runs: list[Run]) -> Iterator[tuple[str, str | None]]:
    for name, size in sorted({(run.encoder, study.source_of(run.task).tile_size) for run in runs}):
        encoder = study.encoders.get(name)
        if isinstance(encoder, TimmSettings):
            yield f"encoders.{name}", _timm_fault(encoder, size)
        elif isinstance(encoder, PluginSettings):
            yield f"encoders.{name}", _plugin_fault(encoder, ENCODER_ARGUMENTS)
    for task, name in dict.fromkeys((run.task, run.encoder) for run in runs):
        if isinstance(resized := study.encoders.get(name), ResizedSettings):
            yield f"encoders.{name}", _wavelength_fault(resized, study.source_of(task))
    for name in sorted({run.method for run in runs}):
        if isinstance(method := study.methods[name], PluginSettings):
            yield f"methods.{name}", _plugin_fault(method, METHOD_ARGUMENTS)


def _check_local_rasters(source: RasterSource, task: Task | None) -> None:
    """Opening a layer reads its header, and refuses one that does not fit the study."""
    from earthadapt.sources.lattice import Lattice
    from earthadapt.sources.layers import Layer
    from earthadapt.sources.raster_labels import RasterLabels

    lattice = Lattice.of(source.grid) if task else None
    with ExitStack() as opened:
        for name, layer in source.modalities.items():
            if isinstance(files := layer.raster, Path | tuple):
                Layer(name, layer, files if isinstance(files, tuple) else [files], lattice, opened)
        if task and lattice and isinstance(task.label.raster, Path):
            RasterLabels(task, task.label.raster, lattice, opened)


def _wavelength_fault(settings: ResizedSettings, source: Source) -> str | None:
    from earthadapt.models.encoders.band_matching import wavelengths_of

    bands = settings.bands or source.modalities[settings.input].bands or (settings.input,)
    try:
        wavelengths_of(bands, settings.wavelengths, required=settings.kind in ("dofa", "clay"))
    except UserError as error:
        return str(error)
    return None


def _timm_fault(settings: TimmSettings, tile_size: int) -> str | None:
    question = {
        "model": settings.model,
        "stage": settings.stage,
        "tile_size": tile_size,
        "needs_download": settings.pretrained and not settings.weights,
    }
    return _ask("earthadapt.models.encoders.timm_check", question, metadata.version("timm"))


def _plugin_fault(settings: PluginSettings, arguments: tuple[str, ...]) -> str | None:
    question = {
        "kind": settings.kind,
        "folder": str(settings.folder),
        "arguments": arguments,
        "options": settings.model_dump(mode="json")["options"],
    }
    return _ask("earthadapt.cli.plugin_check", question, code_digest((), (settings.plugin,)))


def _ask(module: str, question: dict[str, Any], version: str) -> str | None:
    """Another process answers, which keeps torch out of this one. A pass is remembered."""
    text = json.dumps(question)
    passed = SCRATCH / "checked" / hashlib.sha256((version + text).encode()).hexdigest()
    if not passed.exists():
        command = [sys.executable, "-P", "-m", module, text]
        answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if answer.returncode == USER_ERROR_STATUS:
            return answer.stdout.strip()
        answer.check_returncode()
        write_text(passed, "")
    return None
