"""The Dice that a case's mask is likely to have, and the score that `triage` ranks it by.

No case gives a score to a regression that was fitted on it. So held-out cases alone are ranked by the soft Dice
confidence, which nothing is fitted to. With training cases, the score is the regression's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nnunet_unc.calibration.case_signals import FEATURES, CaseSignals
from nnunet_unc.calibration.conformal import conformal_quantile, constant_errors, scans_per_patient
from nnunet_unc.calibration.logistic import NARROW_PRIOR, WIDE_PRIOR, LogisticModel, cross_fitting_folds, fit_logistic
from nnunet_unc.io.json_model import Part, Share, UnitInterval

_NON_EMPTY_PRIORS = {
    "confidence_log_odds": WIDE_PRIOR,
    "log_size": NARROW_PRIOR,
    "entropy": NARROW_PRIOR,
    "log_elongation": NARROW_PRIOR,
}
_EMPTY_PRIORS = {"peak_log_odds": WIDE_PRIOR}
_LOWEST_USEFUL_BOUND = 0.1
"""A lower bound of Dice that lies below this for most masks says no more than 0 does."""


@dataclass(frozen=True)
class ScoredCase:
    """A case of the calibration. Its `dice` against the reference is 1 if both masks are empty."""

    patient: str
    signals: CaseSignals
    dice: float


class ScanKey(NamedTuple):
    """Which scan a score belongs to. The numbers are the same for all labels, and say nothing of any name."""

    scan: NonNegativeInt
    patient: NonNegativeInt
    is_empty: bool


class DiceRegression(Part):
    """Logistic regressions of a mask's Dice, as a fractional outcome, on `CaseSignals.features`.

    Attributes:
        non_empty, empty: the one for each kind of mask, or None if there was no such mask to fit on.
        reads_mean_logits: whether they were fitted on the probability of the members' mean logit, which is on one scale
            for a fold and for an ensemble. Formats 2 to 4 read the raw probability.
    """

    non_empty: LogisticModel | None
    empty: LogisticModel | None
    reads_mean_logits: bool = True

    @model_validator(mode="after")
    def _knows_its_features(self) -> Self:
        for model in filter(None, (self.non_empty, self.empty)):
            model.require_features(FEATURES)
        return self

    @classmethod
    def fit(cls, cases: Sequence[ScoredCase]) -> "DiceRegression":
        """Fit both."""
        return cls(
            non_empty=_fit([case for case in cases if case.signals.voxels], _NON_EMPTY_PRIORS),
            empty=_fit([case for case in cases if not case.signals.voxels], _EMPTY_PRIORS),
        )

    def expected_dice(self, signals: CaseSignals) -> float:
        """Estimate the mean Dice of the masks that have these signals. NaN if no such kind of mask was fitted on."""
        model = self.non_empty if signals.voxels else self.empty
        return float(model(signals.features(of_mean_logits=self.reads_mean_logits))) if model else np.nan

    def score(self, signals: CaseSignals) -> float:
        """Apply the regression to the raw probability, or return the confidence if there is none for such a mask.

        The mean of several folds' probabilities is softer where they disagree, which lowers the score. That is the
        safety margin of a threshold that single folds have set.
        """
        model = self.non_empty if signals.voxels else self.empty
        return float(model(signals.features(of_mean_logits=False))) if model else signals.confidence


def _fit(cases: Sequence[ScoredCase], priors: Mapping[str, float]) -> LogisticModel | None:
    features = pd.DataFrame([case.signals.features(of_mean_logits=True) for case in cases])
    return fit_logistic(features, [case.dice for case in cases], priors) if cases else None


class CaseModel(Part):
    """What the calibration's cases say about the Dice of one label's masks.

    Attributes:
        threshold: the threshold on the raw probability that made those masks, or None with several exclusive classes.
        regression: gives the expected Dice.
        ranks_by: what a mask's score is: its "confidence", or `DiceRegression.score`.
        level: the share of new cases whose Dice is at least their lower bound.
        margin: how far that bound lies below the confidence, or None if the cases support no useful bound. It is for
            non-empty masks. Formats 2 and 3 fitted it on all masks.
        scores: the score and the Dice of each case, in ascending order.
        keys: the scan of each of the scores. Formats 2 and 3 have none.
        patients: the number of patients that those cases come from.
        scans_per_patient: the number of cases that a case's patient has, on average over the cases.
    """

    threshold: Share | None
    regression: DiceRegression
    ranks_by: Literal["confidence", "regression"] = "confidence"
    level: Share
    margin: float | None
    scores: tuple[tuple[UnitInterval, UnitInterval], ...]
    keys: tuple[ScanKey, ...] = ()
    patients: PositiveInt
    scans_per_patient: PositiveFloat

    @model_validator(mode="before")
    @classmethod
    def _read_any_format(cls, content: Any) -> Any:
        return _from_format_4(content) if isinstance(content, dict) and "coefficients" in content else content

    @model_validator(mode="after")
    def _has_scores(self) -> Self:
        if len(self.scores) < self.patients or self.scans_per_patient < 1:
            raise ValueError("each patient needs a score")
        if self.keys and not len(self.scores) == len(self.keys) == len({key.scan for key in self.keys}):
            raise ValueError("each score needs a scan of its own")
        return self

    def score(self, signals: CaseSignals) -> float:
        """Return what `triage` ranks a mask by, from 0 to 1."""
        return self.regression.score(signals) if self.ranks_by == "regression" else signals.confidence

    def expected_dice(self, signals: CaseSignals) -> float:
        """Return the regression's estimate of a mask's Dice, or NaN if it has none."""
        return self.regression.expected_dice(signals)

    def dice_low(self, signals: CaseSignals) -> float:
        """Return the conformal lower bound of a mask's Dice, at most the estimate, or NaN if there is none."""
        if self.margin is None or (self.keys and not signals.voxels):
            return np.nan
        return max(min(signals.confidence - self.margin, self.expected_dice(signals)), 0)

    def columns(self, signals: CaseSignals) -> dict[str, float]:
        """Return both, as columns of cases.csv and triage.csv."""
        return {"expected_dice": self.expected_dice(signals), "dice_low": self.dice_low(signals)}


