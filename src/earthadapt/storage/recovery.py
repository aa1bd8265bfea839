"""Restoring the files that DVC has deleted from data/.

`dvc pull` and `dvc checkout` delete each cached file that data.dvc does not list. If the cache
lacks a listed file, they delete all of data/. Git can change data.dvc at any time, so the inventory
of what this folder holds is kept apart from it.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from earthadapt.keys.artifact import KEY_DIGITS
from earthadapt.keys.input_files import checksum
from earthadapt.keys.stages import TRACKED
from earthadapt.runtime.files import add_lines, atomic_write, write_text
from earthadapt.runtime.locations import DATA
from earthadapt.runtime.logs import logger
from earthadapt.storage import listing
from earthadapt.storage.listing import PUBLISHED, Listing, cached_copy, ever_listed
from earthadapt.storage.manifests import artifact_of, is_artifact
from earthadapt.storage.references import SHARED_REFERENCES, references_in

STATE = Path(".dvc", "tmp", "earthadapt")
INVENTORY = STATE / "inventory.json"
USER_FILE_LINKS = STATE / "user_files"
# It lies among the user's files, and so is gone only if all of data/ was deleted.
USER_FILES_MARKER = DATA / ".has_user_files"
IGNORE_RULES = (
    f"# DVC tracks only earthadapt's artifacts, and none of your own files under {DATA}/.",
    f"/{DATA}/*",
    f"/{DATA}/*/**",
    *dict.fromkeys(f"!/{DATA}/{stage.folder.parts[1]}/" for stage in TRACKED),
    *(f"!/{stage.folder}/**/" for stage in TRACKED),
    *(f"!/{stage.folder}/**/{'?' * KEY_DIGITS}{stage.suffix}*" for stage in TRACKED),
)


class Inventory(NamedTuple):
    """The artifacts that data/ held at the last snapshot, and the listing that it wrote."""

    files: Listing
    listing: str = ""

    @classmethod
    def read(cls) -> Self:
        """Read it. Without one, take all that a study here references and DVC has ever listed."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            content = json.loads(INVENTORY.read_bytes())
            files = {Path(path): md5 for path, md5 in dict(content["files"]).items()}
            return cls(files, content["listing"])
        referenced = references_in(Path())
        listed = ever_listed(listing.cache_folder())
        return cls({path: md5 for path, md5 in listed.items() if artifact_of(path) in referenced})

    def write(self) -> None:
        files = {path.as_posix(): md5 for path, md5 in self.files.items()}
        write_text(INVENTORY, json.dumps({"listing": self.listing, "files": files}))


def displaced_artifacts() -> Listing:
    """Return the cached artifacts that DVC has deleted, or replaced with published ones.

    If data.dvc lists a missing file and its folder is there, the user has deleted it on purpose.
    """
    inventory, published = Inventory.read().files, ever_listed(PUBLISHED)
    missing = [path for path in inventory if not path.exists()]
    listed = listing.listed_files() if missing else {}
    deleted = [path for path in missing if path not in listed or not path.parent.exists()]
    replaced = [
        path
        for path, md5 in published.items()
        if inventory.get(path, md5) != md5 and path.exists() and checksum(path, "md5") == md5
    ]
    return {
        path: inventory[path]
        for path in deleted + replaced
        if cached_copy(inventory[path]).is_file()
    }


def restore_artifacts() -> None:
    """Copy the displaced artifacts back from DVC's cache. The caller has locked the folder."""
    displaced = displaced_artifacts()
    for path, md5 in displaced.items():
        with atomic_write(path) as partial:
            shutil.copyfile(cached_copy(md5), partial)
    if displaced:
        logger.note(
            f"DVC had taken {len(displaced):,} files out of {DATA}/. They have been brought "
            "back from its cache."
        )


def guard_user_files() -> None:
    """Keep a hard link to each of the user's files under data/, and then hide them from DVC.

    Until they are hidden, DVC refuses to delete them. Afterwards it deletes them only with the
    whole folder, and then the links bring them back. It cannot delete a folder that is a link.
    """
    if not listing.uses_dvc() or DATA.is_symlink():
        return
    linked = {DATA / link.relative_to(USER_FILE_LINKS): link for link in _files_in(USER_FILE_LINKS)}
    was_deleted = not USER_FILES_MARKER.exists()
    lost = [path for path in linked if was_deleted and not os.path.lexists(path)]
    with suppress(OSError):  # where nothing can be written, DVC cannot delete either
        for path in lost:
            _link(linked[path], path)
        if lost:
            logger.note(f"{DATA}/ was deleted. Your own files in it are back.")
        present = {path for path in _files_in(DATA) if _is_user_file(path)}
        for path in linked.keys() - present:
            linked[path].unlink()
        for path in present:
            _link(path, USER_FILE_LINKS / path.relative_to(DATA))
        if present:
            USER_FILES_MARKER.touch()
            hide_user_files()


def hide_user_files() -> None:
    """Add the rules to .dvcignore that leave DVC only the artifacts under data/."""
    add_lines(Path(".dvcignore"), IGNORE_RULES)


def _is_user_file(path: Path) -> bool:
    is_bookkeeping = path == USER_FILES_MARKER or path.parent == SHARED_REFERENCES
    return not (is_bookkeeping or path.suffix == ".partial" or is_artifact(artifact_of(path)))


def _link(file: Path, link: Path) -> None:
    if not (os.path.lexists(link) and os.path.samestat(link.lstat(), file.lstat())):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        os.link(file, link, follow_symlinks=False)


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        # A link to a folder is deleted like a file.
        links = (name for name in folders if Path(parent, name).is_symlink())
        yield from (Path(parent, name) for name in (*names, *links))
