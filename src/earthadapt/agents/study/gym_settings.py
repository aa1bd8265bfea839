"""The `eogym` and `fine_tuning` sections of an agent study, and the files that they lead to.

The released benchmark's list of tools and its prompt are read here, because planning checks them.
"""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from earthadapt.agents.study.agent import LOCAL
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.locations import RESULTS
from earthadapt.runtime.settings import ExistingFile, Settings, first_error
from earthadapt.runtime.text import read_text

DETECTOR_CODE = "earthadapt.agents.gym.detector:TrainedDetector"
IMAGE_FOLDERS = ("EO_GYM_DATA", "image_cache")  # within the released benchmark's folder
TOOLS_REMEDY = (
    "EO-Gym's release has no such list. Give src/agentic_evals/tasks/eo_gym/tools/tools.json of "
    "eve-esa/agents-evals on GitHub, at commit 3ae439a."
)


def _strip_route(url: str) -> str:
    return url.rstrip("/").removesuffix("/execute")


class Rules(Settings):
    calls: Annotated[int, Field(ge=1, le=1000)] = 15
    """The most tool calls in an episode. A faulty call counts. One call more ends the episode
    without an answer."""
    prompt: Literal["simple", "detailed"] = "simple"
    """`detailed` adds advice and the archive's `readme`."""
    tools: Literal["own", "all"] = "own"
    """`own` offers the tools that a question lists, or all if it lists none. With a `server`, such
    a question gets those of its data source. `all` offers every tool."""


class DetectorSettings(Settings):
    """A segmentation model of an ordinary study, which the workflow trains first.

    The settings that choose the run are keyed through its checkpoint.
    """

    study: Annotated[str | Path, Field(exclude=True)]
    """That study: a file, or the name of a shipped one."""
    task: Annotated[str | None, Field(exclude=True)] = None
    """A segmentation task of it; by default the only one."""
    encoder: Annotated[str | None, Field(exclude=True)] = None
    """An encoder of it that reads one image; by default the only one."""
    method: Annotated[str, Field(exclude=True)] = "ft"
    """A method of it that trains."""
    budget: Annotated[int | None, Field(exclude=True)] = None
    """The run's budget; by default the largest."""
    seed: Annotated[int | None, Field(exclude=True)] = None
    """The run's seed; by default the first."""
    bands: dict[str, str] = {}
    """For each band of the model, the archive's name for it; by default the same."""
    scale: float = 1
    """The model's value is the archive's times `scale`, plus `offset`. Pixels are not resampled, so
    train at the archive's resolution."""
    offset: float = 0
    """It is added after `scale`."""


class ToolServer(Settings):
    """The released benchmark's own tool server. Of these settings, only the list of tools and the
    prompt are in a key."""

    url: Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$"), AfterValidator(_strip_route)]
    """The server's address. Calls go to its route `/execute`."""
    folder: Path
    """The folder that holds `EO_GYM_DATA/` and the server's `image_cache/`. The agent is shown no
    image from elsewhere. The images are in no key."""
    tools_file: Path
    """The tools' schemas, and the tools of each `data_source`. EO-Gym's release has no such file:
    give the `tools.json` that eve-esa/agents-evals exported from it."""
    prompt_file: ExistingFile | None = None
    """A text file with the system prompt of every question. By default each question keeps its own,
    which EO-Gym's evaluation does not use."""
    seconds: PositiveFloat = 600
    """The time for one call."""

    def read_prompt(self) -> str | None:
        """Return the system prompt in `prompt_file`, if that is set."""
        if not (path := self.prompt_file):
            return None
        if not (prompt := read_text(path).strip()):
            raise UserError(f"{path}: it is empty. Write the system prompt into it, as plain text.")
        return prompt


