"""Every artifact of an agent study."""

from collections.abc import Mapping
from typing import Any

from earthadapt.agents.study import locations
from earthadapt.agents.study.archives import archive_artifact, view_artifact
from earthadapt.agents.study.gym import GymRecipes
from earthadapt.agents.study.loading import load_study
from earthadapt.agents.study.record_recipes import RecordRecipes
from earthadapt.agents.study.report_settings import AgentReport
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.locations import PAGE_TEMPLATE
from earthadapt.study.loading import blame
from earthadapt.study.plan import BasePlan


class AgentPlan(BasePlan):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.grid = self.loaded = load_study(config)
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
        return [name for name in selected if benchmark in study.agents[name].benchmarks]
