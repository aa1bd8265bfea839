"""Versioned containers. Splits, records and examples are NumPy archives with a JSON header."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

from earthadapt.runtime.errors import UserError

if TYPE_CHECKING:  # every command imports this module, and few need NumPy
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
