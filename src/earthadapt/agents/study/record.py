"""The `earthrecord` section of an agent study."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, computed_field, model_validator

from earthadapt.keys.checksums import FolderCopy
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Names, OptionalFile, Settings, as_list

Setting = Literal["record", "closed_book", "no_image"]


class Limits(Settings):
    seconds: PositiveInt = 3600
    messages: PositiveInt = 300
    call_seconds: PositiveInt = 1800
    memory_gb: PositiveInt = 24
    cpus: PositiveInt = 4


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
    folder: Path | None = None  # in the released layout
    questions: OptionalFile = None
    references: OptionalFile = None
    only: Names | None = None  # ids of questions
    settings: Annotated[tuple[Setting, ...], Field(min_length=1), BeforeValidator(as_list)] = (
        "record",
        "closed_book",
    )
    passes: Annotated[int, Field(ge=1, le=100)] = 3
    limits: Limits = Limits()
    sandbox: Literal["auto", "docker", "bubblewrap"] = "auto"
    image: str | None = None  # for Docker

    def file(self, name: str) -> Path:
        return getattr(self, name) or (self.folder or Path()) / f"{name}.jsonl"

    @model_validator(mode="after")
    def _has_both_files(self) -> Self:
        for name in ("questions", "references"):
            if not (self.folder or getattr(self, name)):
                raise FieldError(name, "is required, unless `folder` holds the released files.")
            if not self.file(name).is_file():
                raise FieldError("folder", f"there is no file {self.file(name)}.")
        return self
