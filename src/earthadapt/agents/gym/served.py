"""The released benchmark, played through its own tool server."""

import json
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
import requests
from PIL import Image

from earthadapt.agents.gym.environment import EOGym, Observation, Opening, error_text
from earthadapt.agents.gym.released import ToolCatalogue, local_file, read_prompt
from earthadapt.agents.gym.trajectories import Trajectory, decoded
from earthadapt.agents.gym.workspace import Picture, quoted
from earthadapt.agents.study.gym_settings import Rules, ToolServer
from earthadapt.runtime.errors import UserError

# Only with this data source does the benchmark show the view that a tool has moved to.
NAVIGATED = "fair1_vhr"
VIEW_KEYS = ("new_image_url", "cropped_path", "cropped_image_url")
NOT_THE_TOOLS_FAULT = (HTTPStatus.NOT_FOUND, HTTPStatus.TOO_MANY_REQUESTS, 502, 503, 504)
WITHOUT_A_PROMPT = "Use the tools before you answer. End with the line `Final Answer: <answer>`."


class ServedGym(EOGym):
    def __init__(self, questions: Sequence[Trajectory], rules: Rules, server: ToolServer) -> None:
        super().__init__([], rules)
        self._questions = {question.id: question for question in questions}
        self._server, self._catalogue = server, ToolCatalogue.read(server.tools_file)
        self._prompt = read_prompt(server.prompt_file) if server.prompt_file else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode in the layout of EO-Gym's evaluation. `info` gains `captions`."""
        seen, info = super().reset(seed=seed, options=options)
        question = self._questions[info["id"]]
        paths = [f"Path of image {n}: {path}" for n, path in enumerate(question.images, 1)]
        text = "\n".join([f"Question: {question.question}", *paths])
        captions = [f"Image {n}:" for n in range(1, len(paths) + 1)]
        if len(captions) == 2:  # the evaluation takes every pair for one of a disaster
            captions = ["Image 1, before the disaster:", "Image 2, after the disaster:"]
        return seen | {"text": text}, info | {"captions": captions}

    def _begin(self, question: Trajectory) -> Opening:
        self._source = getattr(question, "data_source", None)
        every = self._catalogue.all_tools
        own = question.tools or self._catalogue.skill_tools.get(str(self._source), every)
        self._offered = own if self._rules.tools == "own" else every
        prompts = (each.content for each in question.messages if each.role == "system")
        return Opening(
            self._prompt or next(prompts, None) or WITHOUT_A_PROMPT,
            [schema for schema in self._catalogue.schemas if schema["name"] in self._offered],
            [_picture(local_file(self._server.folder, image)) for image in question.images],
        )

    def _call(self, name: Any, arguments: Any) -> tuple[str, Sequence[Picture]]:
        if not isinstance(name, str) or name not in self._offered:
            return error_text(f"there is no tool {quoted(name)}. Use one that is offered."), ()
        if not isinstance(arguments, dict):
            return error_text(f"{name} takes a JSON object."), ()
        output = execute(self._server, name, arguments)
        told = decoded(output) if self._source == NAVIGATED else None
        views = (told.get(key) for key in VIEW_KEYS) if isinstance(told, dict) else ()
        files = [local_file(self._server.folder, view) for view in views if isinstance(view, str)]
        return output, [_picture(file) for file in files[:1] if file and file.is_file()]


def execute(server: ToolServer, name: str, arguments: dict[str, Any]) -> str:
    """Return a tool's output. A server that is down is the run's error, not the agent's."""
    body = json.dumps({"tool_name": name, "arguments": arguments})
    reply = _request(
        server, "POST", "execute", data=body, headers={"Content-Type": "application/json"}
    )
    if not reply.ok:
        return f"Error: the tool server answered {reply.status_code}: {reply.text}"
    content = decoded(reply.text)
    output = content.get("output") if isinstance(content, dict) else None
    return output if isinstance(output, str) else reply.text


def require_running(server: ToolServer) -> None:
    _request(server, "GET", "healthz")


def _request(server: ToolServer, method: str, route: str, **options: Any) -> requests.Response:
    try:
        reply = requests.request(method, f"{server.url}/{route}", timeout=server.seconds, **options)
        if reply.status_code in NOT_THE_TOOLS_FAULT:
            reply.raise_for_status()
    except requests.RequestException as error:
        raise UserError(
            f"eogym.server.url: EO-Gym's tool server does not answer at {server.url} "
            f"({type(error).__name__}). Start it, or correct the address."
        ) from None
    return reply


def _picture(file: Path | None) -> Picture:
    assert file  # the study is refused unless each question's images are there
    try:
        with Image.open(file) as image:
            return np.array(image.convert("RGB"))
    except OSError as error:
        raise UserError(f"{file}: not a whole image ({error}). Fetch it again.") from error
