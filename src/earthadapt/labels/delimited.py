"""Reads delimited text and spreadsheets into a `LabelTable`, for `files.read_table`.

Unless the settings give them, the header row and the delimiter are those that best name a position
and the label's column. Text is split so that a stray quotation mark cannot swallow later rows.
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

from earthadapt.labels.positions import has_position_header
from earthadapt.labels.settings import MAX_COLUMNS, MAX_FILE_BYTES, MAX_POINTS, TablePoints
from earthadapt.labels.table import LabelTable, check_row_count, match_columns, option
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.text import NAME_THE_ENCODING, decode, known_encoding

Row = tuple[int, Sequence[Any]]  # the row's number in the file, from 1, and its cells
MAX_CELL_CHARACTERS = 10_000_000  # a cell may hold a polygon as text
DITTO = '"'
NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
DELIMITERS = "\t;,| "
MAX_HEADER_ROW = 100
WIDE_ROW_CELLS = 50
SAMPLE_CHARACTERS = 1_000_000


def read_delimited(
    path: Path, settings: TablePoints, remedy: str = NAME_THE_ENCODING
) -> LabelTable:
    """Read a text file. `remedy` is the advice to give if its encoding is in doubt."""
    check_file_size(path, "Drop unused columns")
    text, encoding = decode(path.read_bytes(), path, settings.encoding, remedy)
    text = text.rstrip("\x00\x1a").replace("\r\r\n", "\n")
    if "\x00" in text.partition("\n")[0] or text.count("\x00") > 1 + len(text) // 1000:
        raise UserError(f"{path}: not text. It holds NUL bytes: check its name's ending.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_POINTS + MAX_HEADER_ROW:
        check_row_count(path, len(re.findall(r"\w[^\n]*", text)) - MAX_HEADER_ROW)
    sample = text[:SAMPLE_CHARACTERS]
    delimiters = settings.separator or DELIMITERS
    candidates = [(*_find_header(_leading_rows(sample, d), settings), d) for d in delimiters]
    _, header, delimiter = max(candidates, key=lambda candidate: candidate[0])
    _check_stated_header(path, header, settings)
    rows = list(_data_rows(header, path, text, delimiter))
    if delimiter in " \t" and _has_row_names(header, rows):
        header = header[0], ["", *header[1]]
    if delimiter == " ":
        _check_full_rows(path, header, rows)
    return _build_table(path, header, rows, encoding=known_encoding(encoding), separator=delimiter)


def read_workbook(path: Path, settings: TablePoints) -> LabelTable:
    """Read the sheet that the settings name, or else the one whose header fits best."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if _unpacked_bytes(path) > MAX_FILE_BYTES:
            raise UserError(
                f"{path}: the limit is {MAX_FILE_BYTES:,} bytes, unpacked. Save it as CSV."
            )
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = {}
        for name in select_sheets(path, book.sheet_names, settings):
            cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            rows = list(enumerate(cells, start=1))
            sheets[name] = *_find_header(rows, settings), rows
    except (CalamineError, BadZipFile) as error:
        raise UserError(f"{path}: not a readable workbook ({error}). Save it again.") from error
    best = max(score[:2] for score, _, _ in sheets.values())
    fitting = [name for name, (score, _, _) in sheets.items() if score[:2] == best]
    if len(fitting) > 1 and any(best):
        raise ambiguous_sheet_error(path, fitting)
    _, header, rows = sheets[fitting[0]]
    _check_stated_header(path, header, settings)
    return _build_table(path, header, rows, sheet=fitting[0])


def check_file_size(path: Path, remedy: str) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path}: the limit is {MAX_FILE_BYTES:,} bytes. {remedy}.")


def select_sheets(path: Path, names: Sequence[str], settings: TablePoints) -> Sequence[str]:
    """Return the sheet, layer or archive member that `settings.sheet` names, or else all."""
    if settings.sheet is None:
        return names
    if not (indices := match_columns(settings.sheet, names)):
        cause = unknown_name_message("sheet or layer", settings.sheet, names)
        raise UserError(f"{path}: sheet: {cause}")
    return [names[indices[0]]]


def ambiguous_sheet_error(path: Path, names: Iterable[str]) -> UserError:
    listed = ", ".join(map(repr, names))
    return UserError(f"{path}: {listed} could each be meant. Choose with {option('sheet')}.")


def _unpacked_bytes(path: Path) -> int:
    if not is_zipfile(path):
        return path.stat().st_size
    with ZipFile(path) as archive:
        return sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))


