"""Split conformal intervals for the true volume and the true number of lesions.

Empty and non-empty masks have limits of their own (Mondrian conformal prediction), so the level holds for each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from nnunet_unc.calibration.conformal import conformal_quantile, conformal_range, constant_errors
from nnunet_unc.io.json_model import Part

Interval = tuple[float, float]
NO_INTERVAL = (math.nan, math.nan)
_SLACK = 1e-6
"""Keeps a true value whose score equals the limit inside the interval, whatever the rounding."""


def total_uncertainty(probability: np.ndarray) -> float:
    """Return 1 + the sum of p (1 - p) over a probability map (z, y, x), which is in voxels."""
    return 1 + math.fsum(float((plane * (1 - plane)).sum(dtype=np.float64)) for plane in probability)


@dataclass(frozen=True)
class MaskSize:
    """What the intervals of one label in one case are made from.

    Attributes:
        voxels: the volume of the mask, V.
        lesions: its number of lesions, n.
        uncertainty: the `total_uncertainty` of the raw probability, U.
    """

    voxels: int
    lesions: int
    uncertainty: float


@dataclass(frozen=True)
class SizeError:
    """One calibration case: the size of its mask, and the volume T and the number of lesions N of its reference."""

    patient: str
    predicted: MaskSize
    true_voxels: int
    true_lesions: int

    @property
    def volume_score(self) -> float:
        """The normalised residual (T - V) / U or, if that is negative, (1 + V / U) log((T + U) / (V + U)).

        The two agree for small errors. The logarithm makes a mask that is wholly false a far larger error than one
        that is twice too large. So the interval reaches 0 only if such masks are common, or if U is large.
        """
        residual = (self.true_voxels - self.predicted.voxels) / self.predicted.uncertainty
        scale = 1 + self.predicted.voxels / self.predicted.uncertainty
        return residual if residual >= 0 else scale * math.log1p(residual / scale)

    @property
    def lesion_score(self) -> float:
        """|N - n| / sqrt(1 + n)."""
        return abs(self.true_lesions - self.predicted.lesions) / math.sqrt(1 + self.predicted.lesions)


class Limits(Part):
    """The limits of the scores of `SizeError`, for one kind of mask. An interval without limits is left out.

    Attributes:
        volume_margins: how far the volume score may lie below 0, and how far above.
        lesions: the limit of the lesion score.
        volume: formats 2 and 3 have this in place of the margins. It limits |T^2 - V^2| / (U^2 + (0.15 V)^2).
    """

    volume_margins: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    lesions: NonNegativeFloat | None = None
    volume: NonNegativeFloat | None = None

    def volume_interval(self, size: MaskSize) -> Interval:
        """Return the least and the most voxels that the reference of this mask may have."""
        if self.volume_margins:
            below, above = self.volume_margins
            scale = 1 + size.voxels / size.uncertainty
            residuals = scale * math.expm1(-below / scale), above
            return _whole_numbers(*(size.voxels + residual * size.uncertainty for residual in residuals))
        if self.volume is None:
            return NO_INTERVAL
        margin = self.volume * (size.uncertainty**2 + (0.15 * size.voxels) ** 2)
        return _whole_numbers(math.sqrt(max(size.voxels**2 - margin, 0)), math.sqrt(size.voxels**2 + margin))

    def lesion_interval(self, size: MaskSize) -> Interval:
        """Return the least and the most lesions that the reference of this mask may have."""
        if self.lesions is None:
            return NO_INTERVAL
        margin = self.lesions * math.sqrt(1 + size.lesions)
        return _whole_numbers(size.lesions - margin, size.lesions + margin)


def _whole_numbers(low: float, high: float) -> tuple[int, int]:
    return max(math.ceil(low - _SLACK), 0), math.floor(high + _SLACK)


def fit_limits(cases: Sequence[SizeError], level: float) -> Limits | None:
    """Fit the limits on cases whose masks are all empty, or all not. Returns None if they have too few patients."""
    patients = [case.patient for case in cases]
    lesions = conformal_quantile([case.lesion_score for case in cases], patients, level)
    scores = [case.volume_score for case in cases]
    if any(case.predicted.voxels for case in cases):
        volume = conformal_range(scores, patients, level)
    else:  # an empty mask cannot be too large
        above = conformal_quantile(scores, patients, level)
        volume = None if above is None else (0, above)
    if volume is None:
        return None
    return Limits(volume_margins=(max(-volume[0], 0), max(volume[1], 0)), lesions=lesions)


def without_uninformative(limits: Limits, cases: Sequence[SizeError], cohort: Sequence[SizeError]) -> Limits:
    """Leave out the interval of a quantity that the masks estimate no better than a constant does.

    Volumes are compared by the median error, and only for non-empty masks. Counts tie too often for a median.

    Args:
        cases: those that the limits were fitted on.
        cohort: the cases with either kind of mask. The constant count must do as well on these too.
    """
    volumes = np.array([case.predicted.voxels for case in cases])
    true_volumes = np.array([case.true_voxels for case in cases])
    volume_error = np.median(np.abs(true_volumes - volumes))
    if volumes.any() and volume_error >= np.median(constant_errors(true_volumes)):
        limits = limits.model_copy(update={"volume_margins": None})
    count_error = np.mean([abs(case.true_lesions - case.predicted.lesions) for case in cases])
    if all(count_error >= constant_errors([case.true_lesions for case in group]).mean() for group in (cases, cohort)):
        limits = limits.model_copy(update={"lesions": None})
    return limits


def volume_columns(low_voxels: float, high_voxels: float, voxel_ml: float) -> dict[str, float]:
    """Return an interval as columns of cases.csv: in millilitres, or in voxels if `voxel_ml` is NaN."""
    unit, voxel = ("voxels", 1) if math.isnan(voxel_ml) else ("ml", voxel_ml)
    return {f"volume_low_{unit}": low_voxels * voxel, f"volume_high_{unit}": high_voxels * voxel}


def format_1_volume_interval(probability: np.ndarray, voxels: int, factor: float) -> tuple[int, int]:
    """Return the interval in voxels that a calibration of format 1 gives, from the raw probability (z, y, x).

    It lies around the volume above 0.5, whatever the threshold, and is widened to include the mask's own `voxels`.
    """
    centre = int(np.count_nonzero(probability > 0.5))
    margin = factor * total_uncertainty(probability)
    low, high = _whole_numbers(centre - margin, centre + margin)
    return min(low, voxels), max(high, voxels)
