"""Connected components as lists of voxels, so that work follows the lesions' voxels and not their number."""

import math
from dataclasses import dataclass
from functools import cached_property

import cc3d
import numpy as np

from nnunet_unc.io.grid import Grid


@dataclass(frozen=True)
class Components:
    """The connected components of a binary mask, numbered from 1 in the order of their first voxels.

    Attributes:
        shape: the mask's shape (z, y, x).
        indices: (voxels,) the mask's voxels, as ascending flat indices.
        numbers: (voxels,) the number of the component that each of those voxels belongs to.
    """

    shape: tuple[int, ...]
    indices: np.ndarray
    numbers: np.ndarray

    @classmethod
    def find(cls, indices: np.ndarray, shape: tuple[int, ...], connectivity: int) -> "Components":
        """Label the voxels with these ascending flat `indices`, joining 6, 18 or 26 neighbours."""
        if not len(indices):
            return cls(shape, indices, np.zeros(0, np.uint32))
        plane = shape[1] * shape[2]
        within = indices - indices[0] // plane * plane  # only the slices that hold voxels are searched
        mask = np.zeros((within[-1] // plane + 1, *shape[1:]), bool)
        mask.ravel()[within] = True
        voxel_labels = cc3d.connected_components(mask, connectivity=connectivity).ravel()[within]
        labels, firsts = np.unique(voxel_labels[_run_starts(voxel_labels)], return_index=True)
        renumbered = np.zeros(int(labels[-1]) + 1, np.uint32)
        renumbered[labels[np.argsort(firsts)]] = np.arange(1, len(labels) + 1)
        return cls(shape, indices, renumbered[voxel_labels])

    @classmethod
    def of_mask(cls, mask: np.ndarray, connectivity: int) -> "Components":
        """Label a binary (z, y, x) mask, joining 6, 18 or 26 neighbours."""
        return cls.find(np.flatnonzero(mask), mask.shape, connectivity)

    @classmethod
    def of_numbers(cls, volume: np.ndarray) -> "Components":
        """Read the components from a (z, y, x) image of their numbers. This is the inverse of `volume`."""
        indices = np.flatnonzero(volume != 0)
        return cls(volume.shape, indices, volume.ravel()[indices].astype(np.uint32))

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of voxels in each component, with shape (components,)."""
        return np.bincount(self.numbers, minlength=1)[1:]

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, chosen: np.ndarray) -> "Components":
        """Return the components where the boolean array `chosen` (components,) is true, numbered anew from 1."""
        if chosen.all():
            return self
        kept = chosen[self.numbers - 1]
        return Components(self.shape, self.indices[kept], chosen.cumsum(dtype=np.uint32)[self.numbers[kept] - 1])

    def volume(self) -> np.ndarray:
        """Return a (z, y, x) image that holds each voxel's component number, and 0 in the background."""
        volume = np.zeros(math.prod(self.shape), np.uint16 if len(self) < 2**16 else np.uint32)
        volume[self.indices] = self.numbers
        return volume.reshape(self.shape)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Average `values` (voxels,), given in the order of `indices`, over each component. Returns (components,)."""
        return np.bincount(self.numbers, values, minlength=1)[1:] / self.sizes

    def coordinates(self) -> np.ndarray:
        """Return the array index (z, y, x) of every voxel, with shape (3, voxels)."""
        return np.array(np.unravel_index(self.indices, self.shape))

    def centroids(self, grid: Grid) -> np.ndarray:
        """Return each component's centroid in RAS millimetres, (components, 3). Images without units give NaN."""
        centres = np.array([self.means(axis) for axis in self.coordinates()]).T
        if not grid.physical:
            return np.full_like(centres, np.nan)
        return centres @ grid.affine[:3, :3].T + grid.affine[:3, 3]


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Find where a value differs from the one before. Neighbouring voxels mostly agree, so few are left to sort."""
    return np.flatnonzero(np.concatenate([np.ones(min(len(values), 1), bool), values[1:] != values[:-1]]))


@dataclass(frozen=True)
class Overlaps:
    """Every pair of a predicted and a reference component that share voxels.

    The reference is whatever the prediction is compared with: a rater's mask, or one ensemble member's.

    Attributes:
        predicted, reference: the components of the two masks.
        predicted_index, reference_index: (pairs,) the two components of each pair, as their number minus 1.
        shared: (pairs,) the number of voxels that the two have in common.
    """

    predicted: Components
    reference: Components
    predicted_index: np.ndarray
    reference_index: np.ndarray
    shared: np.ndarray

    @classmethod
    def between(cls, predicted: Components, reference: Components) -> "Overlaps":
        """Count the shared voxels of all pairs in one pass over the predicted voxels."""
        pair_codes = np.zeros(0, np.int64)
        if len(reference):
            positions = np.searchsorted(reference.indices, predicted.indices).clip(max=len(reference.indices) - 1)
            in_both = reference.indices[positions] == predicted.indices
            pair_codes = (predicted.numbers[in_both].astype(np.int64) - 1) * len(reference)
            pair_codes += reference.numbers[positions[in_both]].astype(np.int64) - 1
        starts = _run_starts(pair_codes)
        distinct_codes, pair_of_run = np.unique(pair_codes[starts], return_inverse=True)
        shared = np.bincount(pair_of_run, np.diff(starts, append=len(pair_codes))).astype(np.int64)
        predicted_index, reference_index = np.divmod(distinct_codes, max(len(reference), 1))
        return cls(predicted, reference, predicted_index, reference_index, shared)

    def sum_per_predicted(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (pairs,) over the pairs of each predicted component. Returns (predicted components,)."""
        return np.bincount(self.predicted_index, values, minlength=len(self.predicted))

    def sum_per_reference(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (pairs,) over the pairs of each reference component. Returns (reference components,)."""
        return np.bincount(self.reference_index, values, minlength=len(self.reference))

    @property
    def iou(self) -> np.ndarray:
        """The intersection over union of each pair, with shape (pairs,)."""
        sizes = self.predicted.sizes[self.predicted_index] + self.reference.sizes[self.reference_index]
        return self.shared / (sizes - self.shared)

    def best_match(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the reference component that has the highest IoU with each predicted component.

        Of equally good matches the larger counts, so that the result does not depend on the axis order.

        Returns:
            That IoU and the matched component's size in voxels, each (predicted components,), and 0 without overlap.
        """
        sizes, iou = self.reference.sizes[self.reference_index], self.iou
        order = np.lexsort((-sizes, -iou, self.predicted_index))
        winners = order[_run_starts(self.predicted_index[order])]
        best_iou, best_size = np.zeros((2, len(self.predicted)))
        best_iou[self.predicted_index[winners]] = iou[winners]
        best_size[self.predicted_index[winners]] = sizes[winners]
        return best_iou, best_size
