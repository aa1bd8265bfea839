"""JSON Lines files: the user's questions, references and runs, and the episodes artifact.

An episodes file is gzipped. Its first line is a header, and each further line is one episode.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import require_known_format, unreadable_error
from earthadapt.runtime.settings import first_error
from earthadapt.runtime.text import decode

MAX_FILE_BYTES = 500_000_000
FORMAT, FORMAT_VERSION = "episodes file", 1
Episode = dict[str, Any]
Line = TypeVar("Line", bound=BaseModel)


def read_lines(path: Path, model: type[Line]) -> Iterator[tuple[int, Line]]:
    """Yield the number and the validated content of each line that is not blank."""
    # Not splitlines(), which would also break a string at U+2028.
    for number, line in enumerate(re.split(r"\r\n?|\n", _read_text(path)), 1):
        if not line.strip():
            continue
        try:
            content = json.loads(line.lstrip("\ufeff"))
            if not isinstance(content, dict):
                raise ValueError("it is no object")
            yield number, model.model_validate(content)
        except ValidationError as error:
            location, message = first_error(error)
            field = f"{'.'.join(location)}: " if location else ""
            raise UserError(f"{path}: line {number}: {field}{message}") from error
        except (ValueError, RecursionError) as error:
            cause = f"{getattr(error, 'msg', error)}. Write one JSON object a line."
            raise UserError(f"{path}: line {number}: {cause}") from error


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2)[:2] == b"\x1f\x8b"
            content = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path}: {cause}. Check the file.") from error
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path}: it has over {MAX_FILE_BYTES:,} bytes, the limit. Split it.")
    return decode(content, path)[0]


def write_episodes(path: Path, lines: Iterable[str], provenance: Mapping[str, Any]) -> None:
    """Write an episodes file. Each of `lines` is one episode as JSON text."""
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "provenance": provenance}
    with gzip.open(path, "wt", encoding="utf-8") as file:
        file.write(json.dumps(header) + "\n")
        file.writelines(line + "\n" for line in lines)


def read_episodes(path: Path) -> list[Episode]:
    """Return the episodes of a file that `write_episodes` wrote."""
    try:
        with gzip.open(path, "rt", encoding="utf-8") as file:
            header = json.loads(next(file))
            require_known_format(path, FORMAT, header["format_version"], FORMAT_VERSION)
            return [json.loads(line) for line in file]
    except (OSError, ValueError, KeyError, EOFError, StopIteration, zlib.error) as error:
        raise unreadable_error(path, FORMAT, error) from error
