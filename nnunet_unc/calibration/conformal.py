"""Conformal bounds: split conformal intervals for volume and lesion count, and risk control for the generous mask.

An interval is every true value whose score is at most a limit, and the limit is a quantile of the calibration's scores.
Empty and non-empty masks have limits of their own, so the level holds for each of the two. It holds on average over
patients who are exchangeable with those of the calibration, and over the choice of those.

The expected share of a new patient's reference voxels outside that mask is at most 1 - level. The threshold is on the
raw probability, so it depends on nothing else that was fitted.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat

from nnunet_unc.errors import NotFittedError
from nnunet_unc.io.json_model import Part
from nnunet_unc.uncertainty.quantization import quantizer_of

_RELATIVE_ERROR = 0.15
"""The relative volume error that is assumed even for a confident mask. It shapes the interval, not its level."""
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


def total_uncertainty(probability: np.ndarray) -> float:
    """Return 1 + the sum of p (1 - p) over a probability map (z, y, x), which is in voxels."""
    return 1 + math.fsum(float((plane * (1 - plane)).sum(dtype=np.float64)) for plane in probability)


@dataclass(frozen=True)
class MaskSize:
    """What the intervals of one label in one case are made from.

    Attributes:
        voxels: the volume of the mask.
        lesions: its number of lesions.
        uncertainty: the `total_uncertainty` of the raw probability.
    """

    voxels: int
    lesions: int
    uncertainty: float

    @property
    def _squared_unit(self) -> float:
        return self.uncertainty**2 + (_RELATIVE_ERROR * self.voxels) ** 2

    def volume_score(self, true_voxels: int) -> float:
        """Return |true^2 - predicted^2| over a unit that grows with the uncertainty and the volume.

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
    centre = int(np.count_nonzero(probability > 0.5))
    margin = factor * total_uncertainty(probability)
    low, high = _whole_numbers(max(centre - margin, 0), centre + margin)
    return min(low, voxels), max(high, voxels)


MAX_TIMES_REFERENCE = 20
MAX_BACKGROUND_SHARE = 0.5
"""A mask says nothing if, in the median case, it is larger than either of these two allows."""
_QUANTIZER = quantizer_of("probability")
_THRESHOLDS = np.concatenate([np.zeros(1, np.float32), _QUANTIZER.edges[_QUANTIZER.edges <= 0.5]])
"""No probability is rounded past one of these, so the mask is the same before and after a map is stored."""


def generous_mask(probability: np.ndarray, threshold: float) -> np.ndarray:
    """Return the mask as 0 and 1, from a raw probability of any shape.

    Formats 1 and 2 have thresholds that a probability can be rounded past. The level that it then has counts too.
    """
    lowest = np.array([threshold], np.float32)
    return ((probability >= lowest) | (probability == _QUANTIZER.round(lowest))).astype(np.uint8)


@dataclass(frozen=True)
class RiskCurve:
    """What the generous mask of one case would be at each of a row of rising thresholds.

    Attributes:
        missed: the share of the reference that lies outside it.
        too_large: whether it is so large that it says nothing.
    """

    missed: np.ndarray
    too_large: np.ndarray

    @classmethod
    def of(cls, probability: np.ndarray, truth: np.ndarray, omitted: int = 0) -> "RiskCurve | None":
        """Compute the curve from the raw probability and the boolean reference, or None if the reference is empty.

        `omitted` is the number of further voxels in the image, which have a probability of 0 and are background.
        """
        reference = int(np.count_nonzero(truth))
        if not reference:
            return None
        missed = _count_below(probability[truth])
        size = probability.size - _count_below(probability)
        size[0] += omitted
        background = size - (reference - missed)
        max_background = MAX_BACKGROUND_SHARE * (probability.size + omitted - reference)
        return cls(missed / reference, (size > MAX_TIMES_REFERENCE * reference) | (background > max_background))


def _count_below(values: np.ndarray) -> np.ndarray:
    """Count the values that lie below each threshold."""
    return np.searchsorted(np.sort(values, axis=None), _THRESHOLDS)


def fit_generous_threshold(curves: Sequence[RiskCurve], patients: Sequence[str], level: float) -> float:
    """Return the highest threshold, up to 0.5, that controls the risk. A patient's loss is the mean over their cases.

    Raises:
        NotFittedError: if there is none, or its mask says nothing. The message gives the number of patients needed.
    """
    count = len(set(patients))
    risk = 1 - level
    if count < patients_needed(level):
        raise NotFittedError(f"it needs {patients_needed(level)} patients who have the label, and there are {count}")
    mean_loss = pd.DataFrame([curve.missed for curve in curves]).groupby(np.array(patients)).mean().mean().to_numpy()
    controlled = (count * mean_loss + 1) / (count + 1) <= risk + 1e-12
    useful = np.mean([curve.too_large for curve in curves], axis=0) < 0.5
    if (controlled & useful).any():
        return float(_THRESHOLDS[controlled].max())

    cause = f"it would be over {MAX_TIMES_REFERENCE} times the reference's volume, or most of the image"
    lowest_loss = mean_loss[useful].min(initial=1)
    if lowest_loss >= risk:
        raise NotFittedError(f"{cause}. More patients would not change that, but a lower --level may")
    needed = math.ceil(level / (risk - lowest_loss))  # the condition for `controlled`, solved for the count
    raise NotFittedError(f"{cause}. A useful one needs about {needed} patients like these, and there are {count}")
