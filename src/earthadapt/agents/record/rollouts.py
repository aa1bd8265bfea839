"""The job that puts one view's EarthRecord questions to an agent.

The agent gets Inspect's bash and Python in a sandbox, and the tools defined here: an editor, an
image viewer and `submit`. Episodes of questions that have not changed are reused from the job's
earlier files. `analysis.py` scores the episodes.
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
from earthadapt.agents.models.rollout import roll_out
from earthadapt.agents.record import bubblewrap, sandboxes
from earthadapt.agents.record.questions import INSUFFICIENT, AnswerField, AskedQuestion
from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.record_settings import Limits, RecordSettings, ViewFolder
from earthadapt.keys import stages
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import DATA
from earthadapt.storage.manifests import manifest_file, manifest_of, verify_checksum

MAX_IMAGE_BYTES = 8 << 20
IMAGE_FORMATS = ("PNG", "JPEG")
ANSWER = "answer"  # the key under which `submit` stores its arguments
VALUE_SCHEMAS: dict[str, dict[str, Any]] = {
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
COMMON_SCHEMAS = {
    "confidence": {"type": "number", "description": "That the conclusion is right, from 0 to 100."},
    "datasets_used": {
        "type": "array",
        "items": {"type": "string"},
        "description": "Of the record.",
    },
    "method_summary": {"type": "string", "description": "How you came to the answer."},
    "caveats": {"type": "string", "description": "What might make it wrong."},
}
RECORD_PROMPT = (
    "You analyse the satellite record of one site. It lies in /data, read-only, and "
    "/data/README.md describes it. Write your own files in /work. There is no network. Work the "
    "answer out from the record, and give it with the submit tool."
)
CLOSED_BOOK_PROMPT = (
    "You are asked about one site, and have none of its data. Answer from what you know, with the "
    "submit tool."
)
ABSTAINING_PROMPT = f" Where a question cannot be settled, answer {INSUFFICIENT}."


def roll_out_view(
    job: Job,
    agent: Agent,
    questions: Sequence[AskedQuestion],
    setting: str,
    passes: int,
    limits: Limits,
    folder: ViewFolder | None,
    record: RecordSettings,
) -> None:
    """Write `passes` episodes of each question. The view is `folder`, or else the input `view`."""
    closed_book = setting == "closed_book"
    earlier = _earlier_episodes(job, questions)
    samples, reused = [], {}
    for index, question in enumerate(questions):
        text = _with_location(question) if closed_book else question.question
        for number in range(1, passes + 1):
            metadata = {"question": question.id, "pass": number}
            samples.append(Sample(text, id=f"{index}-{number}", metadata=metadata))
            if (question.id, number) in earlier:
                reused[samples[-1].id] = earlier[question.id, number]
    roll_out(
        job,
        agent,
        samples,
        _episode,
        reused=reused,
        name="earthrecord",
        solver=_analyst({question.id: question for question in questions}, setting, limits),
        sandbox=None if closed_book else _sandbox(job, folder, record),
        working_limit=limits.seconds,  # waiting for a rate limit does not count
        message_limit=limits.messages,
    )


def _with_location(question: AskedQuestion) -> str:
    site = question.location
    text = site if isinstance(site, str) else json.dumps(site)
    return f"{question.question}\n\nThe site: {text}" if site else question.question


def _analyst(questions: dict[str, AskedQuestion], setting: str, limits: Limits) -> Solver:
    """Return Inspect's ReAct loop, with the setting's tools and each question's own `submit`."""
    closed_book = setting == "closed_book"
    offered: list[Tool | ToolDef] = []
    if not closed_book:
        offered = [bash(limits.call_seconds), python(limits.call_seconds), _text_editor()]
        if setting != "no_image":
            offered.append(_image_viewer())
    instructions = (CLOSED_BOOK_PROMPT if closed_book else RECORD_PROMPT) + ABSTAINING_PROMPT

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


def _episode(state: TaskState) -> Episode:
    """Return what is stored of a finished sample: its answer, and its messages without images."""
    messages = []
    for message in state.messages:
        entry: dict[str, Any] = {"role": message.role, "content": message.text}
        if message.role == "tool" and message.error:
            entry["error"] = message.error.message
        if message.role == "assistant" and message.tool_calls:
            entry["calls"] = [[call.function, call.arguments] for call in message.tool_calls]
        messages.append(entry)
    answer = state.store.get(ANSWER)
    return {
        **state.metadata,
        "status": "unanswered" if answer is None else "submitted",
        "answer": answer,
        "tool_calls": sum(message.role == "tool" for message in state.messages),
        "messages": messages,
    }


