"""Error retention: if the most uncertain items are handed to a reader, what share of the errors is left?"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nnunet_unc.metrics.additive import Additive, ratio

_VOXEL_LEVELS = 512


@dataclass(frozen=True)
class Retention(Additive):
    """Items, such as lesions, and their errors at each level of uncertainty, from the most certain up.

    Tied items form one level, within which the curve is straight: the mean over all their orders.

    Attributes:
        items: (levels,) the number of items, or (samples, levels) for several curves at once.
        errors: the sum of their errors, with the same shape.
    """

    items: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, uncertainty: np.ndarray, errors: np.ndarray) -> "Retention":
        """Rank items by their `uncertainty` (items,). Each has one of the `errors` (items,), from 0 to 1."""
        return next(cls.of_samples(uncertainty, errors, [np.ones(len(errors), bool)]))

    @classmethod
    def of_samples(
        cls, uncertainty: np.ndarray, errors: np.ndarray, samples: Iterable[np.ndarray]
    ) -> Iterator["Retention"]:
        """Do `of` for each of the `samples`, which are booleans (items,) that choose items. They are sorted once."""
        levels = np.unique(uncertainty.round(9), return_inverse=True)[1]  # rounding noise must not break a tie
        for kept in samples:
            yield cls(np.bincount(levels[kept]), np.bincount(levels[kept], errors[kept]))

    @classmethod
    def of_voxels(cls, uncertainty: np.ndarray, wrong: np.ndarray, top: float) -> "Retention":
        """Count voxels on fixed levels, so that cases add up. The levels are even in the square root.

        Args:
            uncertainty: (voxels,) from 0 to `top`. Most lie near 0.
            wrong: (voxels,) whether the mask differs from the reference.
        """
        levels = (np.sqrt(uncertainty.clip(0) / top) * _VOXEL_LEVELS).astype(int).clip(max=_VOXEL_LEVELS - 1)
        return cls(np.bincount(levels, minlength=_VOXEL_LEVELS), np.bincount(levels[wrong], minlength=_VOXEL_LEVELS))

    @property
    def defined(self) -> bool:
        """Whether there is any error to find."""
        return bool(self.errors.sum() > 0)

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the points (levels + 1,) of one curve: the share of items that is kept, and of errors that is left."""
        kept = np.append(0, self.items.cumsum()) / self.items.sum()
        left = np.append(0, self.errors.cumsum()) / self.errors.sum()
        return kept, left

    @property
    def area(self) -> np.ndarray:
        """The area under each curve. Lower is better, 0.5 is chance, and without errors it is NaN."""
        heights = self.errors.cumsum(axis=-1) - self.errors / 2
        return ratio((self.items * heights).sum(axis=-1), self.items.sum(axis=-1) * self.errors.sum(axis=-1))

    @property
    def auroc(self) -> np.ndarray:
        """For errors of 0 or 1, the chance that a wrong item is more uncertain than a right one. Ties count half."""
        right = self.items - self.errors
        right_below = right.cumsum(axis=-1) - right / 2
        return ratio((self.errors * right_below).sum(axis=-1), right.sum(axis=-1) * self.errors.sum(axis=-1))

    def ideal(self) -> "Retention":
        """For errors of 0 or 1, return the curve on which all the right items come before the wrong ones."""
        wrong = self.errors.sum(axis=-1)
        right = self.items.sum(axis=-1) - wrong
        return Retention(np.stack([right, wrong], axis=-1), np.stack([np.zeros_like(wrong), wrong], axis=-1))
