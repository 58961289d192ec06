"""Connected components as lists of voxels, so that work follows the lesions' voxels and not their number."""

import math
from dataclasses import dataclass
from functools import cached_property

import cc3d
import numpy as np

from nnunet_unc.io.grid import Grid


@dataclass(frozen=True)
class Components:
    """Components of a (z, y, x) mask, numbered from 1 in the order of their first voxels."""

    shape: tuple[int, ...]
    indices: np.ndarray
    """The mask's voxels, as ascending flat indices."""
    numbers: np.ndarray
    """The component of each."""

    @classmethod
    def find(cls, indices: np.ndarray, shape: tuple[int, ...], connectivity: int) -> "Components":
        if not len(indices):
            return cls(shape, indices, np.zeros(0, np.uint32))
        plane = shape[1] * shape[2]
        within = indices - indices[0] // plane * plane  # only the slices that hold voxels are searched
        mask = np.zeros((within[-1] // plane + 1, *shape[1:]), bool)
        mask.ravel()[within] = True
        found = cc3d.connected_components(mask, connectivity=connectivity).ravel()[within]
        labels, firsts = np.unique(found[_run_starts(found)], return_index=True)
        renumbered = np.zeros(int(labels[-1]) + 1, np.uint32)
        renumbered[labels[np.argsort(firsts)]] = np.arange(1, len(labels) + 1)
        return cls(shape, indices, renumbered[found])

    @classmethod
    def of_mask(cls, mask: np.ndarray, connectivity: int) -> "Components":
        return cls.find(np.flatnonzero(mask), mask.shape, connectivity)

    @classmethod
    def of_numbers(cls, volume: np.ndarray) -> "Components":
        """The inverse of `volume`."""
        indices = np.flatnonzero(volume != 0)
        return cls(volume.shape, indices, volume.ravel()[indices].astype(np.uint32))

    @cached_property
    def sizes(self) -> np.ndarray:
        """Voxels of components 1, 2, ..."""
        return np.bincount(self.numbers, minlength=1)[1:]

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, chosen: np.ndarray) -> "Components":
        """The components where `chosen` is true, numbered anew."""
        if chosen.all():
            return self
        kept = chosen[self.numbers - 1]
        return Components(self.shape, self.indices[kept], chosen.cumsum(dtype=np.uint32)[self.numbers[kept] - 1])

    def volume(self) -> np.ndarray:
        """The numbers as an image."""
        volume = np.zeros(math.prod(self.shape), np.uint16 if len(self) < 2**16 else np.uint32)
        volume[self.indices] = self.numbers
        return volume.reshape(self.shape)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Each component's mean of `values`, which has one entry for each of `indices`."""
        return np.bincount(self.numbers, values, minlength=1)[1:] / self.sizes

    def coordinates(self) -> np.ndarray:
        """(3, voxels)."""
        return np.array(np.unravel_index(self.indices, self.shape))

    def centroids(self, grid: Grid) -> np.ndarray:
        """(components, 3) in RAS millimetres; NaN for images without units."""
        centres = np.array([self.means(axis) for axis in self.coordinates()]).T
        return (centres @ grid.affine[:3, :3].T + grid.affine[:3, 3]) * (1 if grid.physical else np.nan)


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Where a value differs from the one before. Neighbouring voxels mostly agree, so few are left to sort."""
    return np.flatnonzero(np.concatenate([np.ones(min(len(values), 1), bool), values[1:] != values[:-1]]))


@dataclass(frozen=True)
class Overlaps:
    """Every pair of components that share voxels, as positions (number - 1) in `mine` and `theirs`."""

    mine: Components
    theirs: Components
    my: np.ndarray
    their: np.ndarray
    shared: np.ndarray

    @classmethod
    def between(cls, mine: Components, theirs: Components) -> "Overlaps":
        pairs = np.zeros(0, np.int64)
        if len(theirs):
            positions = np.searchsorted(theirs.indices, mine.indices).clip(max=len(theirs.indices) - 1)
            hit = theirs.indices[positions] == mine.indices
            pairs = (mine.numbers[hit].astype(np.int64) - 1) * len(theirs) + theirs.numbers[positions[hit]] - 1
        starts = _run_starts(pairs)
        distinct, which = np.unique(pairs[starts], return_inverse=True)
        shared = np.bincount(which, np.diff(starts, append=len(pairs))).astype(np.int64)
        my, their = np.divmod(distinct, max(len(theirs), 1))
        return cls(mine, theirs, my, their, shared)

    def per_mine(self, values: np.ndarray) -> np.ndarray:
        """A value of each pair, summed for each of my components."""
        return np.bincount(self.my, values, minlength=len(self.mine))

    def per_theirs(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.their, values, minlength=len(self.theirs))

    def best_match(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of my components, the best IoU with one of theirs, and that one's voxels; 0 and 0 if none overlaps.

        Of equally good matches the larger counts, so that the result does not depend on the axis order.
        """
        sizes = self.theirs.sizes[self.their]
        iou = self.shared / (self.mine.sizes[self.my] + sizes - self.shared)
        order = np.lexsort((-sizes, -iou, self.my))
        winners = order[_run_starts(self.my[order])]
        best, voxels = np.zeros((2, len(self.mine)))
        best[self.my[winners]], voxels[self.my[winners]] = iou[winners], sizes[winners]
        return best, voxels
