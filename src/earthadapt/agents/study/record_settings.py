"""The `earthrecord` section of an agent study, and the names of the files that it leads to."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveInt, computed_field, model_validator

from earthadapt.keys.input_files import FolderCopy
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.locations import RESULTS
from earthadapt.runtime.settings import Names, OptionalFile, Settings, as_list

Setting = Literal["record", "closed_book", "no_image"]


class Limits(Settings):
    """The limits of one episode. One that reaches a limit has no answer."""

    seconds: PositiveInt = 3600
    """The time for the whole episode. Waiting for a rate limit does not count."""
    messages: PositiveInt = 300
    """The most messages."""
    call_seconds: PositiveInt = 1800
    """The time for one call of bash or Python."""
    memory_gb: PositiveInt = 24
    """The sandbox's memory, in GB. Under bubblewrap it limits each process."""
    cpus: PositiveInt = 4
    """The sandbox's CPUs. Under bubblewrap it only sets the libraries' threads."""


class ViewFolder(Settings):
    """A released view. It is keyed by its content, which is read when a key is first needed."""

    path: Annotated[Path, Field(exclude=True)]

    @property
    def copy_of_files(self) -> FolderCopy:
        return FolderCopy(self.path, (".",))

    @computed_field  # type: ignore[prop-decorator]
    @cached_property
    def checksum(self) -> str | None:
        return self.copy_of_files.checksum()


class RecordSettings(Settings):
    """EarthRecord, in which an agent writes code in a sandbox. Give `questions` and `references`,
    or `folder`."""

    folder: Path | None = None
    """The benchmark in its released layout: `questions.jsonl`, `references.jsonl` and
    `views/<view>/`. Each view is read once for its checksum."""
    questions: OptionalFile = None
    """The questions, as a JSON Lines file of up to 500 MB."""
    references: OptionalFile = None
    """Their right answers, as a JSON Lines file of up to 500 MB."""
    only: Names | None = None
    """The ids of the questions to ask; by default all."""
    settings: Annotated[tuple[Setting, ...], Field(min_length=1), BeforeValidator(as_list)] = (
        "record",
        "closed_book",
    )
    """How each question is asked. `record` gives the agent the archive and every tool.
    `closed_book` gives it the question's `location` and only the submit tool. `no_image` is
    `record` without the image viewer."""
    passes: Annotated[int, Field(ge=1, le=100)] = 3
    """How often each question is asked in each setting."""
    limits: Limits = Limits()
    """The limits of one episode."""
    sandbox: Literal["auto", "docker", "bubblewrap"] = "auto"
    """Where the agent's code runs. `auto` takes Docker, or else bubblewrap."""
    image: str | None = None
    """Your own Docker image, in place of ours."""

    def file(self, name: str) -> Path:
        """Return the path of the `questions` or the `references`."""
        return getattr(self, name) or (self.folder or Path()) / f"{name}.jsonl"

    @model_validator(mode="after")
    def _has_both_files(self) -> Self:
        for name in ("questions", "references"):
            if not (self.folder or getattr(self, name)):
                raise FieldError(name, "is required, unless `folder` holds the released files.")
            if not self.file(name).is_file():
                raise FieldError("folder", f"there is no file {self.file(name)}.")
        return self


class RecordFiles(NamedTuple):
    """EarthRecord's files under results/."""

    scores: Path
    controls: Path
    runs: Path


def record_files(study: str) -> RecordFiles:
    names = "earthrecord.csv", "earthrecord_controls.csv", "earthrecord_runs.jsonl"
    return RecordFiles(*(RESULTS / study / name for name in names))
