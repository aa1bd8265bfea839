"""Noticing that a file's bytes are no longer those that were written."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from earthadapt.keys.artifact import KEY_DIGITS
from earthadapt.keys.checksums import checksum
from earthadapt.keys.stages import TRACKED
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import DOWNLOADS
from earthadapt.storage.listing import cached_copy, listed_files
from earthadapt.storage.manifests import Manifest

# A larger store checks each tile as it is read, and no job reads all of it for a checksum.
LARGE_STORE_BYTES = 64_000_000
ARTIFACT_PATH = re.compile(
    "|".join(f"{s.folder}/.+/[0-9a-f]{{{KEY_DIGITS}}}{re.escape(s.suffix)}" for s in TRACKED)
)


def is_artifact(path: Path) -> bool:
    """Whether a file is named like an artifact. The user may keep others under data/."""
    return bool(ARTIFACT_PATH.fullmatch(path.as_posix()))


def is_large_store(path: Path) -> bool:
    return path.suffix == ".nc" and path.stat().st_size > LARGE_STORE_BYTES


def require_whole(path: Path) -> Manifest | None:
    """Refuse a damaged artifact or download. Return its manifest, if one describes these bytes."""
    if path.is_relative_to(DOWNLOADS):
        _require_whole_download(path)
    if not is_artifact(path):
        return None
    manifest = Manifest.read(path)
    if not path.exists() or is_large_store(path):
        return manifest
    md5 = checksum(path, "md5")
    if is_damaged(path, md5, manifest):
        raise damage_error(path)
    return manifest if manifest and manifest.md5 == md5 else None


def require_whole_old_store(path: Path) -> None:
    """Refuse a damaged large store of the first release, which has no checksums of its own."""
    if not (is_artifact(path) and path.exists() and is_large_store(path)) or Manifest.read(path):
        return
    if path in listed_files() and is_damaged(path, checksum(path, "md5"), None):
        raise damage_error(path)


def require_whole_files(paths: Iterable[Path]) -> None:
    """Refuse damaged artifacts, for a command that reads them without a job."""
    for path in paths:
        require_whole(path)
        require_whole_old_store(path)


def is_damaged(path: Path, md5: str, manifest: Manifest | None) -> bool:
    if manifest and manifest.md5 == md5:
        return False
    listed = listed_files().get(path)
    if manifest:
        return md5 != listed  # a pull of this file alone leaves another run's manifest beside it
    if not listed:
        return False
    # A run repeats a pulled record with other timings, and `git restore data.dvc` unlists those.
    was_tracked_once = path.stat().st_size > 0 and cached_copy(md5).is_file()
    return md5 != listed and not was_tracked_once


def damage_error(path: Path) -> UserError:
    quoted = shlex.quote(str(path))
    remedy = "Delete it and run again, which makes it anew."
    if listed := listed_files().get(path):
        copy = cached_copy(listed)
        # If DVC's cache is linked, its copy is the same damaged file.
        linked = f" {shlex.quote(str(copy))}" if copy.exists() and copy.samefile(path) else ""
        remedy = (
            f"Restore it with `rm -f {quoted}{linked} && dvc pull {quoted}`. If DVC has no copy, "
            "the next run makes it anew."
        )
    return UserError(f"{path} is damaged: its bytes are not those that were written. {remedy}")


def _require_whole_download(path: Path) -> None:
    note = Path(f"{path}.sha256")
    if note.is_file() and not note.read_bytes().startswith(checksum(path).encode()):
        raise damage_error(path)
