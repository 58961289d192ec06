"""Where a case's arrays live, and which array library works on them."""

import math
import mmap
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from nnunet_unc.runtime.memory import free_memory, release_freed_memory

Array = Any
"""A NumPy array or a torch tensor. Code that takes either uses only what the two libraries share."""

_MEMORY_SHARE = 1 / 3
"""The share of the free memory that one case's arrays may take. The rest is for tiles, the network and other cases."""
_MIN_MAPPED_BYTES = 2**20
_BYTES_BETWEEN_LOOKS = 2**26
"""The free memory is looked up again whenever so much has been put, so that a store gives way if it shrinks."""
_BYTES_BETWEEN_RELEASES = 2**29
"""Freed memory is given back whenever so much has been put. Only a large case gets there, and has gaps worth it."""


def _lasting_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return zeros in pages of their own, which go back to the system with the array.

    On the heap, arrays that last and now and then grow would leave gaps between the tiles that nothing fits into.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_MAPPED_BYTES:
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, which NumPy asks for too
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def temporary_file(owner: object, folder: Path | None) -> IO[bytes]:
    """Open an unnamed file that lives as long as `owner`, in `folder` or else in the system's temporary folder."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (the finalizer closes it)
    weakref.finalize(owner, discard, file)
    return file


def discard(file: IO[bytes] | zipfile.ZipFile) -> None:
    """Close a temporary file, or an archive in one, whose content is not needed any more."""
    # Closing flushes the buffer, which fails on a full disk. The file is closed all the same, and nobody needs it.
    with suppress(OSError, ValueError):
        file.close()


@dataclass(frozen=True)
class Workspace:
    """Arithmetic with NumPy. The package `inference` has the counterpart for torch.

    A slab is a few consecutive rows along z of a float32 array (channels, z, y, x), with all channels.

    Attributes:
        scratch: the folder for the arrays that do not fit in memory; None is the system's temporary folder.
        slab_values: the number of values in a slab. On a CPU, a slab's temporary arrays should stay in the cache.
        room: the bytes that a `SpillStore` may take on an accelerator.
    """

    scratch: Path | None = None
    slab_values: int = 2**18
    room: int = 0

    @property
    def xp(self) -> Any:
        """The array library, under the name that the array API standard gives it."""
        return np

    def to_host(self, values: Array) -> np.ndarray:
        """Return an array of this workspace as a NumPy array."""
        return values

    def from_host(self, values: np.ndarray) -> Array:
        """Return a NumPy array as an array of this workspace."""
        return values

    def index(self, positions: np.ndarray) -> "slice | Array":
        """Turn positions along the first axis into what `take` and `put` accept. Consecutive ones need no copy."""
        if len(positions) and (positions[1:] - positions[:-1] == 1).all():
            return slice(int(positions[0]), int(positions[-1]) + 1)
        return self.from_host(positions.astype(np.int64))

    def take(self, values: Array, index: "slice | Array") -> Array:
        """Return `values[index]`, for an index along the first axis."""
        return values[index]

    def put(self, values: Array, index: "slice | Array", part: Array) -> None:
        """Do `values[index] = part`, for an index along the first axis."""
        values[index] = part

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """Return a float32 array of zeros that is to last."""
        return _lasting_zeros(shape, np.dtype(np.float32))

    def empty(self, shape: tuple[int, ...]) -> Array:
        """Return a float32 array whose values are yet to be set."""
        return np.empty(shape, np.float32)

    def lerp(self, start: Array, end: Array, weight: Array) -> Array:
        """Return `start + weight * (end - start)`, which may overwrite `start`."""
        return start + weight * (end - start)

    def windows(self, values: Array, shape: tuple[int, ...], corners: np.ndarray) -> Array:
        """Copy windows (count, *shape) from an array (heads, z, y, x). `corners` (4, count) are their first indices."""
        return np.lib.stride_tricks.sliding_window_view(values, shape, axis=(1, 2, 3))[tuple(corners)]

    def rows_per_slab(self, shape: tuple[int, ...]) -> int:
        """Return how many rows along z a slab has, for an array of this shape."""
        return max(1, self.slab_values // max(1, shape[0] * math.prod(shape[2:])))

    def slabs(self, shape: tuple[int, ...]) -> Iterator[slice]:
        """Yield the rows of each slab of an array of this shape, in order."""
        step = self.rows_per_slab(shape)
        return (slice(start, min(start + step, shape[1])) for start in range(0, shape[1], step))

    def regroup(self, channels: Iterable[np.ndarray], shape: tuple[int, ...]) -> Iterator[Array]:
        """Turn whole channels (z, y, x), which come one after the other, into the slabs of an array of `shape`."""
        store = SpillStore(self)
        slabs = list(self.slabs(shape))
        for number, channel in enumerate(channels):
            store.put_on_host(number, channel)
        return (self.from_host(np.stack([store.read(number, rows) for number in range(shape[0])])) for rows in slabs)


@dataclass(frozen=True)
class _Stored:
    """An array in a file, within a stretch of `capacity` bytes from `offset` on."""

    offset: int
    capacity: int
    shape: tuple[int, ...]
    dtype: np.dtype


class SpillStore:
    """The arrays of one case by any keys, each on the accelerator, in memory or in a file, as far as there is room.

    Several threads may `read` at once.

    Args:
        workspace: it has the room on the accelerator, and the folder for the file.
        assured_bytes: so much is kept in memory without a look at what is free, which takes a millisecond.
    """

    def __init__(self, workspace: Workspace, assured_bytes: int = 0) -> None:
        self._workspace = workspace
        self._on_device: dict[Hashable, Array] = {}
        self._in_memory: dict[Hashable, np.ndarray] = {}
        self._in_file: dict[Hashable, _Stored] = {}
        self._device_bytes = self._memory_bytes = self._file_bytes = 0
        self._memory_limit = float(assured_bytes)
        self._bytes_until_look = assured_bytes
        self._bytes_until_release = _BYTES_BETWEEN_RELEASES
        self._file: IO[bytes] | None = None
        self._vacant: list[_Stored] = []
        self._reading = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._on_device or key in self._in_memory or key in self._in_file

    def put(self, key: Hashable, values: Array) -> None:
        """Keep an array of the workspace under a key that is not in use."""
        if self._device_bytes + values.nbytes <= self._workspace.room:
            self._on_device[key] = values
            self._device_bytes += values.nbytes
        else:
            self.put_on_host(key, self._workspace.to_host(values))

    def put_on_host(self, key: Hashable, values: np.ndarray) -> None:
        """Keep a NumPy array under a key that is not in use."""
        wanted = self._memory_bytes + values.nbytes
        self._bytes_until_release -= values.nbytes
        if self._bytes_until_release < 0:
            release_freed_memory()
            self._bytes_until_release = _BYTES_BETWEEN_RELEASES
        self._bytes_until_look -= values.nbytes
        if self._bytes_until_look < 0:
            self._memory_limit = _MEMORY_SHARE * (free_memory() + self._memory_bytes)
            self._bytes_until_look = _BYTES_BETWEEN_LOOKS
        if wanted <= self._memory_limit:
            self._in_memory[key] = values
            self._memory_bytes = wanted
        else:
            self._in_file[key] = self._write(values)

    def pop(self, key: Hashable) -> Array:
        """Remove an array, and return it as one of the workspace."""
        if key in self._on_device:
            self._device_bytes -= self._on_device[key].nbytes
            return self._on_device.pop(key)
        values = self.read(key, slice(None))
        if key in self._in_file:
            self._vacant.append(self._in_file.pop(key))
        else:
            self._memory_bytes -= self._in_memory.pop(key).nbytes
        return self._workspace.from_host(values)

    def read(self, key: Hashable, rows: slice) -> np.ndarray:
        """Return consecutive rows, along the first axis, of an array that is not on the accelerator."""
        if key in self._in_memory:
            return self._in_memory[key][rows]
        stored = self._in_file[key]
        start, stop, _ = rows.indices(stored.shape[0])
        values = np.empty((stop - start, *stored.shape[1:]), stored.dtype)
        with self._reading:
            file = self._open_file()
            file.seek(stored.offset + start * math.prod(stored.shape[1:]) * values.itemsize)
            file.readinto(values)  # type: ignore[attr-defined]
        return values

    def _open_file(self) -> IO[bytes]:
        if self._file is None:
            self._file = temporary_file(self, self._workspace.scratch)
        return self._file

    def _write(self, values: np.ndarray) -> _Stored:
        """Write an array into the smallest vacant stretch of the file that holds it, or else at the end."""
        fitting = [stretch for stretch in self._vacant if stretch.capacity >= values.nbytes]
        if fitting:
            stretch = min(fitting, key=lambda stretch: stretch.capacity)
            self._vacant.remove(stretch)
            offset = stretch.offset
            capacity = stretch.capacity
        else:
            offset = self._file_bytes
            capacity = values.nbytes
            self._file_bytes += capacity
        file = self._open_file()
        file.seek(offset)
        file.write(np.ascontiguousarray(values).data)
        return _Stored(offset, capacity, values.shape, values.dtype)
