"""Telling earthadapt's outputs from the user's own files, which no command replaces unasked.

Each kind of output carries a mark near its start, which stays with it when it is copied or moved.
"""

from collections.abc import Iterable
from pathlib import Path

from earthadapt.runtime.errors import UserError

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
