"""Settings and recipes of EO-Gym."""

from collections.abc import Mapping

from earthadapt.agents.study.agent import Agent
from earthadapt.study.artifact import Artifact
from earthadapt.study.base import Settings


class GymSettings(Settings):
    pass


class FineTuning(Settings):
    pass


class GymRecipes:
    def __init__(
        self,
        gym: GymSettings | None,
        fine_tuning: Mapping[str, FineTuning],
        agents: Mapping[str, Agent],
        archives: Mapping[str, Artifact],
    ) -> None:
        self._gym, self.detector_plan = gym, None

    def adapter(self, agent: str) -> dict[str, Artifact]:
        return {}

    def scored(self) -> dict[str, Artifact]:
        return {}
