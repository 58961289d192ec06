"""Split conformal intervals for a mask's volume and for its number of lesions.

An interval is every true value whose score is at most a limit, and the limit is a quantile of the calibration's scores.
Empty and non-empty masks have limits of their own, so the level holds for each of the two. It holds on average over
patients who are exchangeable with those of the calibration, and over the choice of those.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from nnunet_unc.calibration.part import Part

_RELATIVE_ERROR = 0.15
"""The share of its volume that even a sure mask is taken to be in doubt by. It shapes the interval, not its level."""
_SLACK = 1e-6
"""Keeps a true value whose score equals the limit inside the interval, whatever the rounding."""


def patients_needed(level: float) -> int:
    """Return the fewest patients from which a conformal bound at this level is finite."""
    return math.ceil(round(level / (1 - level), 9))


def conformal_quantile(scores: Sequence[float], patients: Sequence[str], level: float) -> float | None:
    """Return the limit that a share `level` of new scans' scores stay within, or None if there are too few patients.

    With one scan a patient, this is the usual quantile of split conformal prediction. A patient's scans are not
    independent, though, so the limit is the lower of two that allow for that:

    - the one that still covers that share of all scans if one more patient, with as many scans as any of these has,
      exceeds it in every scan;
    - the one that covers every scan of a new patient with the probability `level`.
    """
    by_patient: dict[str, list[float]] = {}
    for score, patient in zip(scores, patients, strict=True):
        by_patient.setdefault(patient, []).append(score)
    if len(by_patient) < patients_needed(level):
        return None
    over_scans = _quantile(scores, level, unseen=max(map(len, by_patient.values())))
    over_patients = _quantile(map(max, by_patient.values()), level, unseen=1)
    return min(over_scans, over_patients)


def _quantile(scores: Iterable[float], level: float, unseen: int) -> float:
    """Return the quantile of the scores together with `unseen` more, which are taken to be infinite."""
    ordered = [*sorted(scores), *[math.inf] * unseen]
    return float(ordered[math.ceil(round(level * len(ordered), 9)) - 1])


def total_doubt(probability: np.ndarray) -> float:
    """Return 1 + the sum of p (1 - p) over a probability map (z, y, x), which is in voxels."""
    return 1 + math.fsum(float((plane * (1 - plane)).sum(dtype=np.float64)) for plane in probability)


@dataclass(frozen=True)
class MaskSize:
    """What the intervals of one label in one case are made from.

    Attributes:
        voxels: the volume of the mask.
        lesions: its number of lesions.
        doubt: the `total_doubt` of the raw probability.
    """

    voxels: int
    lesions: int
    doubt: float

    @property
    def _squared_unit(self) -> float:
        return self.doubt**2 + (_RELATIVE_ERROR * self.voxels) ** 2

    def volume_score(self, true_voxels: int) -> float:
        """Return |true^2 - predicted^2| over a unit that grows with the doubt and the volume.

        For small errors that is symmetric. For large ones the interval reaches 0 long before it reaches twice the
        volume, so that masks which are wholly false do not push the upper end up.
        """
        return abs(true_voxels**2 - self.voxels**2) / self._squared_unit

    def volume_interval(self, limit: float) -> tuple[int, int]:
        """Return the least and the most voxels whose `volume_score` is within a limit."""
        margin = limit * self._squared_unit
        return _whole_numbers(math.sqrt(max(self.voxels**2 - margin, 0)), math.sqrt(self.voxels**2 + margin))

    def lesion_score(self, true_lesions: int) -> float:
        """Return the error of the number of lesions, over the square root of 1 + that number."""
        return abs(true_lesions - self.lesions) / math.sqrt(1 + self.lesions)

    def lesion_interval(self, limit: float) -> tuple[int, int]:
        """Return the least and the most lesions whose `lesion_score` is within a limit."""
        margin = limit * math.sqrt(1 + self.lesions)
        return _whole_numbers(max(self.lesions - margin, 0), self.lesions + margin)


def volume_columns(low_voxels: float, high_voxels: float, voxel_ml: float) -> dict[str, float]:
    """Return an interval as columns of cases.csv: in millilitres, or in voxels if `voxel_ml` is NaN."""
    unit, voxel = ("voxels", 1) if math.isnan(voxel_ml) else ("ml", voxel_ml)
    return {f"volume_low_{unit}": low_voxels * voxel, f"volume_high_{unit}": high_voxels * voxel}


def _whole_numbers(low: float, high: float) -> tuple[int, int]:
    return math.ceil(low - _SLACK), math.floor(high + _SLACK)


@dataclass(frozen=True)
class SizeError:
    """One calibration case: the size of its mask, and that of its reference."""

    patient: str
    predicted: MaskSize
    true_voxels: int
    true_lesions: int


class Limits(Part):
    """The largest `MaskSize.volume_score` and `MaskSize.lesion_score` that the intervals include."""

    volume: NonNegativeFloat
    lesions: NonNegativeFloat


def fit_limits(cases: Sequence[SizeError], level: float) -> Limits | None:
    """Fit the limits on cases whose masks are all empty, or all not. Returns None if they have too few patients."""
    patients = [case.patient for case in cases]
    volume = conformal_quantile([case.predicted.volume_score(case.true_voxels) for case in cases], patients, level)
    lesions = conformal_quantile([case.predicted.lesion_score(case.true_lesions) for case in cases], patients, level)
    return None if volume is None or lesions is None else Limits(volume=volume, lesions=lesions)


def format_1_volume_interval(probability: np.ndarray, voxels: int, factor: float) -> tuple[int, int]:
    """Return the interval in voxels that a calibration of format 1 gives, from the raw probability (z, y, x).

    It lies around the volume above 0.5, whatever the threshold, and is widened to include the mask's own `voxels`.
    """
    centre, margin = int(np.count_nonzero(probability > 0.5)), factor * total_doubt(probability)
    low, high = _whole_numbers(max(centre - margin, 0), centre + margin)
    return min(low, voxels), max(high, voxels)
