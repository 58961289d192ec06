"""The moments of members' probabilities, held only in the blocks where a label has mattered to some member."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.uncertainty.blocks.grid import BlockGrid, group_by_count
from nnunet_unc.uncertainty.blocks.maps import BlockMaps
from nnunet_unc.uncertainty.blocks.selection import NO_LABEL, ActiveBand, BlockGroup
from nnunet_unc.uncertainty.moments import (
    SHARE_FLOOR,
    background_probability,
    entropy,
    mutual_information,
    welford_update,
)
from nnunet_unc.uncertainty.workspace import Array, SpillStore, Workspace

_NO_ROW = -1
_HEADROOM = 1.125
"""An array that has to grow gets so many times the rows that it needs, so that not every member copies it."""


class _BlockRows:
    """Named arrays (rows, block_voxels) of one band, with a row for each pair of a label and a block that needs one.

    Attributes:
        rows: (labels, blocks) the row of each pair, or `_NO_ROW`.
        labels, blocks: (rows,) the pair of each row.
        arrays: the arrays by name, between `load` and `store`. They may have spare rows at the end.
    """

    def __init__(
        self, names: Sequence[str], shape: tuple[int, int], block_voxels: int, workspace: Workspace, store: SpillStore
    ) -> None:
        self._names = names
        self._block_voxels = block_voxels
        self._workspace = workspace
        self._store = store
        self._key = object()
        self.rows = np.full(shape, _NO_ROW, np.int32)
        self.labels, self.blocks = np.zeros((2, 0), np.int64)
        self.arrays: dict[str, Array] = {}

    def reserve(self, labels: np.ndarray, blocks: np.ndarray) -> None:
        """Give a row of zeros, from the next `load` on, to each of these distinct pairs that has none."""
        is_new = self.rows[labels, blocks] == _NO_ROW
        if not is_new.any():
            return
        labels = labels[is_new]
        blocks = blocks[is_new]
        self.rows[labels, blocks] = len(self.labels) + np.arange(len(labels))
        self.labels = np.append(self.labels, labels)
        self.blocks = np.append(self.blocks, blocks)

    def load(self) -> None:
        """Take the arrays from the store."""
        needed = len(self.labels)
        for name in self._names:
            if (self._key, name) not in self._store:
                self.arrays[name] = self._workspace.zeros((needed, self._block_voxels))
                continue
            self.arrays[name] = held = self._store.pop((self._key, name))
            if len(held) < needed:
                self.arrays[name] = self._workspace.zeros((min(int(_HEADROOM * needed), self.rows.size), held.shape[1]))
                self.arrays[name][: len(held)] = held

    def store(self) -> None:
        """Put the arrays back in the store."""
        for name in self._names:
            if len(values := self.arrays.pop(name)):
                self._store.put((self._key, name), values)

    @contextmanager
    def changing(self, rows: np.ndarray, names: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Yield some rows of some arrays by name. What is done to them in place is kept."""
        index = self._workspace.index(rows)
        parts = {name: self._workspace.take(self.arrays[name], index) for name in names}
        yield parts
        if not isinstance(index, slice):  # a slice gives views
            for name, part in parts.items():
                self._workspace.put(self.arrays[name], index, part)


