"""EO-Gym's trajectory format, and how an answer is compared with the gold one.

A trajectory is one line of JSON: a question, its gold answer, and messages in OpenAI's chat form.
Gold trajectories are the user's input, and rollouts are written in the same format. Planning
imports this module, so it also holds the tools' names, which it checks without importing the tools.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from math import isclose
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from earthadapt.agents.jsonl import read_episodes
from earthadapt.runtime.errors import UserError, unknown_name_message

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
ANSWER_MARK = re.compile(r"final answer\s*:", re.IGNORECASE)
TOLERANCE = 1e-6  # relative, for answers that are numbers


def _as_json_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict) else value


def _none_as_empty(value: Any) -> Any:
    return () if value is None else value


def _tool_name(value: Any) -> Any:
    """Return a tool's name, from the name itself or from the tool's whole schema."""
    function = value.get("function", value) if isinstance(value, dict) else None
    return function.get("name") if isinstance(function, dict) else value


_ToolName = Annotated[str, BeforeValidator(_tool_name)]


class _TrajectoryPart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)


class Function(_TrajectoryPart):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json_text)]


class Call(_TrajectoryPart):
    id: str
    type: str = "function"
    function: Function


class Message(_TrajectoryPart):
    role: Literal["system", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_as_json_text)] = None
    tool_calls: Annotated[tuple[Call, ...], BeforeValidator(_none_as_empty)] = ()
    tool_call_id: str | None = None


class Step(NamedTuple):
    """One tool call, with its arguments as JSON text and its output if it has one."""

    name: str
    arguments: str
    output: str | None


class Trajectory(_TrajectoryPart):
    """One question with its messages. Other keys, such as `data_source`, are kept as they are."""

    id: Annotated[str, Field(min_length=1)]
    images: Annotated[tuple[str, ...], BeforeValidator(_none_as_empty)] = ()
    tools: Annotated[tuple[_ToolName, ...], BeforeValidator(_none_as_empty)] = ()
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
        texts = (message.content or "" for message in self.messages if message.role == "user")
        text = next(texts, "").replace(IMAGE_MARK, "").strip()
        return re.sub(r"(?i)^question:\s*", "", text)

    @property
    def steps(self) -> list[Step]:
        """The calls with their outputs. An output belongs to the latest call with its id."""
        steps: list[Step] = []
        unanswered: dict[str | None, list[int]] = {}  # indices of steps, by the call's id
        for message in self.messages:
            if message.role == "assistant":
                unanswered = {}
                for call in message.tool_calls:
                    unanswered.setdefault(call.id, []).append(len(steps))
                    steps.append(Step(call.function.name, call.function.arguments, None))
            elif message.role == "tool" and unanswered.get(message.tool_call_id):
                index = unanswered[message.tool_call_id].pop(0)
                steps[index] = steps[index]._replace(output=message.content)
        return steps

    @property
    def reply(self) -> str:
        """The final reply. It is empty if the episode ended among its calls."""
        last = self.messages[-1]
        return (last.content or "") if last.role == "assistant" and not last.tool_calls else ""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def write_trajectories(path: Path, trajectories: Iterable[Trajectory]) -> None:
    lines = (json.dumps(trajectory.to_json()) + "\n" for trajectory in trajectories)
    path.write_text("".join(lines), encoding="utf-8")


def read_trajectories(path: Path) -> dict[str, Trajectory]:
    """Return the trajectories by their origin, such as `file: line 3`, which messages quote."""
    trajectories = {}
    line_of_id: dict[str, int] = {}
    for number, line in enumerate(path.read_bytes().removeprefix(BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        origin = f"{path}: line {number}"
        try:
            trajectory = Trajectory.model_validate_json(line)
        except ValidationError as error:
            details = error.errors()[0]
            field = ".".join(map(str, details["loc"]))
            cause = details["msg"].removeprefix("Value error, ").replace("line 1 ", "")
            raise UserError(": ".join(filter(None, (origin, field, f"{cause}.")))) from None
        if (first := line_of_id.setdefault(trajectory.id, number)) != number:
            raise UserError(f"{origin}: id: line {first} has the id {trajectory.id!r} too.")
        trajectories[origin] = trajectory
    if not trajectories:
        raise UserError(f"{path}: it holds no trajectory. Give one JSON object a line.")
    return trajectories


def read_gold(path: Path) -> dict[str, Trajectory]:
    """Read gold trajectories, which must name real tools and have all their outputs."""
    trajectories = read_trajectories(path)
    for origin, trajectory in trajectories.items():
        for name in (*trajectory.tools, *(step.name for step in trajectory.steps)):
            if name not in TOOL_NAMES:
                raise UserError(f"{origin}: {unknown_name_message('tool', name, TOOL_NAMES)}")
        for name, arguments, output in trajectory.steps:
            if trajectory.tools and name not in trajectory.tools:
                raise UserError(f"{origin}: tools: {name} is called, and not listed.")
            if not isinstance(parse_json(arguments), dict):
                raise UserError(f"{origin}: messages: the arguments of {name} are no JSON object.")
            if output is None:
                raise UserError(f"{origin}: messages: no tool message answers the call of {name}.")
    return trajectories


def read_rollouts(episodes: Path, gold: Path) -> Iterator[tuple[Trajectory, int, Trajectory]]:
    """Yield each episode's gold trajectory, its rollout number and the agent's own trajectory."""
    by_id = {question.id: question for question in read_trajectories(gold).values()}
    for episode in read_episodes(episodes):
        question = by_id[episode["id"]]
        rollout = Trajectory.model_validate(question.to_json() | {"messages": episode["messages"]})
        yield question, episode["rollout"], rollout


def parse_json(value: Any) -> Any:
    """Parse `value` if it is JSON text. Return anything else as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def final_answer(reply: str) -> str:
    """Return what follows the last `Final Answer:`, or else the whole reply."""
    return ANSWER_MARK.split(reply)[-1].strip()


def answers_match(answer: str, gold: str) -> bool:
    """Compare two answers as numbers, or apart from case, spacing, quotes and a full stop."""
    answer, gold = _normalise_answer(answer), _normalise_answer(gold)
    try:
        return answer == gold or isclose(float(answer), float(gold), rel_tol=TOLERANCE)
    except ValueError:
        return False


def _normalise_answer(text: str) -> str:
    return " ".join(text.casefold().split()).lstrip(" *`\"'").rstrip(" *`\"'.")
