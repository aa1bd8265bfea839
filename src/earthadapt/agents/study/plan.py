"""Every artifact of an agent study."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from earthadapt.agents.study import locations
from earthadapt.agents.study.archives import archive_artifact, view_artifact
from earthadapt.agents.study.gym import GymRecipes
from earthadapt.agents.study.loading import load_study
from earthadapt.agents.study.record_recipes import RecordRecipes
from earthadapt.agents.study.report_settings import AgentReport
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.locations import PAGE_TEMPLATE
from earthadapt.study.loading import blame
from earthadapt.study.plan import BasePlan


class AgentPlan(BasePlan):
    """With `finished_only`, an agent is left out of each benchmark that it has not finished."""

    def __init__(self, config: Mapping[str, Any], finished_only: bool = False) -> None:
        self.grid = self.loaded = load_study(config)
        self.unfinished: list[tuple[str, str]] = []  # agents, each with a benchmark
        if finished_only:
            waiting = (each for each in AgentPlan(config).report_inputs if not each.path.exists())
            self.unfinished = sorted({_agent_and_benchmark(each) for each in waiting})
        try:
            self._plan()
        except FieldError as error:
            raise blame(self.loaded.documents, error.location, str(error)) from error

    @property
    def scores(self) -> Artifact:
        return self._scores

    @property
    def report(self) -> Artifact:
        return self._report

    @property
    def hosted(self) -> list[Artifact]:
        episodes = (each for each in self.artifacts if each.stage is stages.EPISODES)
        return [each for each in episodes if _calls_a_hosted_model(each)]

    def _plan(self) -> None:
        study = self.loaded.study
        archives = {name: archive_artifact(name, each) for name, each in study.archives.items()}
        for name, view in study.views.items():
            archives[name] = view_artifact(name, view, archives[view.of])
        gym = GymRecipes(study.eogym, study.fine_tuning, study.agents, archives)
        self.detector_plan = gym.detector_plan
        parts, has_controls = {}, False
        if players := self._players("earthrecord"):
            record = RecordRecipes(study, archives)
            parts["earthrecord"] = record.scores({name: gym.adapter(name) for name in players})
            versions = {question.version for question in record.questions}
            assert study.earthrecord
            has_controls = len(versions) > 1 and "record" in study.earthrecord.settings
        if players := self._players("eogym"):
            parts["eogym"] = gym.scores(study.name, players)
        if not parts and self.unfinished:
            raise UserError(
                f"{self.grid.file}: no agent has finished. Run the study, or `dvc pull`."
            )
        if not parts:
            raise FieldError("agents", "none plays a benchmark of this study. Check `benchmarks`.")
        self._scores = Artifact(
            stages.STAMP,
            f"{study.name}/scores",
            "earthadapt.agents.report.scores:write_scores",
            {"parts": {name: (part.function, part.settings) for name, part in parts.items()}},
            {f"{name} {role}": each for name in parts for role, each in parts[name].inputs.items()},
            also_uses=tuple(path for part in parts.values() for path in part.code[0]),
            exports=tuple(path for part in parts.values() for path in part.exports),
        )
        self.report_inputs = self.scores.upstream
        settings = AgentReport.of(self.loaded, list(parts), has_controls)
        if self.unfinished:
            left_out = ", ".join(f"{agent} in {benchmark}" for agent, benchmark in self.unfinished)
            description = f"Not finished, and left out: {left_out}. {settings.description}"
            settings = replace(settings, description=description.strip())
        self._report = Artifact(
            stages.STAMP,
            f"{study.name}/report",
            "earthadapt.agents.report.build:write_report",
            {"settings": settings},
            {"scores": self.scores, "template": PAGE_TEMPLATE, "page": locations.PAGE_TEMPLATE},
            exports=settings.files,
        )

    def _players(self, benchmark: str) -> list[str]:
        study = self.loaded.study
        selected = self.loaded.selected if getattr(study, benchmark) else []
        players = (name for name in selected if benchmark in study.agents[name].benchmarks)
        return [name for name in players if (name, benchmark) not in self.unfinished]


def _calls_a_hosted_model(episodes: Artifact) -> bool:
    agents = (episodes.settings.get(role) for role in ("agent", "describer"))
    return any(agent and agent.is_hosted for agent in agents)


def _agent_and_benchmark(episodes: Artifact) -> tuple[str, str]:
    benchmark, agent, *_ = episodes.name.split("/")
    return agent, benchmark