class GymSettings(Rules):
    """EO-Gym, in which an agent answers by calling fixed tools."""

    trajectories: ExistingFile
    """The questions with their gold calls and answers, as a JSON Lines file."""
    archive: str | None = None
    """The archive or view of the questions that name none."""
    rollouts: Annotated[int, Field(ge=1, le=100)] = 3
    """The number of rollouts of each question."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.3
    """The sampling temperature, unless an agent's `generate` sets its own."""
    judge: str | None = None
    """An agent that judges the answers which do not match the gold one. Changing it repeats no
    rollout."""
    describer: str | None = None
    """An agent with vision, for the describe tools. Without one, they give the bands' means."""
    detector: DetectorSettings | None = None
    """A trained model, for unverified detection on optical images. Without one, detection reads the
    archive's `labels`."""
    server: ToolServer | None = None
    """The tool server of the released benchmark. It replaces `archive`, `describer`, `detector` and
    `prompt`."""

    @model_validator(mode="after")
    def _has_one_set_of_tools(self) -> Self:
        for name in ("archive", "describer", "detector", "prompt"):
            is_set = self.prompt != "simple" if name == "prompt" else getattr(self, name)
            if self.server and is_set:
                message = "the released benchmark has its own. Remove this or `server`."
                raise FieldError(name, message)
        return self

    @property
    def rules(self) -> Rules:
        return Rules(calls=self.calls, prompt=self.prompt, tools=self.tools)


class LoraSettings(Settings):
    """A LoRA adapter, trained on every linear layer of a local model's language model."""

    model: Annotated[str, Field(pattern=f"^{LOCAL}.")]
    """The model, as `vlm/<name or folder>`. An agent that uses the adapter must name the same."""
    revision: str | None = None
    """The model's commit. The agent's `options.revision` must be the same."""
    trajectories: Annotated[ExistingFile, Field(exclude=True)]
    """The episodes to learn from, as a JSON Lines file. A question that `eogym` tests is
    refused."""
    archive: Annotated[str | None, Field(exclude=True)] = None
    """The archive or view of the questions that name none; by default that of `eogym`."""
    epochs: PositiveInt = 3
    """Passes over the assistant's turns."""
    steps: PositiveInt | None = None
    """Steps of the optimiser, in place of `epochs`."""
    batch_size: PositiveInt = 4
    """Turns of the assistant in one step."""
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    """The rank of the adapter's matrices."""
    alpha: PositiveFloat = 32
    """LoRA's alpha. The adapter's output is scaled by `alpha` over `rank`."""
    rate: PositiveFloat = 1e-4
    """AdamW's learning rate, which decays along a cosine."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of the training."""
    context: PositiveInt = 4096
    """The most tokens of text. Beyond that, the oldest exchanges after the question are left
    out."""
    images: Annotated[int, Field(ge=0)] = 4
    """How many of the latest images are shown."""

    @property
    def model_name(self) -> str:
        return self.model.removeprefix(LOCAL)

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps and "epochs" in self.model_fields_set:
            raise FieldError("steps", "give steps or epochs, not both.")
        return self


class ToolCatalogue(BaseModel):
    """The content of `eogym.server.tools_file`."""

    all_tools: tuple[str, ...]
    skill_tools: dict[str, tuple[str, ...]]  # by a question's `data_source`
    schemas: list[dict[str, Any]]


@cache
def read_tools(path: Path) -> ToolCatalogue:
    """Read the released benchmark's list of tools, and check that each has a schema."""
    if not path.is_file():
        raise FieldError("eogym.server.tools_file", f"there is no file {path}. {TOOLS_REMEDY}")
    try:
        catalogue = ToolCatalogue.model_validate_json(read_text(path))
    except ValidationError as error:
        location, message = first_error(error)
        field = ".".join(location) or "not JSON"
        raise UserError(f"{path}: {field}: {message} {TOOLS_REMEDY}") from None
    if absent := set(catalogue.all_tools) - {schema.get("name") for schema in catalogue.schemas}:
        raise UserError(f"{path}: schemas: {min(absent)} has none. {TOOLS_REMEDY}")
    return catalogue


def gym_files(study: str) -> tuple[Path, ...]:
    """Return the paths of EO-Gym's scores, runs and trajectories under results/."""
    names = "eogym.csv", "eogym_runs.csv", "eogym_trajectories.jsonl"
    return tuple(RESULTS / study / name for name in names)
