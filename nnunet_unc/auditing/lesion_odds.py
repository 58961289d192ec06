"""The odds that a reference lacks a lesion or has one too many, from how the cohort's other lesions fare."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from nnunet_unc.auditing.evidence import Evidence, Lesions
from nnunet_unc.calibration.lesion_model import cross_fitted_p_real
from nnunet_unc.errors import NotFittedError

MAX_ODDS = 1000
"""Models that are fitted on a cohort's own, imperfect references cannot support higher odds."""


def lesion_odds(cohort: Sequence[Evidence], patients: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each case's odds of a missing lesion and of a spurious one, for one label.

    A predicted lesion that the reference lacks is missing with the odds that it is real. One that the reference has
    is spurious with the inverse odds. A drawn lesion that the prediction lacks is spurious with the odds that the
    model finds a lesion of its size. Each lesion is weighted by its share of the label's volume.
    """
    missing = np.zeros(len(cohort))
    spurious = np.zeros(len(cohort))
    all_real = _by_case(_odds_of_being_real(cohort, patients), [case.predicted for case in cohort])
    all_drawn = [case.drawn for case in cohort]
    all_found = _by_case(_odds_of_a_match(all_drawn), all_drawn)
    for index, (case, real, found) in enumerate(zip(cohort, all_real, all_found, strict=True)):
        predicted = case.predicted
        drawn = case.drawn
        shares = predicted.sizes / (predicted.sizes + drawn.voxels)
        missing[index] = np.sum(shares * real, where=~predicted.is_matched)
        if drawn.voxels:
            unreal = np.average(1 / real, weights=predicted.shared) if predicted.is_matched.any() else 0
            spurious[index] = np.average(np.where(drawn.is_matched, unreal, found), weights=drawn.sizes)
    return missing, spurious


def _by_case(values: np.ndarray, cases: Sequence[Lesions]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(lesions.sizes) for lesions in cases])[:-1])


def _odds_of_being_real(cohort: Sequence[Evidence], patients: Sequence[str]) -> np.ndarray:
    """Use the model of `p_real`, cross-fitted over patients. Plain masks and few lesions leave only the size."""
    predicted = [case.predicted for case in cohort]
    tables = [case.features for case in cohort if case.features is not None and len(case.features)]
    if tables:
        is_real = np.concatenate([lesions.is_matched for lesions in predicted])
        owners = [patient for patient, lesions in zip(patients, predicted, strict=True) for _ in lesions.sizes]
        with suppress(NotFittedError):
            p_real = cross_fitted_p_real(pd.concat(tables, ignore_index=True), is_real, owners)
            p_real = p_real.clip(1 / (1 + MAX_ODDS), MAX_ODDS / (1 + MAX_ODDS))
            return p_real / (1 - p_real)
    return _odds_of_a_match(predicted)


def _odds_of_a_match(cases: Sequence[Lesions]) -> np.ndarray:
    """Fit a logistic regression of being matched on the logarithm of the size, and return each lesion's odds.

    Two made-up lesions allow a fit on any cohort: one voxel that is not matched, and the largest size, which is.
    """
    from sklearn.linear_model import LogisticRegression

    sizes = np.concatenate([lesions.sizes for lesions in cases])
    if not len(sizes):
        return np.zeros(0)
    is_matched = np.concatenate([*(lesions.is_matched for lesions in cases), [False, True]])
    features = np.log([*sizes, 1, sizes.max()])[:, None]
    log_odds = LogisticRegression().fit(features, is_matched).decision_function(features[:-2])
    return np.exp(log_odds.clip(-np.log(MAX_ODDS), np.log(MAX_ODDS)))
