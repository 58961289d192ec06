"""Error retention: if the most uncertain items are handed to a reader, what share of the errors is left?"""

import math
from dataclasses import dataclass

import numpy as np

from nnunet_unc.metrics.additive import Additive

_VOXEL_LEVELS = 512


@dataclass(frozen=True)
class Retention(Additive):
    """Items and their errors at each level of uncertainty, from the most certain up.

    Tied items form one level, within which the curve is straight: the mean over all their orders.
    """

    items: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, uncertainty: np.ndarray, errors: np.ndarray) -> "Retention":
        levels = np.unique(uncertainty.round(9), return_inverse=True)[1]  # rounding noise must not break a tie
        return cls(np.bincount(levels), np.bincount(levels, errors))

    @classmethod
    def of_voxels(cls, uncertainty: np.ndarray, wrong: np.ndarray, top: float) -> "Retention":
        """On fixed levels, so that cases add up. They are even in the square root, as most voxels lie near 0."""
        levels = (np.sqrt(uncertainty.clip(0) / top) * _VOXEL_LEVELS).astype(int).clip(max=_VOXEL_LEVELS - 1)
        return cls(*(np.bincount(chosen, minlength=_VOXEL_LEVELS) for chosen in (levels, levels[wrong])))

    @property
    def defined(self) -> bool:
        return bool(self.errors.sum() > 0)

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of items that is kept, and the share of errors among them."""
        kept, left = (np.concatenate([[0], values.cumsum()]) / values.sum() for values in (self.items, self.errors))
        return kept, left

    @property
    def area(self) -> float:
        """Under the curve: lower is better, and 0.5 is no better than chance. NaN if there is no error to find."""
        return float(np.trapezoid(*self.curve()[::-1])) if self.defined else math.nan

    def ideal(self) -> "Retention":
        """For errors that are 0 or 1: all the right items come before the wrong ones."""
        wrong = self.errors.sum()
        return Retention(np.array([self.items.sum() - wrong, wrong]), np.array([0, wrong]))
