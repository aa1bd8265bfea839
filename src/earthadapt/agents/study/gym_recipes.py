"""Finding the run that `eogym.detector` names.

Recipes of EO-Gym.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from earthadapt.agents.gym.released import ToolCatalogue, read_prompt
from earthadapt.agents.gym.trajectories import read_gold, read_trajectories
from earthadapt.agents.study.agent import Agent, episodes_artifact
from earthadapt.agents.study.gym_settings import (
    DETECTOR_CODE,
    DetectorSettings,
    GymSettings,
    LoraSettings,
    Rules,
    result_files,
)
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs
from earthadapt.runtime.errors import FieldError, UserError, unknown_name
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan

MODEL_ROLES = ("checkpoint", "weights", "embeddings")


def detector_files(plan: Plan, settings: DetectorSettings) -> dict[str, Artifact | Path]:
    """Return a detector's files. By default, the budget is the largest, and the seed the first."""
    grid = plan.grid
    runs = [
        run
        for run in sorted(grid.runs, key=lambda run: -run.budget)
        if grid.starting_point(run) == run and grid.study.source_of(run.task).task_kind.is_class_map
    ]
    if not runs:
        raise FieldError("eogym.detector.study", f"{grid.file} trains no segmentation model.")
    for field in ("task", "method", "encoder", "budget", "seed"):
        wanted = getattr(settings, field)
        choices = list(dict.fromkeys(str(getattr(run, field)) for run in runs))
        if wanted is None and len(choices) > 1 and field in ("task", "encoder"):
            raise FieldError(f"eogym.detector.{field}", f"choose from: {', '.join(choices)}.")
        runs = [run for run in runs if wanted in (None, getattr(run, field))]
        if not runs:
            message = unknown_name(f"{field} of a trained segmentation model", wanted, choices)
            raise FieldError(f"eogym.detector.{field}", message)
    return {
        role: each for role, each in plan.records[runs[0]].inputs.items() if role in MODEL_ROLES
    }


