"""The plan of an agent study, which holds every artifact, and the checks before its jobs start.

`workflow/` loads `AgentPlan` and `AgentChecks` by name, in place of an ordinary study's.
"""

from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from earthadapt.agents.record.sandboxes import choose_sandbox
from earthadapt.agents.study.archives import archive_artifact, view_artifact
from earthadapt.agents.study.gym_recipes import GymRecipes
from earthadapt.agents.study.record_recipes import RecordRecipes
from earthadapt.agents.study.schema import AgentReport, LoadedStudy, load_study
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.input_files import pass_checksums_to_jobs
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.locations import PACKAGE, PAGE_TEMPLATE
from earthadapt.study.loading import locate_error
from earthadapt.study.plan import BasePlan
from earthadapt.workflow.checks import StudyChecks, check_unfinished_runs

AGENT_PAGE_TEMPLATE = PACKAGE / "agents" / "report" / "page.html.jinja"
LIBRARIES = ("inspect_ai", "gymnasium", "peft", "transformers")  # of the `agents` extra


class AgentPlan(BasePlan):
    """The artifacts of an agent study.

    With `finished_only`, an agent is left out of each benchmark that it has not finished.
    """

    grid: LoadedStudy

    def __init__(self, config: Mapping[str, Any], finished_only: bool = False) -> None:
        self.grid = load_study(config)
        self._unfinished: list[tuple[str, str]] = []  # pairs of an agent and a benchmark
        if finished_only:
            episodes = AgentPlan(config).report_inputs
            missing = (artifact for artifact in episodes if not artifact.path.exists())
            self._unfinished = sorted({_agent_and_benchmark(artifact) for artifact in missing})
        try:
            self._plan_benchmarks()
        except FieldError as error:
            raise locate_error(self.grid.documents, error.location, str(error)) from error
        self.report_inputs = self.scores.upstream

    @cached_property
    def scores(self) -> Artifact:
        """One job that runs each benchmark's scoring, whose inputs' roles start with its name."""
        parts = self._benchmarks
        return Artifact(
            stages.SENTINEL,
            f"{self.grid.study.name}/scores",
            "earthadapt.agents.report.build:write_scores",
            {"parts": {name: (part.function, part.settings) for name, part in parts.items()}},
            {f"{name} {role}": file for name in parts for role, file in parts[name].inputs.items()},
            also_uses=tuple(part.function for part in parts.values()),
            exports=tuple(path for part in parts.values() for path in part.exports),
        )

    @cached_property
    def report(self) -> Artifact:
        settings = self._report_settings()
        return Artifact(
            stages.SENTINEL,
            f"{settings.study}/report",
            "earthadapt.agents.report.build:write_report",
            {"settings": settings},
            {"scores": self.scores, "template": PAGE_TEMPLATE, "page": AGENT_PAGE_TEMPLATE},
            exports=settings.files,
        )

    @property
    def hosted(self) -> list[Artifact]:
        episodes = (artifact for artifact in self.artifacts if artifact.stage is stages.EPISODES)
        return [artifact for artifact in episodes if _calls_a_hosted_model(artifact)]

    def _plan_benchmarks(self) -> None:
        """Make the recipe of each benchmark's scores, and choose the report's tables."""
        study = self.grid.study
        archives = {name: archive_artifact(name, site) for name, site in study.archives.items()}
        for name, view in study.views.items():
            archives[name] = view_artifact(name, view, archives[view.of])
        gym = GymRecipes(study.eogym, study.fine_tuning, study.agents, archives)
        self.detector_plan = gym.detector_plan
        self._benchmarks: dict[str, Artifact] = {}
        self._tables: list[str] = []
        if study.earthrecord and (agents := self._agents_in("earthrecord")):
            record = RecordRecipes(study, archives)
            adapters = {agent: gym.adapter(agent) for agent in agents}
            self._benchmarks["earthrecord"] = record.scores(adapters)
            self._tables += ["earthrecord", "behaviour"]
            versions = {question.version for question in record.questions}
            if len(versions) > 1 and "record" in study.earthrecord.settings:
                self._tables.append("controls")
        if study.eogym and (agents := self._agents_in("eogym")):
            self._benchmarks["eogym"] = gym.scores(study.name, agents)
            self._tables.append("eogym")
        if not self._benchmarks and self._unfinished:
            remedy = "Run the study, or `dvc pull`."
            raise UserError(f"{self.grid.file}: no agent has finished. {remedy}")
        if not self._benchmarks:
            raise FieldError("agents", "none plays a benchmark of this study. Check `benchmarks`.")

    def _agents_in(self, benchmark: str) -> list[str]:
        agents = self.grid.study.agents
        entered = (name for name in self.grid.selected if benchmark in agents[name].benchmarks)
        return [name for name in entered if (name, benchmark) not in self._unfinished]

    def _report_settings(self) -> AgentReport:
        study = self.grid.study
        description = study.description
        if self._unfinished:
            left_out = ", ".join(f"{agent} in {benchmark}" for agent, benchmark in self._unfinished)
            description = f"Not finished, and left out: {left_out}. {description}".strip()
        return AgentReport(
            study=study.name,
            description=description,
            agents=[
                (name, f"{agent.model or 'A script, and no model'}. {agent.description}".strip())
                for name, agent in study.agents.items()
                if name in self.grid.selected
            ],
            made_up=[name for name, site in study.archives.items() if site.made_up],
            credits=[(name, site.credit) for name, site in study.archives.items() if site.credit],
            passes=study.earthrecord.passes if study.earthrecord else 0,
            figures=[name for name in self._tables if name != "behaviour"],
            tables=self._tables,
        )


def _calls_a_hosted_model(episodes: Artifact) -> bool:
    agents = (episodes.settings.get(role) for role in ("agent", "describer"))
    return any(agent and agent.is_hosted for agent in agents)


def _agent_and_benchmark(episodes: Artifact) -> tuple[str, str]:
    benchmark, agent, *_ = episodes.name.split("/")
    return agent, benchmark


class AgentChecks:
    """What the Snakefile checks for an agent study, as `StudyChecks` does for an ordinary one."""

    def __init__(self, plan: AgentPlan) -> None:
        self._plan, self._detector_plan = plan, plan.detector_plan

    def before_planning_jobs(self) -> list[Path]:
        if self._detector_plan:
            check_unfinished_runs(self._detector_plan)
        return [download.path for download in self._plan.downloads]

    def before_starting_jobs(self, outputs: set[Path], check_libraries: bool) -> list[str]:
        """Check that the libraries and the sandbox that the jobs for `outputs` need are there."""
        plan, file = self._plan, self._plan.grid.file
        own_stages = (stages.ARCHIVE, stages.ADAPTER, stages.EPISODES)
        due = [job for job in plan.artifacts if job.stage in own_stages and job.path in outputs]
        if due and check_libraries and not all(map(find_spec, LIBRARIES)):
            raise UserError(
                f"{file}: agents: run `make agents` in a clone, or install earthadapt with its "
                "`agents` extra."
            )
        sandboxed = [job for job in due if job.settings.get("setting") in ("record", "no_image")]
        if sandboxed:
            try:
                choose_sandbox(sandboxed[0].options["record"].sandbox)
            except UserError as error:
                raise UserError(f"{file}: {error}") from error
        if self._detector_plan:
            StudyChecks(self._detector_plan).before_starting_jobs(outputs, check_libraries)
        folders = filter(None, (artifact.settings.get("folder") for artifact in plan.artifacts))
        pass_checksums_to_jobs((folder.copy_of_files, folder.checksum) for folder in folders)
        return []
