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
    name: Annotated[str, Field(pattern=r"^\w[\w-]*$")]
    description: str = ""
    agents: Annotated[dict[Name, Agent], Field(min_length=1)]
    archives: dict[Name, ArchiveSettings] = {}
    views: dict[Name, ViewSettings] = {}
    earthrecord: RecordSettings | None = None
    eogym: GymSettings | None = None
    fine_tuning: dict[Name, LoraSettings] = {}
    machine: Machine = Machine()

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
