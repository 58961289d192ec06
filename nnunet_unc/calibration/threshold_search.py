"""The mask's threshold, tuned by cross-validation over patients (Molchanova et al. 2024)."""

import math
from typing import Literal

import numpy as np

from nnunet_unc.calibration.paired_test import cross_validation_folds, shows_gain
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions, remove_small_components
from nnunet_unc.metrics.agreement import dice
from nnunet_unc.metrics.detection import IGNORED, TRUE_POSITIVE, detection_scores, match_lesions

Objective = Literal["dice", "lesion_f1"]
THRESHOLDS = [step / 20 for step in range(1, 20)]
DEFAULT_THRESHOLD = 0.5
_DEFAULT_INDEX = THRESHOLDS.index(DEFAULT_THRESHOLD)


def threshold_counts(
    probability: np.ndarray,
    truth: np.ndarray,
    annotated: np.ndarray | None,
    options: LesionOptions,
    objective: Objective,
) -> np.ndarray:
    """Score one label of one case at each of `THRESHOLDS`, as counts that add up over cases.

    Args:
        probability: the raw probability (z, y, x).
        truth: the reference, as booleans of the same shape.
        annotated: where the reference is known, or None if it is everywhere.
        options: the connectivity and the smallest lesion.
        objective: the metric that the counts are for.

    Returns:
        An array (thresholds, counts). For "dice" the counts are the Dice and 1, or two zeros if both masks are empty,
        since `report` leaves such a case out. For "lesion_f1" they are the four arguments of `detection_scores`.
    """
    voxels = np.flatnonzero(probability > np.float32(THRESHOLDS[0]))
    values = probability.ravel()[voxels]
    masks = (voxels[values > np.float32(threshold)] for threshold in THRESHOLDS)
    rows = []
    if objective == "lesion_f1":
        reference = Components.of_mask(truth, options.connectivity)
        for mask in masks:
            matches = match_lesions(remove_small_components(mask, truth.shape, options), reference, annotated)
            outcomes = matches.predicted["outcome"]
            hits = (outcomes == TRUE_POSITIVE).sum()
            predicted = (outcomes != IGNORED).sum()
            rows.append([hits, predicted, matches.found.sum(), len(reference)])
        return np.array(rows, float)

    reference_voxels = int(np.count_nonzero(truth))
    for mask in masks:
        if options.min_lesion_voxels > 1:
            mask = remove_small_components(mask, truth.shape, options).indices
        if annotated is not None:
            mask = mask[annotated.ravel()[mask]]
        score = dice(len(mask), reference_voxels, truth.ravel()[mask].sum())
        rows.append([0, 0] if math.isnan(score) else [score, 1])
    return np.array(rows, float)


def cohort_score(sums: np.ndarray, objective: Objective) -> float:
    """Return the mean Dice or the lesion F1 from one row of `threshold_counts`, summed over cases. It may be NaN."""
    if objective == "lesion_f1":
        return float(detection_scores(*sums)["lesion_f1"])
    dice_sum, cases = sums
    return float(dice_sum / cases) if cases else math.nan


def best_threshold(counts: np.ndarray, objective: Objective) -> float:
    """Return the threshold with the highest score on these patients, and among equals the one nearest to 0.5.

    `counts` has the shape (patients, thresholds, counts), as for `choose_threshold`.
    """
    scores = np.nan_to_num([cohort_score(sums, objective) for sums in counts.sum(axis=0)])
    return THRESHOLDS[max(range(len(THRESHOLDS)), key=lambda index: (scores[index], -abs(index - _DEFAULT_INDEX)))]


def choose_threshold(counts: np.ndarray, objective: Objective) -> tuple[float, dict[str, float]]:
    """Tune the threshold, and keep 0.5 unless the paired test shows that tuning gains on patients it did not see.

    Args:
        counts: each patient's `threshold_counts`, summed over their cases, with shape (patients, thresholds, counts).
        objective: the metric that the counts are for.

    Returns:
        The threshold on the raw probability; and the cross-validated scores "OBJECTIVE_tuned" and "OBJECTIVE_default",
        as far as they are defined.
    """
    default = counts[:, _DEFAULT_INDEX]
    tuned = np.zeros_like(default)
    for held_out in cross_validation_folds(len(counts)):
        tuned[held_out] = counts[held_out, THRESHOLDS.index(best_threshold(counts[~held_out], objective))]

    gains = shows_gain(lambda sums: cohort_score(sums, objective), default, tuned)
    # A mean Dice also rises when cases without a lesion turn empty and so drop out of it. That must not be paid for by
    # the cases that have a lesion, which are the only ones that add to the sum.
    if objective == "dice" and tuned[:, 0].sum() < default[:, 0].sum():
        gains = False
    scores = {
        f"{objective}_tuned": cohort_score(tuned.sum(axis=0), objective),
        f"{objective}_default": cohort_score(default.sum(axis=0), objective),
    }
    threshold = best_threshold(counts, objective) if gains else DEFAULT_THRESHOLD
    return threshold, {name: score for name, score in scores.items() if not math.isnan(score)}
