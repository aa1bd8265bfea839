"""From the environment to Inspect's messages, for playing and for fine-tuning alike."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    Content,
    ContentImage,
    ContentText,
)
from inspect_ai.tool import ToolCall, ToolInfo

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.gym.environment import Observation, checked
from earthadapt.agents.gym.pictures import data_url
from earthadapt.agents.gym.site import Site
from earthadapt.agents.gym.trajectories import Trajectory, read_gold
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
