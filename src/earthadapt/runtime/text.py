"""From the bytes of a user's file to text, and from text to cells."""

import codecs
import re
import sys
from functools import cache
from math import inf
from pathlib import Path

from charset_normalizer import from_bytes

from earthadapt.runtime.errors import UserError

# Among more, small files are misjudged. Any other single-byte encoding passes for cp1252.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
NAME_THE_ENCODING = "name its encoding with --encoding (in a study, points.encoding)"
SAVE_AS_UTF8 = "save it as UTF-8"


def read_text(path: Path, encoding: str | None = None, remedy: str = SAVE_AS_UTF8) -> str:
    return decoded(path.read_bytes(), path, encoding, remedy)[0]


def decoded(
    content: bytes, path: Path, encoding: str | None = None, remedy: str = SAVE_AS_UTF8
) -> tuple[str, str]:
    """Return the text and its encoding, and say which was taken if another could be right."""
    # Every byte has to fit the encoding, but only the start is judged by its look: rows of numbers
    # and symbols look like garbled text.
    found = from_bytes(
        content,
        cp_isolation=[encoding] if encoding else ENCODINGS,
        threshold=inf if encoding else 1.0,
        steps=1,
        chunk_size=32,
        preemptive_behaviour=False,
    ).best()
    if found is None:
        known = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise UserError(f"{path}: not text in {known}. If it is text, {remedy}.")
    text = str(found).removeprefix("\ufeff")
    if not encoding:
        note_encoding(path, text, found.encoding, remedy)
    return text, found.encoding


def note_encoding(path: Path, text: str, encoding: str, remedy: str) -> None:
    name = encoding.lower().replace("_", "-")
    if name not in ("utf-8", "utf8", "65001") and not text.isascii():
        example = re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text[:10_000_000])[:1]
        shown = f", as in {example[0]!r}" if example else ""
        _say_once(f"note: {path}: it was read as {name}{shown}. If that is wrong, {remedy}.")


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(f"{name!r} is no encoding. Give one such as cp1251 or utf-8.") from error
    return codecs.lookup(name).name


def as_cell(text: str) -> str:
    """Escape text for a CSV file, so that no spreadsheet takes it for a formula."""
    is_number = re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", text.strip())
    # Spreadsheets skip white space before a formula.
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not is_number else text


@cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr)
