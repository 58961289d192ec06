"""What is kept of a member, or of the ensemble, beside the moments: its most probable class, and its stored steps."""

from collections.abc import Iterator

import numpy as np

from nnunet_unc.io.grid import Reorientation
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import FIRST_STEP
from nnunet_unc.lesions.runs import Runs
from nnunet_unc.uncertainty.active_blocks import NO_LABEL, ActiveBand
from nnunet_unc.uncertainty.block_maps import BlockMaps
from nnunet_unc.uncertainty.blocks import BlockGrid
from nnunet_unc.uncertainty.moments import argmax_labels
from nnunet_unc.uncertainty.sparse_members import FLOOR, MemberWriter, to_steps
from nnunet_unc.uncertainty.storage import Shelf, Workspace

_CERTAIN_STEP = int(to_steps(np.ones(1, np.float32))[0])
_ASSURED_BYTES = 2**26


def certain_blocks(band: ActiveBand) -> dict[int, np.ndarray]:
    """Return the blocks in which a label is certain, by that label."""
    labels = sorted(set(band.certain[band.certain != NO_LABEL].tolist()))
    return {label: np.flatnonzero(band.certain == label) for label in labels}


class Winners:
    """The most probable of several exclusive classes in each voxel, gathered band by band."""

    def __init__(
        self, labels: LabelScheme, grid: BlockGrid, frame: Reorientation, workspace: Workspace, shelf: Shelf
    ) -> None:
        self._labels, self._workspace = labels, workspace
        self._label_map = BlockMaps(grid, frame, workspace, shelf, dtype=labels.dtype)

    def add(self, band: ActiveBand) -> None:
        """Add a band of probabilities."""
        xp, painted = self._workspace.xp, np.array(self._labels.painted, np.float32)
        for label, blocks in certain_blocks(band).items():
            self._label_map.add_constant(band.number, 0, blocks, self._labels.painted[label])
        if not band.groups:
            return
        dtype, parts = xp.uint8 if self._labels.dtype is np.uint8 else xp.int32, []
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
        self._labels, self._workspace, shelf = labels, workspace, Shelf(workspace, _ASSURED_BYTES)
        self._steps = BlockMaps(grid, frame, workspace, shelf, dtype=np.uint8)
        self._winners = Winners(labels, grid, frame, workspace, shelf) if labels.several_classes else None

    def add(self, band: ActiveBand) -> None:
        """Add a band of probabilities."""
        if self._winners:
            self._winners.add(band)
        for label, blocks in certain_blocks(band).items():
            self._steps.add_constant(band.number, label, blocks, _CERTAIN_STEP)
        workspace, xp = self._workspace, self._workspace.xp
        kept_labels, kept_blocks, steps = [], [], []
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
