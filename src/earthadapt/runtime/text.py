"""Opening the user's files: decoding text, and unpacking .zip and .gz archives.

It also escapes text for the CSV files that earthadapt writes.
"""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from math import inf
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from charset_normalizer import from_bytes

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.logs import logger

# With more candidates, small files are misjudged. Other one-byte encodings pass for cp1252.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
NAME_THE_ENCODING = "name its encoding with --encoding (in a study, points.encoding)"
SAVE_AS_UTF8 = "save it as UTF-8"
ARCHIVES = (".zip", ".gz")
MAX_UNPACKED_BYTES = 4_000_000_000
# zipfile raises a kind of RuntimeError for a password or an unknown compression.
ARCHIVE_ERRORS = (BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, RuntimeError)


def read_text(path: Path, encoding: str | None = None, remedy: str = SAVE_AS_UTF8) -> str:
    """Return the text of a user's file. `remedy` ends the message if it cannot be decoded."""
    return decode(path.read_bytes(), path, encoding, remedy)[0]


def decode(
    content: bytes, path: Path, encoding: str | None = None, remedy: str = SAVE_AS_UTF8
) -> tuple[str, str]:
    """Return the text of a file's content, and the encoding that was given or detected."""
    # Every byte has to fit the encoding, but only the start is judged by its look: rows of numbers
    # and symbols look like garbled text.
    match = from_bytes(
        content,
        cp_isolation=[encoding] if encoding else ENCODINGS,
        threshold=inf if encoding else 1.0,
        steps=1,
        chunk_size=32,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        known = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise UserError(f"{path}: not text in {known}. If it is text, {remedy}.")
    text = str(match).removeprefix("\ufeff")
    if not encoding:
        note_encoding(path, text, match.encoding, remedy)
    return text, match.encoding


def note_encoding(path: Path, text: str, encoding: str, remedy: str) -> None:
    """Tell the user which encoding was detected, unless it is UTF-8 or makes no difference."""
    name = encoding.lower().replace("_", "-")
    if name not in ("utf-8", "utf8", "65001") and not text.isascii():
        example = re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text[:10_000_000])[:1]
        shown = f", as in {example[0]!r}" if example else ""
        _note_once(f"{path}: it was read as {name}{shown}. If that is wrong, {remedy}.")


def known_encoding(name: str) -> str:
    """Return Python's name for an encoding, or raise a `ValueError`."""
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(f"{name!r} is no encoding. Give one such as cp1251 or utf-8.") from error
    return codecs.lookup(name).name


def escape_cell(text: str) -> str:
    """Escape text for a CSV file, so that no spreadsheet takes it for a formula."""
    is_number = re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", text.strip())
    # Spreadsheets skip white space before a formula.
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not is_number else text


@cache
def _note_once(message: str) -> None:
    logger.note(message)


def archive_members(path: Path) -> list[str]:
    """Return the names of the files in an archive, without the hidden ones that macOS adds."""
    if path.suffix.lower() == ".gz":
        return [path.stem]
    with _translate_archive_errors(path), ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    return [name for name in names if not PurePosixPath(name).name.startswith(".")]


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that holds an archive's files."""
    with TemporaryDirectory() as folder:
        with _translate_archive_errors(path):
            (_gunzip if path.suffix.lower() == ".gz" else _unzip)(path, Path(folder))
        yield Path(folder)


def _unzip(path: Path, folder: Path) -> None:
    with ZipFile(path) as archive:
        _require_small_enough(path, sum(member.file_size for member in archive.infolist()))
        archive.extractall(folder, archive_members(path))


def _gunzip(path: Path, folder: Path) -> None:
    with gzip.open(path) as packed, (folder / path.stem).open("wb") as file:
        while block := packed.read(1 << 20):
            file.write(block)
            _require_small_enough(path, file.tell())


def _require_small_enough(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{path}: the limit is {MAX_UNPACKED_BYTES:,} bytes, unpacked. Unpack it yourself."
        )


@contextmanager
def _translate_archive_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ARCHIVE_ERRORS as error:
        raise UserError(f"{path}: not a readable archive ({error}). Pack it again.") from error
