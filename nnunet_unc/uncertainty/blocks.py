"""A scan cut into small blocks, and maps that are stored only in the blocks where they matter."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnunet_unc.io.grid import Reorientation
from nnunet_unc.lesions.runs import find_changes
from nnunet_unc.uncertainty.boxed_map import BoxedMap
from nnunet_unc.uncertainty.storage import Array, Shelf, Workspace

_BLOCK, _FLAT_BLOCK = (8, 8, 16), (1, 32, 32)
_SMALL_VALUES = 2**20
_SLABS_PER_BAND = 8


def is_small(heads: int, shape: tuple[int, ...]) -> bool:
    """Say whether an image (z, y, x) with so many heads is one block, since cutting it would save nothing."""
    return heads * math.prod(shape) <= _SMALL_VALUES


class BlockGrid:
    """The blocks of an image. Those at the far edges may reach beyond it, and repeat its last voxels there.

    A band is a few layers of blocks along z, which are worked on together. Blocks are numbered in the order (z, y, x)
    within their band, and a block's voxels are one flat axis.

    Args:
        shape: the image's shape (z, y, x).
        heads: the number of the network's outputs.
        workspace: its slabs set the size of a band.

    Attributes:
        is_small: whether the image is one block, in which nothing is left out.
        block: the shape of a block.
        block_voxels: the number of its voxels.
        counts: the number of blocks along each axis.
        bands: the layers of each band.
    """

    def __init__(self, shape: tuple[int, ...], heads: int, workspace: Workspace) -> None:
        largest = _FLAT_BLOCK if shape[0] == 1 else _BLOCK
        self.is_small = is_small(heads, shape)
        if self.is_small:
            largest = shape
        self.shape = shape
        self.counts = tuple(math.ceil(size / side) for size, side in zip(shape, largest, strict=True))
        self.block = tuple(math.ceil(size / count) for size, count in zip(shape, self.counts, strict=True))
        self.block_voxels = math.prod(self.block)
        layer_values = heads * math.prod(self.counts[1:]) * self.block_voxels
        step = max(1, _SLABS_PER_BAND * workspace.slab_values // layer_values)
        self.bands = [slice(start, min(start + step, self.counts[0])) for start in range(0, self.counts[0], step)]

    def blocks_in(self, band: int) -> int:
        """Return the number of blocks in a band."""
        return (self.bands[band].stop - self.bands[band].start) * math.prod(self.counts[1:])

    def positions(self, band: int, blocks: np.ndarray) -> np.ndarray:
        """Return where some blocks of a band lie in the whole grid, counted in blocks, as (3, blocks)."""
        first = self.bands[band].start * math.prod(self.counts[1:])
        return np.array(np.unravel_index(first + blocks, self.counts))

    def voxel_indices(self, axis: int) -> np.ndarray:
        """Return the indices along an axis of each block's voxels, as (counts[axis], block[axis])."""
        return np.arange(self.counts[axis] * self.block[axis]).reshape(self.counts[axis], -1)

    def within_image(self, band: int, blocks: np.ndarray) -> np.ndarray:
        """Say which voxels of some blocks lie within the image, as booleans (blocks, block_voxels)."""
        z, y, x = (
            self.voxel_indices(axis)[position] < self.shape[axis]
            for axis, position in enumerate(self.positions(band, blocks))
        )
        return (z[:, :, None, None] & y[:, None, :, None] & x[:, None, None, :]).reshape(-1, self.block_voxels)


