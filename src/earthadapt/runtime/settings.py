"""The pydantic base class and the field types that all sections of a study share.

Settings go into artifacts' keys as they are dumped, so a field's type also says if it is keyed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import not_
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from earthadapt.runtime.errors import FieldError, unknown_name_message
from earthadapt.runtime.importing import Plugin

MAX_NAME_LENGTH = 64
FOLDER_FORMATS = (".zarr", ".gdb")
# Changes to the study's training settings; the key holds the merged result instead.
TrainingChanges = Annotated[dict[str, Any], Field(exclude=True)]


class Settings(BaseModel):
    """Settings that are immutable, and strict about keys. Fields marked `exclude` are in no key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,  # every job imports all settings, and uses few
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            for key in value:
                if key not in cls.model_fields:
                    raise FieldError(key, unknown_name_message("key", key, cls.model_fields))
        return value


@contextmanager
def prefix_field_errors(owner: str) -> Iterator[None]:
    """Put `owner` before the location of a FieldError that the block raises."""
    try:
        yield
    except FieldError as error:
        raise FieldError(".".join((owner, *error.location)), str(error)) from error


def _check_name(name: str) -> str:
    # Names become folders, NetCDF variables and CSV cells.
    plain = name.isascii() and name[:1].isalpha() and name.replace("-", "_").isidentifier()
    if not plain or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{name!r} is not a usable name. Start with a letter, and use at most "
            f"{MAX_NAME_LENGTH} letters, digits, _ and -."
        )
    return name


def as_list(value: object) -> object:
    """Wrap a single number or text in a list."""
    return [value] if isinstance(value, int | str) else value


def is_data(path: Path) -> bool:
    """Whether a path is a file, or a data set that is stored as a folder, such as Zarr."""
    return path.is_file() or (path.suffix.lower() in FOLDER_FORMATS and path.is_dir())


def existing_file(path: Path) -> Path:
    if not is_data(path):
        raise ValueError(f"there is no file {path}. Paths are relative to the study file.")
    return path


Name = Annotated[str, AfterValidator(_check_name)]
ExistingFile = Annotated[Path, AfterValidator(existing_file)]
# A file's content is part of a key, and its path is not.
OptionalFile = Annotated[ExistingFile | None, Field(exclude=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
# For the report only, so rewording one reruns nothing else.
Caption = Annotated[str, Field(exclude=True)]
# A switch that is in a key only while it is on, so that adding one changes no study's keys.
Switch = Annotated[bool, Field(exclude_if=not_)]


class PluginSettings(Settings):
    """Your own code, as an encoder, a method or a training objective."""

    kind: Annotated[str, Field(pattern=r"^[^\W\d]\w*(\.\w+)*:[^\W\d]\w*$")]
    """The import path of your code, as `module:function`. A class will do too."""
    options: dict[str, Any] = {}
    """Keyword arguments for it. They are checked before any job starts, and converted to the
    annotated types."""
    folder: Annotated[Path, Field(exclude=True)] = Path()
    """Where the module is looked for, after the installed ones; by default the study file's
    folder."""

    @property
    def plugin(self) -> Plugin:
        return Plugin(self.kind, self.folder)


def plugins_of(*entries: Settings | None) -> tuple[Plugin, ...]:
    """Return the user's code that these entries name, as their kind or in a setting."""
    parts = (part for entry in entries if entry for part in (entry, *vars(entry).values()))
    return tuple(part.plugin for part in parts if isinstance(part, PluginSettings))


def as_mapping(entry: Any) -> Mapping[str, Any]:
    if not isinstance(entry, Mapping):
        raise ValueError("expected settings, such as {kind: ...}.")
    return entry


def first_error(error: ValidationError) -> tuple[tuple[str, ...], str]:
    """Return the location of the first of pydantic's errors, and a sentence about it."""
    details = error.errors()[0]
    location = tuple(str(part) for part in details["loc"] if part != "[key]")
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        return location + cause.location, str(cause)
    if isinstance(cause, ValueError):
        return location, str(cause)
    if details["type"] == "missing":
        return location, "is required. Add it."
    if details["type"] in ("tuple_type", "list_type"):
        return location, f"should be a list, such as [{details['input']}]."
    if details["type"] in ("dict_type", "model_type"):
        return location, f"should hold `key: value` settings, not {details['input']!r:.80}."
    return location, f"{details['msg']}, not {details['input']!r:.80}."


def paths_in(value: object) -> Iterator[Path]:
    """Yield every path that some settings hold, at any depth."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel):
        yield from paths_in(dict(value))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from paths_in(item)
