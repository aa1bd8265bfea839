"""Whether a study's encoders and plug-ins can be built, found out before any job starts.

Says whether a plug-in can be imported and takes its options. The workflow runs it.
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

from earthadapt.evaluation.settings import Run
from earthadapt.keys.revisions import code_digest
from earthadapt.methods.settings import FineTuningSettings
from earthadapt.models.encoders.any_image_settings import ResizedSettings
from earthadapt.models.encoders.settings import TimmSettings
from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.importing import (
    ENCODER_ARGUMENTS,
    METHOD_ARGUMENTS,
    OBJECTIVE_ARGUMENTS,
    Plugin,
    allow,
    with_options,
)
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.settings import PluginSettings
from earthadapt.sources.interface import Source
from earthadapt.study.schema import Study


def faults_of_entries(study: Study, runs: list[Run]) -> Iterator[tuple[str, str | None]]:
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
        elif isinstance(method, FineTuningSettings) and method.objective:
            yield f"methods.{name}.objective", _plugin_fault(method.objective, OBJECTIVE_ARGUMENTS)


def _wavelength_fault(settings: ResizedSettings, source: Source[Any, Any]) -> str | None:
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
    return _ask("earthadapt.models.encoders.timm_model", question, metadata.version("timm"))


def _plugin_fault(settings: PluginSettings, arguments: tuple[str, ...]) -> str | None:
    question = {
        "kind": settings.kind,
        "folder": str(settings.folder),
        "arguments": arguments,
        "options": settings.model_dump(mode="json")["options"],
    }
    return _ask("earthadapt.workflow.entry_checks", question, code_digest((), (settings.plugin,)))


def _ask(module: str, question: dict[str, Any], version: str) -> str | None:
    """Ask another process for a fault, which keeps torch out of this one. A pass is remembered."""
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


def fault(kind: str, folder: str, arguments: list[str], options: dict[str, Any]) -> str | None:
    allow(Plugin(kind, Path(folder)))
    try:
        with redirect_stdout(sys.stderr):
            with_options(kind, arguments, options)
    except UserError as error:
        return str(error)
    except Exception as error:  # the user's module runs as it is imported
        return f"kind: importing {kind} raised {error!r}."
    return None


if __name__ == "__main__":
    if message := fault(**json.loads(sys.argv[1])):
        print(message)
        sys.exit(USER_ERROR_STATUS)
