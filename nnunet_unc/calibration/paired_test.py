"""The evidence that `calibrate` asks for before it moves a threshold: a gain on patients that the fit did not see."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import stdtrit

from nnunet_unc.metrics.intervals import jackknife_variance

FOLDS = 5
MIN_PATIENTS = 3
"""The fewest patients that anything is chosen on."""
_FEW_PATIENTS = 10


def cross_validation_folds(patients: int) -> Iterator[np.ndarray]:
    """Deal patients into folds in turn. Yields, for each fold, whether each patient is held out."""
    for fold in range(min(FOLDS, patients)):
        yield np.arange(patients) % FOLDS == fold


def shows_gain(score: Callable[[np.ndarray], float], before: np.ndarray, after: np.ndarray) -> bool:
    """Say whether the 95% interval of a cohort's gain lies above 0, by the paired jackknife with Student's t.

    Below ten patients it takes the 99.9% interval. The gains are skewed, since rare patients carry most of the errors,
    and a handful of ordinary ones would otherwise pass far more often than the level says.

    Args:
        score: computes the cohort's score, where higher is better, from the sum of its patients' rows.
        before: for each patient, the counts that the score needs, with shape (patients, counts).
        after: the same with the change, which must have been fitted without the patient in question.
    """
    informative = before.any(axis=1) | after.any(axis=1)
    before = before[informative]
    after = after[informative]
    patients = len(before)
    if patients < MIN_PATIENTS:
        return False
    total_before = before.sum(axis=0)
    total_after = after.sum(axis=0)
    gain = score(total_after) - score(total_before)
    replicates = [score(total_after - new) - score(total_before - old) for old, new in zip(before, after, strict=True)]
    standard_error = math.sqrt(jackknife_variance(np.array(replicates)))
    confidence = 0.999 if patients < _FEW_PATIENTS else 0.95
    return bool(gain > stdtrit(patients - 1, (1 + confidence) / 2) * standard_error)
