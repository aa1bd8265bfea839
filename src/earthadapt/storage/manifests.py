"""The manifest beside each artifact: how it was made, its digest, and the hash of its bytes.

The digest of an artifact: a hash of its values, and not of when or where it was made.

Noticing that a file's bytes are no longer those that were written.
"""

import gzip
import hashlib
import json
import re
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self
from zipfile import BadZipFile

from earthadapt.keys.artifact import KEY_DIGITS
from earthadapt.keys.input_files import checksum
from earthadapt.keys.stages import TRACKED
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_of, write_text
from earthadapt.runtime.formats import require_known_format, unreadable
from earthadapt.runtime.locations import DOWNLOADS
from earthadapt.storage.listing import cached_copy, listed_files

FORMAT, FORMAT_VERSION = "manifest", 1
SUFFIX = ".json"


def manifest_file(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + SUFFIX)


def described_by(file: Path) -> Path:
    """Return the artifact that a manifest describes. Any other file stands for itself."""
    return file.with_suffix("") if file.suffix == SUFFIX else file


@dataclass(frozen=True)
class Manifest:
    """How an artifact was made. For one of the first release, its provenance stands in."""

    recipe: dict[str, Any]
    digest: str = ""
    md5: str = ""
    input_digests: dict[str, str] = field(default_factory=dict)  # by role, where they were known
    code: dict[str, int | str] = field(default_factory=dict)  # revisions, and plug-ins' hashes

    @classmethod
    def of_provenance(cls, provenance: dict[str, Any]) -> Self:
        weights = provenance.get("checkpoint", {}).get("digest")
        return cls(
            provenance.get("recipe", {}),
            provenance.get("digest", ""),
            input_digests={"checkpoint": weights} if weights else {},
        )

    def write(self, artifact: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        write_text(manifest_file(artifact), json.dumps(content, sort_keys=True) + "\n")

    @classmethod
    def read(cls, artifact: Path) -> Self | None:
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


# The rest of a record's provenance holds what its method chose, which a refit goes by.
CIRCUMSTANCES = ("key", "recipe", "commit", "versions", "device", "seconds")


def digest_of_file(path: Path) -> str:
    with _naming_the_file(path):
        return DIGESTS.get(path.suffix, hash_of)(path)


def provenance_in(path: Path) -> dict[str, Any]:
    """Return what a checkpoint, record, adapter or episodes file says of its own making."""
    with _naming_the_file(path):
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


def _of_archive(path: Path) -> str:
    import numpy as np

    from earthadapt.tiles.store import with_plain_nan

    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").item())
    header["provenance"] = _choices(header.get("provenance", {}))
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, values in sorted(arrays.items()):
        digest.update(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(with_plain_nan(values).tobytes())
    return digest.hexdigest()


def _choices(provenance: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _choices(value) if name == "checkpoint" else value
        for name, value in provenance.items()
        if name not in CIRCUMSTANCES
    }


def _of_store(path: Path) -> str:
    from earthadapt.tiles.store import TileStore

    return TileStore(path).digest()


def _of_tensors(path: Path) -> str:
    """The same as `Checkpoint.digest`, without importing torch."""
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


def _of_episodes(path: Path) -> str:
    with gzip.open(path) as lines:
        lines.readline()
        return hashlib.sha256(lines.read()).hexdigest()


def _of_raster(path: Path) -> str:
    import rasterio

    with rasterio.open(path) as raster:
        grid = raster.crs.to_epsg(), raster.transform[:6], raster.shape, raster.nodatavals
        digest = hashlib.sha256(json.dumps([grid, raster.dtypes]).encode())
        for band in raster.indexes:
            digest.update(raster.read(band))
    return digest.hexdigest()


# A ledger, or an archive for agents, holds nothing but its values, so its bytes are hashed.
DIGESTS: dict[str, Callable[[Path], str]] = {
    ".npz": _of_archive,
    ".nc": _of_store,
    ".safetensors": _of_tensors,
    ".gz": _of_episodes,
    ".tif": _of_raster,
}


@contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise unreadable(path, "artifact", error) from error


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


def verify_checksum(path: Path) -> Manifest | None:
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


def verify_checksums(paths: Iterable[Path]) -> None:
    """Refuse damaged artifacts, for a command that reads them without a job."""
    for path in paths:
        verify_checksum(path)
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
