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
    prompt: Literal["simple", "detailed"] = "simple"
    tools: Literal["own", "all"] = "own"


class DetectorSettings(Settings):
    """Settings of the detector. Those that choose the run are keyed through its checkpoint."""

    study: Annotated[str | Path, Field(exclude=True)]
    task: Annotated[str | None, Field(exclude=True)] = None
    encoder: Annotated[str | None, Field(exclude=True)] = None
    method: Annotated[str, Field(exclude=True)] = "ft"
    budget: Annotated[int | None, Field(exclude=True)] = None
    seed: Annotated[int | None, Field(exclude=True)] = None
    bands: dict[str, str] = {}  # the archive's name for each of the model's
    scale: float = 1  # from the archive's units to the model's
    offset: float = 0


class ToolServer(Settings):
    """The released benchmark's own tool server. Only the list of tools is in a key."""

    url: Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$"), AfterValidator(_without_a_route)]
    folder: Path  # holds EO_GYM_DATA/
    tools_file: ExistingFile
    seconds: PositiveFloat = 600  # for one call


class GymSettings(Rules):
    trajectories: ExistingFile
    archive: str | None = None
    rollouts: Annotated[int, Field(ge=1, le=100)] = 3
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.3
    judge: str | None = None
    describer: str | None = None
    detector: DetectorSettings | None = None
    server: ToolServer | None = None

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
    model: Annotated[str, Field(pattern=f"^{LOCAL}.")]
    revision: str | None = None
    trajectories: Annotated[ExistingFile, Field(exclude=True)]
    archive: Annotated[str | None, Field(exclude=True)] = None
    epochs: PositiveInt = 3
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 4  # turns
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    alpha: PositiveFloat = 32
    rate: PositiveFloat = 1e-4
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    context: PositiveInt = 4096
    images: Annotated[int, Field(ge=0)] = 4

    @property
    def model_name(self) -> str:
        return self.model.removeprefix(LOCAL)

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps and "epochs" in self.model_fields_set:
            raise FieldError("steps", "give steps or epochs, not both.")
        return self
