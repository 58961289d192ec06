"""Which classes matter in which blocks of one member's output, and their values there.

A class is left out of a block only if its probability is negligible in every voxel of it. That is decided on the
network's own grid, before any resampling.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.uncertainty.blocks.grid import BlockGrid, BlockSampler, Interpolation, group_by_count
from nnunet_unc.uncertainty.workspace import Array, Workspace

NEGLIGIBLE = 2.0**-24
"""The log loss and the fit of a recalibration treat all lower probabilities alike."""
FEW_LABELS = 3
"""With up to so many labels, only `NEGLIGIBLE` squared is. That costs little, and outlasts a temperature of 2."""
_MAX_NEGLECTED = 8
"""All that is left out of one voxel sums to at most so many negligible probabilities. Its entropy is then 1e-5."""
_LOWEST_LOGIT = -80
_USUAL_DIP = 1.0
"""How far the highest interpolated logit is expected to lie below the interpolation of the highest logits."""
NO_LABEL = -1


@dataclass(frozen=True)
class BlockGroup:
    """Blocks of one band that have equally many labels.

    Attributes:
        labels: (count, blocks) the labels that matter in each block, ascending along the first axis.
        blocks: (blocks,) their numbers.
        values: (heads, blocks, block_voxels) the logits or probabilities: the background's, if any, then the labels'.
    """

    labels: np.ndarray
    blocks: np.ndarray
    values: Array

    @property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The label and the block of each row of the labels' values, when those are (pairs, block_voxels)."""
        return self.labels.ravel(), np.tile(self.blocks, len(self.labels))


@dataclass(frozen=True)
class ActiveBand:
    """One member's output in one band. Every probability that is not given here is 0.

    Attributes:
        number: the band.
        certain: (blocks,) the class that has a probability of 1 throughout a block, or `NO_LABEL`.
        groups: the values in the other blocks in which any label matters.
    """

    number: int
    certain: np.ndarray
    groups: list[BlockGroup] = field(default_factory=list)


