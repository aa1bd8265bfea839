"""Taking over finished work that has the same code, settings and input digests."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from earthadapt.keys.artifact import Artifact, key_of
from earthadapt.keys.input_files import checksum, remembered
from earthadapt.keys.revisions import path_in_keys, plugin_digests, revision_of, stages_of
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import DATA
from earthadapt.runtime.provenance import redacted
from earthadapt.storage.manifests import (
    Manifest,
    described_by,
    digest_of_file,
    is_artifact,
    manifest_file,
    provenance_in,
    verify_checksum,
)


def take_over(artifact: Artifact, output: Path) -> tuple[Path, Manifest] | None:
    """Put an equal artifact at `output`, if there is one, and return it with a new manifest."""
    if not (twin := _finished_twin(artifact, {})):
        return None
    manifest = verify_checksum(twin)
    try:
        os.link(twin, output)
    except OSError:  # on another disk, or on one without links
        shutil.copyfile(twin, output)
    md5 = manifest.md5 if manifest else checksum(twin, "md5")
    return twin, manifest_for(artifact, _digest_of(twin), md5)


def digest_if_unneeded(checkpoint: Artifact, readers: Sequence[Artifact]) -> str | None:
    """For a study that drops checkpoints: find the digest of an equal one that was dropped.

    It counts only if all that would read the checkpoint can be taken over too.
    """
    dropped = [manifest for _, manifest in _candidates(checkpoint)]
    for reader in readers:
        records = (path for path, manifest in _candidates(reader) if not manifest.md5)
        dropped += (Manifest.of_provenance(provenance_in(r).get("checkpoint", {})) for r in records)
    for manifest in dropped:
        if manifest.digest and _has_same_recipe(checkpoint, manifest, {}):
            known = {checkpoint.path: manifest.digest}
            if all(_finished_twin(reader, known) for reader in readers):
                return manifest.digest
    return None


def manifest_for(artifact: Artifact, digest: str, md5: str) -> Manifest:
    described = {
        role: verify_checksum(source.path)
        for role, source in artifact.inputs.items()
        if isinstance(source, Artifact) and source.stage.is_tracked
    }
    digests = {role: manifest.digest for role, manifest in described.items() if manifest}
    return Manifest(redacted(artifact.recipe), digest, md5, digests, code_of(artifact))


def code_of(artifact: Artifact) -> dict[str, int | str]:
    revisions = {path_in_keys(stage): revision_of(stage) for stage in stages_of(*artifact.code)}
    return {**revisions, **plugin_digests(artifact.plugins)}


def manifest_or_provenance(path: Path) -> Manifest:
    """Return a manifest. Its recipe is empty if the file is absent, unreadable, or stores none."""
    with suppress(UserError):
        return Manifest.read(path) or Manifest.of_provenance(provenance_in(path))
    return Manifest({})


def _candidates(artifact: Artifact) -> Iterator[tuple[Path, Manifest]]:
    # A file that was made once and is gone has been deleted, or forced, in order to be made anew.
    if not artifact.look_in or manifest_file(artifact.path).exists():
        return
    files = DATA.glob(f"{artifact.look_in}/*{artifact.suffix}*")
    for path in sorted(set(map(described_by, files))):
        if is_artifact(path):
            yield path, manifest_or_provenance(path)


def _finished_twin(artifact: Artifact, known: Mapping[Path, str]) -> Path | None:
    for path, manifest in _candidates(artifact):
        is_here = path.exists() and path.stat().st_size > 0
        if is_here and _has_same_recipe(artifact, manifest, known):
            return path
    return None


def _has_same_recipe(artifact: Artifact, other: Manifest, known: Mapping[Path, str]) -> bool:
    """Compare the recipes, with each input's digest in place of its key."""
    ours, theirs = artifact.recipe, other.recipe
    if not theirs or theirs["inputs"].keys() != ours["inputs"].keys():
        return False
    if key_of(theirs | {"inputs": ours["inputs"]}) != artifact.key:
        return False
    for role, source in artifact.inputs.items():
        their_key, their_digest = theirs["inputs"][role], other.input_digests.get(role)
        if their_key == ours["inputs"][role] and not their_digest:
            continue
        if not (isinstance(source, Artifact) and source.stage.is_tracked):
            return False
        their_digest = their_digest or _digest_under_key(source, their_key)
        if not their_digest or their_digest != (known.get(source.path) or _digest_of(source.path)):
            return False
    return True


def _digest_under_key(source: Artifact, key: object) -> str | None:
    folders = source.look_in or source.folder.relative_to(DATA).as_posix()
    path = next(DATA.glob(f"{folders}/{key}{source.suffix}"), None)
    return _digest_of(path) if path else None


def _digest_of(path: Path) -> str:
    if manifest := verify_checksum(path):
        return manifest.digest
    return remembered(path, "digest", partial(digest_of_file, path)) if path.exists() else ""
