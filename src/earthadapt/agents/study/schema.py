"""A whole agent study: its settings, how they are loaded, and what its report shows.

`load_study` turns Snakemake's `--config` values into a checked study, for `plan.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.archives import ArchiveSettings, ViewSettings
from earthadapt.agents.study.gym_settings import GymSettings, LoraSettings
from earthadapt.agents.study.record_settings import RecordSettings
from earthadapt.runtime.errors import FieldError, unknown_name_message
from earthadapt.runtime.locations import report_files
from earthadapt.runtime.settings import Name, Settings, first_error
from earthadapt.study import loading
from earthadapt.study.loading import COMMAND_LINE, Document, locate_error
from earthadapt.study.schema import Machine

# The settings that hold paths, which are relative to the file that names them.
PATH_KEYS = (
    "folder", "raster", "timeline", "files", "table", "references", "trajectories", "tools_file",
    "prompt_file", "data_folder", "downloads_folder", "scratch_folder",
)  # fmt: skip


class AgentStudy(Settings):
    """A study of agents is a file of its own, with these keys at its top. It needs `earthrecord`,
    `eogym` or both."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]*$")]
    """The study's folder under `results/` and `paper/`. By default it is the file's name. It is
    never inherited, and two files may not share one."""
    description: str = ""
    """Text for the top of the report."""
    agents: Annotated[dict[Name, Agent], Field(min_length=1)]
    """The agents, by name. A list of names selects among the agents that are defined."""
    archives: dict[Name, ArchiveSettings] = {}
    """The sites that questions are about, by name."""
    views: dict[Name, ViewSettings] = {}
    """Changed copies of the archives, by name."""
    earthrecord: RecordSettings | None = None
    """The benchmark in which an agent writes code in a sandbox."""
    eogym: GymSettings | None = None
    """The benchmark in which an agent calls fixed tools."""
    fine_tuning: dict[Name, LoraSettings] = {}
    """LoRA adapters to train, by name."""
    machine: Machine = Machine()
    """This machine's folders and processes."""

    @model_validator(mode="after")
    def _entries_name_known_entries(self) -> Self:
        if not (self.earthrecord or self.eogym):
            raise FieldError("earthrecord", "a study of agents needs this section, or `eogym`.")
        for name, view in self.views.items():
            if name in self.archives:
                raise FieldError(f"views.{name}", "an archive has this name. Rename one.")
            if view.of not in self.archives:
                message = unknown_name_message("archive", view.of, self.archives)
                raise FieldError(f"views.{name}.of", message)
        for name, agent in self.agents.items():
            if agent.adapter and agent.adapter not in self.fine_tuning:
                what = "entry of fine_tuning"
                message = unknown_name_message(what, agent.adapter, self.fine_tuning)
                raise FieldError(f"agents.{name}.adapter", message)
        return self


class LoadedStudy(NamedTuple):
    """A checked study, with the documents that it was merged from, which errors point to."""

    study: AgentStudy
    file: Path
    selected: list[str]  # the agents to run
    documents: list[Document]


@dataclass(frozen=True)
class AgentReport:
    """The settings of the report's job. `figures` and `tables` name those to write."""

    study: str
    description: str
    agents: list[tuple[str, str]]  # names and descriptions
    made_up: list[str]  # archives
    credits: list[tuple[str, str]]
    passes: int
    figures: list[str]
    tables: list[str]

    @property
    def files(self) -> tuple[Path, ...]:
        return report_files(self.study, self.figures, self.tables)


def load_study(config: Mapping[str, Any]) -> LoadedStudy:
    """Read and check an agent study. A list under `agents` selects among those defined."""
    path, documents = loading.load_documents(config, _is_path)
    merged: dict[str, Any] = {}
    selected: list[str] | None = None
    for document in documents:
        content = {key: value for key, value in document.content.items() if value is not None}
        agents = content.get("agents")
        if isinstance(agents, list | str):
            selected = [agents] if isinstance(agents, str) else [str(name) for name in agents]
            del content["agents"]
        elif isinstance(agents, dict):
            content["agents"] = {name: _with_folder(agents[name], document) for name in agents}
            selected = selected and [*selected, *agents]
        merged = loading.merge_settings(merged, content)
    try:
        study = AgentStudy.model_validate(merged)
        if unknown := sorted(set(selected or ()) - set(study.agents)):
            raise FieldError("agents", unknown_name_message("agent", unknown[0], study.agents))
    except ValidationError as error:
        raise locate_error(documents, *first_error(error)) from error
    except FieldError as error:
        raise locate_error(documents, error.location, str(error)) from error
    chosen = [name for name in study.agents if selected is None or name in selected]
    return LoadedStudy(study, path, chosen, documents)


def _with_folder(agent: Any, document: Document) -> Any:
    """Give a scripted agent the folder of the file that names it, to look for its script in."""
    if not (isinstance(agent, dict) and "script" in agent):
        return agent
    folder = Path() if document.origin == COMMAND_LINE else Path(document.origin).parent
    return {"folder": folder} | agent


def _is_path(keys: tuple[str, ...], value: str) -> bool:
    if keys[-1] == "study":
        return loading.looks_like_a_path(value)
    return keys[-1] in PATH_KEYS or (keys[-1] == "questions" and keys[0] != "views")
