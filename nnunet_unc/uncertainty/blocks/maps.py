"""Maps that are stored only in the blocks where they matter: the ensemble's, and each member's."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnunet_unc.io.images.grid import Reorientation, box_shape, enclosing_box
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.masks import FIRST_STEP
from nnunet_unc.lesions.runs import Runs, find_changes
from nnunet_unc.uncertainty.blocks.grid import BlockGrid
from nnunet_unc.uncertainty.blocks.selection import NO_LABEL, ActiveBand
from nnunet_unc.uncertainty.moments import argmax_labels
from nnunet_unc.uncertainty.sparse_members import FLOOR, MemberWriter, to_steps
from nnunet_unc.uncertainty.workspace import Array, SpillStore, Workspace


@dataclass(frozen=True, eq=False)
class _Added:
    """One array that was added. It is its own key in the store, where its rows are sorted by label.

    Attributes:
        labels, blocks: (pairs,) the label and the block of each sorted row.
        order: (pairs,) where each sorted row was before.
        shape: the shape that the array had before.
    """

    band: int
    labels: np.ndarray
    blocks: np.ndarray
    order: np.ndarray
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Part:
    """Some blocks of one label: their positions (3, blocks), and their `rows` in a store or else their one value."""

    positions: np.ndarray
    added: _Added | None = None
    rows: slice | None = None
    constant: float = 0


class BlockMaps:
    """One kind of map for each label, on the host, and stored only in some blocks.

    Args:
        grid: the blocks.
        frame: how the grid's image lies in the scan.
        workspace: where the arrays that are added come from.
        store: where they are kept.
        dtype: their data type.
        outside: the value of all other voxels.
    """

    def __init__(
        self,
        grid: BlockGrid,
        frame: Reorientation,
        workspace: Workspace,
        store: SpillStore,
        *,
        dtype: type[np.generic] = np.float32,
        outside: float = 0,
    ) -> None:
        self._grid = grid
        self._frame = frame
        self._workspace = workspace
        self._store = store
        self._dtype = dtype
        self._outside = outside
        self._parts: dict[int, list[_Part]] = {}
        self._added: list[_Added] = []

    def add(self, band: int, labels: np.ndarray, blocks: np.ndarray, values: Array) -> None:
        """Add the `values` (..., block_voxels) of pairs of a label and a block, which are each flat (pairs,)."""
        order = np.argsort(labels, kind="stable")
        added = _Added(band, labels[order], blocks[order], order, tuple(values.shape))
        by_label = self._workspace.take(values.reshape(len(order), -1), self._workspace.index(order))
        self._store.put_on_host(added, self._workspace.to_host(by_label).astype(self._dtype, copy=False))
        self._added.append(added)
        positions = self._grid.positions(band, added.blocks)
        for start, stop in itertools.pairwise([*find_changes(added.labels).tolist(), len(order)]):
            part = _Part(positions[:, start:stop], added, slice(start, stop))
            self._parts.setdefault(int(added.labels[start]), []).append(part)

    def add_constant(self, band: int, label: int, blocks: np.ndarray, value: float) -> None:
        """Give all voxels of some blocks one value in a label's map."""
        self._parts.setdefault(label, []).append(_Part(self._grid.positions(band, blocks), constant=value))

    def transformed(self, function: Callable[[np.ndarray], np.ndarray]) -> "BlockMaps":
        """Return these maps with other values, and without the blocks in which only the outside value is left.

        `function` gets a copy of each array in the shape in which it was added, and returns one of that shape. The
        outside value and constant blocks stay as they are.
        """
        host = Workspace(self._workspace.scratch)
        maps = BlockMaps(self._grid, self._frame, host, SpillStore(host), dtype=self._dtype, outside=self._outside)
        for label, parts in self._parts.items():
            if constant_parts := [part for part in parts if part.added is None]:
                maps._parts[label] = constant_parts
        for added in self._added:
            as_added = self._store.read(added, slice(None))[np.argsort(added.order)].reshape(added.shape)
            values = function(as_added).reshape(len(added.order), -1)
            kept = (values != self._outside).any(axis=1)[added.order]
            if kept.any():
                maps.add(added.band, added.labels[kept], added.blocks[kept], values[added.order[kept]])
        return maps

    def boxed(self, label: int) -> BoxedMap:
        """Return a label's map on the scan's grid, within the bounding box of its blocks."""
        if label not in self._parts:
            empty = np.zeros((0, 0, 0), self._dtype)
            return BoxedMap(self._frame.full_shape, enclosing_box([]), empty, self._outside)
        parts = self._parts[label]
        block = np.array(self._grid.block)
        if self._grid.is_small and parts[0].rows:
            return self._on_scan(self._store.read(parts[0].added, parts[0].rows).reshape(block), np.zeros(3, int))
        positions = np.concatenate([part.positions for part in parts], axis=1)
        low = positions.min(axis=1)
        high = positions.max(axis=1) + 1
        by_block = np.zeros(np.column_stack([high - low, block]).ravel(), self._dtype)
        if self._outside:
            by_block.fill(self._outside)
        for part in parts:
            z, y, x = part.positions - low[:, None]
            if part.rows is None:
                by_block[z, :, y, :, x, :] = part.constant
            else:
                by_block[z, :, y, :, x, :] = self._store.read(part.added, part.rows).reshape(-1, *block)
        start = low * block
        stop = np.minimum(high * block, self._grid.shape)
        values = by_block.reshape((high - low) * block)[tuple(map(slice, stop - start))]
        return self._on_scan(values, start)

    def _on_scan(self, values: np.ndarray, start: np.ndarray) -> BoxedMap:
        """Turn a box of the frame, whose first voxel is at `start`, into one of the scan."""
        frame = self._frame
        firsts = (start + [first for first, _ in frame.box]).tolist()
        crop = tuple((first, first + size) for first, size in zip(firsts, values.shape, strict=True))
        extent = replace(frame, crop=crop).extent
        box = tuple(slice(*extent[axis]) for axis in range(3))
        turn = Reorientation(box_shape(box), frame.axes, frame.flips)
        return BoxedMap(frame.full_shape, box, np.ascontiguousarray(turn.restore(values)), self._outside)


