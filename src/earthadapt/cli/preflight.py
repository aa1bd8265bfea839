"""Checks that need to open files or build a model, made before any job starts."""

import hashlib
import json
import subprocess
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError
from earthadapt.runtime.files import write_text
from earthadapt.study.data_settings import RasterSource, Task
from earthadapt.study.locations import SCRATCH
from earthadapt.study.plan import Plan
from earthadapt.study.run_settings import TimmSettings


def check_unfinished_runs(plan: Plan) -> None:
    study = plan.grid.study
    unfinished = [run for run, record in plan.records.items() if not record.path.exists()]
    for task in dict.fromkeys(run.task for run in unfinished):
        _check_local_rasters(study.source_of(task), study.tasks[task])
    if unfinished and isinstance(study.splits.hold_out, Path):
        from earthadapt.tiles.regions import read_polygons

        read_polygons(study.splits.hold_out)
    sizes = {(run.encoder, study.source_of(run.task).grid.tile_size) for run in unfinished}
    for name, tile_size in sorted(sizes):
        settings = study.encoders.get(name)
        if isinstance(settings, TimmSettings) and (fault := _timm_fault(settings, tile_size)):
            raise UserError(f"{plan.grid.file}: encoders.{name}.{fault}")


def _check_local_rasters(source: RasterSource, task: Task) -> None:
    """Opening a layer reads its header, and refuses one that does not fit the study."""
    from earthadapt.sources.lattice import Lattice
    from earthadapt.sources.layers import Layer
    from earthadapt.sources.raster_labels import RasterLabels

    lattice = Lattice.of(source.grid)
    with ExitStack() as opened:
        for name, layer in source.modalities.items():
            if isinstance(layer.raster, Path):
                Layer(name, layer, layer.raster, lattice, opened)
        if isinstance(task.label.raster, Path):
            RasterLabels(task, task.label.raster, lattice, opened)


def _timm_fault(settings: TimmSettings, tile_size: int) -> str | None:
    """Asked of another process, which keeps torch out of this one. A pass is remembered."""
    question = json.dumps(
        {
            "model": settings.model,
            "stage": settings.stage,
            "tile_size": tile_size,
            "needs_download": settings.pretrained and not settings.weights,
        }
    )
    digest = hashlib.sha256((metadata.version("timm") + question).encode()).hexdigest()
    passed = SCRATCH / "checked" / digest
    if not passed.exists():
        command = [sys.executable, "-m", "earthadapt.models.encoders.timm_check", question]
        answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if answer.returncode == USER_ERROR_STATUS:
            return answer.stdout.strip()
        answer.check_returncode()
        write_text(passed, "")
    return None
