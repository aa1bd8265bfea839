"""Every artifact of an agent study.

What the Snakefile needs for an agent study.
"""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from earthadapt.agents.record.sandboxes import choose_sandbox
from earthadapt.agents.study import locations
from earthadapt.agents.study.archives import archive_artifact, view_artifact
from earthadapt.agents.study.gym_recipes import GymRecipes
from earthadapt.agents.study.record_recipes import RecordRecipes
from earthadapt.agents.study.report_settings import AgentReport
from earthadapt.agents.study.schema import load_study
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.input_files import tell_jobs
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.locations import PAGE_TEMPLATE
from earthadapt.study.loading import blame
from earthadapt.study.plan import BasePlan
from earthadapt.workflow.checks import StudyChecks, check_unfinished_runs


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
            stages.SENTINEL,
            f"{study.name}/scores",
            "earthadapt.agents.report.build:write_scores",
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
            stages.SENTINEL,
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


LIBRARIES = ("inspect_ai", "gymnasium", "peft", "transformers")


class AgentChecks:
    def __init__(self, plan: AgentPlan) -> None:
        self._plan, self._detector = plan, plan.detector_plan

    def before_planning_jobs(self) -> list[Path]:
        if self._detector:
            check_unfinished_runs(self._detector)
        return [each.path for each in self._plan.downloads]

    def before_starting_jobs(self, outputs: set[Path], check_libraries: bool) -> list[str]:
        plan, file = self._plan, self._plan.grid.file
        own_stages = (stages.ARCHIVE, stages.ADAPTER, stages.EPISODES)
        due = [each for each in plan.artifacts if each.stage in own_stages and each.path in outputs]
        if due and check_libraries and not all(map(find_spec, LIBRARIES)):
            raise UserError(
                f"{file}: agents: run `make agents` in a clone, or install earthadapt with its "
                "`agents` extra."
            )
        opened = [each for each in due if each.settings.get("setting") in ("record", "no_image")]
        if opened:
            try:
                choose_sandbox(opened[0].options["record"].sandbox)
            except UserError as error:
                raise UserError(f"{file}: {error}") from error
        if self._detector:
            StudyChecks(self._detector).before_starting_jobs(outputs, check_libraries)
        folders = filter(None, (each.settings.get("folder") for each in plan.artifacts))
        tell_jobs((folder.copy_of_files, folder.checksum) for folder in folders)
        return []
