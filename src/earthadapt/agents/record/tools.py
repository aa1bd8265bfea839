"""The agent's tools, besides Inspect's bash and Python."""

from base64 import b64encode
from io import BytesIO
from typing import Any

from inspect_ai.model import ContentImage
from inspect_ai.tool import ToolDef, ToolError, ToolParams
from inspect_ai.util import sandbox, store
from PIL import Image

from earthadapt.agents.record.questions import INSUFFICIENT, AnswerField, Asked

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
