"""Checksums of the user's input files."""

import hashlib
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import sha256_of, write_text
from earthadapt.study.locations import SCRATCH

REMEMBER_ABOVE_BYTES = 16_000_000
ANNOUNCE_ABOVE_BYTES = 2_000_000_000
# Files beside a raster or a shapefile that change what GDAL reads from it.
SIDECAR_SUFFIXES = (".prj", ".dbf", ".shx", ".cpg", ".tfw", ".jgw", ".pgw", ".wld", ".hdr")
SIDECAR_ENDINGS = (".aux.xml", ".msk", ".ovr")


def input_checksums(path: Path) -> list[str]:
    """Of the file, its sidecars and, for a virtual raster, all that it draws on."""
    return [_checksum(file) for file in _files_read_with(path, listed_by=()) if file.is_file()]


def _files_read_with(path: Path, listed_by: tuple[Path, ...]) -> list[Path]:
    if path.resolve() in listed_by or not path.is_file():
        return []
    files = [path, *(path.with_suffix(suffix) for suffix in SIDECAR_SUFFIXES)]
    files += [path.with_name(path.name + ending) for ending in SIDECAR_ENDINGS]
    for member in dict.fromkeys(_listed_files(path)):
        files += _files_read_with(member, (*listed_by, path.resolve()))
    return files


def _listed_files(path: Path) -> list[Path]:
    if path.suffix.lower() != ".vrt":
        return []
    try:
        entries = ElementTree.parse(path).iter()
    except ElementTree.ParseError as error:
        raise UserError(f"{path}: not a readable virtual raster ({error}).") from error
    return [
        (path.parent if entry.get("relativeToVRT") == "1" else Path()) / (entry.text or "")
        for entry in entries
        if entry.tag in ("SourceFilename", "SourceDataset")
    ]


def _checksum(path: Path) -> str:
    status = path.stat()
    if status.st_size <= REMEMBER_ABOVE_BYTES:
        return sha256_of(path)
    # Every job plans again, and should not read gigabytes to do so.
    identity = (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = SCRATCH / "checksums" / hashlib.sha256(ascii(identity).encode()).hexdigest()
    if note.is_file():
        return note.read_text()
    if status.st_size > ANNOUNCE_ABOVE_BYTES:
        print(f"reading {path} for its checksum, which is then remembered", file=sys.stderr)
    checksum = sha256_of(path)
    with suppress(OSError, UserError):
        write_text(note, checksum)
    return checksum
