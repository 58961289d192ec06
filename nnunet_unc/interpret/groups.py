"""Sums within groups, which stand in for a loop over lesions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

Features = dict[str, np.ndarray]


def ratio(above: np.ndarray, below: np.ndarray, otherwise: float = np.nan) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(below), otherwise, float), where=below != 0)


@dataclass(frozen=True)
class Groups:
    """`of` is each item's group, from 0 to `count` - 1. An empty group's mean is NaN."""

    of: np.ndarray
    count: int

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.of, minlength=self.count)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each group starts, once the items are sorted by group."""
        return self.sizes.cumsum() - self.sizes

    def items_of(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every item of each chosen group, as its group's place in `chosen` and its own. Items must be sorted."""
        sizes = self.sizes[chosen]
        place = np.repeat(np.arange(len(chosen)), sizes)
        return place, np.arange(len(place)) + (self.starts[chosen] - sizes.cumsum() + sizes)[place]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.of, values, minlength=self.count)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return ratio(self.sum(values), self.sizes)

    def max(self, values: np.ndarray) -> np.ndarray:
        largest = np.full(self.count, -np.inf)
        np.maximum.at(largest, self.of, values.astype(float, copy=False))
        return largest

    def min(self, values: np.ndarray) -> np.ndarray:
        return -self.max(-values)

    def centred(self, values: np.ndarray) -> np.ndarray:
        return values - self.mean(values)[self.of]

    def variance(self, values: np.ndarray) -> np.ndarray:
        return self.mean(self.centred(values) ** 2)

    def histogram(self, values: np.ndarray) -> "Histogram":
        """Of integers from 0 up."""
        width = int(values.max(initial=0)) + 1
        keys = self.of.astype(np.int64) * width + values
        if self.count * width <= 8 * len(keys):
            counts = np.bincount(keys)
            counts = counts[distinct := np.flatnonzero(counts)]
        else:
            distinct, counts = np.unique(keys, return_counts=True)
        bins = Groups(distinct // width, self.count)
        return Histogram(bins, distinct % width, counts / self.sizes[bins.of])


@dataclass(frozen=True)
class Histogram:
    """Each group's filled bins, in ascending order: their value, and their share of the group."""

    bins: Groups
    values: np.ndarray
    shares: np.ndarray

    def expect(self, values: np.ndarray) -> np.ndarray:
        return self.bins.sum(self.shares * values)

    @property
    def entropy(self) -> np.ndarray:
        """In bits."""
        return 0 - self.expect(np.log2(self.shares))

    @property
    def uniformity(self) -> np.ndarray:
        return self.expect(self.shares)
