"""The generous mask: a threshold so low that little of the reference is missed, by conformal risk control.

The expected share of a new patient's reference voxels outside that mask is at most 1 - level. The threshold is on the
raw probability, so it depends on nothing else that was fitted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.part import NotFittedError
from nnunet_unc.uncertainty.levels import levels_of

MAX_TIMES_REFERENCE = 20
MAX_BACKGROUND_SHARE = 0.5
"""A mask says nothing if, in the median case, it is larger than either of these two allows."""
_LEVELS = levels_of("probability")
_THRESHOLDS = np.concatenate([np.zeros(1, np.float32), _LEVELS.edges[_LEVELS.edges <= 0.5]])
"""No probability is rounded past one of these, so the mask is the same before and after a map is stored."""


def generous_mask(probability: np.ndarray, threshold: float) -> np.ndarray:
    """Return the mask as 0 and 1, from a raw probability of any shape.

    Formats 1 and 2 have thresholds that a probability can be rounded past. The level that it then has counts too.
    """
    lowest = np.array([threshold], np.float32)
    return ((probability >= lowest) | (probability == _LEVELS.round(lowest))).astype(np.uint8)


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
    count, risk = len(set(patients)), 1 - level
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
