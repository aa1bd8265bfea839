"""Reusing a finished artifact under a new key, when its code, settings and input values are equal.

A key changes whenever an upstream key does, even if the upstream values come out the same. So
before a job starts work, it compares its recipe with the manifests of similar artifacts, with each
input's digest in place of its key.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from earthadapt.keys.artifact import Artifact, key_of
from earthadapt.keys.input_files import cached_by_file, checksum
from earthadapt.keys.revisions import path_in_keys, plugin_digests, revision_of, stages_of
from earthadapt.runtime.locations import DATA
from earthadapt.runtime.provenance import redacted
from earthadapt.storage import manifests
from earthadapt.storage.manifests import Manifest, digest_of_file, verify_checksum


def reuse_artifact(artifact: Artifact, output: Path) -> tuple[Path, Manifest] | None:
    """Link or copy an equal artifact to `output`. Return its path and a new manifest, or None."""
    if not (cache_hit := _find_cache_hit(artifact, {})):
        return None
    manifest = verify_checksum(cache_hit)
    try:
        os.link(cache_hit, output)
    except OSError:  # on another disk, or on one without links
        shutil.copyfile(cache_hit, output)
    md5 = manifest.md5 if manifest else checksum(cache_hit, "md5")
    return cache_hit, manifest_for(artifact, _digest_of(cache_hit), md5)


def digest_if_unneeded(checkpoint: Artifact, readers: Sequence[Artifact]) -> str | None:
    """Return the digest of an equal checkpoint that was dropped, if training can be skipped.

    That is so only if all of its `readers` can be reused too.
    """
    for _, manifest in _candidates(checkpoint):
        if manifest.digest and _has_same_recipe(checkpoint, manifest, {}):
            known_digests = {checkpoint.path: manifest.digest}
            if all(_find_cache_hit(reader, known_digests) for reader in readers):
                return manifest.digest
    return None


def manifest_for(artifact: Artifact, digest: str, md5: str) -> Manifest:
    """Return the manifest of an artifact that has just been made or reused."""
    verified = {
        role: verify_checksum(source.path)
        for role, source in artifact.inputs.items()
        if isinstance(source, Artifact) and source.stage.is_tracked
    }
    digests = {role: manifest.digest for role, manifest in verified.items() if manifest}
    return Manifest(redacted(artifact.recipe), digest, md5, digests, code_of(artifact))


def code_of(artifact: Artifact) -> dict[str, int | str]:
    """Return the revisions of an artifact's stages, and the hashes of its plug-ins."""
    revisions = {path_in_keys(stage): revision_of(stage) for stage in stages_of(*artifact.code)}
    return {**revisions, **plugin_digests(artifact.plugins)}


def _candidates(artifact: Artifact) -> Iterator[tuple[Path, Manifest]]:
    # A manifest without its file means that the user deleted the file to have it made again.
    if not artifact.reuse_from or manifests.manifest_file(artifact.path).exists():
        return
    files = DATA.glob(f"{artifact.reuse_from}/*{artifact.suffix}*")
    for path in sorted(set(map(manifests.artifact_of, files))):
        if manifests.is_artifact(path):
            yield path, manifests.manifest_of(path)


def _find_cache_hit(artifact: Artifact, known_digests: Mapping[Path, str]) -> Path | None:
    for path, manifest in _candidates(artifact):
        is_here = path.exists() and path.stat().st_size > 0
        if is_here and _has_same_recipe(artifact, manifest, known_digests):
            return path
    return None


def _has_same_recipe(
    artifact: Artifact, other: Manifest, known_digests: Mapping[Path, str]
) -> bool:
    """Compare the recipes, with each input's digest in place of its key."""
    recipe, other_recipe = artifact.recipe, other.recipe
    if not other_recipe or other_recipe["inputs"].keys() != recipe["inputs"].keys():
        return False
    if key_of(other_recipe | {"inputs": recipe["inputs"]}) != artifact.key:
        return False
    for role, source in artifact.inputs.items():
        other_key, other_digest = other_recipe["inputs"][role], other.input_digests.get(role)
        if other_key == recipe["inputs"][role] and not other_digest:
            continue
        if not (isinstance(source, Artifact) and source.stage.is_tracked):
            return False
        other_digest = other_digest or _digest_with_key(source, other_key)
        if not other_digest:
            return False
        if other_digest != (known_digests.get(source.path) or _digest_of(source.path)):
            return False
    return True


def _digest_with_key(source: Artifact, key: object) -> str | None:
    folders = source.reuse_from or source.folder.relative_to(DATA).as_posix()
    path = next(DATA.glob(f"{folders}/{key}{source.suffix}"), None)
    return _digest_of(path) if path else None


def _digest_of(path: Path) -> str:
    if manifest := verify_checksum(path):
        return manifest.digest
    return cached_by_file(path, "digest", partial(digest_of_file, path)) if path.exists() else ""
