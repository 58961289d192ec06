"""The lesions' voxels, their neighbours and their grey levels, which all families share."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.radiomics.groups import Features, Groups, Histogram
from nnunet_unc.lesions.components import Components

DIRECTIONS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])
"""One of each opposite pair among the 26 neighbours."""
_DIRECTION_NUMBERS = {tuple(step): number for number, step in enumerate(DIRECTIONS)}
MAX_GREY_LEVELS = 1000
BATCH_VOXELS = 2**15
"""How many voxels are worked on in all directions at once, which is fastest but takes 1,500 bytes for each."""


@dataclass(frozen=True)
class Pairs:
    """Every two neighbours within a lesion, once, along some of the directions.

    Attributes:
        lesions: the lesion of each voxel.
        steps: (directions, 3) those of `DIRECTIONS` that the pairs lie along.
        direction: (pairs,) the place of each pair's direction in `steps`.
        first, second: (pairs,) its two voxels.
    """

    lesions: Groups
    steps: np.ndarray
    direction: np.ndarray
    first: np.ndarray
    second: np.ndarray

    def by_direction(self, direction: np.ndarray, voxel: np.ndarray) -> Groups:
        """Group items by the lesion of their `voxel` and by their `direction`, which are both (items,)."""
        return Groups(self.lesions.of[voxel] * len(self.steps) + direction, self.lesions.count * len(self.steps))

    def with_equal(self, levels: np.ndarray) -> "Pairs":
        """Return the pairs whose two voxels have the same one of `levels` (voxels,)."""
        equal = levels[self.first] == levels[self.second]
        return replace(self, direction=self.direction[equal], first=self.first[equal], second=self.second[equal])


class Voxels:
    """The voxels of some lesions of an image. A voxel is known by its position in these arrays.

    Attributes:
        lesions: the lesion of each voxel.
        coordinates: (3, voxels) their array indices (z, y, x).
        following: (directions, voxels) the next voxel in each direction if that is in the same lesion, else -1.
    """

    def __init__(self, lesions: Components) -> None:
        self.lesions = Groups(lesions.numbers.astype(np.intp) - 1, len(lesions))
        self.coordinates = lesions.coordinates().astype(np.int32)
        # These are flat indices into the image with a border of one voxel, so that no step wraps around.
        strides = np.array([(lesions.shape[1] + 2) * (lesions.shape[2] + 2), lesions.shape[2] + 2, 1])
        padded = strides @ (self.coordinates + 1)
        self.following = np.empty((len(DIRECTIONS), len(padded)), np.int32)
        for following, step in zip(self.following, DIRECTIONS @ strides, strict=True):
            position = np.searchsorted(padded, padded + step).clip(max=len(padded) - 1)
            is_next = (padded[position] == padded + step) & (self.lesions.of[position] == self.lesions.of)
            following[:] = np.where(is_next, position, -1)

    def has_neighbour(self, step: np.ndarray) -> np.ndarray:
        """Say for each voxel whether the one at `step` (3,), whose entries are -1, 0 or 1, is in the same lesion."""
        if not step.any():
            return np.ones(len(self.lesions.of), bool)
        if tuple(step) in _DIRECTION_NUMBERS:
            return self.following[_DIRECTION_NUMBERS[tuple(step)]] >= 0
        opposite = self.following[_DIRECTION_NUMBERS[tuple(-step)]]
        is_followed = np.zeros(len(opposite), bool)
        is_followed[opposite[opposite >= 0]] = True
        return is_followed

    def pairs(self) -> Iterator[Pairs]:
        """Yield the pairs of all directions: together, or for many voxels one direction at a time."""
        at_once = len(DIRECTIONS) if len(self.lesions.of) <= BATCH_VOXELS else 1
        for start in range(0, len(DIRECTIONS), at_once):
            following = self.following[start : start + at_once]
            has_next = following >= 0
            direction, first = np.nonzero(has_next)
            yield Pairs(self.lesions, DIRECTIONS[start : start + at_once], direction, first, following[has_next])

    def mean_over_directions(self, compute: Callable[[Pairs], tuple[Features, np.ndarray]]) -> Features:
        """Average features over each lesion's directions.

        Args:
            compute: gives the features of the `by_direction` groups of some pairs, and which of the groups count.
        """
        lesions = []
        parts = []
        for pairs in self.pairs():
            features, counted = compute(pairs)
            lesions.append(np.flatnonzero(counted) // len(pairs.steps))
            parts.append({name: values[counted] for name, values in features.items()})
        directions = Groups(np.concatenate(lesions), self.lesions.count)
        return {name: directions.mean(np.concatenate([part[name] for part in parts])) for name in parts[0]}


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
