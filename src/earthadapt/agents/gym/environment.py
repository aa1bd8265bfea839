"""EO-Gym as a Gymnasium environment, on an archive.

The environment offers the functions of the three `*_tools` modules as tools. A function's signature
gives the tool's schema, and checks the arguments of each call. `rollouts.py` connects the
environment to a model, and `served.py` replaces its tools with those of the released benchmark.
"""

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from string import printable
from tempfile import TemporaryDirectory
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.gym import analysis_tools, compute_tools, navigation_tools
from earthadapt.agents.gym.trajectories import (
    FAMILIES,
    Trajectory,
    answers_match,
    final_answer,
    parse_json,
    read_gold,
)
from earthadapt.agents.gym.workspace import (
    Describer,
    Detector,
    Picture,
    Site,
    ToolError,
    Workspace,
    quoted,
    render,
)
from earthadapt.agents.study.gym_settings import Rules
from earthadapt.runtime.errors import UserError, unknown_name_message

# Naming the modules as objects puts all their text into the code hash. That covers the tools'
# docstrings and annotations, which the agent reads. See INSPECTED in keys/code_hash.py.
MODULE_OF_FAMILY = {
    **dict.fromkeys(("time", "sensor", "space"), navigation_tools),
    **dict.fromkeys(("detection", "spectral", "describe"), analysis_tools),
    "compute": compute_tools,
}
TOOLS = {
    name: getattr(MODULE_OF_FAMILY[family], name)
    for family, names in FAMILIES.items()
    for name in names
}
PORTABLE_KEYS = ("type", "enum", "required")  # the keys of a schema that every provider accepts
SIMPLE_PROMPT = (
    "You analyse satellite images. Use the tools before you answer: you have {calls} calls. "
    "End with the line `Final Answer: <answer>`. Sensors here: {sensors}."
)
DETAILED_ADVICE = """
Tools name images and masks by handles, which you pass on exactly as given. One handle serves as \
an optical image and as a multispectral one. Dates are YYYY-MM-DD. Boxes start at the top left, \
and north is up. Find the dates first, then crop to the ground in question, then measure. Leave \
arithmetic to the calculator. After an error, correct the call. Keep the answer to a word, a \
number or a date.

About this archive: {readme}"""

Observation = dict[str, Any]  # `text` and `images`
Opening = tuple[str, list[dict[str, Any]], list[Picture]]  # system prompt, tool schemas, pictures


class EOGym(gymnasium.Env[Observation, str]):
    """The EO-Gym environment, for `questions` that each come with their site.

    An action that starts with `{` is a tool call, as `action_of` writes it. Any other text is the
    final reply, whose reward is 1 if its answer matches the gold one. A call beyond `rules.calls`
    truncates the episode.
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
        self._rules = rules or Rules()
        self._detector, self._describer = detector, describer
        self._gold_answer: str | None = None  # None between episodes
        self._unpacked: TemporaryDirectory[str] | None = None
        self.action_space = _AnyText()
        self.observation_space = spaces.Dict(text=_AnyText(), images=spaces.Sequence(_AnyPicture()))

    @classmethod
    def open(cls, archive: str | Path, trajectories: str | Path, **options: Any) -> Self:
        """Return an environment for all questions of a file, on one archive's zip file."""
        folder = TemporaryDirectory()
        site = Site(Archive.unpack(Path(archive), Path(folder.name), with_labels=True))
        questions = read_gold(Path(trajectories))
        for origin, question in questions.items():
            check_scenes(origin, question, site)
        env = cls([(question, site) for question in questions.values()], **options)
        env._unpacked = folder
        return env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. `options={"id": ...}` picks the question, which is otherwise drawn."""
        super().reset(seed=seed)
        drawn = list(self._questions)[self.np_random.integers(len(self._questions))]
        if (chosen := (options or {}).get("id", drawn)) not in self._questions:
            raise UserError(unknown_name_message("question", chosen, self._questions))
        question = self._questions[chosen]
        prompt, schemas, pictures = self._begin(question)
        self._gold_answer = question.gt_answer
        self._calls_left = self._rules.calls
        text = f"Question: {question.question}"
        if any(image not in question.question for image in question.images):
            text = f"Images: {', '.join(question.images)}\n{text}"
        info = {"id": chosen, "prompt": prompt, "tools": schemas, "calls_left": self._calls_left}
        return _observation(text, pictures), info

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Run a tool call, or score the final reply. A faulty call is observed as an `error`."""
        if (gold := self._gold_answer) is None:
            raise gymnasium.error.ResetNeeded("no episode is in progress. Call reset.")
        if isinstance(action, str) and not action.lstrip().startswith("{"):
            self._gold_answer = None
            answer = final_answer(action)
            reward = float(answers_match(answer, gold))
            return _observation(""), reward, True, False, {"answer": answer}
        if not self._calls_left:
            self._gold_answer = None
            return _error("no call is left."), 0.0, False, True, {"calls_left": 0}
        self._calls_left -= 1
        try:
            observation = _observation(*self._call(*self._parse_call(action)))
        except ToolError as error:
            observation = _error(str(error))
        return observation, 0.0, False, False, {"calls_left": self._calls_left}

    def close(self) -> None:
        if self._unpacked:
            self._unpacked.cleanup()

    def _parse_call(self, action: str) -> tuple[str, Any]:
        call = parse_json(action)
        if not (isinstance(call, Mapping) and "name" in call):
            raise ToolError('a call is {"name": ..., "arguments": {...}}, in JSON.')
        if not isinstance(call["name"], str) or call["name"] not in self._offered:
            raise ToolError(f"there is no tool {quoted(call['name'])}. Use one that is offered.")
        return call["name"], parse_json(call.get("arguments"))

    def _begin(self, question: Trajectory) -> Opening:
        """Set up an episode and choose the tools that it offers."""
        site, rules = self._sites[question.id], self._rules
        self._workspace = Workspace(site, self._detector, self._describer)
        self._offered = question.tools if rules.tools == "own" and question.tools else tuple(TOOLS)
        prompt = SIMPLE_PROMPT.format(calls=rules.calls, sensors=", ".join(site.sensors))
        if rules.prompt == "detailed":
            prompt += DETAILED_ADVICE.format(readme=site.archive.readme)
        pictures = [render(site, self._workspace.window(image)) for image in question.images]
        return prompt, [schema_of(name) for name in self._offered], pictures

    def _call(self, name: str, arguments: Any) -> tuple[str, Sequence[Picture]]:
        """Run an offered tool. Return its output as JSON text, and the pictures that it shows."""
        self._workspace.pictures.clear()
        output = TOOLS[name](self._workspace, **_validate_arguments(name, arguments))
        return json.dumps(output), self._workspace.pictures


