"""One open NetCDF handle for each file and process.

With two, closing the first makes HDF5 crash on the next opening. One that is inherited across a
fork gives wrong values.
"""

import os
from pathlib import Path
from weakref import WeakValueDictionary, finalize

import netCDF4

CHUNK_CACHE_BYTES = 1 << 20


class Handle:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._open()

    def __reduce__(self) -> tuple[object, ...]:
        return shared_handle, (self._path,)

    @property
    def file(self) -> netCDF4.Dataset:
        if self._process != os.getpid():
            self._close()
            self._open()
        return self._file

    def _open(self) -> None:
        self._process, self._file = os.getpid(), netCDF4.Dataset(self._path)
        self._close = finalize(self, self._file.close)
        self._file.set_auto_mask(False)
        for variable in self._file.variables.values():
            # A tile is read once an epoch, so the default cache only takes memory.
            variable.set_var_chunk_cache(size=CHUNK_CACHE_BYTES)


_by_inode: WeakValueDictionary[tuple[int, int], Handle] = WeakValueDictionary()


def shared_handle(path: Path) -> Handle:
    status = path.stat()
    inode = status.st_dev, status.st_ino
    handle = _by_inode[inode] = _by_inode.get(inode) or Handle(path)
    return handle
