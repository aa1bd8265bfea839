"""The files of the released benchmark: its list of tools, its prompt and its images."""

from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ValidationError

from earthadapt.agents.gym.trajectories import Trajectory
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.settings import first_error
from earthadapt.runtime.text import read_text

FOLDERS = ("EO_GYM_DATA", "image_cache")
RELEASE = "the Hugging Face data set paperuploadacount/EO-Gym"
GIVE_THE_EXPORT = (
    "EO-Gym's release has no such list. Give src/agentic_evals/tasks/eo_gym/tools/tools.json of "
    "eve-esa/agents-evals on GitHub, at commit 3ae439a."
)


class ToolCatalogue(BaseModel):
    all_tools: tuple[str, ...]
    skill_tools: dict[str, tuple[str, ...]]  # by a record's `data_source`
    schemas: list[dict[str, Any]]

    @staticmethod
    @cache
    def read(path: Path) -> "ToolCatalogue":
        if not path.is_file():
            raise FieldError(
                "eogym.server.tools_file", f"there is no file {path}. {GIVE_THE_EXPORT}"
            )
        try:
            catalogue = ToolCatalogue.model_validate_json(read_text(path))
        except ValidationError as error:
            location, message = first_error(error)
            raise UserError(
                f"{path}: {'.'.join(location) or 'not JSON'}: {message} {GIVE_THE_EXPORT}"
            ) from None
        if absent := set(catalogue.all_tools) - {each.get("name") for each in catalogue.schemas}:
            raise UserError(f"{path}: schemas: {min(absent)} has none. {GIVE_THE_EXPORT}")
        return catalogue


def read_prompt(path: Path) -> str:
    if not (prompt := read_text(path).strip()):
        raise UserError(f"{path}: it is empty. Write the system prompt into it, as plain text.")
    return prompt


def local_file(folder: Path, reference: str) -> Path | None:
    """Return the file behind a path or address, if that lies in one of the benchmark's folders."""
    parts = PurePosixPath(reference.replace("\\", "/")).parts
    start = next((place for place, part in enumerate(parts) if part in FOLDERS), None)
    return None if start is None or ".." in parts else folder.joinpath(*parts[start:])


def require_images(folder: Path, questions: dict[str, Trajectory]) -> None:
    for place, question in questions.items():
        for image in question.images:
            if not ((file := local_file(folder, image)) and file.is_file()):
                raise UserError(
                    f"{place}: images: there is no file {file or image}. eogym.server.folder must "
                    f"hold {FOLDERS[0]}/, from {RELEASE}."
                )
