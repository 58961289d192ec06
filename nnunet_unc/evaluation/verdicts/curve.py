"""The shape of a reliability curve, read from the same bins that the figure shows."""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from nnunet_unc.calibration.reliability import Reliability

FEW_VOXELS = 100
"""A share of so few voxels is uncertain by about 0.1, even if they were independent."""
SMALL_GAP = 0.05
"""A smaller gap hardly shows in the figure, and matters little."""
_EXPLAINED = 0.9
"""A shape describes a curve if this share of the summed gaps, and each gap that is not small, lies on its side."""


class Shape(StrEnum):
    """Where a reliability curve lies.

    Attributes:
        TOO_HIGH, TOO_LOW: below the diagonal, or above it.
        OVERCONFIDENT, UNDERCONFIDENT: first above the diagonal and then below it, or the reverse.
        IRREGULAR: it crosses the diagonal more than once.
    """

    TOO_HIGH = auto()
    TOO_LOW = auto()
    OVERCONFIDENT = auto()
    UNDERCONFIDENT = auto()
    IRREGULAR = auto()


@dataclass(frozen=True)
class Curve:
    """The shape of a curve, and the bin with the largest gap of that kind.

    Attributes:
        voxels, predicted, observed: that bin's size, its mean probability, and its share of reference voxels.
    """

    shape: Shape
    voxels: int
    predicted: float
    observed: float


def describe_curve(histogram: Reliability) -> Curve:
    """Name the simplest shape that describes a histogram's curve. Nearly empty bins count only if all are so."""
    is_full = histogram.counts >= FEW_VOXELS
    is_used = is_full if is_full.any() else histogram.counts > 0
    bins = histogram.apply(lambda values: values[is_used])
    heights = bins.observed - bins.predicted
    shape, sides = _shape(heights)
    example = np.argmax(sides * heights)
    return Curve(shape, int(bins.counts[example]), float(bins.predicted[example]), float(bins.observed[example]))


def _shape(heights: np.ndarray) -> tuple[Shape, np.ndarray]:
    """Given the heights (bins,) above the diagonal, return the shape and its side (bins,): 1 above, and -1 below."""
    bins = np.arange(len(heights))
    above_then_below = np.where(bins <= bins[:, None], 1, -1)  # a row for each place where the curve may cross
    above = above_then_below[-1:]
    patterns = {
        Shape.TOO_HIGH: -above,
        Shape.TOO_LOW: above,
        Shape.OVERCONFIDENT: above_then_below,
        Shape.UNDERCONFIDENT: -above_then_below,
    }
    for shape, sides in patterns.items():
        explained = (sides * heights).clip(0).sum(axis=1)
        explained[(sides * heights <= -SMALL_GAP).any(axis=1)] = 0
        if explained.max() >= _EXPLAINED * np.abs(heights).sum():
            return shape, sides[explained.argmax()]
    return Shape.IRREGULAR, np.sign(heights)