_CERTAIN_STEP = int(to_steps(np.ones(1, np.float32))[0])
_ASSURED_BYTES = 2**26


def certain_blocks(band: ActiveBand) -> dict[int, np.ndarray]:
    """Return the blocks in which a label is certain, by that label."""
    labels = sorted(set(band.certain[band.certain != NO_LABEL].tolist()))
    return {label: np.flatnonzero(band.certain == label) for label in labels}


class Winners:
    """The most probable of several exclusive classes in each voxel, gathered band by band."""

    def __init__(
        self, labels: LabelScheme, grid: BlockGrid, frame: Reorientation, workspace: Workspace, store: SpillStore
    ) -> None:
        self._labels = labels
        self._workspace = workspace
        self._label_map = BlockMaps(grid, frame, workspace, store, dtype=labels.dtype)

    def add(self, band: ActiveBand) -> None:
        """Add a band of probabilities."""
        xp = self._workspace.xp
        painted = np.array(self._labels.painted, np.float32)
        for label, blocks in certain_blocks(band).items():
            self._label_map.add_constant(band.number, 0, blocks, self._labels.painted[label])
        if not band.groups:
            return
        dtype = xp.uint8 if self._labels.dtype is np.uint8 else xp.int32
        parts = []
        for group in band.groups:
            values = self._workspace.from_host(painted[group.labels][:, :, None])
            parts.append(xp.asarray(argmax_labels(xp, group.values[0], group.values[1:], values), dtype=dtype))
        blocks = np.concatenate([group.blocks for group in band.groups])
        self._label_map.add(band.number, np.zeros_like(blocks), blocks, xp.concatenate(parts))

    def label_map(self) -> np.ndarray:
        """Return the mask values (z, y, x) on the scan's grid."""
        return self._label_map.boxed(0).dense()

    def runs(self) -> Iterator[Runs]:
        """Yield each label's voxels on the scan's grid."""
        runs, values = Runs.of_values(self.label_map())
        for value in self._labels.painted:
            yield runs.select(np.flatnonzero(values == value)).joined()


class MemberMaps:
    """One member's part of members/CASE.npz, gathered band by band."""

    def __init__(self, labels: LabelScheme, grid: BlockGrid, frame: Reorientation, workspace: Workspace) -> None:
        self._labels = labels
        self._workspace = workspace
        store = SpillStore(workspace, _ASSURED_BYTES)
        self._steps = BlockMaps(grid, frame, workspace, store, dtype=np.uint8)
        self._winners = Winners(labels, grid, frame, workspace, store) if labels.several_classes else None

    def add(self, band: ActiveBand) -> None:
        """Add a band of probabilities."""
        if self._winners:
            self._winners.add(band)
        for label, blocks in certain_blocks(band).items():
            self._steps.add_constant(band.number, label, blocks, _CERTAIN_STEP)
        workspace = self._workspace
        xp = self._workspace.xp
        kept_labels = []
        kept_blocks = []
        steps = []
        for group in band.groups:
            foreground = group.values[self._labels.first_head :].reshape(group.labels.size, -1)
            likely = np.flatnonzero(workspace.to_host(xp.amax(foreground, 1)) > FLOOR)
            if len(likely):
                pair_labels, pair_blocks = group.pairs
                kept_labels.append(pair_labels[likely])
                kept_blocks.append(pair_blocks[likely])
                steps.append(to_steps(workspace.take(foreground, workspace.index(likely)), xp))
        if steps:
            self._steps.add(
                band.number, np.concatenate(kept_labels), np.concatenate(kept_blocks), xp.concatenate(steps)
            )

    def write(self, writer: MemberWriter, member: int) -> None:
        """Add the gathered bands to a file, as the member with this number. This needs only the host."""
        winning = self._winners.runs() if self._winners else [None] * len(self._labels.names)
        for label, winning_runs in enumerate(winning):
            steps = self._steps.boxed(label)
            is_stored = steps.values >= FIRST_STEP
            writer.add(member, label, steps.runs_where(is_stored), steps.values[is_stored], winning_runs)
