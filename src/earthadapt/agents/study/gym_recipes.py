"""The recipes of EO-Gym's episodes, scores and LoRA adapters, which `plan.py` puts into a study.

Making them checks the settings and the trajectories, so a mistake shows before any job starts.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from earthadapt.agents.gym.trajectories import read_gold, read_trajectories
from earthadapt.agents.study import gym_settings
from earthadapt.agents.study.agent import Agent, episodes_artifact
from earthadapt.agents.study.gym_settings import DetectorSettings, GymSettings, LoraSettings, Rules
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, Inputs
from earthadapt.runtime.errors import FieldError, UserError, unknown_name_message
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan

MODEL_ROLES = ("checkpoint", "weights", "embeddings")
Origins = dict[tuple[object, ...], str]  # `file: line n`, by a question's archive, images and words


class GymRecipes:
    """The recipes of EO-Gym. Without `gym` it has only adapters, which EarthRecord may use."""

    def __init__(
        self,
        gym: GymSettings | None,
        fine_tuning: Mapping[str, LoraSettings],
        agents: Mapping[str, Agent],
        archives: Mapping[str, Artifact],
    ) -> None:
        self._gym = gym
        self._agents = agents
        self._archives = archives
        self._rules = gym.rules if gym else Rules()
        self._inputs: Inputs = {}  # of every agent's episodes
        self._tested: Origins = {}
        self.detector_plan: Plan | None = None
        if gym:
            self._collect_inputs(gym)
        self._adapters = {name: self._adapter(name, lora) for name, lora in fine_tuning.items()}
        for name, agent in agents.items():
            if agent.adapter:
                _check_base_model(name, agent, fine_tuning[agent.adapter])

    def adapter(self, agent: str) -> dict[str, Artifact]:
        """Return the input `adapter` of an agent's episodes, or nothing if it has none."""
        name = self._agents[agent].adapter
        return {"adapter": self._adapters[name]} if name else {}

    def scores(self, study: str, agents: Collection[str]) -> Artifact:
        """Return the recipe of the agents' scores."""
        assert self._gym
        inputs: Inputs = {"trajectories": self._gym.trajectories}
        for agent in agents:
            inputs |= {f"{agent} {role}": recipe for role, recipe in self.episodes(agent).items()}
        return Artifact(
            stages.SENTINEL,
            f"{study}/eogym",
            "earthadapt.agents.gym.scoring:write_scores",
            {"study": study, "agents": list(agents)},
            inputs,
            exports=gym_settings.gym_files(study),
        )

    def episodes(self, agent: str) -> dict[str, Artifact]:
        """Return the recipes of an agent's rollouts (`played`) and their verdicts (`judged`)."""
        assert self._gym
        rollouts = self._rollouts(self._gym, agent)
        if not (judge := self._gym.judge):
            return {"played": rollouts}
        name = f"eogym/{agent}/judged"
        function = "earthadapt.agents.gym.rollouts:judge_answers"
        inputs: Inputs = {"trajectories": self._gym.trajectories, "played": rollouts}
        inputs |= self.adapter(judge)
        judged = episodes_artifact(name, function, self._agents[judge], {}, inputs)
        return {"played": rollouts, "judged": judged}

    def _rollouts(self, gym: GymSettings, agent_name: str) -> Artifact:
        name, agent = f"eogym/{agent_name}/played", self._agents[agent_name]
        inputs: Inputs = {**self._inputs, **self.adapter(agent_name)}
        settings = {"rules": self._rules, "rollouts": gym.rollouts, "temperature": gym.temperature}
        if gym.server:
            function = "earthadapt.agents.gym.rollouts:roll_out_released"
            return episodes_artifact(name, function, agent, settings, inputs, server=gym.server)
        describer = self._agents[gym.describer] if gym.describer else None
        uses, plugins = (describer.loaded_by_name, describer.plugins) if describer else ((), ())
        if describer and describer.adapter:
            inputs["describer adapter"] = self._adapters[describer.adapter]
        if isinstance(checkpoint := inputs.get("checkpoint"), Artifact):
            uses += (gym_settings.DETECTOR_CODE, *checkpoint.also_uses)
            plugins += checkpoint.plugins
        settings |= {"archive": gym.archive, "describer": describer, "detector": gym.detector}
        function = "earthadapt.agents.gym.rollouts:roll_out_questions"
        return episodes_artifact(name, function, agent, settings, inputs, uses, plugins)

    def _collect_inputs(self, gym: GymSettings) -> None:
        """Check the files and names in the settings, and collect the inputs of the episodes."""
        if gym.server:
            gym_settings.read_tools(gym.server.tools_file)
            read_trajectories(gym.trajectories)
            gym.server.read_prompt()
            self._inputs = {"trajectories": gym.trajectories, "tools": gym.server.tools_file}
            if gym.server.prompt_file:
                self._inputs["prompt"] = gym.server.prompt_file
        else:
            self._inputs, self._tested = self._questions("eogym", gym.trajectories, gym.archive)
        for field, name in (("judge", gym.judge), ("describer", gym.describer)):
            if name is not None and name not in self._agents:
                message = unknown_name_message("agent", name, self._agents)
                raise FieldError(f"eogym.{field}", message)
        if gym.detector:
            self.detector_plan = Plan(load_grid({"study": str(gym.detector.study)}))
            self._inputs |= _detector_inputs(self.detector_plan, gym.detector)

    def _adapter(self, name: str, settings: LoraSettings) -> Artifact:
        archive = settings.archive or (self._gym.archive if self._gym else None)
        inputs, origins = self._questions(f"fine_tuning.{name}", settings.trajectories, archive)
        for question, origin in origins.items():
            if question in self._tested:
                raise FieldError(
                    f"fine_tuning.{name}.trajectories",
                    f"{origin} is the question that is tested at {self._tested[question]}. "
                    "Train on other questions.",
                )
        return Artifact(
            stages.ADAPTER,
            name,
            "earthadapt.agents.gym.fine_tuning:make_adapter",
            {"settings": settings, "rules": self._rules, "archive": archive},
            inputs,
            reuse_from="agents/adapters/*",
        )

    def _questions(self, section: str, file: Path, default: str | None) -> tuple[Inputs, Origins]:
        """Return the inputs that a file's questions need, and where each question stands in it."""
        if default is not None and default not in self._archives:
            message = unknown_name_message("archive", default, self._archives)
            raise FieldError(f"{section}.archive", message)
        inputs: Inputs = {"trajectories": file}
        origins: Origins = {}
        for origin, gold in read_gold(file).items():
            if not (name := gold.archive or default):
                raise FieldError(
                    f"{section}.archive",
                    f"is required, as {origin} names none. The released benchmark needs `server` "
                    "instead.",
                )
            if name not in self._archives:
                message = unknown_name_message("archive", name, self._archives)
                raise UserError(f"{origin}: archive: {message}")
            inputs[f"archive {name}"] = self._archives[name]
            origins[name, gold.images, *gold.question.lower().split()] = origin
        return inputs, origins