def action_of(name: str, arguments: Mapping[str, Any] | str) -> str:
    """Return the action that calls a tool. `arguments` is a mapping, or its JSON text."""
    return json.dumps({"name": name, "arguments": arguments})


def check_scenes(origin: str, question: Trajectory, site: Site) -> None:
    """Raise a UserError unless each of the question's images is a scene of the site."""
    for image in question.images:
        if image not in site.scenes:
            message = unknown_name_message("scene", image, site.scenes)
            raise UserError(f"{origin}: images: {message}")


def schema_of(name: str) -> dict[str, Any]:
    """Return a tool's schema, in the form of OpenAI's function calling."""
    schema = _arguments_model(name).model_json_schema()
    parameters = _portable_schema(schema, schema.get("$defs", {}))
    return {"name": name, "description": inspect.getdoc(TOOLS[name]), "parameters": parameters}


def _portable_schema(schema: dict[str, Any], defs: dict[str, Any]) -> dict[str, Any]:
    """Inline a JSON schema's references to `defs`, and drop the keys that a provider may refuse."""
    schema = defs.get(schema.get("$ref", "").rpartition("/")[2], schema)
    portable = {key: schema[key] for key in PORTABLE_KEYS if key in schema}
    if "items" in schema:
        portable["items"] = _portable_schema(schema["items"], defs)
    if "properties" in schema:
        fields = schema["properties"].items()
        portable["properties"] = {name: _portable_schema(field, defs) for name, field in fields}
    return portable


@cache
def _arguments_model(name: str) -> type[BaseModel]:
    """Return a pydantic model of a tool's parameters, without the workspace."""
    _, *parameters = inspect.signature(TOOLS[name]).parameters.values()
    fields: dict[str, Any] = {param.name: (param.annotation, ...) for param in parameters}
    config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)
    return create_model(name, __config__=config, **fields)


def _validate_arguments(name: str, arguments: Any) -> dict[str, Any]:
    model = _arguments_model(name)
    usage = f"{name} takes a JSON object of {', '.join(model.model_fields)}."
    if not isinstance(arguments, dict):
        raise ToolError(usage)
    try:
        return dict(model.model_validate(arguments))
    except ValidationError as error:
        details = error.errors()[0]
        field = quoted(".".join(map(str, details["loc"])))
        raise ToolError(f"{field}: {details['msg']}. {usage}") from None


def _observation(text: str, pictures: Sequence[Picture] = ()) -> Observation:
    return {"text": text, "images": tuple(pictures)}


def _error(message: str) -> Observation:
    return _observation(json.dumps({"error": message}))


class _AnyText(spaces.Text):
    """The space of all texts. Gymnasium's own would have to list every character."""

    def __init__(self) -> None:
        super().__init__(64, min_length=0, charset=printable)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class _AnyPicture(spaces.Space[Picture]):
    """The space of RGB pictures of any size."""

    def sample(self, mask: Any = None, probability: Any = None) -> Picture:
        return self.np_random.integers(0, 256, (8, 8, 3), np.uint8)

    def contains(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.shape[2:] == (3,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AnyPicture)

    @property
    def is_np_flattenable(self) -> bool:
        return False
