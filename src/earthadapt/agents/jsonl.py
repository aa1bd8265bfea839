"""Reading the user's JSON Lines files.

The episodes artifact: gzipped JSON lines, after a header.
"""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import require_known_format, unreadable
from earthadapt.runtime.settings import first_error
from earthadapt.runtime.text import decoded

LARGEST_FILE_BYTES = 500_000_000
Line = TypeVar("Line", bound=BaseModel)


def read_lines(path: Path, model: type[Line]) -> Iterator[tuple[int, Line]]:
    """Each line that is not blank, with its number. The file may be gzipped."""
    # Not splitlines(), which would break within a text at U+2028.
    for number, line in enumerate(
        _text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1
    ):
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
            cause = getattr(error, "msg", error)
            raise UserError(
                f"{path}: line {number}: {cause}. Write one JSON object a line."
            ) from error


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            content = (gzip.GzipFile(fileobj=file) if packed else file).read(LARGEST_FILE_BYTES + 1)
        if len(content) > LARGEST_FILE_BYTES:
            raise UserError(
                f"{path}: it has over {LARGEST_FILE_BYTES:,} bytes, the limit. Split it."
            )
        return decoded(content, path)[0]
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"{path}: {getattr(error, 'strerror', None) or error}. Check the file."
        ) from error


FORMAT, FORMAT_VERSION = "episodes file", 1
Episode = dict[str, Any]


def write_episodes(path: Path, lines: Iterable[str], provenance: Mapping[str, Any]) -> None:
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "provenance": provenance}
    with gzip.open(path, "wt", encoding="utf-8") as file:
        file.write(json.dumps(header) + "\n")
        file.writelines(line + "\n" for line in lines)


def read_episodes(path: Path) -> list[Episode]:
    try:
        with gzip.open(path, "rt", encoding="utf-8") as file:
            require_known_format(
                path, FORMAT, json.loads(next(file))["format_version"], FORMAT_VERSION
            )
            return [json.loads(line) for line in file]
    except (OSError, ValueError, KeyError, EOFError, StopIteration, zlib.error) as error:
        raise unreadable(path, FORMAT, error) from error
