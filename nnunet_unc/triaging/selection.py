"""Conformal selection (Jin and Candes 2023): accept as many cases as a limit on the share of bad ones allows.

A case is bad if its Dice is below `min_dice`. Its p-value is

    (c + bad cases of the calibration with at least its confidence) / (c + cases of the calibration),

where c stands for one more patient, all of whose scans are bad. With one scan for each patient c is 1, and that is the
paper's p-value. Benjamini and Hochberg's procedure then keeps the expected share of bad cases among the accepted at or
below the risk, for new patients who are exchangeable with those of the calibration.
"""

import math

import numpy as np
from scipy.stats import false_discovery_control

from nnunet_unc.calibration.case_model import CaseModel


def lowest_risks(model: CaseModel, confidences: np.ndarray, min_dice: float) -> np.ndarray:
    """Return the lowest risk at which each of a cohort's cases is accepted.

    Args:
        confidences: (cases,) each case's `CaseSignals.confidence`, or NaN for a case that must not be accepted. Such a
            case still counts among the cohort, which the guarantee needs.

    Returns:
        (cases,) Benjamini and Hochberg's adjusted p-values, and infinity where the confidence is NaN.
    """
    if not len(confidences):
        return np.zeros(0)
    known_confidences, known_dice = np.array(model.scores).T
    bad = np.sort(known_confidences[known_dice < min_dice])
    bad_as_confident = len(bad) - np.searchsorted(bad, confidences)
    p_values = (model.scans_per_patient + bad_as_confident) / (model.scans_per_patient + len(known_dice))
    barred = np.isnan(confidences)
    risks = false_discovery_control(np.where(barred, 1, p_values)).round(12)  # so that 1 / 10 passes a risk of 0.1
    return np.where(barred, np.inf, risks)


def patients_needed_to_accept(model: CaseModel, risk: float) -> int | None:
    """Return how many patients like the calibration's it takes to accept anything, or None if there are enough."""
    cases_needed = round(model.scans_per_patient * (1 - risk) / risk, 9)
    if len(model.scores) >= cases_needed:
        return None
    return math.ceil(round(cases_needed * model.patients / len(model.scores), 9))