class BlockSelector:
    """Finds what matters in the outputs that come on the source grid of `interpolation`."""

    def __init__(
        self, labels: LabelScheme, interpolation: Interpolation, grid: BlockGrid, workspace: Workspace
    ) -> None:
        self._labels = labels
        self._grid = grid
        self._workspace = workspace
        self._sampler = BlockSampler(interpolation, grid, workspace)
        self._is_whole = grid.is_small and interpolation.source == interpolation.target
        self._negligible = NEGLIGIBLE if len(labels.names) > FEW_LABELS else NEGLIGIBLE**2

    def bands(self, slabs: Iterable[Array], *, logits: bool) -> Iterator[tuple[int, Array, slice]]:
        """Join consecutive slabs (heads, z, y, x) into bands. A voxel's highest logit of a class becomes 0.

        Yields:
            The band's number, its source (heads, rows, y, x), and those of its rows that no earlier band had.
        """
        xp = self._workspace.xp
        remaining = iter(slabs)
        held: deque[tuple[int, Array]] = deque()  # each slab with its first row
        rows_read = rows_given = 0
        for band, rows in enumerate(self._sampler.rows):
            while rows_read < rows.stop:
                held.append((rows_read, next(remaining)))
                rows_read += held[-1][1].shape[1]
            while held[0][0] + held[0][1].shape[1] <= rows.start:
                held.popleft()
            source = self._workspace.empty((self._labels.heads, rows.stop - rows.start, *held[0][1].shape[2:]))
            for first, slab in held:
                part = slab[:, max(rows.start - first, 0) : rows.stop - first]
                target = source[:, max(first - rows.start, 0) :][:, : part.shape[1]]
                target[...] = part
                if logits and not self._labels.regions:
                    target -= xp.amax(target, 0)
            yield band, source, slice(rows_given - rows.start, None)
            rows_given = rows.stop
        for _ in remaining:  # their source may have checks and progress left to do
            pass

    def select(self, band: int, source: Array, *, logits: bool, find_certain: bool = True) -> ActiveBand:
        """Return what matters of a band from `bands`. Without `find_certain`, a class that is alone has values too."""
        if self._is_whole:
            every_label = np.arange(len(self._labels.names))[:, None]
            group = BlockGroup(every_label, np.zeros(1, np.int64), source.reshape(len(source), 1, -1))
            return ActiveBand(band, np.full(1, NO_LABEL), [group])
        bounds = self._bounds(band, source, logits=logits)
        may_dip = logits and self._sampler.blends and not self._labels.regions
        matters = self._matters(bounds * np.float32(math.exp(_USUAL_DIP)) if may_dip else bounds)
        has_label = matters[self._labels.first_head :]
        active = ActiveBand(band, np.full(matters.shape[1], NO_LABEL))
        if find_certain and not self._labels.regions:
            alone = np.flatnonzero((np.count_nonzero(has_label, axis=0) == 1) & ~matters[0])
            active.certain[alone] = has_label[:, alone].argmax(axis=0)
            has_label[:, alone] = False
        groups = list(self._sample(band, source, has_label))
        if may_dip and groups:
            groups = self._complete(band, source, groups, bounds, has_label)
        active.groups.extend(groups)
        return active

    def _bounds(self, band: int, source: Array, *, logits: bool) -> np.ndarray:
        """Return (heads, blocks) what no head's probability exceeds in the source voxels of a block."""
        xp = self._workspace.xp
        maxima = self._sampler.maxima(source, band)
        if logits:
            return self._workspace.to_host(xp.exp(maxima.clip(_LOWEST_LOGIT, 0)))
        if not self._labels.regions:  # stored probabilities need not sum to 1, but a certain class must be 1
            maxima[:1] = self._sampler.maxima(1 - xp.amax(source[1:], 0)[None], band)
        return self._workspace.to_host(maxima)

    def _matters(self, bounds: np.ndarray) -> np.ndarray:
        """Say which heads of (heads, blocks) cannot be left out. Many classes may matter only together."""
        matters = bounds >= self._negligible
        if not self._labels.regions:
            allowed = _MAX_NEGLECTED * self._negligible
            crowded = np.flatnonzero(bounds.sum(axis=0, where=~matters) > allowed)
            matters[:, crowded] = bounds[:, crowded] >= allowed / len(bounds)
        return matters

    def _sample(self, band: int, source: Array, has_label: np.ndarray) -> Iterator[BlockGroup]:
        for labels, blocks in group_by_count(has_label, self._workspace.slab_values // self._grid.block_voxels):
            heads = labels if self._labels.regions else np.vstack([np.zeros_like(blocks), labels + 1])
            yield BlockGroup(labels, blocks, self._sampler.sample(source, band, heads, blocks))

    def _complete(
        self, band: int, source: Array, groups: list[BlockGroup], bounds: np.ndarray, has_label: np.ndarray
    ) -> list[BlockGroup]:
        """Sample those blocks again that turn out to need more classes.

        Between two source voxels that different classes win, both classes' logits dip below 0, and that raises the
        probability of all others. The classes that were sampled give a limit to the dip, and so to that rise.
        """
        workspace = self._workspace
        xp = self._workspace.xp
        lowest = xp.concatenate([xp.amin(xp.amax(group.values, 0), 1) for group in groups])
        blocks = np.concatenate([group.blocks for group in groups])
        dips = -workspace.to_host(lowest).clip(_LOWEST_LOGIT)
        deep = blocks[dips > _USUAL_DIP]
        needed = np.zeros_like(has_label)
        needed[:, deep] = self._matters(bounds[:, deep] * np.exp(dips[dips > _USUAL_DIP]))[1:]
        is_lacking = (needed & ~has_label).any(axis=0)
        complete = []
        for group in groups:
            kept = np.flatnonzero(~is_lacking[group.blocks])
            if len(kept) == len(group.blocks):
                complete.append(group)
            elif len(kept):
                values = group.values[:, workspace.from_host(kept)]
                complete.append(BlockGroup(group.labels[:, kept], group.blocks[kept], values))
        return [*complete, *self._sample(band, source, needed & is_lacking)]
