"""The episodes artifact: gzipped JSON lines, after a header."""

import gzip
import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from earthadapt.runtime.formats import require_known_format, unreadable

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