def _find_header(rows: Iterable[Row], settings: TablePoints) -> tuple[tuple[int, ...], Row]:
    """Return the score of the likeliest header, and that row.

    The score is: whether it names a position, whether it names the label's column, and how many
    rows are as wide as it. The last tells a header from a title that mentions the same names.
    """
    count = settings.header or MAX_HEADER_ROW
    leading = [(n, [str(cell).strip() for cell in cells]) for n, cells in islice(rows, count)]
    widths = Counter(len(cells) for _, cells in leading if any(cells))

    def score(row: Row) -> tuple[int, ...]:
        cells = [cell for cell in row[1][:MAX_COLUMNS] if cell]
        if len(cells) < 2:
            return False, False, 0
        if len(cells) > WIDE_ROW_CELLS:  # for speed, skip the numbers, which name nothing
            cells[2:] = [c for c in cells[2:] if c == settings.value or c[0] not in "-0123456789"]
        has_value = bool(settings.value and match_columns(settings.value, cells))
        return has_position_header(cells, settings), has_value, widths[len(row[1])]

    candidates = (row for row in leading if settings.header in (None, row[0]))
    number, names = max(candidates, key=score, default=(0, []))
    # In a header of two rows, a name that spans both stands in the upper one.
    above = dict(leading).get(number - 1, [])
    if len(above) == len(names):
        names = [name or upper for name, upper in zip(names, above, strict=True)]
    return score((number, names)), (number, names)


def _check_stated_header(path: Path, header: Row, settings: TablePoints) -> None:
    names = [str(name).lstrip("#\ufeff") for name in header[1]]
    is_stated = settings.separator or settings.header
    if is_stated and settings.value and not match_columns(settings.value, names):
        raise UserError(
            f"{path}: value: read by {option('separator')} and {option('header')}, it has no "
            f"column {settings.value!r}, but {', '.join(names)[:200]!r}. If the file was saved "
            "differently, correct or remove these settings."
        )


def _leading_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows up to the first that cannot be parsed."""
    reader, line = _csv_reader(StringIO(text), delimiter), 1
    with suppress(csv.Error):
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1


def _data_rows(header: Row, path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows below the header. A row spans several lines only if it is properly quoted."""
    lines = text.split("\n")
    header_number, width = header[0], len(header[1])
    start = header_number - 1  # the header is parsed too, since it may span several lines
    while start < len(lines):
        unquoted, end = lines[start].split(delimiter), start + 1
        # Tab-separated files often quote nothing, and a field sheet has ditto marks.
        quotes_may_be_text = delimiter == "\t" or DITTO in map(str.strip, unquoted)
        reader = _csv_reader((f"{lines[n]}\n" for n in range(start, len(lines))), delimiter)
        problem = ""
        try:
            cells = next(reader)
            end = start + reader.line_num
            if end > start + 1 and _holds_other_rows(lines[start:end], cells, delimiter, width):
                problem = "a quotation mark is not closed"
        except csv.Error as error:
            cells, problem = [], str(error)
        if start >= header_number:
            if quotes_may_be_text and len(unquoted) == width and (problem or len(cells) != width):
                cells, end = unquoted, start + 1
            elif problem:
                raise UserError(f"{path}: row {start + 1}: {problem}. Correct that row.")
            yield start + 1, cells
        start = end


def _holds_other_rows(lines: list[str], cells: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one quoted row look like rows of their own."""
    inner_lines = (line for cell in cells for line in cell.split("\n")[1:])
    if any(line.count(delimiter) >= max(2, len(cells) - 1) for line in inner_lines):
        return True
    rows = [line.split(delimiter) for line in lines]
    like_data = [r for r in rows if len(r) == width or len(list(filter(NUMBER.fullmatch, r))) > 2]
    return len(like_data) > 1


def _csv_reader(lines: Any, delimiter: str) -> Any:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _has_row_names(header: Row, rows: Sequence[Row]) -> bool:
    """Whether a number stands before each row, with no name above it, as R writes them."""
    width = len(header[1])
    filled = (cells for _, cells in rows if cells)
    return width > 0 and all(len(c) == width + 1 and c[0].isdigit() and c[-1] for c in filled)


def _check_full_rows(path: Path, header: Row, rows: Sequence[Row]) -> None:
    """Refuse short rows. Between spaces an empty cell leaves no trace, and later ones shift."""
    width = sum(bool(name.strip("#")) for name in header[1])
    for number, cells in rows:
        count, text = sum(map(bool, cells)), "".join(cells)
        if count < width and re.match(r"(?!#).*\d", text):
            raise UserError(
                f"{path}: row {number} has {count} cells, and the header {width}. With spaces "
                "between the cells, write NA in each empty one."
            )


def _build_table(path: Path, header: Row, rows: Iterable[Row], **layout: str) -> LabelTable:
    """Make a table of the rows below the header, skipping blank rows and padding short ones."""
    start, names = header
    if not any(names):
        raise UserError(f"{path}: it is empty.")
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{path}: it has over {MAX_COLUMNS:,} columns, which is the limit.")
    names = [str(names[0]).lstrip("#\ufeff").strip(), *names[1:]]
    width = len(names)
    numbers, records = [], []
    for number, cells in rows:
        if number <= start or not any(str(cell).strip() for cell in cells):
            continue
        if str(cells[0]).startswith("#") and len(cells) != width:  # a comment
            cells = cells[:1]
        if any(str(cell).strip() for cell in cells[width:]):
            raise UserError(
                f"{path}: row {number} has {len(cells)} cells, and the header {width}. Put "
                "quotation marks around each cell that holds the separator, as a decimal comma may."
            )
        numbers.append(number)
        records.append([*cells[:width], *[""] * (width - len(cells))])
    check_row_count(path, len(records))
    frame = pd.DataFrame(records, numbers, names, dtype=object)
    return LabelTable(path, frame, layout={**layout, "header": start})
