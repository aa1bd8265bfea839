"""Dividing text into rows and cells. A stray quotation mark must not swallow any of them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import StringIO
from pathlib import Path
from typing import Any

from earthadapt.runtime.errors import UserError

Row = tuple[int, Sequence[Any]]  # with its number in the file
LARGEST_CELL = 10_000_000  # a polygon as text
DITTO = '"'
NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")


def first_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield rows as far as they can be read, to find the header among."""
    reader, line = _reader(StringIO(text), delimiter), 1
    with suppress(csv.Error):
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1


def rows_below(header: Row, path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows below the header, of which each has a line of its own unless it is quoted."""
    lines, width, start = text.split("\n"), len(header[1]), header[0] - 1
    while start < len(lines):
        plain, end = lines[start].split(delimiter), start + 1
        # Files between tabs often quote nothing, and a field sheet has ditto marks.
        may_be_plain = len(plain) == width and (delimiter == "\t" or DITTO in map(str.strip, plain))
        reader = _reader((f"{lines[n]}\n" for n in range(start, len(lines))), delimiter)
        try:
            cells = next(reader)
            end = start + reader.line_num
            swallows = end > start + 1 and _holds_other_rows(
                lines[start:end], cells, delimiter, width
            )
            fault = "a quotation mark is not closed" if swallows else ""
        except csv.Error as error:
            cells, fault = [], str(error)
        if start >= header[0]:
            if may_be_plain and (fault or len(cells) != width):
                cells, end = plain, start + 1
            elif fault:
                raise UserError(f"{path}: row {start + 1}: {fault}. Correct that row.")
            yield start + 1, cells
        start = end


def _holds_other_rows(lines: list[str], cells: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one quoted row look like rows of their own."""
    inside = (part for cell in cells for part in cell.split("\n")[1:])
    if any(part.count(delimiter) >= max(2, len(cells) - 1) for part in inside):
        return True
    split = (line.split(delimiter) for line in lines)
    return (
        sum(
            len(each) == width or sum(bool(NUMBER.fullmatch(cell)) for cell in each) > 2
            for each in split
        )
        > 1
    )


def _reader(lines: Any, delimiter: str) -> Any:
    csv.field_size_limit(LARGEST_CELL)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
