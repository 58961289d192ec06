"""The lesions' voxels, their neighbours and their grey levels, which all families share."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.groups import Groups, Histogram
from nnunet_unc.lesions.components import Components

DIRECTIONS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])
"""One of each opposite pair among the 26 neighbours."""
MAX_GREY_LEVELS = 1000


class Voxels:
    """The voxels of all lesions of an image. A voxel is known by its position in these arrays.

    Attributes:
        lesions: the lesion of each voxel.
        coordinates: (3, voxels) their array indices (z, y, x).
        padded: (voxels,) their flat indices in the image with a border of one voxel, so that no step wraps around.
        strides: (3,) the step in `padded` along each axis.
        following: (directions, voxels) the next voxel in each direction if that is in the same lesion, else -1.
    """

    def __init__(self, lesions: Components) -> None:
        self.lesions = Groups(lesions.numbers.astype(np.intp) - 1, len(lesions))
        self.coordinates = lesions.coordinates()
        self.strides = np.array([(lesions.shape[1] + 2) * (lesions.shape[2] + 2), lesions.shape[2] + 2, 1])
        self.padded = self.strides @ (self.coordinates + 1)
        self.following = np.empty((len(DIRECTIONS), len(self.padded)), np.int32)
        for following, step in zip(self.following, DIRECTIONS @ self.strides, strict=True):
            position = np.searchsorted(self.padded, self.padded + step).clip(max=len(self.padded) - 1)
            is_next = (self.padded[position] == self.padded + step) & (self.lesions.of[position] == self.lesions.of)
            following[:] = np.where(is_next, position, -1)

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every two neighbours within a lesion, once: their direction, first voxel and second voxel."""
        direction, first = np.nonzero(self.following >= 0)
        return direction, first, self.following[direction, first]

    def by_direction(self, direction: np.ndarray, voxel: np.ndarray) -> Groups:
        """Group items by the lesion of their `voxel` and by their `direction`, which are both (items,)."""
        return Groups(self.lesions.of[voxel] * len(DIRECTIONS) + direction, self.lesions.count * len(DIRECTIONS))

    def over_directions(self, features: dict[str, np.ndarray], counted: np.ndarray) -> dict[str, np.ndarray]:
        """Average the features of `by_direction` groups over each lesion's directions, where `counted` is true."""
        directions = Groups(np.flatnonzero(counted) // len(DIRECTIONS), self.lesions.count)
        return {name: directions.mean(values[counted]) for name, values in features.items()}


@dataclass(frozen=True)
class GreyLevels:
    """The lesions' intensities in bins, whose edges are multiples of the bin width.

    Attributes:
        voxels: the lesions' voxels.
        levels: (voxels,) the bin of each. A lesion's lowest bin is level 1.
    """

    voxels: Voxels
    levels: np.ndarray

    @classmethod
    def of(cls, voxels: Voxels, values: np.ndarray, bin_width: float) -> "GreyLevels":
        """Bin the intensities `values` (voxels,) exactly as PyRadiomics does."""
        lowest = voxels.lesions.min(values)[voxels.lesions.of]
        start = lowest - lowest % bin_width
        step = (start + bin_width) - start  # rounded as PyRadiomics' edges are, for values that lie right on one
        nearest_edge = np.rint((values - start) / bin_width)
        levels = np.where(values >= start + nearest_edge * step, nearest_edge + 1, nearest_edge)
        if (most := levels.max(initial=0)) > MAX_GREY_LEVELS:
            raise UserError(
                f"A bin width of {bin_width:g} gives a lesion {most:.0f} grey levels; the limit is {MAX_GREY_LEVELS}. "
                "Choose a wider --bin-width."
            )
        return cls(voxels, levels.astype(np.intp))

    @cached_property
    def histogram(self) -> Histogram:
        """Each lesion's histogram of levels."""
        return self.voxels.lesions.histogram(self.levels)

    @cached_property
    def equal_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of `Voxels.pairs` whose two voxels have the same level."""
        direction, first, second = self.voxels.pairs
        equal = self.levels[first] == self.levels[second]
        return direction[equal], first[equal], second[equal]
