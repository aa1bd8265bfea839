"""The names of EO-Gym's 35 tools. Planning reads them here, without the tools' imports.

EO-Gym's trajectory format: a JSON line a question, with messages in OpenAI's chat form.

Finding the answer in a reply, and judging it without a model.

Played episodes, as trajectories beside their gold ones.
"""

import json
import re
from collections.abc import Iterable, Iterator
from math import isclose
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from earthadapt.agents.jsonl import read_episodes
from earthadapt.runtime.errors import UserError, unknown_name

FAMILIES = {
    "time": (
        "get_optical_image_list",
        "get_previous_optical_image",
        "get_next_optical_image",
        "get_multispectral_list",
        "get_previous_multispectral",
        "get_next_multispectral",
    ),
    "sensor": ("get_sar_from_optical", "get_optical_from_sar"),
    "space": (
        "crop_optical_or_sar_image",
        "crop_multispectral_image",
        "zoom_out_optical_image",
        "move_up_optical_image",
        "move_down_optical_image",
        "move_left_optical_image",
        "move_right_optical_image",
    ),
    "detection": (
        "get_object_bbox_by_optical_image",
        "get_object_bbox_by_sar_image",
        "get_object_bbox_by_optical_sar_image",
        "get_object_mask_by_optical_image",
        "get_road_mask_by_optical_image",
        "get_building_mask_by_optical_image",
    ),
    "spectral": (
        "compute_ndvi_by_multispectral",
        "compute_ndwi_by_multispectral",
        "compute_ndbi_by_multispectral",
        "compute_ndsi_by_multispectral",
        "compute_vegetation_mask_by_multispectral",
        "compute_water_mask_by_multispectral",
        "compute_urban_mask_by_multispectral",
        "theme_index_lookup",
    ),
    "compute": (
        "get_bbox_geospatial_relationship",
        "get_mask_geospatial_relationship",
        "normalize_bounding_boxes",
        "basic_calculator",
    ),
    "describe": ("analyze_optical_scene", "describe_optical_object"),
}
TOOL_NAMES = tuple(name for names in FAMILIES.values() for name in names)


IMAGE_MARK = "<image>"


def _as_json_text(given: Any) -> Any:
    return json.dumps(given) if isinstance(given, dict) else given


def _or_empty(given: Any) -> Any:
    return () if given is None else given


def _tool_name(given: Any) -> Any:
    """Return a tool's name. It may be listed by its whole schema."""
    inner = given.get("function", given) if isinstance(given, dict) else None
    return inner.get("name") if isinstance(inner, dict) else given


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)


class Function(_Part):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json_text)]


class Call(_Part):
    id: str
    type: str = "function"
    function: Function


class Message(_Part):
    role: Literal["system", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_as_json_text)] = None
    tool_calls: Annotated[tuple[Call, ...], BeforeValidator(_or_empty)] = ()
    tool_call_id: str | None = None


class Step(NamedTuple):
    name: str
    arguments: str
    output: str | None


