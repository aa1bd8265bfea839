"""The manifest beside each artifact, and the checks that use it.

A manifest is a JSON file with the artifact's recipe, its digest and its MD5. The digest hashes only
the values, and not when or where they were made, so equal work can be reused (see reuse.py). The
MD5 hashes the bytes, so damage is noticed before a job reads the file.
"""

import gzip
import hashlib
import json
import re
import shlex
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self
from zipfile import BadZipFile

from earthadapt.keys.artifact import KEY_DIGITS
from earthadapt.keys.input_files import checksum
from earthadapt.keys.stages import TRACKED
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file, write_text
from earthadapt.runtime.formats import require_known_format, unreadable_error
from earthadapt.runtime.locations import DOWNLOADS
from earthadapt.storage.listing import cached_copy, listed_files

FORMAT, FORMAT_VERSION = "manifest", 1
SUFFIX = ".json"
# These parts of provenance stay out of a digest. The rest, such as the chosen steps, are results.
UNDIGESTED_FIELDS = ("key", "recipe", "commit", "versions", "device", "seconds", "curve")
# A larger store checks each tile as it is read, and no job reads all of it for a checksum.
LARGE_STORE_BYTES = 64_000_000
ARTIFACT_PATH = re.compile(
    "|".join(f"{s.folder}/.+/[0-9a-f]{{{KEY_DIGITS}}}{re.escape(s.suffix)}" for s in TRACKED)
)


def manifest_file(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + SUFFIX)


def artifact_of(file: Path) -> Path:
    """Return the artifact that a manifest describes. Any other file stands for itself."""
    return file.with_suffix("") if file.suffix == SUFFIX else file


@dataclass(frozen=True)
class Manifest:
    """How an artifact was made, and the hashes of its values and of its bytes."""

    recipe: dict[str, Any]
    digest: str = ""
    md5: str = ""
    input_digests: dict[str, str] = field(default_factory=dict)  # by role, where they were known
    # The revisions of its stages and the hashes of its plug-ins. The migration leaves it empty.
    code: dict[str, int | str] = field(default_factory=dict)

    def write(self, artifact: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        write_text(manifest_file(artifact), json.dumps(content, sort_keys=True) + "\n")

    @classmethod
    def read(cls, artifact: Path) -> Self | None:
        """Return the manifest of an artifact, or None if it has none."""
        file = manifest_file(artifact)
        try:
            content = json.loads(file.read_bytes())
            del content["format"]
            require_known_format(file, FORMAT, content.pop("format_version"), FORMAT_VERSION)
            return cls(**content)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{file}: this manifest is damaged ({error}). Delete it. The artifact beside it "
                "stays usable."
            ) from error


def manifest_of(path: Path) -> Manifest:
    """Return an artifact's manifest, or one with an empty recipe if it is missing or damaged."""
    with suppress(UserError):
        return Manifest.read(path) or Manifest({})
    return Manifest({})


def digest_of_file(path: Path) -> str:
    """Return the hash of an artifact's values."""
    with _translate_read_errors(path):
        return DIGESTS.get(path.suffix, hash_file)(path)


def provenance_in(path: Path) -> dict[str, Any]:
    """Return the provenance that a checkpoint, record, adapter or episodes file stores."""
    with _translate_read_errors(path):
        if path.suffix == ".safetensors":
            with path.open("rb") as file:
                header = json.loads(_tensor_index(file)["__metadata__"]["notes"])
        elif path.suffix == ".gz":
            with gzip.open(path) as lines:
                header = json.loads(lines.readline())
        elif path.suffix == ".npz":
            import numpy as np

            with np.load(path, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
        else:
            return {}
    return header.get("provenance", {})


def _digest_npz(path: Path) -> str:
    import numpy as np

    from earthadapt.tiles.store import normalise_nan

    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").item())
    header["provenance"] = _digested_fields(header.get("provenance", {}))
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, values in sorted(arrays.items()):
        digest.update(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(normalise_nan(values).tobytes())
    return digest.hexdigest()


def _digested_fields(provenance: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _digested_fields(value) if name == "checkpoint" else value
        for name, value in provenance.items()
        if name not in UNDIGESTED_FIELDS
    }


def _digest_store(path: Path) -> str:
    from earthadapt.tiles.store import TileStore

    return TileStore(path).digest()


def _digest_safetensors(path: Path) -> str:
    """Return the same as `Checkpoint.digest`, without importing torch."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        index, first_byte = _tensor_index(file), file.tell()
        for name in sorted(index.keys() - {"__metadata__"}):
            start, end = index[name]["data_offsets"]
            file.seek(first_byte + start)
            digest.update(name.encode())
            digest.update(file.read(end - start))
    return digest.hexdigest()


def _tensor_index(file: BinaryIO) -> dict[str, Any]:
    length = int.from_bytes(file.read(4), "little")  # the upper half is 0 in a sound file
    file.seek(8)
    return json.loads(file.read(length))


def _digest_episodes(path: Path) -> str:
    with gzip.open(path) as lines:
        lines.readline()
        return hashlib.sha256(lines.read()).hexdigest()


def _digest_raster(path: Path) -> str:
    import rasterio

    with rasterio.open(path) as raster:
        grid = raster.crs.to_epsg(), raster.transform[:6], raster.shape, raster.nodatavals
        digest = hashlib.sha256(json.dumps([grid, raster.dtypes]).encode())
        for band in raster.indexes:
            digest.update(raster.read(band))
    return digest.hexdigest()


# A ledger, or an archive for agents, holds nothing but its values, so its bytes are hashed.
DIGESTS: dict[str, Callable[[Path], str]] = {
    ".npz": _digest_npz,
    ".nc": _digest_store,
    ".safetensors": _digest_safetensors,
    ".gz": _digest_episodes,
    ".tif": _digest_raster,
}


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise unreadable_error(path, "artifact", error) from error


def is_artifact(path: Path) -> bool:
    """Whether a file is named like an artifact. The user may keep others under data/."""
    return bool(ARTIFACT_PATH.fullmatch(path.as_posix()))


def _is_large_store(path: Path) -> bool:
    return path.suffix == ".nc" and path.stat().st_size > LARGE_STORE_BYTES


def verify_checksum(path: Path) -> Manifest | None:
    """Raise a `UserError` if an artifact or a download is damaged.

    Return the manifest, if there is one that describes these very bytes.
    """
    if path.is_relative_to(DOWNLOADS):
        _verify_download(path)
    if not is_artifact(path):
        return None
    manifest = Manifest.read(path)
    # A store of release 0.1.0, whose manifest names no code, has no checksums for its tiles.
    if not path.exists() or (manifest and manifest.code and _is_large_store(path)):
        return manifest
    md5 = checksum(path, "md5")
    if is_damaged(path, md5, manifest):
        raise damage_error(path)
    return manifest if manifest and manifest.md5 == md5 else None


def is_damaged(path: Path, md5: str, manifest: Manifest | None) -> bool:
    """Whether a file's MD5 contradicts both its manifest and DVC's listing."""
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
    """Return the error for a damaged file, with the command that restores it."""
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


def _verify_download(path: Path) -> None:
    checksum_file = Path(f"{path}.sha256")
    if not checksum_file.is_file():
        return
    if not checksum_file.read_bytes().startswith(checksum(path).encode()):
        raise damage_error(path)
