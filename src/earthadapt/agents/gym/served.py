"""The released EO-Gym benchmark, whose tools run on its own server.

`ServedGym` sends each call to that server, and reads the images from the release's folder. The
settings and the list of tools are in `study/gym_settings.py`.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import requests
from PIL import Image

from earthadapt.agents.gym.environment import EOGym, Observation, Opening
from earthadapt.agents.gym.trajectories import Trajectory, parse_json
from earthadapt.agents.gym.workspace import Picture, ToolError
from earthadapt.agents.study.gym_settings import IMAGE_FOLDERS, Rules, ToolServer, read_tools
from earthadapt.runtime.errors import UserError

RELEASE = "the Hugging Face data set paperuploadacount/EO-Gym"
# Only for this data source does the benchmark show the image that a tool has moved to.
NAVIGATED_SOURCE = "fair1_vhr"
NEW_IMAGE_KEYS = ("new_image_url", "cropped_path", "cropped_image_url")
SERVER_FAILURES = (404, 429, 502, 503, 504)  # HTTP statuses that no tool call can cause
DEFAULT_PROMPT = "Use the tools before you answer. End with the line `Final Answer: <answer>`."


class ServedGym(EOGym):
    """The environment of the released benchmark, with its tools, prompt and images."""

    def __init__(self, questions: Iterable[Trajectory], rules: Rules, server: ToolServer) -> None:
        super().__init__([], rules)
        self._questions = {question.id: question for question in questions}
        self._server = server
        self._catalogue = read_tools(server.tools_file)
        self._prompt = server.read_prompt()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode in the layout of EO-Gym's evaluation. `info` gains `captions`."""
        observation, info = super().reset(seed=seed, options=options)
        question = self._questions[info["id"]]
        paths = [f"Path of image {n}: {path}" for n, path in enumerate(question.images, 1)]
        text = "\n".join([f"Question: {question.question}", *paths])
        captions = [f"Image {n}:" for n in range(1, len(paths) + 1)]
        if len(captions) == 2:  # the evaluation treats every pair as that of a disaster
            captions = ["Image 1, before the disaster:", "Image 2, after the disaster:"]
        return observation | {"text": text}, info | {"captions": captions}

    def _begin(self, question: Trajectory) -> Opening:
        self._source = getattr(question, "data_source", None)
        all_tools = self._catalogue.all_tools
        own_tools = question.tools or self._catalogue.skill_tools.get(str(self._source), all_tools)
        self._offered = own_tools if self._rules.tools == "own" else all_tools
        prompts = (message.content for message in question.messages if message.role == "system")
        return (
            self._prompt or next(prompts, None) or DEFAULT_PROMPT,
            [schema for schema in self._catalogue.schemas if schema["name"] in self._offered],
            [_read_picture(local_file(self._server.folder, image)) for image in question.images],
        )

    def _call(self, name: str, arguments: Any) -> tuple[str, Sequence[Picture]]:
        if not isinstance(arguments, dict):
            raise ToolError(f"{name} takes a JSON object.")
        output = self._execute(name, arguments)
        fields = parse_json(output) if self._source == NAVIGATED_SOURCE else None
        paths = (fields.get(key) for key in NEW_IMAGE_KEYS) if isinstance(fields, dict) else ()
        files = [local_file(self._server.folder, path) for path in paths if isinstance(path, str)]
        return output, [_read_picture(file) for file in files[:1] if file and file.is_file()]

    def _execute(self, name: str, arguments: dict[str, Any]) -> str:
        body = json.dumps({"tool_name": name, "arguments": arguments})
        headers = {"Content-Type": "application/json"}
        reply = _request(self._server, "POST", "execute", data=body, headers=headers)
        if not reply.ok:
            return f"Error: the tool server answered {reply.status_code}: {reply.text}"
        content = parse_json(reply.text)
        output = content.get("output") if isinstance(content, dict) else None
        return output if isinstance(output, str) else reply.text


def check_release(server: ToolServer, questions: dict[str, Trajectory]) -> None:
    """Raise a UserError unless every question's images exist and the server answers."""
    for origin, question in questions.items():
        for image in question.images:
            if not ((file := local_file(server.folder, image)) and file.is_file()):
                raise UserError(
                    f"{origin}: images: there is no file {file or image}. eogym.server.folder must "
                    f"hold {IMAGE_FOLDERS[0]}/, from {RELEASE}."
                )
    _request(server, "GET", "healthz")


def local_file(folder: Path, reference: str) -> Path | None:
    """Return the file behind a path or URL, if that lies in one of the benchmark's folders."""
    parts = PurePosixPath(reference.replace("\\", "/")).parts
    start = next((index for index, part in enumerate(parts) if part in IMAGE_FOLDERS), None)
    return None if start is None or ".." in parts else folder.joinpath(*parts[start:])


def _request(server: ToolServer, method: str, route: str, **options: Any) -> requests.Response:
    """Send a request. A server that is down fails the job, and is no error of the agent's."""
    try:
        reply = requests.request(method, f"{server.url}/{route}", timeout=server.seconds, **options)
        if reply.status_code in SERVER_FAILURES:
            reply.raise_for_status()
    except requests.RequestException as error:
        raise UserError(
            f"eogym.server.url: EO-Gym's tool server does not answer at {server.url} "
            f"({type(error).__name__}). Start it, or correct the address."
        ) from None
    return reply


def _read_picture(file: Path | None) -> Picture:
    assert file  # `check_release` has found every question's images
    try:
        with Image.open(file) as image:
            return np.array(image.convert("RGB"))
    except OSError as error:
        raise UserError(f"{file}: not a whole image ({error}). Fetch it again.") from error
