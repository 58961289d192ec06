"""Linear resampling from a network's grid to the scan's, for single heads in single blocks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nnunet_unc.uncertainty.blocks import BlockGrid
from nnunet_unc.uncertainty.storage import Array, Workspace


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
        source, target = self.source[axis], self.target[axis]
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
        low, high = low - self.starts[:, None], high - self.starts[:, None]
        self.is_copy = self.is_nearest and self.width == low.shape[1] and (low == np.arange(self.width)).all()
        self.low, self.high, self.weight = map(workspace.from_host, (low, high, weight))


class BlockSampler:
    """Takes the values of blocks from the source rows of their band, an array (heads, rows, y, x).

    Attributes:
        rows: the source rows along z of each band. Neighbouring bands may share some, and no row is left out.
        blends: whether any value is a blend of several source voxels.
    """

    def __init__(self, interpolation: Interpolation, grid: BlockGrid, workspace: Workspace) -> None:
        self._grid, self._workspace = grid, workspace
        self._axes = [_AxisWindows(interpolation, axis, grid, workspace) for axis in range(3)]
        self.blends = not all(axis.is_nearest for axis in self._axes)
        along_z, self.rows, stop = self._axes[0], [], 0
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
        workspace, xp = self._workspace, self._workspace.xp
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
        planes, firsts = values.reshape(len(values) * axis.width, -1), pairs[:, None] * axis.width
        resampled = workspace.take(planes, (axis.low[places] + firsts).reshape(-1))
        if not axis.is_nearest:
            above = workspace.take(planes, (axis.high[places] + firsts).reshape(-1))
            resampled = workspace.lerp(resampled, above, axis.weight[places].reshape(-1, 1))
        return resampled.reshape(len(values), -1, *values.shape[2:])
