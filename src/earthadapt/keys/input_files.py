"""Checksums of the user's input files and folders, which go into keys.

One input may be several files, such as a shapefile or a virtual raster, and all of them count.
Every job plans the study again, so the checksums of large files are cached in scratch/.
"""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from earthadapt.keys.code_hash import sha256_of_text
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file, write_text
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.logs import logger

CACHE_ABOVE_BYTES = 16_000_000
ANNOUNCE_ABOVE_BYTES = 2_000_000_000
# This variable passes the checksums of folders to jobs, so that they need not list 200,000 files.
CHECKSUMS_VARIABLE = "EARTHADAPT_DATA_SET_CHECKSUMS"
# Released keys hold these in this order, whether or not GDAL reads them.
SIDECAR_SUFFIXES = (".prj", ".dbf", ".shx", ".cpg", ".tfw", ".jgw", ".pgw", ".wld", ".hdr")
SIDECAR_ENDINGS = (".aux.xml", ".msk", ".ovr")
# GDAL is not asked about these formats, which have no further parts.
SINGLE_FILES = (
    ".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".geoparquet", ".json", ".jsonl",
    ".geojson", ".gpkg", ".zip", ".gz", ".h5", ".safetensors", ".pt", ".pth", ".ckpt", ".jinja",
)  # fmt: skip
# GDAL lists these indexes and descriptions, but no value that is read depends on them.
UNREAD_ENDINGS = (".qix", ".sbn", ".sbx", ".shp.xml", "_mtl.txt", ".imd")
REMOTE = re.compile(r"/vsi(?!zip|tar|gzip|subfile)\w+[/?]|\b(https?|ftp)://")
# The other parts of vector formats, which rasterio does not open.
VECTOR_PARTS = {
    ".shp": (".shx", ".dbf", ".prj", ".cpg"),
    ".tab": (".dat", ".map", ".id", ".ind"),
    ".mif": (".mid",),
    ".gml": (".xsd",),
}


def checksum(path: Path, algorithm: str = "sha256") -> str:
    """Return the hash of a file's bytes. That of a large file is cached."""
    try:
        if path.stat().st_size <= CACHE_ABOVE_BYTES:
            return hash_file(path, algorithm)
        return cached_by_file(path, algorithm, partial(hash_file, path, algorithm))
    except OSError as error:
        raise UserError(f"{path}: cannot be read for its checksum: {error.strerror}.") from error