class GymRecipes:
    """The recipes of EO-Gym. Making them checks the settings and the trajectories."""

    def __init__(
        self,
        gym: GymSettings | None,
        fine_tuning: Mapping[str, LoraSettings],
        agents: Mapping[str, Agent],
        archives: Mapping[str, Artifact],
    ) -> None:
        self._gym, self._agents, self._archives = gym, agents, archives
        self._rules = gym.rules if gym else Rules()
        self._tested: dict[tuple[object, ...], str] = {}
        self._inputs: Inputs = {}
        self.detector_plan: Plan | None = None
        self._detector: Inputs = {}
        self.episodes = cache(self._episodes)
        if gym and gym.server:
            ToolCatalogue.read(gym.server.tools_file)
            read_trajectories(gym.trajectories)
            self._inputs = {"trajectories": gym.trajectories, "tools": gym.server.tools_file}
            if gym.server.prompt_file:
                read_prompt(gym.server.prompt_file)
                self._inputs["prompt"] = gym.server.prompt_file
        elif gym:
            self._inputs, self._tested = self._questions("eogym", gym.trajectories, gym.archive)
        if gym:
            for field, name in (("judge", gym.judge), ("describer", gym.describer)):
                if name is not None and name not in agents:
                    raise FieldError(f"eogym.{field}", unknown_name("agent", name, agents))
            if gym.detector:
                self.detector_plan = Plan(load_grid({"study": str(gym.detector.study)}))
                self._detector = detector_files(self.detector_plan, gym.detector)
        self._adapters = {name: self._adapter(name, each) for name, each in fine_tuning.items()}
        for name, agent in agents.items():
            if agent.adapter:
                _check_base(name, agent, fine_tuning[agent.adapter])

    def adapter(self, agent: str) -> dict[str, Artifact]:
        name = self._agents[agent].adapter
        return {"adapter": self._adapters[name]} if name else {}

    def scores(self, study: str, agents: Iterable[str]) -> Artifact:
        """Return the recipe of the scores of those among `agents` that play this benchmark."""
        assert self._gym
        players = [name for name in agents if self.episodes(name)]
        inputs = {f"{n} {role}": each for n in players for role, each in self.episodes(n).items()}
        return Artifact(
            stages.SENTINEL,
            f"{study}/eogym",
            "earthadapt.agents.gym.scoring:write_scores",
            {"study": study, "agents": players},
            {"trajectories": self._gym.trajectories, **inputs},
            exports=result_files(study),
        )

    def _episodes(self, agent: str) -> dict[str, Artifact]:
        """Return the recipes `played` and, with a judge, `judged`, if the agent plays."""
        if not (gym := self._gym) or "eogym" not in self._agents[agent].benchmarks:
            return {}
        folder = f"eogym/{agent}"
        inputs: Inputs = {**self._inputs, **self._detector, **self.adapter(agent)}
        describer = self._agents[gym.describer] if gym.describer else None
        uses, plugins = (describer.loads, describer.plugins) if describer else ((), ())
        if gym.describer:
            inputs |= {f"describer {role}": a for role, a in self.adapter(gym.describer).items()}
        if isinstance(checkpoint := self._detector.get("checkpoint"), Artifact):
            uses, plugins = (
                (*uses, DETECTOR_CODE, *checkpoint.also_uses),
                plugins + checkpoint.plugins,
            )
        settings: dict[str, Any] = {
            "rules": self._rules,
            "rollouts": gym.rollouts,
            "temperature": gym.temperature,
        }
        options: dict[str, Any] = {}
        if gym.server:
            function, options = (
                "earthadapt.agents.gym.rollouts:roll_out_released",
                {"server": gym.server},
            )
        else:
            function = "earthadapt.agents.gym.rollouts:roll_out_questions"
            settings |= {"archive": gym.archive, "describer": describer, "detector": gym.detector}
        played = episodes_artifact(
            f"{folder}/played",
            function,
            self._agents[agent],
            settings,
            inputs,
            uses,
            plugins,
            **options,
        )
        if not gym.judge:
            return {"played": played}
        function = "earthadapt.agents.gym.rollouts:judge_answers"
        inputs = {"trajectories": gym.trajectories, "played": played, **self.adapter(gym.judge)}
        judged = episodes_artifact(
            f"{folder}/judged", function, self._agents[gym.judge], {}, inputs
        )
        return {"played": played, "judged": judged}

    def _adapter(self, name: str, settings: LoraSettings) -> Artifact:
        archive = settings.archive or (self._gym.archive if self._gym else None)
        inputs, taught = self._questions(f"fine_tuning.{name}", settings.trajectories, archive)
        for question, place in taught.items():
            if question in self._tested:
                raise FieldError(
                    f"fine_tuning.{name}.trajectories",
                    f"{place} is the question that is tested at {self._tested[question]}. "
                    "Train on other questions.",
                )
        return Artifact(
            stages.ADAPTER,
            name,
            "earthadapt.agents.gym.fine_tuning:make_adapter",
            {"settings": settings, "rules": self._rules, "archive": archive},
            inputs,
            look_in="agents/adapters/*",
        )

    def _questions(
        self, section: str, file: Path, default: str | None
    ) -> tuple[Inputs, dict[tuple[object, ...], str]]:
        """Return the inputs that it takes to play a file's questions, and where each stands."""
        if default is not None and default not in self._archives:
            raise FieldError(f"{section}.archive", unknown_name("archive", default, self._archives))
        inputs: Inputs = {"trajectories": file}
        places: dict[tuple[object, ...], str] = {}
        for place, each in read_gold(file).items():
            if not (name := each.archive or default):
                raise FieldError(
                    f"{section}.archive",
                    f"is required, as {place} names none. The released benchmark needs `server` "
                    "instead.",
                )
            if name not in self._archives:
                raise UserError(
                    f"{place}: archive: {unknown_name('archive', name, self._archives)}"
                )
            inputs[f"archive {name}"] = self._archives[name]
            places[name, each.images, *each.question.lower().split()] = place
        return inputs, places


def _check_base(name: str, agent: Agent, tuning: LoraSettings) -> None:
    if (agent.model, agent.options.get("revision")) != (tuning.model, tuning.revision):
        raise FieldError(
            f"agents.{name}.adapter",
            f"it is trained on {tuning.model}, revision {tuning.revision or 'unset'}. Give the "
            "agent that `model` and `options.revision`.",
        )
