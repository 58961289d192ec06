"""Fitting the recalibration and the threshold of one label, from summaries of its cases that hold no voxels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.file import LabelCalibration
from nnunet_unc.calibration.paired_test import MIN_PATIENTS
from nnunet_unc.calibration.recalibration import (
    METHODS,
    Histograms,
    Method,
    Recalibration,
    cross_validate,
    fit_recalibration,
)
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD, Objective, best_threshold, choose_threshold
from nnunet_unc.errors import UserError

logger = logging.getLogger(__name__)
DEFAULT_LEVEL = 0.9


@dataclass(frozen=True)
class FitOptions:
    """The user's choices, and what the cases allow.

    Attributes:
        method: the recalibration, or "auto" for the spline if it lowers the cross-validated log loss.
        objective: what the threshold is tuned for.
        level: the level that the user asked the bounds to have, or None for `DEFAULT_LEVEL` where that is possible.
        out_of_fold: whether each case was predicted only by the folds that did not see it.
        with_bounds: whether the cases allow conformal bounds at all.
    """

    method: Method | Literal["auto"] = "auto"
    objective: Objective = "dice"
    level: float | None = None
    out_of_fold: bool = False
    with_bounds: bool = True

    def __post_init__(self) -> None:
        if self.method not in ("auto", *METHODS) or self.objective not in get_args(Objective):
            raise UserError(f"The method is auto or one of {METHODS}, and the objective one of {get_args(Objective)}.")
        if self.level is not None and not 0.5 <= self.level < 1:
            raise UserError(f"The level must be from 0.5 to below 1, such as 0.9, not {self.level}.")

    @property
    def level_or_default(self) -> float:
        """The level of the bounds."""
        return self.level or DEFAULT_LEVEL


@dataclass(frozen=True)
class ProbabilitySummary:
    """The probability of one label in one case, against its reference.

    Attributes:
        histograms: for the recalibration.
        threshold_counts: for the threshold, or None with several exclusive classes.
        is_fully_annotated: False if the reference has the ignore label.
    """

    patient: str
    histograms: Histograms
    threshold_counts: np.ndarray | None
    is_fully_annotated: bool = True


@dataclass(frozen=True)
class LabelFit:
    """The outcome of the first step.

    Attributes:
        label: the label's name.
        calibration: its recalibration and its threshold.
        tuning_patients: those whose references set the threshold, so that their masks are too good to give conformal
            scores. There are none if the threshold stays at 0.5.
    """

    label: str
    calibration: LabelCalibration
    tuning_patients: frozenset[str] = frozenset()


def fit_probabilities(label: str, cases: Sequence[ProbabilitySummary], options: FitOptions) -> LabelFit:
    """Choose the recalibration and the threshold of a label, from the cases of at least `MIN_PATIENTS` patients."""
    patients = [case.patient for case in cases]
    histograms = Histograms.stack(list(_sum_by_patient([case.histograms for case in cases], patients).values()))
    recalibration, scores = _recalibrate(label, histograms, options.method)

    if cases[0].threshold_counts is None:
        return LabelFit(label, LabelCalibration(recalibration=recalibration, threshold=None, cross_validation=scores))

    counts = _sum_by_patient([case.threshold_counts for case in cases], patients)
    better, threshold_scores = choose_threshold(np.array(list(counts.values())), options.objective)
    threshold = DEFAULT_THRESHOLD
    tuning_patients = []
    if better != DEFAULT_THRESHOLD and options.out_of_fold:
        logger.info(
            "Single folds do better on %s at a threshold of %s. That does not carry over to their ensemble, so it "
            "stays at 0.5. Held-out patients can show whether another suits the ensemble.",
            label,
            better,
        )
    elif better != DEFAULT_THRESHOLD:
        tuning_patients = _tuning_patients(label, list(counts), options)
    if tuning_patients:
        threshold = best_threshold(np.array([counts[name] for name in tuning_patients]), options.objective)
    fit = LabelCalibration(recalibration=recalibration, threshold=threshold, cross_validation=scores | threshold_scores)
    return LabelFit(label, fit, frozenset(tuning_patients if fit.moves_threshold else ()))


def _recalibrate(
    label: str, patients: Histograms, choice: Method | Literal["auto"]
) -> tuple[Recalibration, dict[str, float]]:
    """Return a label's recalibration, and the cross-validated log losses with and without it."""
    method: Method = "spline" if choice == "auto" else choice
    scores = cross_validate("none", patients) | cross_validate(method, patients)
    lowers_loss = all(scores[f"{loss}_{method}"] < scores[f"{loss}_none"] for loss in ("nll", "candidates_nll"))
    if choice == "auto" and not lowers_loss:
        method = "none"
    fitted = fit_recalibration(method, patients)
    if choice not in ("auto", fitted.method):
        raise UserError(
            f"These cases give no increasing {choice} recalibration of {label}. Check the references, or use "
            "--method auto."
        )
    return fitted.model_copy(update={"candidate_threshold": DEFAULT_THRESHOLD}), scores


def _sum_by_patient(values: Sequence[Any], patients: Sequence[str]) -> dict[str, Any]:
    """Add up the values of each patient's cases. The patients come in sorted order."""
    sums: dict[str, Any] = {}
    for value, patient in zip(values, patients, strict=True):
        sums[patient] = sums[patient] + value if patient in sums else value
    return dict(sorted(sums.items()))


def _tuning_patients(label: str, patients: list[str], options: FitOptions) -> list[str]:
    """Return the patients that set a new threshold: about half, so that the others can give conformal scores.

    If there are too few for both, the threshold comes first, unless the user asked for a level.
    """
    if not options.with_bounds:
        return patients
    needed = patients_needed(options.level_or_default)
    count = min(max(len(patients) // 2, MIN_PATIENTS), len(patients) - needed)
    if count >= MIN_PATIENTS:
        return [patients[number * len(patients) // count] for number in range(count)]  # spread evenly over the names
    if options.level is None:
        return patients
    logger.warning(
        "Another threshold would suit %s better, but that and intervals at %s need %d patients, so it stays at 0.5.",
        label,
        options.level,
        needed + MIN_PATIENTS,
    )
    return []
