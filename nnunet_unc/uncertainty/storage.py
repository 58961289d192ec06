"""Where the running moments live, and which array library works on them."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor. Code that takes either uses only what the two libraries share."""

RAM_BYTES = 2**31
"""Moments beyond this go to disk."""


class DiskArray:
    """A float32 array (channels, z, y, x) in an unnamed file, read and written as `[channels, slices]`.

    Unlike a memory map it never counts as resident memory, and a full disk is an OSError and not a SIGBUS.
    Only one thread may use it at a time.
    """

    def __init__(self, shape: tuple[int, ...], folder: Path | None) -> None:
        self.shape = shape
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the array)
        weakref.finalize(self, self._file.close)
        self._file.truncate(4 * math.prod(shape))
        self._written = np.zeros(shape[:2], bool)

    def _seek(self, channel: int, rows: range) -> None:
        self._file.seek(4 * (channel * self.shape[1] + rows.start) * math.prod(self.shape[2:]))

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        channels, rows = range(self.shape[0])[index[0]], range(self.shape[1])[index[1]]
        shape = (len(channels), len(rows), *self.shape[2:])
        if not self._written[index].any():  # reading a file's holes would fill the system's cache with zeros
            return np.zeros(shape, np.float32)
        values = np.empty(shape, np.float32)
        for channel, block in zip(channels, values, strict=True):
            self._seek(channel, rows)
            self._file.readinto(block)
        return values

    def __setitem__(self, index: tuple[slice, slice], values: np.ndarray) -> None:
        self._written[index] = True
        for channel, block in zip(range(self.shape[0])[index[0]], values, strict=True):
            self._seek(channel, range(self.shape[1])[index[1]])
            self._file.write(np.ascontiguousarray(block, np.float32).data)


@dataclass(frozen=True)
class Workspace:
    """NumPy, in memory or on disk. `network.device` has the counterpart for torch."""

    scratch: Path | None = None
    slab_values: int = 2**18
    """Values in a slab. On a CPU a slab's temporaries should stay in the cache."""

    @property
    def xp(self) -> Any:
        return np

    def allocate(self, shapes: list[tuple[int, ...]]) -> list[Array]:
        """Zeroed float32 stores, to be sliced as `[channels, slices]`."""
        if fits_memory(sum(map(math.prod, shapes))):
            return [np.zeros(shape, np.float32) for shape in shapes]
        return [DiskArray(shape, self.scratch) for shape in shapes]

    def to_host(self, values: Array) -> Array:
        """A slab or a store as NumPy reads it."""
        return values

    def from_host(self, values: np.ndarray) -> Array:
        return values

    def rows_per_slab(self, shape: tuple[int, ...]) -> int:
        return max(1, self.slab_values // max(1, shape[0] * math.prod(shape[2:])))

    def slabs(self, shape: tuple[int, ...]) -> Iterator[slice]:
        step = self.rows_per_slab(shape)
        return (slice(start, min(start + step, shape[1])) for start in range(0, shape[1], step))

    def regroup(self, channels: Iterable[np.ndarray], shape: tuple[int, ...]) -> Iterator[Array]:
        """Whole channels, one after the other, as slabs through all channels."""
        if fits_memory(math.prod(shape)):
            whole = list(channels)
            return (self.from_host(np.stack([channel[rows] for channel in whole])) for rows in self.slabs(shape))
        store = DiskArray(shape, self.scratch)
        for index, channel in enumerate(channels):
            store[index : index + 1, :] = channel[None]
        return (self.from_host(store[:, rows]) for rows in self.slabs(shape))


def fits_memory(values: int) -> bool:
    return 4 * values <= RAM_BYTES
