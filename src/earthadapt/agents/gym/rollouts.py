"""The jobs that roll an agent out on EO-Gym's questions, and that have a model judge its answers.

They turn the environment's observations into Inspect's messages, as fine-tuning does too. Judging
is a job of its own, so that another judge repeats no rollout. `scoring.py` reads the episodes.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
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
from earthadapt.agents.gym import trajectories
from earthadapt.agents.gym.environment import EOGym, Observation, action_of, check_scenes
from earthadapt.agents.gym.served import ServedGym, check_release
from earthadapt.agents.gym.trajectories import IMAGE_MARK, Trajectory
from earthadapt.agents.gym.workspace import Picture, Site, data_url
from earthadapt.agents.jsonl import Episode
from earthadapt.agents.models.rollout import open_model, roll_out
from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.gym_settings import DETECTOR_CODE, DetectorSettings, Rules, ToolServer
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job

JUDGE_PROMPT = """\
Does the candidate mean the same as the reference? Reply with yes or no alone.
Question: {question}
Reference: {reference}
Candidate: {candidate}"""
YES = re.compile(r"\W*yes\b", re.IGNORECASE)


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
    """Write `rollouts` episodes of each question, on the study's own archives."""
    questions = load_questions(job, archive)
    sites = {site for _, site in questions}
    # Loaded by name, so that episodes without a detector need no torch and no model's code hash.
    detect = load(DETECTOR_CODE)(job, detector, sites) if detector else None
    describe = None
    if describer:
        model = open_model(describer, job.inputs.get("describer adapter"), temperature=0)
        describe = partial(_describe, model)
    samples = _samples((question for question, _ in questions), rollouts)
    loop = _gym_solver(lambda: EOGym(questions, rules, detect, describe))
    roll_out(job, agent, samples, _episode, {"temperature": temperature}, solver=loop)


def roll_out_released(
    job: Job, agent: Agent, rules: Rules, rollouts: int, temperature: float, server: ToolServer
) -> None:
    """Write `rollouts` episodes of each question, on the released benchmark's tool server."""
    questions = trajectories.read_trajectories(job.inputs["trajectories"])
    check_release(server, questions)
    samples = _samples(questions.values(), rollouts)
    loop = _gym_solver(lambda: ServedGym(questions.values(), rules, server))
    roll_out(job, agent, samples, _episode, {"temperature": temperature}, solver=loop)


def load_questions(job: Job, default_archive: str | None) -> list[tuple[Trajectory, Site]]:
    """Return the job's gold trajectories, each with the site of its unpacked archive."""
    sites: dict[str, Site] = {}
    questions = []
    for origin, question in trajectories.read_gold(job.inputs["trajectories"]).items():
        role = f"archive {question.archive or default_archive}"
        if role not in sites:
            archive = Archive.unpack(job.inputs[role], job.scratch / role, with_labels=True)
            sites[role] = Site(archive)
        check_scenes(origin, question, sites[role])
        questions.append((question, sites[role]))
    return questions


def _samples(questions: Iterable[Trajectory], rollouts: int) -> list[Sample]:
    return [
        Sample(gold.question, id=f"{gold.id}/{number}", metadata={"id": gold.id, "rollout": number})
        for gold in questions
        for number in range(1, rollouts + 1)
    ]


@solver
def _gym_solver(make_env: Callable[[], EOGym]) -> Solver:
    """Roll out the question that a sample names by `id`, and store its `messages` for scoring."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        env, model = make_env(), get_model()
        obs, info = env.reset(options={"id": state.metadata["id"]})
        state.messages, tools = opening_messages(obs, info)
        question = f"{IMAGE_MARK}\n" * len(obs["images"]) + obs["text"]
        log: list[dict[str, Any]] = [
            {"role": "system", "content": info["prompt"]},
            {"role": "user", "content": question},
        ]
        while True:
            state.output = await model.generate(state.messages, tools)
            message = state.output.message
            state.messages.append(message)
            calls = message.tool_calls or []
            allowed = calls[: info["calls_left"]]
            if allowed or not calls:
                tool_calls = {"tool_calls": [_openai_call(c) for c in allowed]} if allowed else {}
                log.append({"role": "assistant", "content": message.text, **tool_calls})
            for call in allowed:
                action = action_of(**_openai_call(call)["function"])
                obs, *_, info = await to_thread.run_sync(env.step, action)
                state.messages.append(tool_message(call, obs))
                log.append({"role": "tool", "tool_call_id": call.id, "content": obs["text"]})
            if not calls or allowed != calls:  # a final reply, or a call beyond the budget
                state.store.set("messages", log)
                return state

    return solve


def _openai_call(call: ToolCall) -> dict[str, Any]:
    arguments = "(not JSON)" if call.parse_error else json.dumps(call.arguments)
    function = {"name": call.function, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _episode(state: TaskState) -> Episode:
    return {**state.metadata, "messages": state.store.get("messages")}


def _describe(model: Model, picture: Picture, prompt: str) -> str:
    """Ask a vision model about a picture. This runs in the worker thread of a tool call."""
    message = ChatMessageUser(content=_content({"text": prompt, "images": [picture]}))
    return from_thread.run(lambda: model.generate([message])).completion


def opening_messages(obs: Observation, info: dict) -> tuple[list[ChatMessage], list[ToolInfo]]:
    """Convert the result of `EOGym.reset` into an episode's first messages and its tools."""
    system = ChatMessageSystem(content=info["prompt"])
    user = ChatMessageUser(content=_content(obs, info.get("captions", ())))
    return [system, user], [ToolInfo.model_validate(schema) for schema in info["tools"]]


def tool_message(call: ToolCall, obs: Observation) -> ChatMessageTool:
    """Convert the observation that follows a call into the message that answers it."""
    return ChatMessageTool(content=_content(obs), tool_call_id=call.id, function=call.function)


def _content(obs: Observation, captions: Sequence[str] = ()) -> list[Content]:
    """Return the text and then the images, each after its caption if it has one."""
    content: list[Content] = [ContentText(text=obs["text"])]
    for picture, caption in zip_longest(obs["images"], captions):
        if caption:
            content.append(ContentText(text=caption))
        content.append(ContentImage(image=data_url(picture)))
    return content


def judge_answers(job: Job, agent: Agent) -> None:
    """Write a verdict on each rollout. The judge is asked only about answers that do not match."""
    samples = []
    rollouts = trajectories.read_rollouts(job.inputs["played"], job.inputs["trajectories"])
    for gold, number, rollout in rollouts:
        answer, truth = trajectories.final_answer(rollout.reply), gold.gt_answer
        prompt = JUDGE_PROMPT.format(question=gold.question, reference=truth, candidate=answer)
        matches = trajectories.answers_match(answer, truth)
        right = None if answer and not matches else matches  # None is left to the judge
        metadata = {"id": gold.id, "rollout": number, "right": right}
        samples.append(Sample(prompt, id=f"{gold.id}/{number}", metadata=metadata))
    roll_out(job, agent, samples, _verdict, {"temperature": 0}, solver=_judge_solver())


@solver
def _judge_solver() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return await generate(state) if state.metadata["right"] is None else state

    return solve


def _verdict(state: TaskState) -> Episode:
    if state.metadata["right"] is not None:
        return dict(state.metadata)
    reply = state.output.completion
    return {**state.metadata, "right": bool(YES.match(reply)), "said": reply}
