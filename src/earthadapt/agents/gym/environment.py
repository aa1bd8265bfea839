"""Calling a tool by name. Its signature is both the schema and the check of its arguments.

EO-Gym as a Gymnasium environment.
"""

import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from string import printable
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.gym import analysis_tools, compute_tools, navigation_tools
from earthadapt.agents.gym.trajectories import (
    TOOL_NAMES,
    Trajectory,
    decoded,
    final_answer,
    matches,
    read_gold,
)
from earthadapt.agents.gym.workspace import (
    Describer,
    Detector,
    Picture,
    Site,
    ToolError,
    Workspace,
    picture_of,
    quoted,
)
from earthadapt.agents.study.gym_settings import Rules
from earthadapt.runtime.errors import UserError, unknown_name

TOOLS = {
    name: getattr(module, name)
    for name in TOOL_NAMES
    for module in (navigation_tools, analysis_tools, compute_tools)
    if hasattr(module, name)
}
PORTABLE_KEYS = ("type", "enum", "required")  # every provider takes these


def schema_of(name: str) -> dict[str, Any]:
    """Return a tool's schema, as OpenAI's function calling wants it."""
    whole = _arguments_of(name).model_json_schema()
    parameters = _portable(whole, whole.get("$defs", {}))
    return {"name": name, "description": inspect.getdoc(TOOLS[name]), "parameters": parameters}


def output_of(workspace: Workspace, offered: Collection[str], name: Any, arguments: Any) -> str:
    """JSON text, which holds `error` if the call is at fault."""
    try:
        if not isinstance(name, str) or name not in offered:
            raise ToolError(f"there is no tool {quoted(name)}. Use one that is offered.")
        return json.dumps(TOOLS[name](workspace, **_checked(name, arguments)))
    except ToolError as error:
        workspace.shown.clear()
        return json.dumps({"error": str(error)})


def _checked(name: str, arguments: Any) -> dict[str, Any]:
    model = _arguments_of(name)
    usage = f"{name} takes a JSON object of {', '.join(model.model_fields)}."
    if not isinstance(arguments, dict):
        raise ToolError(usage)
    try:
        return dict(model.model_validate(arguments))
    except ValidationError as error:
        fault = error.errors()[0]
        field = quoted(".".join(map(str, fault["loc"])))
        raise ToolError(f"{field}: {fault['msg']}. {usage}") from None


@cache
def _arguments_of(name: str) -> type[BaseModel]:
    _, *parameters = inspect.signature(TOOLS[name]).parameters.values()
    fields: dict[str, Any] = {each.name: (each.annotation, ...) for each in parameters}
    strictness = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)
    return create_model(name, __config__=strictness, **fields)


def _portable(schema: dict[str, Any], defined: dict[str, Any]) -> dict[str, Any]:
    schema = defined.get(schema.get("$ref", "").rpartition("/")[2], schema)
    kept = {key: schema[key] for key in PORTABLE_KEYS if key in schema}
    if "items" in schema:
        kept["items"] = _portable(schema["items"], defined)
    if "properties" in schema:
        kept["properties"] = {n: _portable(s, defined) for n, s in schema["properties"].items()}
    return kept


Observation = dict[str, Any]
Transition = tuple[Observation, float, bool, bool, dict[str, Any]]
FORM = 'a call is {"name": ..., "arguments": {...}}, in JSON.'
SIMPLE = (
    "You analyse satellite images. Use the tools before you answer: you have {calls} calls. "
    "End with the line `Final Answer: <answer>`. Sensors here: {sensors}."
)
DETAILED = """
Tools name images and masks by handles, which you pass on exactly as given. One handle serves as \
an optical image and as a multispectral one. Dates are YYYY-MM-DD. Boxes start at the top left, \
and north is up. Find the dates first, then crop to the ground in question, then measure. Leave \
arithmetic to the calculator. After an error, correct the call. Keep the answer to a word, a \
number or a date.

About this archive: {readme}"""


class Opening(NamedTuple):
    prompt: str
    schemas: list[dict[str, Any]]
    pictures: list[Picture]


