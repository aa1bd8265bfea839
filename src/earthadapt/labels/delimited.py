"""Dividing text into rows and cells. A stray quotation mark must not swallow any of them.

Delimited text and spreadsheets, in which the header has to be found.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import pandas as pd

from earthadapt.labels.positions import names_a_position
from earthadapt.labels.settings import MOST_COLUMNS, MOST_POINTS, TablePoints
from earthadapt.labels.table import LabelTable, matches, option, require_few_enough
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.text import NAME_THE_ENCODING, decoded, known_encoding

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


DELIMITERS = "\t;,| "
HEADER_WITHIN_ROWS = 100
WIDE, DIGITS = 50, "-0123456789"
SAMPLE_CHARACTERS = 1_000_000
LARGEST_TEXT_BYTES, LARGEST_WORKBOOK_BYTES = 300_000_000, 300_000_000


def read_delimited(
    path: Path, settings: TablePoints, remedy: str = NAME_THE_ENCODING
) -> LabelTable:
    if path.stat().st_size > LARGEST_TEXT_BYTES:
        raise UserError(f"{path}: the limit is {LARGEST_TEXT_BYTES:,} bytes. Drop unused columns.")
    text, encoding = decoded(path.read_bytes(), path, settings.encoding, remedy)
    text = text.rstrip("\x00\x1a").replace("\r\r\n", "\n")
    if "\x00" in text.partition("\n")[0] or text.count("\x00") > 1 + len(text) // 1000:
        raise UserError(f"{path}: not text. It holds NUL bytes: check its name's ending.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MOST_POINTS + HEADER_WITHIN_ROWS:
        require_few_enough(path, len(re.findall(r"\w[^\n]*", text)) - HEADER_WITHIN_ROWS)
    sample = text[:SAMPLE_CHARACTERS]
    found = {d: _header(first_rows(sample, d), settings) for d in settings.separator or DELIMITERS}
    delimiter = max(found, key=lambda each: found[each][0])
    header = found[delimiter][1]
    _require_stated_header(path, header, settings)
    rows = list(rows_below(header, path, text, delimiter))
    if delimiter in " \t" and _has_row_names(header, rows):
        header = header[0], ["", *header[1]]
    if delimiter == " ":
        _require_full_rows(path, header, rows)
    return _table(path, header, rows, encoding=known_encoding(encoding), separator=delimiter)


def read_workbook(path: Path, settings: TablePoints) -> LabelTable:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if _unpacked_bytes(path) > LARGEST_WORKBOOK_BYTES:
            raise UserError(
                f"{path}: the limit is {LARGEST_WORKBOOK_BYTES:,} bytes, unpacked. Save it as CSV."
            )
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        found = {}
        for name in chosen_sheets(path, book.sheet_names, settings):
            cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            rows = list(enumerate(cells, start=1))
            found[name] = *_header(rows, settings), rows
    except (CalamineError, BadZipFile) as error:
        raise UserError(f"{path}: not a readable workbook ({error}). Save it again.") from error
    best = max(fit[:2] for fit, _, _ in found.values())
    fitting = [name for name, (fit, _, _) in found.items() if fit[:2] == best]
    if len(fitting) > 1 and any(best):
        raise several_sheets(path, fitting)
    _, header, rows = found[fitting[0]]
    _require_stated_header(path, header, settings)
    return _table(path, header, rows, sheet=fitting[0])


def chosen_sheets(path: Path, names: Sequence[str], settings: TablePoints) -> Sequence[str]:
    if settings.sheet is None:
        return names
    if not (found := matches(settings.sheet, names)):
        raise UserError(f"{path}: sheet: {unknown_name('sheet or layer', settings.sheet, names)}")
    return [names[found[0]]]


def several_sheets(path: Path, names: Iterable[str]) -> UserError:
    listed = ", ".join(map(repr, names))
    return UserError(f"{path}: {listed} could each be meant. Choose with {option('sheet')}.")


def _unpacked_bytes(path: Path) -> int:
    if not is_zipfile(path):
        return path.stat().st_size
    with ZipFile(path) as archive:
        return sum(
            member.file_size for member in archive.infolist() if member.filename.endswith(".xml")
        )


def _header(rows: Iterable[Row], settings: TablePoints) -> tuple[tuple[int, ...], Row]:
    """The likeliest header, and how well it fits."""
    count = settings.header or HEADER_WITHIN_ROWS
    first = [(n, [str(cell).strip() for cell in cells]) for n, cells in islice(rows, count)]
    widths = Counter(len(cells) for _, cells in first if any(cells))

    def fit(row: Row) -> tuple[int, ...]:
        cells = [cell for cell in row[1][:MOST_COLUMNS] if cell]
        if len(cells) > WIDE:  # most of a wide row's cells are numbers, which name nothing
            cells = cells[:2] + [c for c in cells[2:] if c == settings.value or c[0] not in DIGITS]
        has_value = bool(len(cells) > 1 and settings.value and matches(settings.value, cells))
        # A title may mention these names too, but it is not as wide as the rows below.
        support = widths[len(row[1])] * (len(cells) > 1)
        return len(cells) > 1 and names_a_position(cells, settings), has_value, support

    candidates = (row for row in first if settings.header in (None, row[0]))
    best = max(candidates, key=fit, default=(0, []))
    # In a header of two rows, a name that spans both stands in the upper.
    above = next((cells for number, cells in first if number == best[0] - 1), [])
    if len(above) == len(best[1]):
        best = best[0], [own or upper for own, upper in zip(best[1], above, strict=True)]
    return fit(best), best


def _require_stated_header(path: Path, header: Row, settings: TablePoints) -> None:
    names = [str(name).lstrip("#\ufeff") for name in header[1]]
    is_stated = settings.separator or settings.header
    if is_stated and settings.value and not matches(settings.value, names):
        raise UserError(
            f"{path}: value: read by {option('separator')} and {option('header')}, it has no "
            f"column {settings.value!r}, but {', '.join(names)[:200]!r}. If the file was saved "
            "differently, correct or remove these settings."
        )


def _has_row_names(header: Row, rows: Sequence[Row]) -> bool:
    """Whether a number stands before each row, with no name above it, as R writes them."""
    return bool(header[1]) and all(
        len(cells) == len(header[1]) + 1 and cells[0].isdigit() and cells[-1]
        for number, cells in rows
        if number > header[0] and cells
    )


def _require_full_rows(path: Path, header: Row, rows: Sequence[Row]) -> None:
    """Refuse short rows. Between spaces an empty cell leaves no trace, and later ones shift."""
    width = sum(bool(name.strip("#")) for name in header[1])
    for number, cells in rows:
        count, text = sum(map(bool, cells)), "".join(cells)
        if number > header[0] and count < width and re.match(r"(?!#).*\d", text):
            raise UserError(
                f"{path}: row {number} has {count} cells, and the header {width}. With spaces "
                "between the cells, write NA in each empty one."
            )


def _table(path: Path, header: Row, rows: Iterable[Row], **layout: str) -> LabelTable:
    start, names = header
    if not any(names):
        raise UserError(f"{path}: it is empty.")
    if len(names) > MOST_COLUMNS:
        raise UserError(f"{path}: it has over {MOST_COLUMNS:,} columns, which is the limit.")
    names = [str(names[0]).lstrip("#\ufeff").strip(), *names[1:]]
    numbers, kept = [], []
    for number, cells in rows:
        if number <= start or not any(str(cell).strip() for cell in cells):
            continue
        is_comment = str(cells[0]).startswith("#") and len(cells) != len(names)
        if not is_comment and any(str(cell).strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{path}: row {number} has {len(cells)} cells, and the header {len(names)}. Put "
                "quotation marks around each cell that holds the separator, as a decimal comma may."
            )
        numbers.append(number)
        kept.append(
            [*(cells[:1] if is_comment else cells[: len(names)]), *[""] * len(names)][: len(names)]
        )
    require_few_enough(path, len(kept))
    cells = pd.DataFrame(kept, numbers, names, dtype=object)
    return LabelTable(path, cells, layout={**layout, "header": start})