def _sandbox(job: Job, folder: ViewFolder | None, record: RecordSettings) -> SandboxEnvironmentSpec:
    kind = sandboxes.choose_sandbox(record.sandbox)
    scratch = job.scratch.resolve()
    if folder:
        view = folder.path.resolve()
    else:
        view = Archive.unpack(job.inputs["view"], scratch / "view", with_labels=False).folder
    if kind == "docker":
        context = scratch / "docker"
        context.mkdir(exist_ok=True)
        (context / "Dockerfile").write_text(sandboxes.DOCKERFILE)
        cpus = sandboxes.docker_cpu_count()
        compose = sandboxes.compose_file(view, record.limits, record.image, cpus)
        (context / "compose.yaml").write_text(json.dumps(compose))
        return SandboxEnvironmentSpec("docker", str(context / "compose.yaml"))
    hidden = Path.cwd(), record.file("references"), record.file("questions")
    layout = bubblewrap.Layout(view=view, scratch=scratch, hidden=hidden, limits=record.limits)
    return SandboxEnvironmentSpec(bubblewrap.NAME, layout)


def submit_tool(question: AskedQuestion, closed_book: bool) -> ToolDef:
    """Return the tool that ends an episode. Its parameters are the fields of the answer."""

    async def submit(**kwargs: Any) -> str:
        store().set(ANSWER, kwargs)
        return "The answer is submitted."

    properties = {field.name: _field_schema(field) for field in question.fields} | COMMON_SCHEMAS
    if closed_book:
        del properties["datasets_used"]
    parameters = ToolParams.model_validate({"properties": properties, "required": [*properties]})
    return ToolDef(submit, "submit", "Give your answer. This ends the episode.", parameters)


def _field_schema(field: AnswerField) -> dict[str, Any]:
    """Return the JSON schema of one field of an answer."""
    words = field.choices if field.kind == "choice" else field.alt or ()
    word_schema = {"type": "string", "enum": list(dict.fromkeys([*words, INSUFFICIENT]))}
    schema: dict[str, Any] = {"anyOf": [VALUE_SCHEMAS[field.kind], word_schema]}
    if field.kind == "ci":
        schema = {"anyOf": [VALUE_SCHEMAS["ci"], NULL]}
    elif field.kind == "choice" and field.choices:
        schema = word_schema
    elif field.alt:
        schema["anyOf"].append(NULL)
    description = f"{field.desc or field.name} {HINTS.get(field.kind, '')}".strip()
    return schema | {"description": description}


def _image_viewer() -> ToolDef:
    async def view_image(path: str) -> ContentImage:
        content = await sandbox().read_file(path, text=False)
        if len(content) > MAX_IMAGE_BYTES:
            raise ToolError(f"The limit is {MAX_IMAGE_BYTES >> 20} MiB. Make it smaller.")
        try:
            with Image.open(BytesIO(content), formats=IMAGE_FORMATS) as image:
                image.load()
                kind = image.get_format_mimetype()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ToolError("This is no whole PNG or JPEG file. Draw one with Python.") from error
        return ContentImage(image=f"data:{kind};base64,{b64encode(content).decode()}")

    return ToolDef(view_image, "view_image", "Look at a PNG or JPEG file.", {"path": "The file."})


def _text_editor() -> ToolDef:
    """Return a simple editor. Inspect's own needs a server that outlives a call."""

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


def _earlier_episodes(
    job: Job, questions: Sequence[AskedQuestion]
) -> dict[tuple[str, int], Episode]:
    """Return reusable episodes of the same agent, view and limits, by question id and pass."""
    folder, suffix = DATA / job.label, stages.EPISODES.suffix
    # A manifest without its file means that the user deleted the episodes to have them run again.
    if manifest_file(folder / f"{job.key}{suffix}").exists():
        return {}
    episodes: dict[tuple[str, int], Episode] = {}
    for path in sorted(folder.glob(f"*{suffix}"), key=lambda path: path.stat().st_mtime):
        recipe = manifest_of(path).recipe
        if not recipe or _conditions(recipe) != _conditions(job.recipe):
            continue
        unchanged = {
            question.id
            for question in questions
            if question.model_dump(mode="json") in recipe["settings"]["questions"]
            and set(question.corrections) <= set(recipe.get("corrections", ()))
        }
        with suppress(UserError):  # a damaged file's episodes are run again
            verify_checksum(path)
            for episode in read_episodes(path):
                if episode["question"] in unchanged:
                    episodes[episode["question"], episode["pass"]] = episode
    return episodes


def _conditions(recipe: Mapping[str, Any]) -> list[Any]:
    """Return all that an episode depends on, apart from its question."""
    settings = recipe["settings"] | {"questions": None, "passes": None}
    return [recipe["code"], recipe["inputs"], settings]
