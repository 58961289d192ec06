"""Each lesion's and each candidate's probability of being real, which is the column `p_real`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from nnunet_unc.calibration.logistic import NARROW_PRIOR, WIDE_PRIOR, LogisticModel, cross_fitting_folds, fit_logistic
from nnunet_unc.errors import NotFittedError
from nnunet_unc.io.json_model import Part, Share, UnitInterval

MIN_OF_EACH = 10
"""The fewest true lesions, and the fewest false ones, that a model is fitted on. It takes as many candidates."""
_LESION_PRIORS = {
    "log_size": WIDE_PRIOR,
    "entropy": WIDE_PRIOR,
    "log_elongation": NARROW_PRIOR,
    "log_share": NARROW_PRIOR,
}
_CANDIDATE_PRIORS = {"log_size": NARROW_PRIOR, "peak_log_odds": NARROW_PRIOR}
"""Real candidates are rare, so both are narrow."""
_SHARES = np.arange(1, 100) / 100


class FalseShareLimit(NamedTuple):
    """Of the lesions whose `p_real` is at least `threshold`, at most the `share` is expected to be false."""

    share: Share
    threshold: UnitInterval


class LesionModel(Part):
    """Logistic regressions of whether a finding is a true positive, on its `lesion_features`.

    They read the probability of the members' mean logit, which is on one scale for a fold and for an ensemble.

    Attributes:
        lesions: the regression for the lesions of the mask.
        candidates: the one for findings that the mask lacks, if there were enough of them.
        limits: the thresholds of --max-false-share, by ascending share. There are none if the model may have been
            trained on the calibration's cases.
    """

    lesions: LogisticModel
    candidates: LogisticModel | None = None
    limits: tuple[FalseShareLimit, ...] = ()

    @model_validator(mode="after")
    def _knows_its_features(self) -> Self:
        self.lesions.require_features(_LESION_PRIORS)
        if self.candidates:
            self.candidates.require_features(_CANDIDATE_PRIORS)
        return self

    def threshold(self, max_false_share: float) -> float | None:
        """Return the lowest `p_real` that stays in the mask, or None if no threshold reaches this share."""
        return min((limit.threshold for limit in self.limits if limit.share <= max_false_share), default=None)


def fit_lesion_model(
    lesions: pd.DataFrame, candidates: pd.DataFrame, held_out: pd.DataFrame | None = None
) -> tuple[LesionModel, dict[str, float]]:
    """Fit the model. Each table has the `lesion_features` of some findings, with the columns `is_real` and `patient`.

    Args:
        lesions, candidates: those that the regressions are fitted on.
        held_out: the lesions of other patients, which then set the limits. Without any, `lesions` do so by
            cross-fitting.

    Returns:
        The model, and its "p_real_auroc" and "p_real_brier" in cross-validation over the patients of `lesions`.

    Raises:
        NotFittedError: if true or false lesions are too rare.
    """
    from sklearn.metrics import brier_score_loss, roc_auc_score

    is_real = lesions["is_real"].to_numpy(bool)
    p_real = cross_fitted_p_real(lesions, is_real, lesions["patient"].tolist())
    regression = fit_logistic(lesions, is_real, _LESION_PRIORS)
    scores = {
        "p_real_auroc": float(roc_auc_score(is_real, p_real)),
        "p_real_brier": float(brier_score_loss(is_real, p_real)),
    }
    if held_out is not None:
        p_real = regression(held_out)
        is_real = held_out["is_real"].to_numpy(bool)
    of_candidates = None
    if len(candidates) >= MIN_OF_EACH:
        of_candidates = fit_logistic(candidates, candidates["is_real"], _CANDIDATE_PRIORS)
    return LesionModel(lesions=regression, candidates=of_candidates, limits=false_share_limits(p_real, is_real)), scores


def cross_fitted_p_real(features: pd.DataFrame, is_real: np.ndarray, patients: Sequence[str]) -> np.ndarray:
    """Return each lesion's `p_real` (lesions,) from a fit to other patients' lesions.

    Raises:
        NotFittedError: if true or false lesions are too rare.
    """
    folds = cross_fitting_folds(patients) if len(patients) else []
    for of_one_kind in (is_real, ~is_real):
        if of_one_kind.sum() < MIN_OF_EACH or sum(of_one_kind[fold].any() for fold in folds) < 2:
            raise NotFittedError(f"it needs {MIN_OF_EACH} true and {MIN_OF_EACH} false lesions, in several patients")
    p_real = np.empty(len(features))
    for fold in folds:
        p_real[fold] = fit_logistic(features[~fold], is_real[~fold], _LESION_PRIORS)(features[fold])
    return p_real


def false_share_limits(p_real: np.ndarray, is_real: np.ndarray) -> tuple[FalseShareLimit, ...]:
    """Find the lowest threshold for each whole per cent of false lesions, from lesions that the model has not seen.

    The false discovery rate of a threshold is estimated as (false + 1) / (kept + 1), over the lesions that reach it.
    Only the shares at which the threshold changes are returned. One that keeps all of these lesions is 0.
    """
    thresholds, places = np.unique(p_real, return_inverse=True)
    kept = np.bincount(places)[::-1].cumsum()[::-1]
    false = np.bincount(places, ~is_real)[::-1].cumsum()[::-1]
    rates = (false + 1) / (kept + 1)
    thresholds[:1] = 0
    limits: dict[float, float] = {}
    for share in _SHARES:
        if (rates <= share).any():
            limits.setdefault(float(thresholds[(rates <= share).argmax()]), float(share))
    return tuple(FalseShareLimit(share, threshold) for threshold, share in limits.items())
