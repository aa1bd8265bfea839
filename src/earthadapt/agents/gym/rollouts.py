"""From the environment to Inspect's messages, for playing and for fine-tuning alike.

The job that lets an agent play every question.

The job that has a model judge the answers. Another judge replays no episode.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from anyio import from_thread, to_thread
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessage,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    Content,
    ContentImage,
    ContentText,
    Model,
    get_model,
)
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolCall, ToolInfo

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.gym.environment import EOGym, Observation, action_of, checked
from earthadapt.agents.gym.released import require_images
from earthadapt.agents.gym.served import ServedGym, require_running
from earthadapt.agents.gym.trajectories import (
    IMAGE_MARK,
    Trajectory,
    final_answer,
    matches,
    read_gold,
    read_played,
    read_trajectories,
)
from earthadapt.agents.gym.workspace import Describer, Picture, Site, data_url
from earthadapt.agents.jsonl import Episode
from earthadapt.agents.models.rollout import open_model, roll_out
from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.gym_settings import DETECTOR_CODE, DetectorSettings, Rules, ToolServer
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job


def questions_of(job: Job, default_archive: str | None) -> list[tuple[Trajectory, Site]]:
    sites: dict[str, Site] = {}
    questions = []
    for place, question in read_gold(job.inputs["trajectories"]).items():
        name = f"archive {question.archive or default_archive}"
        if name not in sites:
            unpacked = Archive.unpack(job.inputs[name], job.scratch / name, with_labels=True)
            sites[name] = Site(unpacked)
        questions.append((checked(place, question, sites[name]), sites[name]))
    return questions


def opening(seen: Observation, info: dict[str, Any]) -> tuple[list[ChatMessage], list[ToolInfo]]:
    messages: list[ChatMessage] = [
        ChatMessageSystem(content=info["prompt"]),
        ChatMessageUser(content=content_of(seen, info.get("captions", ()))),
    ]
    return messages, [ToolInfo.model_validate(schema) for schema in info["tools"]]


def result(call: ToolCall, seen: Observation) -> ChatMessageTool:
    return ChatMessageTool(content=content_of(seen), tool_call_id=call.id, function=call.function)


def content_of(seen: Observation, captions: Sequence[str] = ()) -> list[Content]:
    """Return the text and then the images, each after its caption if it has one."""
    content: list[Content] = [ContentText(text=seen["text"])]
    for picture, caption in zip_longest(seen["images"], captions):
        if caption:
            content.append(ContentText(text=caption))
        content.append(ContentImage(image=data_url(picture)))
    return content


UNREADABLE = "(not JSON)"


def roll_out_questions(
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


def roll_out_released(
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
    roll_out(job, agent, samples, _outcome, {"temperature": temperature}, solver=playing)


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


PROMPT = """\
Does the candidate mean the same as the reference? Reply with yes or no alone.
Question: {question}
Reference: {reference}
Candidate: {candidate}"""
YES = re.compile(r"\W*yes\b", re.IGNORECASE)


def judge_answers(job: Job, agent: Agent) -> None:
    gold, samples = read_trajectories(job.inputs["trajectories"]).values(), []
    for question, rollout, played in read_played(job.inputs["played"], gold):
        answer, wanted = final_answer(played.reply), question.gt_answer
        prompt = PROMPT.format(question=question.question, reference=wanted, candidate=answer)
        plain = True if matches(answer, wanted) else None if answer else False
        notes = {"id": question.id, "rollout": rollout, "right": plain}
        samples.append(Sample(prompt, id=f"{question.id}/{rollout}", metadata=notes))
    roll_out(job, agent, samples, _verdict, {"temperature": 0}, solver=_asking_if_in_doubt())


@solver
def _asking_if_in_doubt() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return await generate(state) if state.metadata["right"] is None else state

    return solve


def _verdict(state: TaskState) -> Episode:
    if state.metadata["right"] is not None:
        return dict(state.metadata)
    said = state.output.completion
    return {**state.metadata, "right": bool(YES.match(said)), "said": said}
