"""What an agent study's report holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from earthadapt.agents.study.schema import LoadedStudy
from earthadapt.runtime.locations import (
    report_files,
)


@dataclass(frozen=True)
class AgentReport:
    study: str
    description: str
    agents: list[tuple[str, str]]  # with what each is
    made_up: list[str]  # archives
    credits: list[tuple[str, str]]
    passes: int
    figures: list[str]
    tables: list[str]

    @classmethod
    def of(cls, loaded: LoadedStudy, benchmarks: list[str], has_controls: bool) -> Self:
        study = loaded.study
        wanted = {
            "earthrecord": "earthrecord" in benchmarks,
            "behaviour": "earthrecord" in benchmarks,
            "controls": has_controls,
            "eogym": "eogym" in benchmarks,
        }
        tables = [name for name in wanted if wanted[name]]
        agents = [(name, study.agents[name]) for name in loaded.selected]
        return cls(
            study=study.name,
            description=study.description,
            agents=[
                (name, f"{each.model or 'A script, and no model'}. {each.description}".strip())
                for name, each in agents
            ],
            made_up=[name for name, each in study.archives.items() if each.made_up],
            credits=[(name, each.credit) for name, each in study.archives.items() if each.credit],
            passes=study.earthrecord.passes if study.earthrecord else 0,
            figures=[name for name in tables if name != "behaviour"],
            tables=tables,
        )

    @property
    def files(self) -> tuple[Path, ...]:
        return report_files(self.study, self.figures, self.tables)
