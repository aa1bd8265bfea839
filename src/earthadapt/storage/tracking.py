"""Keeping data.dvc in step with data/, through DVC's Python interface.

`snapshot` runs at the end of every workflow run. It copies new artifacts into DVC's cache, and
writes a listing that also keeps the files which were never pulled.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from earthadapt.keys.input_files import checksum
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write, lock_folder, translate_disk_errors, write_text
from earthadapt.runtime.locations import DATA, git_root
from earthadapt.storage import listing, manifests, recovery
from earthadapt.storage.listing import POINTER, PUBLISHED, Listing, cached_copy, stored_copy
from earthadapt.storage.manifests import Manifest, artifact_of, is_artifact
from earthadapt.storage.recovery import Inventory

# published/ is not the default remote, so `dvc push` never writes to it. While data.dvc lists just
# the published results, it names that remote itself, so that `dvc pull` finds it.
PUBLISHED_REMOTE = {"remote": PUBLISHED.name, "push": False}
# Git's markers, and all between them that is not our side.
CONFLICT = re.compile(r"^<{7}.*?\n|^[=|]{7}.*?^>{7}.*?\n", re.MULTILINE | re.DOTALL)


@contextmanager
def dvc_repository(folder: Path = Path()) -> Iterator[Any]:
    """Open the DVC repository with analytics off, and turn DVC's errors into a `UserError`."""
    os.environ["DVC_NO_ANALYTICS"] = "1"
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    root = folder.resolve()
    # A source archive has .dvc/ but no git repository.
    config = {} if git_root(root) else {"core": {"no_scm": True}}
    try:
        with translate_disk_errors(root), Repo(str(root), config=config) as repository:
            repository.scm_context.quiet = True  # its advice to commit data.dvc is often wrong here
            yield repository
    except DvcException as error:
        raise UserError(
            f"{POINTER}: DVC failed: {error}. The files under {DATA}/ are as they were. Mend that, "
            "then run `earthadapt snapshot`."
        ) from error


def start_tracking() -> None:
    """Make this folder a DVC repository. `dvc init` would report that to DVC's makers."""
    from dvc.repo import Repo

    os.environ["DVC_NO_ANALYTICS"] = "1"
    root = git_root(Path())
    with Repo.init(no_scm=not root, subdir=root not in (None, Path.cwd())) as repository:
        _turn_off_analytics(repository, "repo")


def recover() -> None:
    """Undo what DVC has done to data/, or `dvc add` to data.dvc, since the last snapshot."""
    if listing.uses_dvc() and (recovery.displaced_artifacts() or _listings_before_dvc_add()):
        # A run in progress does this as it ends, and then also reports a snapshot's errors.
        with suppress(UserError, OSError), lock_folder():
            snapshot()


def snapshot() -> str:
    """Track new and changed artifacts, keep every other entry, and return a message about it.

    `dvc add data` would drop all that was not pulled, and adding files one by one writes a whole
    listing for each.
    """
    if not listing.uses_dvc():
        return f"{DATA}/ is not versioned. `earthadapt snapshot --init` would start that."
    recovery.guard_user_files()
    recovery.restore_artifacts()
    if not (DATA.is_dir() and any(DATA.iterdir())) and len(listing.listing_hashes()) < 2:
        return f"{DATA}/ holds nothing to track."
    recovery.hide_user_files()
    with _locked_repository() as repository:
        _turn_off_analytics(repository, "local")
        present = _present_files(repository)
        listed = listing.joined_listings(_listings_before_dvc_add()) | tracked_files(repository)
        # A user's file that is listed and absent stays listed, so that it can still be pulled.
        listed = {
            path: md5
            for path, md5 in listed.items()
            if is_artifact(artifact_of(path)) or not path.exists()
        }
        changed = {path: md5 for path, md5 in present.items() if listed.get(path) != md5}
        errors = {
            path: error for path in changed if (error := _damage_error_of(path, changed[path]))
        }
        withheld = {*errors, *map(manifests.manifest_file, errors)}
        intact = {path: md5 for path, md5 in present.items() if path not in withheld}
        # With these in the cache, DVC needs no remote, and a push takes them along.
        unfetched = {md5: stored_copy(PUBLISHED, md5) for md5 in listed.values()}
        sources = {md5: file for md5, file in unfetched.items() if file.is_file()}
        _copy_to_cache(repository, sources | {md5: path for path, md5 in intact.items()})
        inventory = intact | {path: listed[path] for path in withheld if path in listed}
        _write_listing(repository, listed | intact, inventory)
        advice = _advice_on_pushing(repository, listed | intact, changed)
    if errors:
        more = f" {len(errors) - 1:,} more files are damaged too." if len(errors) > 1 else ""
        raise UserError(f"{next(iter(errors.values()))}{more} All sound files are tracked.")
    return f"{POINTER} tracks {DATA}/ ({len(changed)} files new or changed).{advice}"


