"""The dates of a raster's bands."""

from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from earthadapt.study.base import existing_file

LARGEST_FILE_BYTES = 1_000_000


def _timeline(given: Any) -> tuple[date, ...]:
    """From a list, or from a file with one a line."""
    if isinstance(given, Path):
        if existing_file(given).stat().st_size > LARGEST_FILE_BYTES:
            raise ValueError(f"{given} has over {LARGEST_FILE_BYTES:,} bytes, which is the limit.")
        given = given.read_text("utf-8-sig", errors="replace").split()
    dates = []
    for text in map(str, given if isinstance(given, list | tuple) else [given]):
        try:
            dates.append(date.fromisoformat(text.strip("\"',")))
        except ValueError as error:
            raise ValueError(f"{text[:40]!r} is not a day such as 2021-06-30.") from error
    if len(dates) < 2 or any(earlier >= later for earlier, later in pairwise(dates)):
        raise ValueError("give two days or more, each after the one before.")
    return tuple(dates)


Timeline = Annotated[tuple[date, ...], PlainValidator(_timeline)]