class RunningMoments:
    """The moments of members' foreground probabilities, by Welford's update, one band of one member at a time.

    Call `next_member`, and then `add` for each of its bands. After the last member, call `finish` for each band.

    A label has no rows in a block as long as all members give it 0 there, or all give it 1.

    Args:
        labels: the dataset's labels.
        grid: the blocks.
        workspace: where the arithmetic is done.
        store: where the moments are kept.
        groups: the trained fold of each member, with the members of a fold next to each other, or empty if unknown.

    Attributes:
        count: the number of members so far.
    """

    def __init__(
        self, labels: LabelScheme, grid: BlockGrid, workspace: Workspace, store: SpillStore, groups: Sequence[Hashable]
    ) -> None:
        self._labels = labels
        self._grid = grid
        self._workspace = workspace
        self._groups = list(groups)
        self.count = 0
        names = ["mean", "squares"]
        self._splits_variance = 1 < len(set(groups)) < len(groups)
        if self._splits_variance:
            if len(list(itertools.groupby(groups))) != len(set(groups)):
                raise ValueError("The members of each fold must follow each other.")
            names += ["earlier_mean", "between_squares"]
        sizes = [grid.blocks_in(band) for band in range(len(grid.bands))]
        n_labels = len(labels.names)
        n_entropies = n_labels if labels.regions else 1
        self._moments = [_BlockRows(names, (n_labels, size), grid.block_voxels, workspace, store) for size in sizes]
        self._entropies = [
            _BlockRows(["sum"], (n_entropies, size), grid.block_voxels, workspace, store) for size in sizes
        ]
        self._always_certain = [np.full(size, NO_LABEL) for size in sizes]
        self._total_squares, self._between_squares = np.zeros((2, n_labels))
        self._max_pairs = max(1, workspace.slab_values // grid.block_voxels)

    def next_member(self) -> None:
        """Begin a new member."""
        self.count += 1

    def add(self, band: ActiveBand) -> None:
        """Add one band of the current member's probabilities."""
        moments = self._moments[band.number]
        entropies = self._entropies[band.number]
        were_certain = self._reserve(band)
        moments.load()
        entropies.load()
        if len(were_certain):
            for name in moments.arrays.keys() & {"mean", "earlier_mean"}:
                moments.arrays[name][self._workspace.index(were_certain)] = 1
        is_constant = np.ones(len(moments.labels), bool)
        for group in band.groups:
            foreground = group.values[self._labels.first_head :]
            rows = moments.rows[group.pairs]
            self._update(moments, rows, foreground.reshape(len(rows), -1))
            is_constant[rows] = False
            with entropies.changing(entropies.rows[self._entropy_pairs(group)], ["sum"]) as parts:
                parts["sum"] += self._entropy(foreground)
        constant_rows = np.flatnonzero(is_constant)
        for start in range(0, len(constant_rows), self._max_pairs):
            rows = constant_rows[start : start + self._max_pairs]
            probabilities = np.where(band.certain[moments.blocks[rows]] == moments.labels[rows], 1, 0)
            self._update(moments, rows, self._workspace.from_host(probabilities.astype(np.float32)[:, None]))
        moments.store()
        entropies.store()

    def _reserve(self, band: ActiveBand) -> np.ndarray:
        """Reserve the rows that a band needs, and return the new ones to which all earlier members gave 1."""
        moments = self._moments[band.number]
        always = self._always_certain[band.number]
        for group in band.groups:
            moments.reserve(*group.pairs)
            self._entropies[band.number].reserve(*self._entropy_pairs(group))
        if self.count == 1:
            always[:] = band.certain
        now_certain, formerly_certain = (
            np.flatnonzero((band.certain != always) & (labels != NO_LABEL)) for labels in (band.certain, always)
        )
        moments.reserve(band.certain[now_certain], now_certain)
        moments.reserve(always[formerly_certain], formerly_certain)
        rows = moments.rows[always[formerly_certain], formerly_certain]
        always[formerly_certain] = NO_LABEL
        return rows

    def _entropy_pairs(self, group: BlockGroup) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs under which a group's entropy is held. Exclusive classes share that of label 0."""
        return group.pairs if self._labels.regions else (np.zeros_like(group.blocks), group.blocks)

    def _entropy(self, foreground: Array) -> Array:
        """Return the entropy of probabilities (labels, blocks, block_voxels), with a row for each `_entropy_pairs`."""
        values = entropy(self._workspace.xp, foreground, regions=self._labels.regions)
        return values.reshape(-1, self._grid.block_voxels)

    def _update(self, moments: _BlockRows, rows: np.ndarray, probabilities: Array) -> None:
        ends_group = self._splits_variance and self._groups[self.count - 1] not in self._groups[self.count :][:1]
        with moments.changing(rows, list(moments.arrays) if ends_group else ["mean", "squares"]) as parts:
            welford_update(parts["mean"], parts["squares"], probabilities, self.count)
            if ends_group:
                # A group of b members that moves the mean of the a before it by d adds a (a + b) d^2 / b (Chan et al.).
                before = self._groups.index(self._groups[self.count - 1])
                shift = parts["mean"] - parts["earlier_mean"]
                parts["between_squares"] += shift * shift * (before * self.count / (self.count - before))
                parts["earlier_mean"][...] = parts["mean"]

    def finish(self, band: int, maps: dict[str, BlockMaps]) -> ActiveBand:
        """Add a band to the `maps` "entropy", "variance" and "mutual_information", and give up its moments.

        With one member, only the entropy is added.

        Returns:
            The mean probabilities. The background has what the classes leave.
        """
        workspace = self._workspace
        xp = self._workspace.xp
        moments = self._moments[band]
        entropies = self._entropies[band]
        groups = []
        # Two members that are certain of different classes have no entropy, but their mean has.
        if not self._labels.regions:
            blocks = np.unique(moments.blocks)
            entropies.reserve(np.zeros_like(blocks), blocks)
        moments.load()
        entropies.load()
        for labels, blocks in group_by_count(moments.rows != _NO_ROW, self._max_pairs):
            rows = workspace.index(moments.rows[labels, blocks].ravel())
            mean = workspace.take(moments.arrays["mean"], rows).reshape(*labels.shape, -1)
            heads = mean if self._labels.regions else xp.concatenate([background_probability(mean)[None], mean])
            group = BlockGroup(labels, blocks, heads)
            groups.append(group)
            pairs = self._entropy_pairs(group)
            entropy_of_mean = self._entropy(mean)
            maps["entropy"].add(band, *pairs, entropy_of_mean)
            if self.count > 1:
                sums = workspace.take(entropies.arrays["sum"], workspace.index(entropies.rows[pairs]))
                maps["mutual_information"].add(band, *pairs, mutual_information(entropy_of_mean, sums, self.count))
                maps["variance"].add(band, *group.pairs, workspace.take(moments.arrays["squares"], rows) / self.count)
        if len(set(self._groups)) > 1 and groups:
            self._sum_where_likely(band)
        moments.arrays.clear()
        entropies.arrays.clear()
        return ActiveBand(band, self._always_certain[band], groups)

    def _sum_where_likely(self, band: int) -> None:
        """Sum a band's squares, for each label, over the voxels whose mean probability exceeds `SHARE_FLOOR`."""
        workspace = self._workspace
        moments = self._moments[band]
        # Where each group has one member, all of the variance lies between groups.
        between = "between_squares" if self._splits_variance else "squares"
        for start in range(0, len(moments.labels), self._max_pairs):
            rows = slice(start, min(start + self._max_pairs, len(moments.labels)))
            likely = moments.arrays["mean"][rows] > SHARE_FLOOR
            likely &= workspace.from_host(self._grid.within_image(band, moments.blocks[rows]))
            for name, totals in (("squares", self._total_squares), (between, self._between_squares)):
                sums = workspace.xp.where(likely, moments.arrays[name][rows], 0).sum(1)
                totals += np.bincount(moments.labels[rows], workspace.to_host(sums), minlength=len(totals))

    def between_fold_share(self) -> np.ndarray:
        """Return each label's share of the variance that lies between groups; NaN without two groups or a variance."""
        return np.minimum(self._between_squares / np.where(self._total_squares > 0, self._total_squares, np.nan), 1)