def _turn_off_analytics(repository: Any, level: str) -> None:
    """Stop the user's own DVC commands from calling its makers, unless the user has chosen."""
    if "analytics" not in repository.config.read().get("core", {}):
        with repository.config.edit(level) as config:
            config["core"].update(analytics=False, check_update=False)


def _listings_before_dvc_add() -> list[str]:
    """If the user has run `dvc add`, return the cached listings that data.dvc had before."""
    last, current = Inventory.read().listing, listing.listing_hashes()
    if len(current) != 1 or current == [last]:
        return []
    committed = ""
    if git_root(Path()):
        command = ["git", "show", f"HEAD:./{POINTER}"]
        committed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    known = [*filter(None, [last]), *listing.hashes_in(committed)]
    return [] if current[0] in known else [md5 for md5 in known if cached_copy(md5).is_file()]


def _advice_on_pushing(repository: Any, listed: Listing, changed: Listing) -> str:
    """Return advice if no remote has some of the listed files. No network is used.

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
    has_own_remote = "remote" in repository.config["core"]
    adding = "" if has_own_remote else "dvc remote add --default mine URL && "
    return (
        f" No remote has {unpushed:,} of the files it lists."
        f"\n  To share them, before you commit it:  {adding}dvc push"
    )


def untrack(deleted: Sequence[Path]) -> None:
    """Drop deleted files from data.dvc and the inventory, so that nothing brings them back."""
    if deleted and listing.listing_hashes():
        with _locked_repository() as repository:
            listed, inventory = dict(tracked_files(repository)), Inventory.read().files
            for path in deleted:
                listed.pop(path, None)
                inventory.pop(path, None)
            _write_listing(repository, listed, inventory)


def replace_published_files(files: Listing) -> None:
    """Make these files the published results, and all that data.dvc lists."""
    with _locked_repository() as repository:
        _copy_to_cache(repository, {md5: path for path, md5 in files.items()})
        hashes = [*files.values(), _cache_listing(repository, files)]
        # In this order, data.dvc never lists an object that published/ lacks.
        for md5 in hashes:
            with atomic_write(stored_copy(PUBLISHED, md5)) as partial:
                shutil.copyfile(cached_copy(md5), partial)
        _write_listing(repository, files, Inventory.read().files | files)
    current = {stored_copy(PUBLISHED, md5) for md5 in hashes}
    for path in set(listing.stored_files(PUBLISHED)) - current:
        path.unlink()


def tracked_files(repository: Any) -> Listing:
    """Return all that data.dvc lists, on both sides of a conflict. Listings are fetched."""
    from dvc_data.hashfile.hash_info import HashInfo

    for md5 in listing.listing_hashes():
        if not cached_copy(md5).is_file():
            remote = PUBLISHED.name if stored_copy(PUBLISHED, md5).is_file() else None
            with suppress(Exception):  # each kind of remote fails in its own way
                repository.cloud.pull([HashInfo("md5", md5)], remote=remote)
        if not cached_copy(md5).is_file():
            raise UserError(
                f"{POINTER}: its listing {md5} is in neither DVC's cache nor the default remote. "
                "Whoever committed it must `dvc push`. Then run `earthadapt snapshot`."
            )
    return listing.joined_listings(listing.listing_hashes())


@contextmanager
def _locked_repository() -> Iterator[Any]:
    with dvc_repository() as repository, repository.lock:
        # DVC leaves this empty if it is killed, and then refuses to work.
        readers_and_writers = Path(repository.tmp_dir) / "rwlock"
        if readers_and_writers.is_file() and not readers_and_writers.stat().st_size:
            readers_and_writers.unlink()
        yield repository


def _present_files(repository: Any) -> Listing:
    """Hash the artifacts and their manifests. DVC reads only those that are new to it."""
    from dvc_data.hashfile.build import build

    if not DATA.is_dir():
        return {}
    cache, folder = repository.cache.local, str(DATA.resolve())
    tree: Any
    *_, tree = build(cache, folder, cache.fs, "md5", dry_run=True, ignore=repository.dvcignore)
    hashes = {DATA.joinpath(*parts): hashed.value for parts, _, hashed in tree}
    return {
        path: md5
        for path, md5 in hashes.items()
        if is_artifact(artifact_of(path)) and not _is_placeholder(path)
    }


def _is_placeholder(path: Path) -> bool:
    """Whether a file is the empty stand-in for a dropped checkpoint."""
    if path.suffix != ".safetensors" or path.stat().st_size:
        return False
    manifest = Manifest.read(path)
    return bool(manifest and manifest.md5 == checksum(path, "md5"))


def _damage_error_of(path: Path, md5: str) -> UserError | None:
    described = artifact_of(path)
    try:
        manifest = Manifest.read(described)
    except UserError as error:
        return error if path != described else None
    if path == described and manifests.is_damaged(path, md5, manifest):
        return manifests.damage_error(path)
    return None


def _copy_to_cache(repository: Any, files: Mapping[str, Path]) -> None:
    absent = {}
    for md5, path in files.items():
        copy = cached_copy(md5)
        if not copy.is_file() or copy.stat().st_size != path.stat().st_size:
            copy.unlink(missing_ok=True)  # a kill can leave one empty
            absent[md5] = str(path.absolute())
    if absent:
        cache = repository.cache.local
        cache.add([*absent.values()], cache.fs, [*absent], check_exists=False)


def _cache_listing(repository: Any, files: Listing) -> str:
    """Put a listing of these files into the cache, and return its hash."""
    from dvc_data.hashfile.db import add_update_tree
    from dvc_data.hashfile.tree import Tree

    entries = [{"relpath": path.relative_to(DATA).as_posix(), "md5": files[path]} for path in files]
    tree = Tree.from_list(entries, "md5")
    tree.digest()
    add_update_tree(repository.cache.local, tree)
    return str(tree.oid)


def _write_listing(repository: Any, files: Listing, inventory: Listing) -> None:
    """Write a listing, data.dvc and the inventory, in an order that is safe to interrupt."""
    listing_md5 = _cache_listing(repository, files)
    yaml, text = YAML(), StringIO()
    before = POINTER.read_text("utf-8") if POINTER.exists() else ""
    if before:
        pointer = yaml.load(CONFLICT.sub("", before))
    else:
        pointer = {"outs": [{"md5": "", "size": 0, "nfiles": 0, "hash": "md5", "path": str(DATA)}]}
        repository.scm_context.ignore(str(DATA.absolute()))
    out = pointer["outs"][0]
    if listing.listing_hashes() != [listing_md5]:
        out.update(md5=listing_md5, nfiles=len(files))
        try:
            out["size"] = sum(cached_copy(md5).stat().st_size for md5 in files.values())
        except FileNotFoundError:  # some files were not pulled, and DVC does without the size
            out.pop("size", None)
    if stored_copy(PUBLISHED, listing_md5).is_file():
        out.update(PUBLISHED_REMOTE)
    elif out.get("remote") == PUBLISHED.name:
        for field in PUBLISHED_REMOTE:
            out.pop(field, None)
    yaml.dump(pointer, text)
    if text.getvalue() != before:
        write_text(POINTER, text.getvalue())
    Inventory(inventory, listing_md5).write()