def _detector_inputs(plan: Plan, settings: DetectorSettings) -> Inputs:
    """Return the model files of the chosen run, by default the largest budget's first seed."""
    grid = plan.grid
    runs = [
        run
        for run in sorted(grid.runs, key=lambda run: -run.budget)
        if grid.starting_point(run) == run and grid.study.source_of(run.task).task_kind.is_class_map
    ]
    if not runs:
        raise FieldError("eogym.detector.study", f"{grid.file} trains no segmentation model.")
    for field in ("task", "method", "encoder", "budget", "seed"):
        value = getattr(settings, field)
        choices = list(dict.fromkeys(str(getattr(run, field)) for run in runs))
        if value is None and len(choices) > 1 and field in ("task", "encoder"):
            raise FieldError(f"eogym.detector.{field}", f"choose from: {', '.join(choices)}.")
        runs = [run for run in runs if value in (None, getattr(run, field))]
        if not runs:
            what = f"{field} of a trained segmentation model"
            raise FieldError(f"eogym.detector.{field}", unknown_name_message(what, value, choices))
    inputs = plan.records[runs[0]].inputs
    return {role: source for role, source in inputs.items() if role in MODEL_ROLES}


def _check_base_model(name: str, agent: Agent, tuning: LoraSettings) -> None:
    if (agent.model, agent.options.get("revision")) != (tuning.model, tuning.revision):
        raise FieldError(
            f"agents.{name}.adapter",
            f"it is trained on {tuning.model}, revision {tuning.revision or 'unset'}. Give the "
            "agent that `model` and `options.revision`.",
        )
