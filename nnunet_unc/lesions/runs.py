"""Binary masks as runs of consecutive voxels, so that work follows an organ's surface and not its volume."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

_PIECE = 2**20
"""An image is searched in pieces of so many voxels, so that noise needs no large temporary arrays."""


@dataclass(frozen=True)
class Runs:
    """A set of voxels, as ascending ranges of flat indices. Two ranges may touch, but none is empty.

    Attributes:
        edges: (2 * runs,) int64, the start of each range followed by its stop.

    >>> Runs.of_indices(np.array([2, 3, 4, 7])).edges.tolist()
    [2, 5, 7, 8]
    """

    edges: np.ndarray

    @classmethod
    def empty(cls) -> "Runs":
        """Return the set without voxels."""
        return cls(np.zeros(0, np.int64))

    @classmethod
    def between(cls, starts: np.ndarray, stops: np.ndarray) -> "Runs":
        """Return the runs with these starts and stops, each (runs,)."""
        edges = np.empty(2 * len(starts), np.int64)
        edges[::2], edges[1::2] = starts, stops
        return cls(edges)

    @classmethod
    def of_indices(cls, indices: np.ndarray) -> "Runs":
        """Return the voxels with these ascending flat indices."""
        if not len(indices):
            return cls.empty()
        lasts = np.append(np.flatnonzero(np.diff(indices) != 1), len(indices) - 1)
        return cls.between(indices[np.append(0, lasts[:-1] + 1)], indices[lasts] + 1)

    @classmethod
    def of_mask(cls, mask: np.ndarray) -> "Runs":
        """Return the voxels where an array of any shape is not 0."""
        return cls(np.flatnonzero(np.diff(mask.astype(bool, copy=False).ravel(), prepend=False, append=False)))

    @classmethod
    def of_values(cls, image: np.ndarray) -> tuple["Runs", np.ndarray]:
        """Return runs within each of which an array has one value other than 0, and each run's value (runs,)."""
        flat = image.ravel()
        edges = []
        values = []
        for first in range(0, max(len(flat), 1), _PIECE):
            piece = flat[first : first + _PIECE]
            starts = find_changes(piece)
            stops = np.append(starts[1:], len(piece))[: len(starts)]
            is_run = piece[starts] != 0
            edges.append(cls.between(starts[is_run], stops[is_run]).edges + first)
            values.append(piece[starts[is_run]])
        return cls(np.concatenate(edges)), np.concatenate(values)

    @classmethod
    def union(cls, sets: Iterable["Runs"]) -> "Runs":
        """Return the voxels that are in any of the sets, which may come one at a time."""
        return functools.reduce(operator.or_, sets, cls.empty())

    @property
    def starts(self) -> np.ndarray:
        """The flat index of each run's first voxel."""
        return self.edges[::2]

    @property
    def stops(self) -> np.ndarray:
        """The flat index that follows each run's last voxel."""
        return self.edges[1::2]

    @property
    def lengths(self) -> np.ndarray:
        """The number of voxels in each run."""
        return self.stops - self.starts

    @property
    def voxels(self) -> int:
        """The number of voxels in all runs."""
        return int(self.lengths.sum())

    def __len__(self) -> int:
        return len(self.edges) // 2

    def indices(self) -> np.ndarray:
        """Return the ascending flat indices of the voxels."""
        return concatenated_ranges(self.starts, self.lengths)

    def paint(self, values: np.ndarray, size: int) -> np.ndarray:
        """Return a flat array of `size` voxels that has each run's value of `values` (runs,), and 0 elsewhere."""
        with_gaps = np.zeros(len(self.edges) + 1, values.dtype)
        with_gaps[1::2] = values
        return with_gaps.repeat(np.diff(np.concatenate([[0], self.edges, [size]])))

    def select(self, chosen: np.ndarray) -> "Runs":
        """Return the runs that an array of booleans (runs,) or of ascending positions selects."""
        return Runs(self.edges.reshape(-1, 2)[chosen].ravel())

    def joined(self) -> "Runs":
        """Return the same voxels, with runs that touch made one."""
        is_kept = np.ones(len(self.edges), bool)
        is_kept[1:-1] = (self.stops[:-1] < self.starts[1:]).repeat(2)
        return Runs(self.edges[is_kept])

    def split_lines(self, width: int) -> tuple["Runs", np.ndarray]:
        """Cut the runs where a line of `width` voxels ends. Returns the pieces, and the position of each one's run."""
        first_lines = self.starts // width
        last_lines = (self.stops - 1) // width
        if (first_lines == last_lines).all():
            return self, np.arange(len(self))
        counts = last_lines - first_lines + 1
        origins = np.arange(len(self)).repeat(counts)
        line_starts = concatenated_ranges(first_lines, counts) * width
        starts = np.maximum(self.starts[origins], line_starts)
        return Runs.between(starts, np.minimum(self.stops[origins], line_starts + width)), origins

    def overlapping(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find every pair of one of the given ranges and one of these runs that share voxels.

        Returns:
            For each pair, the position of the range and the position of the run.
        """
        firsts = np.searchsorted(self.stops, starts, side="right")
        counts = np.searchsorted(self.starts, stops) - firsts
        return np.arange(len(starts)).repeat(counts), concatenated_ranges(firsts, counts)

    def ranks_in(self, superset: "Runs") -> "Runs":
        """Return these runs with each voxel numbered by its place among the voxels of a `joined` superset."""
        holders = np.searchsorted(superset.stops, self.starts, side="right")
        missing_before = superset.stops - superset.lengths.cumsum()
        return Runs(self.edges - missing_before[holders].repeat(2))

    def __or__(self, other: "Runs") -> "Runs":
        return self._combine(other, np.logical_or)

    def __sub__(self, other: "Runs") -> "Runs":
        return self._combine(other, lambda in_this, in_other: in_this & ~in_other)

    def _combine(self, other: "Runs", rule: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> "Runs":
        edges = np.sort(np.concatenate([self.edges, other.edges]), kind="stable")
        # A voxel belongs to a set if an odd number of the set's edges lie at or before it.
        inside = rule(*(np.searchsorted(runs.edges, edges, side="right") % 2 == 1 for runs in (self, other)))
        return Runs(edges[np.diff(inside, prepend=False)])


def find_changes(values: np.ndarray) -> np.ndarray:
    """Return the positions at which a flat array differs from its previous value, the first position included."""
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return np.flatnonzero(differs)


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the whole numbers of several ranges, one range after the other.

    >>> concatenated_ranges(np.array([5, 0, 9]), np.array([2, 0, 3])).tolist()
    [5, 6, 9, 10, 11]
    """
    numbers = (starts - (lengths.cumsum() - lengths)).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers


def union_of(masks: Iterable[np.ndarray], voxels: int) -> np.ndarray:
    """Return the ascending flat indices that are in any of the masks, of an image with so many voxels.

    The masks come one at a time and in any order of their indices. Only the stretch that they span is searched.
    """
    in_any = np.zeros(voxels, bool)
    start = voxels
    stop = 0
    for mask in masks:
        in_any[mask] = True
        start = mask.min(initial=start)
        stop = mask.max(initial=stop - 1) + 1
    return start + np.flatnonzero(in_any[start:stop])