def _from_format_4(content: dict[str, Any]) -> dict[str, Any]:
    """Formats 2 to 4 had one regression for both kinds of mask. Formats 2 and 3 lack its sixth coefficient."""
    try:
        is_empty, confidence, agreement, peak, voxels, *peak_if_empty = map(float, content["coefficients"])
        intercept = float(content["intercept"])
        kinds = {bool(key[2]) for key in content.get("keys", ())} or {False, True}
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError("it needs coefficients, an intercept and keys of numbers") from error
    coefficients = {
        "confidence_log_odds": confidence,
        "pairwise_dice_log_odds": agreement,
        "peak_log_odds": peak,
        "log_voxels": voxels,
    }
    non_empty = {"coefficients": coefficients, "intercept": intercept}
    empty = {"coefficients": {"peak_log_odds": sum(peak_if_empty)}, "intercept": intercept + is_empty}
    regression = {
        "non_empty": non_empty if False in kinds else None,
        "empty": empty if True in kinds else None,
        "reads_mean_logits": False,
    }
    kept = {name: value for name, value in content.items() if name not in ("coefficients", "intercept")}
    return kept | {"regression": regression}


def number_scans(cases: Sequence[Sequence[ScoredCase]]) -> list[tuple[int, int]]:
    """Number the scans and their patients in the order of their scores, so that no number tells whose scan it is.

    Args:
        cases: for each scan, the score of each label.

    Returns:
        Each scan's number and its patient's.
    """
    order = sorted(range(len(cases)), key=lambda scan: [(each.signals.confidence, each.dice) for each in cases[scan]])
    patients: dict[str, int] = {}
    numbers = {
        scan: (number, patients.setdefault(cases[scan][0].patient, len(patients))) for number, scan in enumerate(order)
    }
    return [numbers[scan] for scan in range(len(cases))]


NumberedCases = Mapping[tuple[int, int], ScoredCase]
"""Each case under the numbers that `number_scans` gave it."""


def fit_case_model(
    held_out: NumberedCases, threshold: float | None, level: float, training: Sequence[ScoredCase] = ()
) -> CaseModel:
    """Take the scores and the bound from held-out cases. The regression is fitted on `training`, if there are any."""
    cases = list(held_out.values())
    regression = DiceRegression.fit(training or cases)
    scores = [regression.score(case.signals) if training else case.signals.confidence for case in cases]
    return CaseModel(
        threshold=threshold,
        regression=regression,
        ranks_by="regression" if training else "confidence",
        level=level,
        margin=_fit_margin([case for case in cases if case.signals.voxels], level),
        **_evidence(held_out, scores),
    )


def fit_cross_validated_model(training: NumberedCases, threshold: float | None, level: float) -> CaseModel:
    """Fit the regression on out-of-fold cases, and score each of them by a fit to other patients. There is no bound."""
    cases = list(training.values())
    scores = np.empty(len(cases))
    for fold in cross_fitting_folds([case.patient for case in cases]):
        regression = DiceRegression.fit([cases[number] for number in np.flatnonzero(~fold)])
        scores[fold] = [regression.score(cases[number].signals) for number in np.flatnonzero(fold)]
    return CaseModel(
        threshold=threshold,
        regression=DiceRegression.fit(cases),
        ranks_by="regression",
        level=level,
        margin=None,
        **_evidence(training, scores.tolist()),
    )


def _evidence(cases: NumberedCases, scores: Sequence[float]) -> dict[str, Any]:
    """Return the fields of `CaseModel` from which `triage` takes its thresholds."""
    patients = [case.patient for case in cases.values()]
    rows = sorted(
        ((score, case.dice), ScanKey(*numbers, is_empty=not case.signals.voxels))
        for (numbers, case), score in zip(cases.items(), scores, strict=True)
    )
    return {
        "scores": tuple(score for score, _ in rows),
        "keys": tuple(key for _, key in rows),
        "patients": len(set(patients)),
        "scans_per_patient": scans_per_patient(patients),
    }


def _fit_margin(cases: Sequence[ScoredCase], level: float) -> float | None:
    """Fit the margin on the non-empty masks. Returns None if their bound would say no more than a constant."""
    confidences = np.array([case.signals.confidence for case in cases])
    dice = np.array([case.dice for case in cases])
    margin = conformal_quantile(confidences - dice, [case.patient for case in cases], level)
    if margin is None or constant_errors(confidences - dice).mean() >= constant_errors(dice).mean():
        return None
    return margin if np.median(confidences) - margin >= _LOWEST_USEFUL_BOUND else None
