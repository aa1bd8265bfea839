"""A whole agent study."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.archives import ArchiveSettings, ViewSettings
from earthadapt.agents.study.gym_settings import GymSettings, LoraSettings
from earthadapt.agents.study.record import RecordSettings
from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.runtime.settings import Name, Settings
from earthadapt.study.machine import Machine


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
                raise FieldError(
                    f"views.{name}.of", unknown_name("archive", view.of, self.archives)
                )
        for name, agent in self.agents.items():
            if agent.adapter and agent.adapter not in self.fine_tuning:
                message = unknown_name("entry of fine_tuning", agent.adapter, self.fine_tuning)
                raise FieldError(f"agents.{name}.adapter", message)
        return self