class AnyText(spaces.Text):
    """The space of all texts. Gymnasium's own would have to list every character."""

    def __init__(self) -> None:
        super().__init__(64, min_length=0, charset=printable)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class AnyPicture(spaces.Space[Picture]):
    def sample(self, mask: Any = None, probability: Any = None) -> Picture:
        return self.np_random.integers(0, 256, (8, 8, 3), np.uint8)

    def contains(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.shape[2:] == (3,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyPicture)

    @property
    def is_np_flattenable(self) -> bool:
        return False


class EOGym(gymnasium.Env[Observation, str]):
    """The environment. An action is a call, as JSON text; any other text is the reply, and ends it.

    The reward is 1 if its answer matches the gold one. A call beyond the budget truncates.
    """

    def __init__(
        self,
        questions: Sequence[tuple[Trajectory, Site]],
        rules: Rules | None = None,
        detector: Detector | None = None,
        describer: Describer | None = None,
    ) -> None:
        self._questions = {question.id: question for question, _ in questions}
        self._sites = {question.id: site for question, site in questions}
        self._rules, self._helpers = rules or Rules(), (detector, describer)
        self._gold: str | None = None  # of the episode in progress
        self._unpacked: TemporaryDirectory[str] | None = None
        self.action_space = AnyText()
        self.observation_space = spaces.Dict(text=AnyText(), images=spaces.Sequence(AnyPicture()))

    @classmethod
    def open(cls, archive: str | Path, trajectories: str | Path, **options: Any) -> Self:
        """All questions of the file, on one archive's zip."""
        folder = TemporaryDirectory()
        site = Site(Archive.unpack(Path(archive), Path(folder.name), with_labels=True))
        questions = read_gold(Path(trajectories)).items()
        opened = cls([(checked(place, each, site), site) for place, each in questions], **options)
        opened._unpacked = folder
        return opened

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. `options={"id": ...}` picks the question, which is otherwise drawn."""
        super().reset(seed=seed)
        drawn = [*self._questions][self.np_random.integers(len(self._questions))]
        if (chosen := (options or {}).get("id", drawn)) not in self._questions:
            raise UserError(unknown_name("question", chosen, self._questions))
        question = self._questions[chosen]
        prompt, schemas, pictures = self._begin(question)
        self._gold, self._calls_left = question.gt_answer, self._rules.calls
        unnamed = [image for image in question.images if image not in question.question]
        text = f"Images: {', '.join(question.images)}\n" if unnamed else ""
        info = {"id": chosen, "prompt": prompt, "tools": schemas, "calls_left": self._calls_left}
        return _seen(f"{text}Question: {question.question}", *pictures), info

    def step(self, action: str) -> Transition:
        if (gold := self._gold) is None:
            raise gymnasium.error.ResetNeeded("no episode is in progress. Call reset.")
        if isinstance(action, str) and not action.lstrip().startswith("{"):
            self._gold, answer = None, final_answer(action)
            return _seen(""), float(matches(answer, gold)), True, False, {"answer": answer}
        if not self._calls_left:
            self._gold = None
            return _seen(error_text("no call is left.")), 0.0, False, True, {"calls_left": 0}
        self._calls_left -= 1
        call, seen = decoded(action) if isinstance(action, str) else action, _seen(error_text(FORM))
        if isinstance(call, Mapping) and "name" in call:
            given = call.get("arguments")
            text, shown = self._call(
                call["name"], decoded(given) if isinstance(given, str) else given
            )
            seen = _seen(text, *shown)
        return seen, 0.0, False, False, {"calls_left": self._calls_left}

    def _begin(self, question: Trajectory) -> Opening:
        site = self._sites[question.id]
        self._workspace = Workspace(site, *self._helpers)
        self._offered = (self._rules.tools == "own" and question.tools) or TOOL_NAMES
        prompt = SIMPLE + DETAILED if self._rules.prompt == "detailed" else SIMPLE
        return Opening(
            prompt.format(
                calls=self._rules.calls, sensors=", ".join(site.sensors), readme=site.archive.readme
            ),
            [*map(schema_of, self._offered)],
            [picture_of(site, self._workspace.view(image)) for image in question.images],
        )

    def _call(self, name: Any, arguments: Any) -> tuple[str, Sequence[Picture]]:
        self._workspace.shown.clear()
        return output_of(self._workspace, self._offered, name, arguments), self._workspace.shown

    def close(self) -> None:
        if self._unpacked:
            self._unpacked.cleanup()


def action_of(name: str, arguments: Mapping[str, Any] | str) -> str:
    return json.dumps({"name": name, "arguments": arguments})


def checked(place: str, question: Trajectory, site: Site) -> Trajectory:
    for image in question.images:
        if image not in site.scenes:
            raise UserError(f"{place}: images: {unknown_name('scene', image, site.scenes)}")
    return question


def _seen(text: str, *pictures: Picture) -> Observation:
    return {"text": text, "images": pictures}


def error_text(message: str) -> str:
    return json.dumps({"error": message})