class Trajectory(_Part):
    """One question with its messages. Other keys, such as `data_source`, are kept as they are."""

    id: Annotated[str, Field(min_length=1)]
    images: Annotated[tuple[str, ...], BeforeValidator(_or_empty)] = ()
    tools: Annotated[
        tuple[Annotated[str, BeforeValidator(_tool_name)], ...], BeforeValidator(_or_empty)
    ] = ()
    messages: tuple[Message, ...]
    gt_answer: Annotated[str, Field(pattern=r"\S")]
    EO_task: str | None = None
    archive: str | None = None  # our addition

    @model_validator(mode="after")
    def _asks_a_question(self) -> Self:
        if not self.question:
            raise ValueError("no message of the user holds a question")
        return self

    @property
    def question(self) -> str:
        asked = (message.content or "" for message in self.messages if message.role == "user")
        text = next(asked, "").replace(IMAGE_MARK, "").strip()
        return re.sub(r"(?i)^question:\s*", "", text)

    @property
    def steps(self) -> list[Step]:
        """The calls with their outputs. An output belongs to the latest call with its id."""
        steps: list[Step] = []
        waiting: dict[str | None, list[int]] = {}
        for message in self.messages:
            if message.role == "assistant":
                waiting = {}
                for call in message.tool_calls:
                    waiting.setdefault(call.id, []).append(len(steps))
                    steps.append(Step(call.function.name, call.function.arguments, None))
            elif message.role == "tool" and waiting.get(message.tool_call_id):
                place = waiting[message.tool_call_id].pop(0)
                steps[place] = steps[place]._replace(output=message.content)
        return steps

    @property
    def reply(self) -> str:
        """The final reply. It is empty if the episode ended among its calls."""
        last = self.messages[-1]
        return last.content or "" if last.role == "assistant" and not last.tool_calls else ""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def write_trajectories(path: Path, trajectories: Iterable[Trajectory]) -> None:
    lines = (json.dumps(each.to_json()) + "\n" for each in trajectories)
    path.write_text("".join(lines), encoding="utf-8")


def read_trajectories(path: Path) -> dict[str, Trajectory]:
    """Return the trajectories by their place, such as `file: line 3`, for use in messages."""
    found, lines = {}, dict[str, int]()
    for number, line in _lines(path):
        place = f"{path}: line {number}"
        try:
            trajectory = Trajectory.model_validate_json(line)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"]))
            cause = fault["msg"].removeprefix("Value error, ").replace("line 1 ", "")
            raise UserError(": ".join(filter(None, (place, field, f"{cause}.")))) from None
        if (first := lines.setdefault(trajectory.id, number)) != number:
            raise UserError(f"{place}: id: line {first} has the id {trajectory.id!r} too.")
        found[place] = trajectory
    if not found:
        raise UserError(f"{path}: it holds no trajectory. Give one JSON object a line.")
    return found


def read_gold(path: Path) -> dict[str, Trajectory]:
    """Read gold trajectories, which must name real tools and have all their outputs."""
    found = read_trajectories(path)
    for place, trajectory in found.items():
        for name in (*trajectory.tools, *(step.name for step in trajectory.steps)):
            if name not in TOOL_NAMES:
                raise UserError(f"{place}: {unknown_name('tool', name, TOOL_NAMES)}")
        for name, arguments, output in trajectory.steps:
            if trajectory.tools and name not in trajectory.tools:
                raise UserError(f"{place}: tools: {name} is called, and not listed.")
            if not isinstance(decoded(arguments), dict):
                raise UserError(f"{place}: messages: the arguments of {name} are no JSON object.")
            if output is None:
                raise UserError(f"{place}: messages: no tool message answers the call of {name}.")
    return found


def decoded(text: str) -> Any:
    """Return the value that the text holds as JSON, or else the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


MARK = re.compile(r"final answer\s*:", re.IGNORECASE)
TOLERANCE = 1e-6


def final_answer(reply: str) -> str:
    """What follows the last `Final Answer:`, or else the whole reply."""
    return MARK.split(reply)[-1].strip()


def matches(answer: str, gold: str) -> bool:
    given, wanted = _plain(answer), _plain(gold)
    try:
        return given == wanted or isclose(float(given), float(wanted), rel_tol=TOLERANCE)
    except ValueError:
        return False


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).lstrip(" *`\"'").rstrip(" *`\"'.")


class Played(NamedTuple):
    gold: Trajectory
    rollout: int
    trajectory: Trajectory


def read_played(path: Path, gold: Iterable[Trajectory]) -> list[Played]:
    by_id, played = {each.id: each for each in gold}, []
    for episode in read_episodes(path):
        question = by_id[episode["id"]]
        own = Trajectory.model_validate(question.to_json() | {"messages": episode["messages"]})
        played.append(Played(question, episode["rollout"], own))
    return played
