"""The `eogym` and `fine_tuning` sections of an agent study."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from earthadapt.agents.study.agent import LOCAL
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.locations import RESULTS
from earthadapt.runtime.settings import ExistingFile, Settings

DETECTOR_CODE = "earthadapt.agents.gym.detector:TrainedDetector"


def result_files(study: str) -> tuple[Path, ...]:
    names = "eogym.csv", "eogym_runs.csv", "eogym_trajectories.jsonl"
    return tuple(RESULTS / study / name for name in names)


def _without_a_route(url: str) -> str:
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

    url: Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$"), AfterValidator(_without_a_route)]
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


class GymSettings(Rules):
    """EO-Gym, in which an agent answers by calling fixed tools."""

    trajectories: ExistingFile
    """The questions with their gold calls and answers, as a JSON Lines file."""
    archive: str | None = None
    """The archive or view of the questions that name none."""
    rollouts: Annotated[int, Field(ge=1, le=100)] = 3
    """How often each question is played."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.3
    """The sampling temperature, unless an agent's `generate` sets its own."""
    judge: str | None = None
    """An agent that judges the answers which do not match the gold one. Changing it replays no
    episode."""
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
        ours = {"archive": self.archive, "describer": self.describer, "detector": self.detector}
        given = [
            name for name, value in (ours | {"prompt": self.prompt != "simple"}).items() if value
        ]
        if self.server and given:
            raise FieldError(
                given[0], "the released benchmark has its own. Remove this or `server`."
            )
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
