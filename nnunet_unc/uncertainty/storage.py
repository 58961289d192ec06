"""Where the running moments live, and which array library works on them."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor. Code that takes either uses only what the two libraries share."""

RAM_BYTES = 2**31
"""Moments that are larger than this go to disk."""
_BYTES_PER_VALUE = 4


def fits_memory(values: int) -> bool:
    """Say whether so many float32 values are kept in memory, and not on disk."""
    return _BYTES_PER_VALUE * values <= RAM_BYTES


def temporary_file(owner: object, folder: Path | None) -> IO[bytes]:
    """Open an unnamed file that lives as long as `owner`, in `folder` or else in the system's temporary folder."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (the finalizer closes it)
    weakref.finalize(owner, _discard, file)
    return file


def _discard(file: IO[bytes]) -> None:
    # Closing flushes the buffer, which fails on a full disk. The file is closed all the same, and nobody needs it.
    with suppress(OSError):
        file.close()


class DiskArray:
    """A float32 array (channels, z, y, x) of zeros in an unnamed file, read and written as `[channels, rows]`.

    Both indices are slices, and the rows are those along z. Unlike a memory map it never counts as resident memory, and
    a full disk is an OSError and not a SIGBUS. Only one thread may use it at a time.
    """

    def __init__(self, shape: tuple[int, ...], folder: Path | None) -> None:
        self.shape = shape
        self._file = temporary_file(self, folder)
        self._file.truncate(_BYTES_PER_VALUE * math.prod(shape))
        self._written = np.zeros(shape[:2], bool)

    def _ranges(self, index: tuple[slice, slice]) -> tuple[range, range]:
        return range(self.shape[0])[index[0]], range(self.shape[1])[index[1]]

    def _seek(self, channel: int, row: int) -> None:
        self._file.seek(_BYTES_PER_VALUE * (channel * self.shape[1] + row) * math.prod(self.shape[2:]))

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        channels, rows = self._ranges(index)
        shape = (len(channels), len(rows), *self.shape[2:])
        if not self._written[index].any():  # reading a file's holes would fill the system's cache with zeros
            return np.zeros(shape, np.float32)
        values = np.empty(shape, np.float32)
        for channel, block in zip(channels, values, strict=True):
            self._seek(channel, rows.start)
            self._file.readinto(block)  # type: ignore[attr-defined]
        return values

    def __setitem__(self, index: tuple[slice, slice], values: np.ndarray) -> None:
        channels, rows = self._ranges(index)
        self._written[index] = True
        for channel, block in zip(channels, values, strict=True):
            self._seek(channel, rows.start)
            self._file.write(np.ascontiguousarray(block, np.float32).data)


@dataclass(frozen=True)
class Workspace:
    """Arithmetic with NumPy, on stores in memory or on disk. The package `inference` has the counterpart for torch.

    A store is a float32 array (channels, z, y, x). A slab is a few consecutive rows of one along z, with all channels.

    Attributes:
        scratch: the folder for the stores that do not fit in memory; None is the system's temporary folder.
        slab_values: the number of values in a slab. On a CPU, a slab's temporary arrays should stay in the cache.
    """

    scratch: Path | None = None
    slab_values: int = 2**18

    @property
    def xp(self) -> Any:
        """The array library, under the name that the array API standard gives it."""
        return np

    def allocate(self, shapes: list[tuple[int, ...]]) -> list[Array]:
        """Return a store of zeros for each shape, to be sliced as `[channels, rows]`."""
        if fits_memory(sum(map(math.prod, shapes))):
            return [np.zeros(shape, np.float32) for shape in shapes]
        return [DiskArray(shape, self.scratch) for shape in shapes]

    def to_host(self, values: Array) -> Array:
        """Return a slab or a store of this workspace as one whose slices are NumPy arrays."""
        return values

    def from_host(self, values: np.ndarray) -> Array:
        """Return a NumPy array as an array of this workspace."""
        return values

    def rows_per_slab(self, shape: tuple[int, ...]) -> int:
        """Return how many rows along z a slab has, for a store of this shape."""
        return max(1, self.slab_values // max(1, shape[0] * math.prod(shape[2:])))

    def slabs(self, shape: tuple[int, ...]) -> Iterator[slice]:
        """Yield the rows of each slab of a store of this shape, in order."""
        step = self.rows_per_slab(shape)
        return (slice(start, min(start + step, shape[1])) for start in range(0, shape[1], step))

    def regroup(self, channels: Iterable[np.ndarray], shape: tuple[int, ...]) -> Iterator[Array]:
        """Turn whole channels (z, y, x), which come one after the other, into the slabs of a store of `shape`."""
        if fits_memory(math.prod(shape)):
            whole = list(channels)
            return (self.from_host(np.stack([channel[rows] for channel in whole])) for rows in self.slabs(shape))
        store = DiskArray(shape, self.scratch)
        for index, channel in enumerate(channels):
            store[index : index + 1, :] = channel[None]
        return (self.from_host(store[:, rows]) for rows in self.slabs(shape))