def group_by_count(has_label: np.ndarray, max_pairs: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Gather blocks that have equally many labels, so that their values make up one array.

    Args:
        has_label: (labels, blocks) which block has which label. Blocks without any are left out.
        max_pairs: how many pairs of a label and a block a group may have, unless it is a single block.

    Yields:
        The labels (count, blocks), ascending along the first axis, and the blocks (blocks,) of each group.
    """
    counts = np.count_nonzero(has_label, axis=0)
    for count in np.unique(counts[counts > 0]).tolist():
        blocks = np.flatnonzero(counts == count)
        labels = np.nonzero(has_label[:, blocks].T)[1].reshape(-1, count).T
        step = max(1, max_pairs // count)
        for start in range(0, len(blocks), step):
            yield np.ascontiguousarray(labels[:, start : start + step]), blocks[start : start + step]


@dataclass(frozen=True)
class _Part:
    """Some blocks of one label: their positions (3, blocks), and their `rows` on a shelf or else their one value."""

    positions: np.ndarray
    key: object = None
    rows: slice | None = None
    constant: float = 0


class BlockMaps:
    """One kind of map for each label, on the host, and stored only in some blocks.

    Args:
        grid: the blocks.
        frame: how the grid's image lies in the scan.
        workspace: where the arrays that are added come from.
        shelf: where they are kept.
        dtype: their data type.
        outside: the value of all other voxels.
    """

    def __init__(
        self,
        grid: BlockGrid,
        frame: Reorientation,
        workspace: Workspace,
        shelf: Shelf,
        *,
        dtype: type[np.generic] = np.float32,
        outside: float = 0,
    ) -> None:
        self._grid, self._frame, self._workspace, self._shelf = grid, frame, workspace, shelf
        self._dtype, self._outside = dtype, outside
        self._parts: dict[int, list[_Part]] = {}

    def add(self, band: int, labels: np.ndarray, blocks: np.ndarray, values: Array) -> None:
        """Add the `values` (pairs, block_voxels) of pairs of a label and a block, which are each (pairs,)."""
        if (labels[1:] < labels[:-1]).any():
            order = np.argsort(labels, kind="stable")
            labels, blocks = labels[order], blocks[order]
            values = self._workspace.take(values, self._workspace.index(order))
        key, positions = object(), self._grid.positions(band, blocks)
        self._shelf.put_on_host(key, self._workspace.to_host(values).astype(self._dtype, copy=False))
        for start, stop in itertools.pairwise([*find_changes(labels).tolist(), len(labels)]):
            part = _Part(positions[:, start:stop], key, slice(start, stop))
            self._parts.setdefault(int(labels[start]), []).append(part)

    def add_constant(self, band: int, label: int, blocks: np.ndarray, value: float) -> None:
        """Give all voxels of some blocks one value in a label's map."""
        self._parts.setdefault(label, []).append(_Part(self._grid.positions(band, blocks), constant=value))

    def boxed(self, label: int) -> BoxedMap:
        """Return a label's map on the scan's grid, within the bounding box of its blocks."""
        if label not in self._parts:
            empty = np.zeros((0, 0, 0), self._dtype)
            return BoxedMap(self._frame.full_shape, (slice(0, 0),) * 3, empty, self._outside)
        parts, block = self._parts[label], np.array(self._grid.block)
        if self._grid.is_small and parts[0].rows:
            return self._on_scan(self._shelf.read(parts[0].key, parts[0].rows).reshape(block), np.zeros(3, int))
        positions = np.concatenate([part.positions for part in parts], axis=1)
        low, high = positions.min(axis=1), positions.max(axis=1) + 1
        by_block = np.zeros(np.column_stack([high - low, block]).ravel(), self._dtype)
        if self._outside:
            by_block.fill(self._outside)
        for part in parts:
            z, y, x = part.positions - low[:, None]
            if part.rows is None:
                by_block[z, :, y, :, x, :] = part.constant
            else:
                by_block[z, :, y, :, x, :] = self._shelf.read(part.key, part.rows).reshape(-1, *block)
        start, stop = low * block, np.minimum(high * block, self._grid.shape)
        values = by_block.reshape((high - low) * block)[tuple(map(slice, stop - start))]
        return self._on_scan(values, start)

    def _on_scan(self, values: np.ndarray, start: np.ndarray) -> BoxedMap:
        """Turn a box of the frame, whose first voxel is at `start`, into one of the scan."""
        frame = self._frame
        firsts = (start + [first for first, _ in frame.box]).tolist()
        crop = tuple((first, first + size) for first, size in zip(firsts, values.shape, strict=True))
        extent = replace(frame, crop=crop).extent
        box = tuple(slice(*extent[axis]) for axis in range(3))
        turn = Reorientation(tuple(part.stop - part.start for part in box), frame.axes, frame.flips)
        return BoxedMap(frame.full_shape, box, np.ascontiguousarray(turn.restore(values)), self._outside)
