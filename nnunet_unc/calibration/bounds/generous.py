"""The generous mask, whose threshold is set by conformal risk control.

The share of a scan's reference that lies outside it is at most 1 - level, on average over scans that have the label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_unc.calibration.conformal import patients_needed, scans_per_patient
from nnunet_unc.errors import NotFittedError
from nnunet_unc.uncertainty.quantization import quantizer_of

MAX_TIMES_REFERENCE = 20
MAX_BACKGROUND_SHARE = 0.5
"""A mask says nothing if, in the median case, it is larger than either of these two allows."""
_QUANTIZER = quantizer_of("probability")
THRESHOLDS = np.concatenate([np.zeros(1, np.float32), _QUANTIZER.edges[_QUANTIZER.edges <= 0.5]])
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
    return np.searchsorted(np.sort(values, axis=None), THRESHOLDS)


def fit_generous_threshold(curves: Sequence[RiskCurve], patients: Sequence[str], level: float) -> float:
    """Return the highest threshold, up to 0.5, at which (summed loss + c) / (scans + c) is at most 1 - level.

    Args:
        curves, patients: those of each scan. They give c, which is `scans_per_patient`.

    Raises:
        NotFittedError: if there is none, or its mask says nothing. The message gives the number of patients needed.
    """
    count = len(set(patients))
    risk = 1 - level
    if count < (needed := patients_needed(level, patients)):
        raise NotFittedError(f"it needs {needed} such patients who have the label, and there are {count}")
    effective_count = len(curves) / scans_per_patient(patients)
    mean_loss = np.mean([curve.missed for curve in curves], axis=0)
    controlled = (effective_count * mean_loss + 1) / (effective_count + 1) <= risk + 1e-12
    useful = np.mean([curve.too_large for curve in curves], axis=0) < 0.5
    if (controlled & useful).any():
        return float(THRESHOLDS[controlled].max())

    cause = f"it would be over {MAX_TIMES_REFERENCE} times the reference's volume, or most of the image"
    lowest_loss = mean_loss[useful].min(initial=1)
    if lowest_loss >= risk:
        raise NotFittedError(f"{cause}. More patients would not change that, but a lower --level may")
    # The condition for `controlled`, solved for the count.
    needed = math.ceil(level / (risk - lowest_loss) * count / effective_count)
    raise NotFittedError(f"{cause}. A useful one needs about {needed} patients like these, and there are {count}")
