"""Tool calls as plain text, which any chat template can carry and a small model can learn."""

import base64
import json
import re
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

from inspect_ai.model import ChatMessage, ChatMessageAssistant, ContentImage
from inspect_ai.tool import ToolCall, ToolInfo
from PIL import Image

FORM = 'Call: name {"argument": value}'
INSTRUCTION = f"To use a tool, end your reply with one line:\n{FORM}\nTools:"
CALL = re.compile(r"^[ \t]*Call:[ \t]*([\w.-]*)\s*", re.MULTILINE | re.IGNORECASE)
LONGEST_RESULT = 2000
DEEPEST_ARGUMENTS = 30
UNNAMED = "unnamed"


class Turn(NamedTuple):
    role: str  # user or assistant, by turns, as some templates demand
    text: str
    images: tuple[str, ...] = ()  # data URLs


def turns_of(messages: Sequence[ChatMessage], tools: Sequence[ToolInfo]) -> list[Turn]:
    listing = "\n".join([INSTRUCTION, *map(_signature, tools)])
    turns = [Turn("user", listing)] if tools else []
    for turn in map(turn_of, messages):
        if turns and turns[-1].role == turn.role:
            last = turns.pop()
            turn = Turn(turn.role, f"{last.text}\n\n{turn.text}", last.images + turn.images)
        turns.append(turn)
    return turns


def turn_of(message: ChatMessage) -> Turn:
    if message.role == "assistant":
        calls = [
            f"Call: {call.function} {json.dumps(call.arguments)}"
            for call in message.tool_calls or ()
            if not call.parse_error  # its text is still in the message
        ]
        return Turn("assistant", "\n".join([message.text, *calls]).strip())
    parts = [] if isinstance(message.content, str) else message.content
    images = tuple(part.image for part in parts if isinstance(part, ContentImage))
    if message.role == "tool":
        result = f"Error: {message.error.message}" if message.error else message.text
        return Turn("user", f"Result: {clipped(result, LONGEST_RESULT)}", images)
    return Turn("user", message.text, images)


def parsed(reply: str, call_id: str) -> ChatMessageAssistant:
    """Parse a reply's first call. What follows it is a result that the model made up."""
    if not (found := CALL.search(reply)):
        return ChatMessageAssistant(content=reply.strip())
    name, thought = found[1] or UNNAMED, reply[: found.start()].strip()
    try:
        arguments, _ = json.JSONDecoder(strict=False).raw_decode(reply, found.end())
        usable = isinstance(arguments, dict) and _depth(arguments) <= DEEPEST_ARGUMENTS
    except (ValueError, RecursionError):
        usable = False
    if usable:
        return ChatMessageAssistant(
            content=thought, tool_calls=[ToolCall(call_id, name, arguments)]
        )
    faulty = ToolCall(call_id, name, {}, parse_error=f"the call is not of the form {FORM}")
    return ChatMessageAssistant(content=reply.strip(), tool_calls=[faulty])


def clipped(text: str, length: int) -> str:
    half = max(1, length // 2)
    return text if len(text) <= length else f"{text[:half]} [...] {text[-half:]}"


def picture_of(url: str) -> Image.Image | None:
    """Decode the image that a URL holds in itself. Nothing is fetched or opened by name."""
    try:
        content = base64.b64decode(url.partition(";base64,")[2])
        return Image.open(BytesIO(content), formats=("PNG", "JPEG", "GIF", "WEBP")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)


def _signature(tool: ToolInfo) -> str:
    schema = tool.parameters.model_dump(exclude_none=True)
    purpose = " ".join(tool.description.strip().split("\n\n")[0].split())
    return f"{tool.name} {_shape(schema)}: {purpose}"


def _shape(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return "|".join(map(json.dumps, schema["enum"]))
    if "anyOf" in schema:
        return "|".join(map(_shape, schema["anyOf"]))
    if "properties" in schema:
        fields = (f'"{name}": {_shape(each)}' for name, each in schema["properties"].items())
        return "{" + ", ".join(fields) + "}"
    if "items" in schema:
        return f"[{_shape(schema['items'])}]"
    kind = schema.get("type", "any")
    return kind if isinstance(kind, str) else "|".join(kind)
