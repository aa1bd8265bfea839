"""What the files that earthadapt writes have in common: a format version, and a mark of origin.

Splits, records and examples are NumPy archives with a JSON header. Files that a command writes
among the user's own carry a mark near their start, so that it never overwrites one of the user's.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

from earthadapt.runtime.errors import UserError

if TYPE_CHECKING:
    import numpy as np

SIGNATURE = "written by earthadapt"
# zipfile raises a RuntimeError for a damaged flag, and NumPy a TokenError for a damaged header.
ARCHIVE_ERRORS = (
    OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error, RuntimeError, TokenError,
)  # fmt: skip
MARKED_WITHIN_BYTES = 65_536
# By suffix, what marks an output that has no room for the signature or may lack it.
OTHER_MARKS = {
    ".csv": (b"class,pixels,mapped_km2", b"row,lon,lat,", b"zone,area_km2,mean,mean_low"),
    ".nc": (b"task_kind",),
    ".tif": (b'<Item name="trust">',),
    ".tiff": (b'<Item name="trust">',),
}


def require_known_format(path: Path, what: str, version: int, newest: int) -> None:
    """Raise a `UserError` if a later release wrote this file, in a format newer than `newest`."""
    if version > newest:
        raise UserError(
            f"{path}: this {what} has format_version {version}, and this release reads up to "
            f"{newest}. Upgrade earthadapt."
        )


class UnreadableFile(UserError):
    """A file is damaged, or is of another format."""


def unreadable_error(path: Path, what: str, cause: object) -> UserError:
    """Return the error for an artifact that cannot be parsed."""
    return UnreadableFile(
        f"{path}: not a readable {what} ({cause}). If the workflow made it, delete it. Then "
        "`dvc pull` restores it, or the next run makes it anew."
    )


def write_archive(
    path: Path,
    what: str,
    version: int,
    header: Mapping[str, Any],
    arrays: Mapping[str, Any],
    compress: bool = True,
) -> None:
    """Write arrays and a header as an .npz file. `what` names the format, such as "record"."""
    import numpy as np

    text = json.dumps({"format": what, "format_version": version, **header})
    with path.open("wb") as file:
        save = np.savez_compressed if compress else np.savez
        save(file, allow_pickle=False, header=np.bytes_(text), **arrays)


def read_archive(
    path: Path, what: str, newest: int
) -> tuple[dict[str, Any], dict[str, "np.ndarray"]]:
    """Return the header and the arrays of an .npz file in the format `what`."""
    import numpy as np

    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").item())
        stored_format, version = header.pop("format"), header.pop("format_version")
    except ARCHIVE_ERRORS as error:
        raise unreadable_error(path, what, error) from error
    if stored_format != what:
        raise unreadable_error(path, what, f"it is a {stored_format}")
    require_known_format(path, what, version, newest)
    return header, arrays


def is_output(path: Path) -> bool:
    """Whether earthadapt wrote this file. The mark survives copying and renaming."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(MARKED_WITHIN_BYTES)
    marks = (SIGNATURE.encode(), *OTHER_MARKS.get(path.suffix.lower(), ()))
    return any(mark in start for mark in marks)


def require_replaceable(files: Iterable[Path]) -> None:
    """Raise a `UserError` if any of these files exists and another program wrote it."""
    for file in files:
        if (file.exists() or file.is_symlink()) and not is_output(file):
            raise UserError(
                f"{file}: this command would replace it, and another program wrote it. Move or "
                "delete it, or give another --out."
            )
