"""The mask threshold, chosen by patient-wise cross-validation (Molchanova et al. 2024)."""

from typing import Literal

import numpy as np

from nnunet_unc.calibration.recalibration import FOLDS
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions, remove_small_components
from nnunet_unc.metrics.detection import IGNORED, TRUE_POSITIVE, detection_scores, match_lesions
from nnunet_unc.metrics.intervals import patient_groups
from nnunet_unc.metrics.overlap import dice

Objective = Literal["dice", "lesion_f1"]
THRESHOLDS = np.arange(1, 20) / 20
_DEFAULT = 9  # the position of 0.5


def threshold_counts(
    probability: np.ndarray,
    truth: np.ndarray,
    annotated: np.ndarray | None,
    options: LesionOptions,
    objective: Objective,
) -> np.ndarray:
    """For each of `THRESHOLDS`, one case's Dice, or the four counts of `detection_scores`."""
    voxels = np.flatnonzero(probability > np.float32(THRESHOLDS[0]))
    values, volume = probability.ravel()[voxels], int(np.count_nonzero(truth))
    reference = Components.of_mask(truth, options.connectivity) if objective == "lesion_f1" else None
    rows = []
    for threshold in THRESHOLDS:
        mask = voxels[values > np.float32(threshold)]
        if reference is not None:
            matches = match_lesions(remove_small_components(mask, truth.shape, options), reference, annotated)
            outcomes = matches.predicted["outcome"]
            rows.append(
                [(outcomes == TRUE_POSITIVE).sum(), (outcomes != IGNORED).sum(), matches.found.sum(), len(reference)]
            )
            continue
        mask = remove_small_components(mask, truth.shape, options).indices if options.min_lesion_voxels > 1 else mask
        mask = mask if annotated is None else mask[annotated.ravel()[mask]]
        # An empty prediction for an empty reference is right. Left out, as in a report, it could never be a gain.
        rows.append([np.nan_to_num(dice(len(mask), volume, truth.ravel()[mask].sum()), nan=1)])
    return np.array(rows, float)


def _score(counts: np.ndarray) -> float:
    """Of (cases, 1) Dice values or (cases, 4) counts."""
    if counts.shape[1] == 1:
        return float(counts.mean())
    return float(np.nan_to_num(detection_scores(*counts.sum(axis=0))["lesion_f1"], nan=1))


def _best(counts: np.ndarray) -> int:
    return max(range(len(THRESHOLDS)), key=lambda t: (_score(counts[:, t]), -abs(t - _DEFAULT)))


def choose_threshold(counts: np.ndarray, patients: list[str]) -> tuple[float, dict[str, float]]:
    """From (cases, thresholds, counts). 0.5 stays unless tuning does better on the patients that it did not see."""
    folds, held_out = patient_groups(patients, FOLDS), np.zeros_like(counts[:, 0])
    for fold in np.unique(folds):
        held_out[folds == fold] = counts[folds == fold, _best(counts[folds != fold])]
    tuned, default = _score(held_out), _score(counts[:, _DEFAULT])
    return float(THRESHOLDS[_best(counts) if tuned > default else _DEFAULT]), {"tuned": tuned, "default": default}
