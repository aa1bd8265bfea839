"""The job that puts one view's questions to an agent."""

import json
from collections.abc import Sequence
from pathlib import Path

from inspect_ai.agent import AgentPrompt, AgentSubmit, as_solver, react
from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import Tool, ToolDef, bash, python
from inspect_ai.util import SandboxEnvironmentSpec

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.episodes import Episode
from earthadapt.agents.models.playing import play, transcript
from earthadapt.agents.record import bubblewrap, sandboxes, tools
from earthadapt.agents.record.earlier import earlier_episodes
from earthadapt.agents.record.questions import INSUFFICIENT, Asked
from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.record import Limits, RecordSettings, ViewFolder
from earthadapt.runtime.job import Job

WITH_THE_RECORD = (
    "You analyse the satellite record of one site. It lies in /data, read-only, and "
    "/data/README.md describes it. Write your own files in /work. There is no network. Work the "
    "answer out from the record, and give it with the submit tool."
)
CLOSED_BOOK = (
    "You are asked about one site, and have none of its data. Answer from what you know, with the "
    "submit tool."
)
ON_ABSTAINING = f" Where a question cannot be settled, answer {INSUFFICIENT}."


def play_view(
    job: Job,
    agent: Agent,
    questions: Sequence[Asked],
    setting: str,
    passes: int,
    limits: Limits,
    folder: ViewFolder | None,
    record: RecordSettings,
) -> None:
    closed_book = setting == "closed_book"
    samples = [
        Sample(
            question.question + _location(question) * closed_book,
            id=f"{place}-{number}",
            metadata={"question": question.id, "pass": number},
        )
        for place, question in enumerate(questions)
        for number in range(1, passes + 1)
    ]
    played = earlier_episodes(job, questions)
    ids = {
        (each.metadata["question"], each.metadata["pass"]): each.id
        for each in samples
        if each.metadata
    }
    play(
        job,
        agent,
        samples,
        _outcome,
        earlier={ids[place]: played[place] for place in ids.keys() & played.keys()},
        name="earthrecord",
        solver=_analyst({each.id: each for each in questions}, setting, limits),
        sandbox=None if closed_book else _sandbox(job, folder, record),
        working_limit=limits.seconds,  # waiting for a rate limit does not count
        message_limit=limits.messages,
    )


def _location(question: Asked) -> str:
    place = question.location
    return (
        f"\n\nThe site: {place if isinstance(place, str) else json.dumps(place)}" if place else ""
    )


def _analyst(questions: dict[str, Asked], setting: str, limits: Limits) -> Solver:
    closed_book = setting == "closed_book"
    offered: list[Tool | ToolDef] = []
    if not closed_book:
        offered = [bash(limits.call_seconds), python(limits.call_seconds), tools.text_editor()]
        if setting != "no_image":
            offered.append(tools.image_viewer())
    instructions = (CLOSED_BOOK if closed_book else WITH_THE_RECORD) + ON_ABSTAINING

    @solver
    def analyst() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            submit = tools.submit_tool(questions[state.metadata["question"]], closed_book)
            loop = react(
                prompt=AgentPrompt(instructions, None, None, None),
                tools=offered,
                submit=AgentSubmit(tool=submit, keep_in_messages=True),
            )
            return await as_solver(loop)(state, generate)

        return solve

    return analyst()


def _outcome(state: TaskState) -> Episode:
    answer = state.store.get(tools.ANSWER)
    return {
        **state.metadata,
        "status": "unanswered" if answer is None else "submitted",
        "answer": answer,
        "tool_calls": sum(message.role == "tool" for message in state.messages),
        "messages": transcript(state),
    }


def _sandbox(job: Job, folder: ViewFolder | None, record: RecordSettings) -> SandboxEnvironmentSpec:
    kind, scratch = sandboxes.choose_sandbox(record.sandbox), job.scratch.resolve()
    if folder:
        view = folder.path.resolve()
    else:
        view = Archive.unpack(job.inputs["view"], scratch / "view", with_labels=False).folder
    if kind == "docker":
        context = scratch / "docker"
        context.mkdir(exist_ok=True)
        (context / "Dockerfile").write_text(sandboxes.DOCKERFILE)
        compose = sandboxes.compose_file(
            view, record.limits, record.image, sandboxes.dockers_cpus()
        )
        (context / "compose.yaml").write_text(json.dumps(compose))
        return SandboxEnvironmentSpec("docker", str(context / "compose.yaml"))
    hidden = Path.cwd(), record.file("references"), record.file("questions")
    layout = bubblewrap.Layout(view=view, scratch=scratch, hidden=hidden, limits=record.limits)
    return SandboxEnvironmentSpec(bubblewrap.NAME, layout)
