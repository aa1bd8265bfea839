"""What data.dvc lists, read straight from DVC's cache.

data.dvc names one listing: a `.dir` file that holds the path and MD5 of each tracked file. Reading
it here needs neither DVC's lock nor a remote, so any job can do it.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from earthadapt.runtime.locations import DATA

POINTER = Path("data.dvc")
PUBLISHED = Path("published")  # the folder of the published results, and their remote's name
Listing = dict[Path, str]  # each file's MD5


def uses_dvc() -> bool:
    return Path(".dvc").is_dir()


def listing_hashes() -> list[str]:
    """Return the hash of the listing that data.dvc names, or both after a merge conflict."""
    return hashes_in(POINTER.read_text("utf-8") if uses_dvc() and POINTER.exists() else "")


def hashes_in(pointer: str) -> list[str]:
    return re.findall(r"\b[0-9a-f]{32}\.dir\b", pointer)


def cache_folder() -> Path:
    return _cache_folder(Path.cwd())


def cached_copy(md5: str) -> Path:
    return stored_copy(cache_folder(), md5)


def stored_copy(store: Path, md5: str) -> Path:
    """Return where DVC keeps a file in its cache, or in a remote that is a folder."""
    return store / "files" / "md5" / md5[:2] / md5[2:]


def stored_files(store: Path) -> list[Path]:
    return list(store.glob("files/md5/*/*"))


def listed_files() -> Listing:
    """Return the MD5 of each tracked file. A listing that has not been fetched adds nothing."""
    return joined_listings(md5 for md5 in listing_hashes() if cached_copy(md5).is_file())


def joined_listings(hashes: Iterable[str]) -> Listing:
    """Join listings. Where two have a file, the first counts."""
    return _joined(tuple(map(cached_copy, hashes)))


def ever_listed(store: Path) -> Listing:
    """Join all listings in a cache or a remote. Where two have a file, the newest counts."""
    files = store.absolute().glob("files/md5/*/*.dir")
    return _joined(tuple(sorted(files, key=lambda file: -file.stat().st_mtime_ns)))


@lru_cache(maxsize=1)
def _joined(files: tuple[Path, ...]) -> Listing:
    entries = (entry for file in reversed(files) for entry in json.loads(file.read_bytes()))
    return {DATA / entry["relpath"]: entry["md5"] for entry in entries}


@lru_cache(maxsize=1)
def _cache_folder(root: Path) -> Path:
    from dvc.config import Config

    settings = Config(str(root / ".dvc"), validate=False)
    return Path(settings["cache"].get("dir") or root / ".dvc" / "cache")
