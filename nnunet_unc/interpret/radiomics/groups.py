"""Sums within groups, which stand in for a loop over lesions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnunet_unc.lesions.runs import concatenated_ranges
from nnunet_unc.metrics.additive import ratio

Features = dict[str, np.ndarray]
"""Features by name. Each has one value for every group."""


@dataclass(frozen=True)
class Groups:
    """Items, such as voxels, that each belong to one group, such as a lesion.

    Unless a method says otherwise, it takes `values` of shape (items,) and returns shape (groups,).

    Attributes:
        of: (items,) the group of each item, from 0 to `count` - 1.
        count: the number of groups. Some may be empty.
    """

    of: np.ndarray
    count: int

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of items in each group."""
        return np.bincount(self.of, minlength=self.count)

    @cached_property
    def starts(self) -> np.ndarray:
        """The position of each group's first item, once the items are sorted by group."""
        return self.sizes.cumsum() - self.sizes

    def items_of(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List every item of each group in `chosen`, which may repeat groups. The items must be sorted by group.

        Returns:
            For each listed item, the position of its group in `chosen`, and its own position among all items.
        """
        sizes = self.sizes[chosen]
        place = np.repeat(np.arange(len(chosen)), sizes)
        return place, concatenated_ranges(self.starts[chosen], sizes)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Return each group's sum."""
        return np.bincount(self.of, values, minlength=self.count)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return each group's mean, which is NaN for an empty group."""
        return ratio(self.sum(values), self.sizes)

    def max(self, values: np.ndarray) -> np.ndarray:
        """Return each group's largest value, which is minus infinity for an empty group."""
        largest = np.full(self.count, -np.inf)
        np.maximum.at(largest, self.of, values.astype(float, copy=False))
        return largest

    def min(self, values: np.ndarray) -> np.ndarray:
        """Return each group's smallest value, which is infinity for an empty group."""
        return -self.max(-values)

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Subtract its group's mean from each value. Returns (items,)."""
        return values - self.mean(values)[self.of]

    def variance(self, values: np.ndarray) -> np.ndarray:
        """Return each group's variance, divided by the number of its items."""
        return self.mean(self.centred(values) ** 2)

    def histogram(self, values: np.ndarray, repeats: np.ndarray | None = None) -> "Histogram":
        """Count `values`, which are integers from 0 up, within each group. An item counts `repeats` times, or once."""
        width = int(values.max(initial=0)) + 1
        keys = self.of.astype(np.int64, copy=False) * width + values
        if self.count * width <= 8 * len(keys):  # few enough bins to count them all, which is faster than sorting
            counts = np.bincount(keys, repeats)
            filled = np.flatnonzero(counts)
            counts = counts[filled]
        elif repeats is None:
            filled, counts = np.unique(keys, return_counts=True)
        else:
            filled, bin_of_item = np.unique(keys, return_inverse=True)
            counts = np.bincount(bin_of_item, repeats)
        return Histogram(Groups(filled // width, self.count), filled % width, counts)


@dataclass(frozen=True)
class Histogram:
    """A histogram for each group. Only the filled bins are held, sorted by group and then by value.

    Attributes:
        bins: the group of each bin.
        values: (bins,) the value that each bin counts.
        counts: (bins,) the number of items that it holds.
    """

    bins: Groups
    values: np.ndarray
    counts: np.ndarray

    @cached_property
    def shares(self) -> np.ndarray:
        """The share of its group's items that each bin holds, of shape (bins,)."""
        return self.counts / self.bins.sum(self.counts)[self.bins.of]

    def expect(self, values: np.ndarray) -> np.ndarray:
        """Return each group's expectation of `values` (bins,)."""
        return self.bins.sum(self.shares * values)

    @property
    def entropy(self) -> np.ndarray:
        """Each group's entropy in bits."""
        return 0 - self.expect(np.log2(self.shares))  # a plain minus sign would give -0.0 for one bin

    @property
    def uniformity(self) -> np.ndarray:
        """Each group's sum of squared shares."""
        return self.expect(self.shares)
