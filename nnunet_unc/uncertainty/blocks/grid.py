"""A scan cut into small blocks, and the linear resampling of single heads from a network's grid into them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nnunet_unc.uncertainty.workspace import Array, Workspace

_BLOCK = (8, 8, 16)
_FLAT_BLOCK = (1, 32, 32)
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


@dataclass(frozen=True)
class Interpolation:
    """Linear resampling from the shape `source` to `target`, both (z, y, x) and with the same outer edges.

    Along `nearest_axis`, if any, each voxel takes its nearest neighbour, as nnU-Net does across thick slices.
    """

    source: tuple[int, ...]
    target: tuple[int, ...]
    nearest_axis: int | None = None

    def neighbours(self, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for each target voxel of an axis, the two source voxels around its centre and the second's weight."""
        source = self.source[axis]
        target = self.target[axis]
        centres = (source / target * (np.arange(target) + 0.5) - 0.5).clip(0, source - 1)
        if axis == self.nearest_axis:
            centres = np.floor(centres + 0.5)
        low = np.floor(centres)
        return low.astype(np.int64), np.ceil(centres).astype(np.int64), (centres - low).astype(np.float32)


@dataclass(frozen=True)
class CoarseSlabs:
    """A member's logits as consecutive `slabs` (heads, z, y, x) that are yet to be resampled by `interpolation`."""

    slabs: Iterable[Array]
    interpolation: Interpolation


class _AxisWindows:
    """The stretch of source voxels that each block needs along one axis. All have one `width`.

    Attributes:
        starts: (blocks,) the first source voxel of each window.
        ends: (blocks, 2) the start and the stop of the part of each window that its block depends on.
        is_nearest: whether no voxel is a blend of two.
        is_copy: whether every block is just its window.
        needed: (blocks, width) on the device, the source voxels between the `ends`, with the last one repeated.
        low, high, weight: (blocks, side) on the device, `Interpolation.neighbours` counted from `starts`.
    """

    def __init__(self, interpolation: Interpolation, axis: int, grid: BlockGrid, workspace: Workspace) -> None:
        targets = grid.voxel_indices(axis).clip(max=grid.shape[axis] - 1)
        low, high, weight = (values[targets] for values in interpolation.neighbours(axis))
        self.width = int((high[:, -1] - low[:, 0]).max()) + 1
        self.starts = low[:, 0].clip(max=interpolation.source[axis] - self.width)
        self.is_nearest = not weight.any()
        self.ends = np.column_stack([low[:, 0], high[:, -1] + 1])
        self.needed = workspace.from_host((low[:, :1] + np.arange(self.width)).clip(max=high[:, -1:]))
        low = low - self.starts[:, None]
        high = high - self.starts[:, None]
        self.is_copy = self.is_nearest and self.width == low.shape[1] and (low == np.arange(self.width)).all()
        self.low, self.high, self.weight = map(workspace.from_host, (low, high, weight))


class BlockSampler:
    """Takes the values of blocks from the source rows of their band, an array (heads, rows, y, x).

    Attributes:
        rows: the source rows along z of each band. Neighbouring bands may share some, and no row is left out.
        blends: whether any value is a blend of several source voxels.
    """

    def __init__(self, interpolation: Interpolation, grid: BlockGrid, workspace: Workspace) -> None:
        self._grid = grid
        self._workspace = workspace
        self._axes = [_AxisWindows(interpolation, axis, grid, workspace) for axis in range(3)]
        self.blends = not all(axis.is_nearest for axis in self._axes)
        along_z = self._axes[0]
        self.rows = []
        stop = 0
        for layers in grid.bands:
            start = min(int(along_z.starts[layers.start]), stop)
            stop = int(along_z.starts[layers.stop - 1]) + along_z.width
            self.rows.append(slice(start, stop))

    def maxima(self, source: Array, band: int) -> Array:
        """Return each head's highest source value among those that a block depends on, as (heads, blocks)."""
        xp = self._workspace.xp
        along_z, along_y, along_x = self._axes
        ends = along_z.ends[self._grid.bands[band]] - self.rows[band].start
        maxima = xp.stack([xp.amax(source[:, start:stop], 1) for start, stop in ends.tolist()], 1)
        lines = self._workspace.take(xp.moveaxis(maxima, 2, 0), along_y.needed.reshape(-1))
        maxima = xp.moveaxis(xp.amax(lines.reshape(-1, along_y.width, *lines.shape[1:]), 1), 0, 2)
        return xp.amax(maxima[:, :, :, along_x.needed], 4).reshape(len(source), -1)

    def sample(self, source: Array, band: int, heads: np.ndarray, blocks: np.ndarray) -> Array:
        """Return the values (count, blocks, block_voxels) of some heads (count, blocks) in some blocks (blocks,)."""
        workspace = self._workspace
        xp = self._workspace.xp
        positions = np.tile(self._grid.positions(band, blocks), len(heads))
        corners = np.array([axis.starts[position] for axis, position in zip(self._axes, positions, strict=True)])
        corners[0] -= self.rows[band].start
        widths = tuple(axis.width for axis in self._axes)
        values = workspace.windows(source, widths, np.vstack([heads.ravel(), corners]))
        if not all(axis.is_copy for axis in self._axes):
            pairs, *places = workspace.from_host(np.vstack([np.arange(heads.size), positions]))
            for axis in (2, 1, 0):
                moved = self._interpolate(xp.moveaxis(values, axis + 1, 1), self._axes[axis], pairs, places[axis])
                values = xp.moveaxis(moved, 1, axis + 1)
        return values.reshape(*heads.shape, self._grid.block_voxels)

    def _interpolate(self, values: Array, axis: _AxisWindows, pairs: Array, places: Array) -> Array:
        """Resample windows (pairs, width, a, b) to (pairs, side, a, b).

        `pairs` counts the windows from 0, and `places` are their blocks' positions along that axis.
        """
        if axis.is_copy:
            return values
        workspace = self._workspace
        planes = values.reshape(len(values) * axis.width, -1)
        firsts = pairs[:, None] * axis.width
        resampled = workspace.take(planes, (axis.low[places] + firsts).reshape(-1))
        if not axis.is_nearest:
            above = workspace.take(planes, (axis.high[places] + firsts).reshape(-1))
            resampled = workspace.lerp(resampled, above, axis.weight[places].reshape(-1, 1))
        return resampled.reshape(len(values), -1, *values.shape[2:])
