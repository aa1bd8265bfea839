"""Versioned containers. Splits, records and examples are NumPy archives with a JSON header.

Telling earthadapt's outputs from the user's own files, which no command replaces unasked.

Each kind of output carries a mark near its start, which stays with it when it is copied or moved.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

from earthadapt.runtime.errors import UserError

if TYPE_CHECKING:
    import numpy as np


def require_known_format(path: Path, what: str, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(
            f"{path}: this {what} has format_version {found}, and this release reads up to "
            f"{newest}. Upgrade earthadapt."
        )


def unreadable(path: Path, what: str, cause: object) -> UserError:
    return UserError(
        f"{path}: not a readable {what} ({cause}). If the workflow made it, delete it. Then "
        "`dvc pull` restores it, or the next run makes it anew."
    )


def write_archive(
    path: Path, what: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    import numpy as np

    text = json.dumps({"format": what, "format_version": version, **header})
    with path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, header=np.bytes_(text), **arrays)


def read_archive(
    path: Path, what: str, newest: int
) -> tuple[dict[str, Any], dict[str, "np.ndarray"]]:
    import numpy as np

    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").item())
        found, version = header.pop("format"), header.pop("format_version")
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise unreadable(path, what, error) from error
    if found != what:
        raise unreadable(path, what, f"it is a {found}")
    require_known_format(path, what, version, newest)
    return header, arrays


SIGNATURE = "written by earthadapt"
MARKED_WITHIN_BYTES = 65_536
# By suffix, what marks an output that has no room for the signature or may lack it.
OTHER_MARKS = {
    ".csv": (b"class,pixels,mapped_km2", b"row,lon,lat,"),
    ".nc": (b"task_kind",),
    ".tif": (b'<Item name="trust">',),
    ".tiff": (b'<Item name="trust">',),
}


def is_output(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(MARKED_WITHIN_BYTES)
    marks = (SIGNATURE.encode(), *OTHER_MARKS.get(path.suffix.lower(), ()))
    return any(mark in start for mark in marks)


def require_replaceable(files: Iterable[Path]) -> None:
    """Refuse to replace or delete any of these files, which the user has not named, unless ours."""
    for file in files:
        if (file.exists() or file.is_symlink()) and not is_output(file):
            raise UserError(
                f"{file}: this command would replace it, and another program wrote it. Move or "
                "delete it, or give another --out."
            )
