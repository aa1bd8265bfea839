"""The digest of an artifact: a hash of its values, and not of when or where it was made."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

from earthadapt.runtime.files import hash_of
from earthadapt.runtime.formats import unreadable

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

    from earthadapt.tiles.integrity import with_plain_nan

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
