"""Connected components as runs of voxels, so that work follows neither the image's size nor the lesions' number."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.labelling import number_runs
from nnunet_unc.lesions.runs import Runs, find_changes

Voxels = np.ndarray | Runs
"""A set of voxels: their ascending flat indices, or their runs."""


def as_runs(voxels: Voxels) -> Runs:
    """Return a set of voxels as runs."""
    return voxels if isinstance(voxels, Runs) else Runs.of_indices(voxels)


class Components:
    """The connected components of a binary mask, numbered from 1 in the order of their first voxels.

    Args:
        shape: the mask's shape (z, y, x).
        voxels: the mask's voxels.
        numbers: the number of the component that each of those indices or runs belongs to.

    Attributes:
        runs: the mask's voxels. Each run lies within one line along x, and within one component.
        run_numbers: (runs,) the number of each run's component.
    """

    def __init__(self, shape: tuple[int, ...], voxels: Voxels, numbers: np.ndarray) -> None:
        if not isinstance(voxels, Runs):
            firsts = np.union1d(find_changes(voxels - np.arange(len(voxels))), find_changes(numbers))
            starts = voxels[firsts]
            voxels = Runs.between(starts, starts + np.diff(firsts, append=len(voxels)))
            numbers = numbers[firsts]
        self.shape = shape
        self.runs, origins = voxels.split_lines(shape[-1])
        self.run_numbers = numbers[origins]

    @classmethod
    def find(cls, voxels: Voxels, shape: tuple[int, ...], connectivity: int) -> "Components":
        """Label some voxels of an image of this shape, joining 6, 18 or 26 neighbours."""
        runs, _ = as_runs(voxels).joined().split_lines(shape[-1])
        return cls(shape, runs, number_runs(runs, shape, connectivity) if len(runs) else np.zeros(0, np.uint32))

    @classmethod
    def of_mask(cls, mask: np.ndarray, connectivity: int) -> "Components":
        """Label a binary (z, y, x) mask, joining 6, 18 or 26 neighbours."""
        return cls.find(Runs.of_mask(mask), mask.shape, connectivity)

    @classmethod
    def of_numbers(cls, volume: np.ndarray) -> "Components":
        """Read the components from a (z, y, x) image of their numbers. This is the inverse of `volume`."""
        runs, numbers = Runs.of_values(volume)
        return cls(volume.shape, runs, numbers.astype(np.uint32))

    @cached_property
    def indices(self) -> np.ndarray:
        """The mask's voxels as ascending flat indices, with shape (voxels,)."""
        return self.runs.indices()

    @cached_property
    def numbers(self) -> np.ndarray:
        """The number of the component that each voxel of `indices` belongs to."""
        return self.run_numbers.repeat(self.runs.lengths)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of voxels in each component, with shape (components,)."""
        return self.sum_runs(self.runs.lengths).astype(np.int64)

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, chosen: np.ndarray) -> "Components":
        """Return the components where the boolean array `chosen` (components,) is true, numbered anew from 1."""
        if chosen.all():
            return self
        kept = chosen[self.run_numbers - 1]
        return Components(
            self.shape, self.runs.select(kept), chosen.cumsum(dtype=np.uint32)[self.run_numbers[kept] - 1]
        )

    @property
    def dtype(self) -> type[np.uint16] | type[np.uint32]:
        """The data type of an image of the components' numbers."""
        return np.uint16 if len(self) < 2**16 else np.uint32

    def volume(self) -> np.ndarray:
        """Return a (z, y, x) image that holds each voxel's component number, and 0 in the background."""
        return self.runs.paint(self.run_numbers.astype(self.dtype), math.prod(self.shape)).reshape(self.shape)

    def sum_runs(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (runs,) over the runs of each component. Returns (components,)."""
        return np.bincount(self.run_numbers, values, minlength=1)[1:]

    def means(self, values: np.ndarray) -> np.ndarray:
        """Average `values` (voxels,), given in the order of `indices`, over each component. Returns (components,)."""
        return np.bincount(self.numbers, values, minlength=1)[1:] / self.sizes

    def coordinates(self) -> np.ndarray:
        """Return the array index (z, y, x) of every voxel, with shape (3, voxels)."""
        return np.array(np.unravel_index(self.indices, self.shape))

    def centroids(self, grid: Grid) -> np.ndarray:
        """Return each component's centroid in RAS millimetres, (components, 3). Images without units give NaN."""
        if not grid.physical:
            return np.full((len(self), 3), np.nan)
        (z, y, x) = np.unravel_index(self.runs.starts, self.shape)
        lengths = self.runs.lengths
        centres = np.array([self.sum_runs(axis * lengths) / self.sizes for axis in (z, y, x + (lengths - 1) / 2)]).T
        return centres @ grid.affine[:3, :3].T + grid.affine[:3, 3]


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
        """Count the shared voxels of all pairs in one pass over the predicted runs."""
        first, second = reference.runs.overlapping(predicted.runs.starts, predicted.runs.stops)
        starts = np.maximum(predicted.runs.starts[first], reference.runs.starts[second])
        stops = np.minimum(predicted.runs.stops[first], reference.runs.stops[second])
        pair_codes = (predicted.run_numbers[first].astype(np.int64) - 1) * len(reference)
        pair_codes += reference.run_numbers[second].astype(np.int64) - 1
        changes = find_changes(pair_codes)  # neighbouring runs mostly agree, so few are left to sort
        distinct_codes, pair_of_change = np.unique(pair_codes[changes], return_inverse=True)
        shared = np.bincount(pair_of_change, np.add.reduceat(stops - starts, changes)).astype(np.int64)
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
        sizes = self.reference.sizes[self.reference_index]
        iou = self.iou
        order = np.lexsort((-sizes, -iou, self.predicted_index))
        winners = order[find_changes(self.predicted_index[order])]
        best_iou, best_size = np.zeros((2, len(self.predicted)))
        best_iou[self.predicted_index[winners]] = iou[winners]
        best_size[self.predicted_index[winners]] = sizes[winners]
        return best_iou, best_size