def cached_by_file(
    path: Path, cache_key: object, compute: Callable[[], str], files: Iterable[Path] = ()
) -> str:
    """Return `compute()`, cached until the file, or any of a folder's `files`, changes."""
    states = {str(file): file.stat() for file in files or [path.resolve()]}
    signature = [
        (name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in states.items()
    ]
    digest = sha256_of_text(ascii((str(path.resolve()), signature, cache_key)))
    cache_file = SCRATCH / "checksums" / digest
    if cache_file.is_file():
        return cache_file.read_text("utf-8")
    if sum(state.st_size for state in states.values()) > ANNOUNCE_ABOVE_BYTES:
        logger.info(f"reading {path} for its checksum, which is then cached")
    value = compute()
    with suppress(OSError, UserError):
        write_text(cache_file, value)
    return value


@dataclass(frozen=True)
class FolderCopy:
    """A local copy of a data set: its folder, with the required and the optional entries."""

    folder: Path
    needs: tuple[str, ...]
    may_hold: tuple[str, ...] = ()

    @property
    def missing(self) -> list[Path]:
        return [self.folder / name for name in self.needs if not (self.folder / name).exists()]

    @property
    def identity(self) -> str:
        return _digest([self.folder.resolve().as_posix(), repr(self)])[:16]

    def checksum(self) -> str | None:
        """Return the checksum that the run passed to this job, or else compute it."""
        known = json.loads(os.environ.get(CHECKSUMS_VARIABLE, "{}"))
        return known.get(self.identity) or self.current_checksum()

    def current_checksum(self) -> str | None:
        """Return a checksum of names and contents, or None if the copy is not whole."""
        if self.missing:
            return None
        try:
            files = self.files()
            return cached_by_file(self.folder, "checksum", partial(self._read, files), files)
        except OSError as error:
            raise UserError(
                f"{error.filename}: {error.strerror}. Make it readable, or remove it."
            ) from error

    def files(self) -> list[Path]:
        entries = (self.folder / name for name in (*self.needs, *self.may_hold))
        return list(dict.fromkeys(file for entry in entries for file in _files_of(entry)))

    def _read(self, files: list[Path]) -> str:
        return _digest([(os.path.relpath(file, self.folder), hash_file(file)) for file in files])


def pass_checksums_to_jobs(checksums: Iterable[tuple[FolderCopy, str | None]]) -> None:
    """Pass the checksums of folders to the jobs that this process starts."""
    known = {copy.identity: checksum for copy, checksum in checksums if checksum}
    earlier = json.loads(os.environ.get(CHECKSUMS_VARIABLE, "{}"))
    os.environ[CHECKSUMS_VARIABLE] = json.dumps(earlier | known)


def _files_of(entry: Path) -> Iterator[Path]:
    """Yield its files in a fixed order, without the hidden ones that file browsers leave behind."""
    if entry.is_file():
        yield entry
    for folder, folders, files in os.walk(entry, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _digest(content: object) -> str:
    return sha256_of_text(json.dumps(content))


def input_checksums(path: Path) -> list[str]:
    """Return what stands for an input in a recipe: the checksum of each of its files."""
    return [checksum(file) for file in input_files(path)]


def input_files(path: Path) -> list[Path]:
    """Return the file, its sidecars and, for a virtual raster, all of its members."""
    if path.is_dir():
        return _files_holding(str(path), path)
    by_name = _files_by_name(path, listed_by=())
    parts: dict[Path, Path] = {}
    waiting = [path] if by_name else []
    while waiting:
        file = waiting.pop()
        if file.resolve() not in parts:
            parts[file.resolve()] = file
            waiting += _parts_of(file)
    known = {file.resolve() for file in by_name}
    return by_name + [file for real, file in parts.items() if real not in known]


class InputWatch:
    """The checksums of some inputs, and a check that none has been written to since.

    The check goes by the files' times, so it also notices an edit that was undone.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {path: input_files(path) for path in paths}
        self._states = {file: _file_state(file) for files in self._files.values() for file in files}
        self.checksums = {path: list(map(checksum, files)) for path, files in self._files.items()}

    def require_unchanged(self, with_new_parts: bool = True) -> None:
        """Raise InputChanged if a file has changed or, which is slower to see, gained a sidecar."""
        for file, state in self._states.items():
            if _file_state(file) != state:
                raise InputChanged(file)
        for path, files in self._files.items() if with_new_parts else ():
            if input_files(path) != files:
                raise InputChanged(path)


class InputChanged(UserError):
    """An input file was written to while a job or a command read it."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} changed while it was being read, so what was made from it is discarded. Run "
            "the same command again."
        )


def _file_state(file: Path) -> tuple[int, ...]:
    with suppress(FileNotFoundError):
        state = file.stat()
        return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns
    return ()


def _files_by_name(path: Path, listed_by: tuple[Path, ...]) -> list[Path]:
    """Return the file, its sidecars by their usual names, and a virtual raster's members."""
    if path.resolve() in listed_by or not path.is_file():
        return []
    files = [path, *(path.with_suffix(suffix) for suffix in SIDECAR_SUFFIXES)]
    files += [path.with_name(path.name + ending) for ending in SIDECAR_ENDINGS]
    for member in dict.fromkeys(_vrt_members(path)):
        files += _files_by_name(member, (*listed_by, path.resolve()))
    return [file for file in files if file.is_file()]


def _vrt_members(path: Path) -> Iterator[Path]:
    """Yield a virtual raster's members. A remote one is refused before GDAL can call its host."""
    if path.suffix.lower() != ".vrt":
        return
    try:
        entries = ElementTree.parse(path).iter()
    except ElementTree.ParseError as error:
        raise UserError(f"{path}: not a readable virtual raster ({error}).") from error
    for entry in entries:
        if entry.tag in ("SourceFilename", "SourceDataset", "SrcDataSource") and entry.text:
            if REMOTE.search(entry.text):
                raise _unhashable_member_error(path, entry.text)
            yield (path.parent if entry.get("relativeToVRT") == "1" else Path()) / entry.text


def _parts_of(path: Path) -> list[Path]:
    """Return the files that GDAL reads for this one."""
    # SQLite keeps edits here for as long as another program holds the GeoPackage open.
    journal = Path(f"{path.resolve()}-wal")
    parts = [journal] if journal.is_file() and journal.stat().st_size else []
    if path.suffix.lower() in SINGLE_FILES or path.name.lower().endswith(".aux.xml"):
        return parts
    # A new sidecar changes the time of its folder.
    cache_key = "parts", str(path), path.parent.stat().st_mtime_ns
    names = json.loads(cached_by_file(path, cache_key, partial(_list_parts, path)))
    used = (_existing_spelling(name) for name in names if not name.lower().endswith(UNREAD_ENDINGS))
    return parts + [file for name in used for file in _files_holding(name, path)]


def _existing_spelling(name: str) -> str:
    """Return the name with its suffix in the case in which the file exists."""
    stem, dot, suffix = name.rpartition(".")
    spellings = (name, stem + dot + suffix.lower(), stem + dot + suffix.upper())
    return next((form for form in spellings if Path(form).is_file()), name)


def _files_holding(name: str, layer: Path) -> list[Path]:
    """Return the files behind a GDAL name such as `NETCDF:"a.nc":rain` or `/vsizip/a.zip/b`."""
    if Path(name).is_dir():
        return sorted(file for file in Path(name).rglob("*") if file.is_file())
    unwrapped = re.sub(r"/vsi\w+/|vrt://", "", name)
    for piece in (name, unwrapped, *re.split(r'["{}]', unwrapped), *re.split("[:?,]", unwrapped)):
        for path in (Path(piece), *Path(piece).parents):
            if path.is_file():
                return [path]
    raise _unhashable_member_error(layer, name)


def _unhashable_member_error(layer: Path, member: str) -> UserError:
    return UserError(
        f"{layer}: it draws on {member}, which is not a file on this machine, so a change to it "
        "would go unnoticed. Put a copy there, or write the layer out with `gdal_translate`."
    )


def _list_parts(path: Path) -> str:
    """Return the parts' names as JSON. A file that GDAL cannot open is refused when it is read."""
    import rasterio

    _files_by_name(path, listed_by=())  # refuses remote members, also of a member behind a link
    try:
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as raster:
            return json.dumps(raster.files)
    except rasterio.RasterioIOError:
        parts = (path.with_suffix(suffix) for suffix in VECTOR_PARTS.get(path.suffix.lower(), ()))
        names = (_existing_spelling(str(part)) for part in parts)
        return json.dumps([name for name in names if Path(name).is_file()])
