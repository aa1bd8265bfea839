"""Whether a study's encoders and plug-ins can be built, found out before any job starts.

Planning never imports torch, so a timm model or a plug-in is tried in a subprocess. For a plug-in,
that subprocess is this module, run as a program.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

from earthadapt.evaluation.settings import Run
from earthadapt.keys.code_hash import sha256_of_text
from earthadapt.keys.revisions import code_digest
from earthadapt.methods.settings import FineTuningSettings
from earthadapt.models.encoders.any_image_settings import ResizedSettings
from earthadapt.models.encoders.settings import TimmSettings
from earthadapt.runtime import importing
from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.importing import ENCODER_ARGUMENTS, METHOD_ARGUMENTS, OBJECTIVE_ARGUMENTS
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.settings import PluginSettings
from earthadapt.sources.interface import Source
from earthadapt.study.schema import Study


def entry_errors(study: Study, runs: list[Run]) -> Iterator[tuple[str, str | None]]:
    """Yield the field of each encoder and plug-in that the runs use, with its error or None."""
    for name, size in sorted({(run.encoder, study.source_of(run.task).tile_size) for run in runs}):
        encoder = study.encoders.get(name)
        if isinstance(encoder, TimmSettings):
            yield f"encoders.{name}", _check_timm(encoder, size)
        elif isinstance(encoder, PluginSettings):
            yield f"encoders.{name}", _check_plugin(encoder, ENCODER_ARGUMENTS)
    for task, name in dict.fromkeys((run.task, run.encoder) for run in runs):
        if isinstance(resized := study.encoders.get(name), ResizedSettings):
            yield f"encoders.{name}", _check_wavelengths(resized, study.source_of(task))
    for name in sorted({run.method for run in runs}):
        for method in map(study.settings_of, study.candidates[name] or [name]):
            if isinstance(method, PluginSettings):
                yield f"methods.{name}", _check_plugin(method, METHOD_ARGUMENTS)
            elif isinstance(method, FineTuningSettings) and (objective := method.objective):
                yield f"methods.{name}.objective", _check_plugin(objective, OBJECTIVE_ARGUMENTS)


def _check_wavelengths(settings: ResizedSettings, source: Source[Any, Any]) -> str | None:
    from earthadapt.models.encoders.band_matching import look_up_wavelengths

    bands = settings.bands or source.modalities[settings.input].bands or (settings.input,)
    try:
        look_up_wavelengths(bands, settings.wavelengths, required=settings.kind in ("dofa", "clay"))
    except UserError as error:
        return str(error)
    return None


def _check_timm(settings: TimmSettings, tile_size: int) -> str | None:
    if "/" in settings.model:
        return f"model: {settings.model} is no model of timm. Give it `kind: huggingface`."
    request = {
        "model": settings.model,
        "stage": settings.stage,
        "tile_size": tile_size,
        "needs_download": settings.pretrained and not settings.weights,
    }
    return _run_check("earthadapt.models.encoders.timm_model", request, metadata.version("timm"))


def _check_plugin(settings: PluginSettings, arguments: tuple[str, ...]) -> str | None:
    request = {
        "kind": settings.kind,
        "folder": str(settings.folder),
        "arguments": arguments,
        "options": settings.model_dump(mode="json")["options"],
    }
    return _run_check(__name__, request, code_digest((), (settings.plugin,)))


def _run_check(module: str, request: dict[str, Any], version: str) -> str | None:
    """Run a module as a program, and return its error message or None. A success is cached."""
    text = json.dumps(request)
    passed = SCRATCH / "checked" / sha256_of_text(version + text)
    if not passed.exists():
        command = [sys.executable, "-P", "-m", module, text]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if result.returncode == USER_ERROR_STATUS:
            return result.stdout.strip()
        result.check_returncode()
        write_text(passed, "")
    return None


def _try_plugin(
    kind: str, folder: str, arguments: list[str], options: dict[str, Any]
) -> str | None:
    importing.allow_plugin(importing.Plugin(kind, Path(folder)))
    try:
        with redirect_stdout(sys.stderr):
            importing.load_plugin(kind, arguments, options)
    except UserError as error:
        return str(error)
    except Exception as error:  # the user's module runs as it is imported
        return f"kind: importing {kind} raised {error!r}."
    return None


if __name__ == "__main__":
    if message := _try_plugin(**json.loads(sys.argv[1])):
        print(message)
        sys.exit(USER_ERROR_STATUS)
