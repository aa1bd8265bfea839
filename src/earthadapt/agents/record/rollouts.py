"""The agent's tools, besides Inspect's bash and Python.

Episodes that need not be played again, though another question of their view has changed.

The job that puts one view's questions to an agent.
"""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from inspect_ai.agent import AgentPrompt, AgentSubmit, as_solver, react
from inspect_ai.dataset import Sample
from inspect_ai.model import ContentImage
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import Tool, ToolDef, ToolError, ToolParams, bash, python
from inspect_ai.util import SandboxEnvironmentSpec, sandbox, store
from PIL import Image

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.jsonl import Episode, read_episodes
from earthadapt.agents.models.rollout import roll_out, transcript
from earthadapt.agents.record import bubblewrap, sandboxes
from earthadapt.agents.record.questions import INSUFFICIENT, AnswerField, Asked
from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.record_settings import Limits, RecordSettings, ViewFolder
from earthadapt.keys import stages
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import DATA
from earthadapt.storage.manifests import manifest_file, verify_checksum
from earthadapt.storage.reuse import manifest_or_provenance

LARGEST_IMAGE_BYTES = 8 << 20
IMAGE_FORMATS = ("PNG", "JPEG")
ANSWER = "answer"
VALUES: dict[str, dict[str, Any]] = {
    "choice": {"type": "integer"},  # if it lists no options
    "num": {"type": "number"},
    "year": {"type": "integer"},
    "month": {"type": "integer"},
    "set": {"type": "array", "items": {"type": "integer"}},
    "ci": {"type": "array", "items": {"type": "number"}},
}
NULL = {"type": "null"}
HINTS = {
    "month": "From 1 to 12.",
    "set": "A list of years.",
    "ci": "The lower and upper end, or null.",
}
ABOUT_THE_ANSWER = {
    "confidence": {"type": "number", "description": "That the conclusion is right, from 0 to 100."},
    "datasets_used": {
        "type": "array",
        "items": {"type": "string"},
        "description": "Of the record.",
    },
    "method_summary": {"type": "string", "description": "How you came to the answer."},
    "caveats": {"type": "string", "description": "What might make it wrong."},
}


def submit_tool(question: Asked, closed_book: bool) -> ToolDef:
    async def submit(**kwargs: Any) -> str:
        store().set(ANSWER, kwargs)
        return "The answer is submitted."

    properties = {field.name: _schema(field) for field in question.fields} | {
        name: schema
        for name, schema in ABOUT_THE_ANSWER.items()
        if not (closed_book and name == "datasets_used")
    }
    parameters = ToolParams.model_validate({"properties": properties, "required": [*properties]})
    return ToolDef(submit, "submit", "Give your answer. This ends the episode.", parameters)


def _schema(field: AnswerField) -> dict[str, Any]:
    words = [*(field.choices if field.kind == "choice" else field.alt or ()), INSUFFICIENT]
    worded = {"type": "string", "enum": list(dict.fromkeys(words))}
    schema: dict[str, Any] = {"anyOf": [VALUES[field.kind], worded]}
    if field.kind == "ci":
        schema = {"anyOf": [VALUES["ci"], NULL]}
    elif field.kind == "choice" and field.choices:
        schema = worded
    elif field.alt:
        schema["anyOf"].append(NULL)
    return schema | {
        "description": f"{field.desc or field.name} {HINTS.get(field.kind, '')}".strip()
    }


def image_viewer() -> ToolDef:
    async def view_image(path: str) -> ContentImage:
        content = await sandbox().read_file(path, text=False)
        if len(content) > LARGEST_IMAGE_BYTES:
            raise ToolError(f"The limit is {LARGEST_IMAGE_BYTES >> 20} MiB. Make it smaller.")
        try:
            with Image.open(BytesIO(content), formats=IMAGE_FORMATS) as image:
                image.load()
                kind = image.get_format_mimetype()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ToolError("This is no whole PNG or JPEG file. Draw one with Python.") from error
        return ContentImage(image=f"data:{kind};base64,{b64encode(content).decode()}")

    return ToolDef(view_image, "view_image", "Look at a PNG or JPEG file.", {"path": "The file."})


def text_editor() -> ToolDef:
    """Inspect's own needs a server that outlives a call."""

    async def edit(path: str, new: str | None = None, old: str | None = None) -> str:
        text = await sandbox().read_file(path) if old or new is None else ""
        if new is None:
            return text
        if old and text.count(old) != 1:
            raise ToolError(f"`old` occurs {text.count(old)} times, and must occur once.")
        await sandbox().write_file(path, text.replace(old, new) if old else new)
        return f"{path} is written."

    parameters = {
        "path": "The file. Alone, it is shown.",
        "new": "Its new content, or what replaces `old`.",
        "old": "A text that occurs once in it.",
    }
    return ToolDef(edit, "text_editor", "Show, write or edit a text file.", parameters)


SUFFIX = stages.EPISODES.suffix


def earlier_episodes(job: Job, questions: Sequence[Asked]) -> dict[tuple[str, int], Episode]:
    """Return those of the same agent, view and limits, by question and pass."""
    folder, found = DATA / job.label, dict[tuple[str, int], Episode]()
    # A file that was made once and is gone has been deleted in order to be played anew.
    if manifest_file(folder / f"{job.key}{SUFFIX}").exists():
        return found
    for path in sorted(folder.glob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime):
        recipe = manifest_or_provenance(path).recipe
        if not recipe or _conditions(recipe) != _conditions(job.recipe):
            continue
        unchanged = {
            question.id
            for question in questions
            if question.model_dump(mode="json") in recipe["settings"]["questions"]
            and set(question.corrections) <= set(recipe.get("corrections", ()))
        }
        with suppress(UserError):  # a damaged file's episodes are played again
            verify_checksum(path)
            episodes = (each for each in read_episodes(path) if each["question"] in unchanged)
            found |= {(each["question"], each["pass"]): each for each in episodes}
    return found


def _conditions(recipe: Mapping[str, Any]) -> list[Any]:
    """Return all that an episode depends on, apart from its question."""
    settings = recipe["settings"] | {"questions": None, "passes": None}
    return [recipe["code"], recipe["inputs"], settings]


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


def roll_out_view(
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
    roll_out(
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
        offered = [bash(limits.call_seconds), python(limits.call_seconds), text_editor()]
        if setting != "no_image":
            offered.append(image_viewer())
    instructions = (CLOSED_BOOK if closed_book else WITH_THE_RECORD) + ON_ABSTAINING

    @solver
    def analyst() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            submit = submit_tool(questions[state.metadata["question"]], closed_book)
            loop = react(
                prompt=AgentPrompt(instructions, None, None, None),
                tools=offered,
                submit=AgentSubmit(tool=submit, keep_in_messages=True),
            )
            return await as_solver(loop)(state, generate)

        return solve

    return analyst()


def _outcome(state: TaskState) -> Episode:
    answer = state.store.get(ANSWER)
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
