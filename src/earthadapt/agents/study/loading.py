"""From Snakemake's `--config` values to a checked agent study."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from earthadapt.agents.study.schema import AgentStudy
from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.runtime.settings import first_fault
from earthadapt.study.documents import Document, looks_like_a_path
from earthadapt.study.loading import COMMAND_LINE, blame, documents_of, overlay

PATH_KEYS = (
    "folder", "raster", "timeline", "files", "table", "references", "trajectories", "tools_file",
    "prompt_file", "data_folder", "downloads_folder", "scratch_folder",
)  # fmt: skip


class LoadedStudy(NamedTuple):
    study: AgentStudy
    file: Path
    selected: list[str]  # agents
    documents: list[Document]


def load_study(config: Mapping[str, Any]) -> LoadedStudy:
    """Read and check an agent study. A list under `agents` selects among those defined."""
    path, documents = documents_of(config, _is_path)
    merged: dict[str, Any] = {}
    selected: list[str] | None = None
    for document in documents:
        content = {key: value for key, value in document.content.items() if value is not None}
        agents = content.get("agents")
        if isinstance(agents, list | str):
            selected = [agents] if isinstance(agents, str) else [*map(str, agents)]
            del content["agents"]
        elif isinstance(agents, dict):
            content["agents"] = {name: _anchored(each, document) for name, each in agents.items()}
            selected = selected and [*selected, *agents]
        merged = overlay(merged, content)
    try:
        study = AgentStudy.model_validate(merged)
        if unknown := sorted(set(selected or ()) - set(study.agents)):
            raise FieldError("agents", unknown_name("agent", unknown[0], study.agents))
    except ValidationError as error:
        raise blame(documents, *first_fault(error)) from error
    except FieldError as error:
        raise blame(documents, error.location, str(error)) from error
    chosen = [name for name in study.agents if selected is None or name in selected]
    return LoadedStudy(study, path, chosen, documents)


def _anchored(agent: Any, document: Document) -> Any:
    """Give a scripted agent the folder of the file that names it, to look for its script in."""
    if not (isinstance(agent, dict) and "script" in agent):
        return agent
    folder = Path() if document.origin == COMMAND_LINE else Path(document.origin).parent
    return {"folder": folder} | agent


def _is_path(keys: tuple[str, ...], value: str) -> bool:
    if keys[-1] == "study":
        return looks_like_a_path(value)
    return keys[-1] in PATH_KEYS or (keys[-1] == "questions" and keys[0] != "views")
