"""Keeping data.dvc in step with data/."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from earthadapt.keys.checksums import checksum
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import naming_a_full_disk, write_text
from earthadapt.runtime.locations import DATA
from earthadapt.storage.damage import damage_error, is_artifact, is_damaged
from earthadapt.storage.listing import (
    POINTER,
    PUBLISHED_REMOTE,
    Listing,
    cached_copy,
    joined_listings,
    listing_hashes,
    stored_copy,
    uses_dvc,
)
from earthadapt.storage.manifests import SUFFIX, Manifest, manifest_file

# Git's markers, and all between them that is not our side.
CONFLICT = re.compile(r"^<{7}.*?\n|^[=|]{7}.*?^>{7}.*?\n", re.MULTILINE | re.DOTALL)


@contextmanager
def dvc_repository(folder: Path = Path()) -> Iterator[Any]:
    os.environ["DVC_NO_ANALYTICS"] = "1"
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    root = folder.resolve()
    # A source archive has .dvc/ but no git repository.
    in_git = any((parent / ".git").exists() for parent in (root, *root.parents))
    config = {} if in_git else {"core": {"no_scm": True}}
    try:
        with naming_a_full_disk(root), Repo(str(root), config=config) as repository:
            repository.scm_context.quiet = True  # its advice to commit data.dvc is often wrong here
            yield repository
    except DvcException as error:
        raise UserError(
            f"{POINTER}: DVC failed: {error}. The files under {DATA}/ are as they were. Mend that, "
            "then run `earthadapt snapshot`."
        ) from error


def snapshot() -> str:
    """Track new and changed files, and keep every other entry.

    `dvc add data` would drop all that was not pulled, and adding files one by one writes a whole
    listing for each.
    """
    if not uses_dvc():
        return (
            f"{DATA}/ is not versioned, as this folder has no .dvc/. `dvc init` would start that."
        )
    if not (DATA.is_dir() and any(DATA.iterdir())) and len(listing_hashes()) < 2:
        return f"{DATA}/ holds nothing to track."
    with _locked_repository() as repository:
        listed, present = tracked_files(repository), _present_files(repository)
        changed = {path: md5 for path, md5 in present.items() if listed.get(path) != md5}
        faults = {path: fault for path in changed if (fault := _fault_of(path, changed[path]))}
        withheld = {*faults, *map(manifest_file, faults)}
        sound = {path: md5 for path, md5 in present.items() if path not in withheld}
        _copy_to_cache(repository, sound)
        _write_listing(repository, listed | sound)
        advice = _advice_on_pushing(repository, listed | sound, changed)
    if faults:
        more = f" {len(faults) - 1:,} more files are damaged too." if len(faults) > 1 else ""
        raise UserError(f"{next(iter(faults.values()))}{more} All sound files are tracked.")
    return f"{POINTER} tracks {DATA}/ ({len(changed)} files new or changed).{advice}"


def _advice_on_pushing(repository: Any, listed: Listing, changed: Listing) -> str:
    """Say if no remote has some listed files, and what to do. No network is asked.

    Remotes that are folders are looked into. Any other is taken to lack only the changed files.
    """
    urls = [remote["url"] for remote in repository.config["remote"].values() if "url" in remote]
    folders = [Path(url) for url in urls if "://" not in url]
    candidates = listed if len(folders) == len(urls) else changed
    unpushed = sum(
        not any(stored_copy(folder, md5).exists() for folder in folders)
        for md5 in candidates.values()
    )
    if not unpushed:
        return ""
    default = repository.config["core"].get("remote")
    has_own_remote = default not in (None, PUBLISHED_REMOTE)
    adding = "" if has_own_remote else "dvc fetch && dvc remote add --default mine URL && "
    undoing = f"\n  or to undo that, and keep the files:  git restore {POINTER}"
    return (
        f" No remote has {unpushed:,} of the files it lists."
        f"\n  To share them, before you commit it:  {adding}dvc push"
        f"{undoing if Path('.git').exists() else ''}"
    )


def untrack(deleted: Sequence[Path]) -> None:
    """Drop deleted files from data.dvc, so that `dvc pull` does not bring them back."""
    if deleted and listing_hashes():
        with _locked_repository() as repository:
            listed = dict(tracked_files(repository))
            for path in deleted:
                listed.pop(path, None)
            _write_listing(repository, listed)


def tracked_files(repository: Any) -> Listing:
    """Return all that data.dvc lists, on both sides of a conflict. Listings are fetched."""
    from dvc_data.hashfile.hash_info import HashInfo

    for md5 in listing_hashes():
        if not cached_copy(md5).is_file():
            with suppress(Exception):  # each kind of remote fails in its own way
                repository.cloud.pull([HashInfo("md5", md5)])
        if not cached_copy(md5).is_file():
            raise UserError(
                f"{POINTER}: its listing {md5} is in neither DVC's cache nor the default remote. "
                "Whoever committed it must `dvc push`. Then run `earthadapt snapshot`."
            )
    return joined_listings(listing_hashes())


@contextmanager
def _locked_repository() -> Iterator[Any]:
    with dvc_repository() as repository, repository.lock:
        # DVC leaves this empty if it is killed, and then refuses to work.
        readers_and_writers = Path(repository.tmp_dir) / "rwlock"
        if readers_and_writers.is_file() and not readers_and_writers.stat().st_size:
            readers_and_writers.unlink()
        yield repository


def _present_files(repository: Any) -> Listing:
    """Hash the files under data/. DVC reads only those that are new to it."""
    from dvc_data.hashfile.build import build

    if not DATA.is_dir():
        return {}
    cache, folder = repository.cache.local, str(DATA.resolve())
    tree: Any
    *_, tree = build(cache, folder, cache.fs, "md5", dry_run=True, ignore=repository.dvcignore)
    found = {DATA.joinpath(*parts): hashed.value for parts, _, hashed in tree}
    return {path: md5 for path, md5 in found.items() if not _is_temporary(path)}


def _is_temporary(path: Path) -> bool:
    """Whether a file is being written, or is the empty stand-in for a dropped checkpoint."""
    if path.suffix == ".safetensors" and not path.stat().st_size:
        manifest = Manifest.read(path)
        return bool(manifest and manifest.md5 == checksum(path, "md5"))
    return path.name.startswith(".")


def _fault_of(path: Path, md5: str) -> UserError | None:
    described = path.with_name(path.name.removesuffix(SUFFIX))
    if not is_artifact(described):
        return None
    try:
        manifest = Manifest.read(described)
    except UserError as error:
        return error if path != described else None
    return damage_error(path) if path == described and is_damaged(path, md5, manifest) else None


def _copy_to_cache(repository: Any, files: Listing) -> None:
    absent = {}
    for path, md5 in files.items():
        copy = cached_copy(md5)
        if not copy.is_file() or copy.stat().st_size != path.stat().st_size:
            copy.unlink(missing_ok=True)  # a kill can leave one empty
            absent[md5] = str(path.absolute())
    if absent:
        cache = repository.cache.local
        cache.add([*absent.values()], cache.fs, [*absent], check_exists=False)


def _write_listing(repository: Any, files: Listing) -> None:
    """Write a listing, and then data.dvc at once, which so never names what the cache lacks."""
    from dvc_data.hashfile.db import add_update_tree
    from dvc_data.hashfile.tree import Tree

    entries = [{"relpath": path.relative_to(DATA).as_posix(), "md5": files[path]} for path in files]
    tree = Tree.from_list(entries, "md5")
    tree.digest()
    if listing_hashes() == [tree.oid]:
        return
    add_update_tree(repository.cache.local, tree)
    yaml, text = YAML(), StringIO()
    if POINTER.exists():
        pointer = yaml.load(CONFLICT.sub("", POINTER.read_text("utf-8")))
    else:
        pointer = {"outs": [{"md5": "", "size": 0, "nfiles": 0, "hash": "md5", "path": str(DATA)}]}
        repository.scm_context.ignore(str(DATA.absolute()))
    pointer["outs"][0].update(md5=tree.oid, nfiles=len(files))
    try:
        pointer["outs"][0]["size"] = sum(cached_copy(md5).stat().st_size for md5 in files.values())
    except FileNotFoundError:  # some files were not pulled, and DVC does without the size
        pointer["outs"][0].pop("size", None)
    yaml.dump(pointer, text)
    write_text(POINTER, text.getvalue())
