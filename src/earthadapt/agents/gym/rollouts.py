"""The job that lets an agent play every question."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from anyio import from_thread, to_thread
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, Model, get_model
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolCall

from earthadapt.agents.episodes import Episode
from earthadapt.agents.gym.conversation import content_of, opening, questions_of, result
from earthadapt.agents.gym.environment import EOGym, action_of
from earthadapt.agents.gym.pictures import Picture
from earthadapt.agents.gym.released import require_images
from earthadapt.agents.gym.served import ServedGym, require_running
from earthadapt.agents.gym.trajectories import IMAGE_MARK, Trajectory, read_trajectories
from earthadapt.agents.gym.workspace import Describer
from earthadapt.agents.models.playing import open_model, play
from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.gym_settings import DETECTOR_CODE, DetectorSettings, Rules, ToolServer
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job

UNREADABLE = "(not JSON)"


def play_questions(
    job: Job,
    agent: Agent,
    rules: Rules,
    archive: str | None,
    rollouts: int,
    temperature: float,
    describer: Agent | None,
    detector: DetectorSettings | None,
) -> None:
    questions = questions_of(job, archive)
    # By name, so that verified episodes need no torch and keep their keys when models change.
    sites = {site for _, site in questions}
    detect = load(DETECTOR_CODE)(job, detector, sites) if detector else None
    adapter = job.inputs.get("describer adapter")
    describe = _asking(open_model(describer, adapter, temperature=0)) if describer else None
    playing = in_the_gym(lambda: EOGym(questions, rules, detect, describe))
    _play(job, agent, [each for each, _ in questions], rollouts, temperature, playing)


def play_released(
    job: Job, agent: Agent, rules: Rules, rollouts: int, temperature: float, server: ToolServer
) -> None:
    questions = read_trajectories(job.inputs["trajectories"])
    require_images(server.folder, questions)
    require_running(server)
    playing = in_the_gym(lambda: ServedGym([*questions.values()], rules, server))
    _play(job, agent, questions.values(), rollouts, temperature, playing)


def _play(
    job: Job,
    agent: Agent,
    questions: Iterable[Trajectory],
    rollouts: int,
    temperature: float,
    playing: Solver,
) -> None:
    samples = [
        Sample(each.question, id=f"{each.id}/{n}", metadata={"id": each.id, "rollout": n})
        for each in questions
        for n in range(1, rollouts + 1)
    ]
    play(job, agent, samples, _outcome, {"temperature": temperature}, solver=playing)


@solver
def in_the_gym(environment: Callable[[], EOGym]) -> Solver:
    """Plays the question that a sample's metadata names by `id`, and stores `messages`."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        gym, model = environment(), get_model()
        seen, info = gym.reset(options={"id": state.metadata["id"]})
        state.messages, tools = opening(seen, info)
        asked = f"{IMAGE_MARK}\n" * len(seen["images"]) + seen["text"]
        log: list[dict[str, Any]] = [
            {"role": "system", "content": info["prompt"]},
            {"role": "user", "content": asked},
        ]
        while True:
            state.output = await model.generate(state.messages, tools)
            message = state.output.message
            state.messages.append(message)
            calls = message.tool_calls or []
            allowed = calls[: info["calls_left"]]
            if allowed or not calls:
                made = {"tool_calls": [*map(_logged, allowed)]} if allowed else {}
                log.append({"role": "assistant", "content": message.text, **made})
            for call in allowed:
                action = action_of(call.function, _arguments(call))
                seen, *_, info = await to_thread.run_sync(gym.step, action)
                state.messages.append(result(call, seen))
                log.append({"role": "tool", "tool_call_id": call.id, "content": seen["text"]})
            if not calls or allowed != calls:
                state.store.set("messages", log)
                return state

    return solve


def _arguments(call: ToolCall) -> str:
    return UNREADABLE if call.parse_error else json.dumps(call.arguments)


def _logged(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function, "arguments": _arguments(call)}
    return {"id": call.id, "type": "function", "function": function}


def _outcome(state: TaskState) -> Episode:
    return {**state.metadata, "messages": state.store.get("messages")}


def _asking(model: Model) -> Describer:
    def describe(picture: Picture, prompt: str) -> str:
        asked = ChatMessageUser(content=content_of({"text": prompt, "images": [picture]}))
        return from_thread.run(lambda: model.generate([asked])).completion

    return describe
