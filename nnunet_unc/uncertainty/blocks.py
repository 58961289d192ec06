"""A scan cut into small blocks, in each of which only a few classes matter."""

import math
from collections.abc import Iterator

import numpy as np

from nnunet_unc.uncertainty.storage import Workspace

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
        largest: tuple[int, ...] = _FLAT_BLOCK if shape[0] == 1 else _BLOCK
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
