"""The Dice that a case's mask is likely to have, judged without a reference.

The estimate is a regression. The lower bound and the verdicts of `triage` rest on the soft Dice confidence alone, which
nothing is fitted to, so that every patient of the calibration can give a conformal score.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from scipy.special import expit, logit

from nnunet_unc.calibration.bounds.intervals import MaskSize, total_uncertainty
from nnunet_unc.calibration.conformal import conformal_quantile, constant_errors, scans_per_patient
from nnunet_unc.io.json_model import Part, Share
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.uncertainty.findings import Assessment

UnitInterval = Annotated[float, Field(ge=0, le=1)]
_INVERSE_PENALTY = 3.0
_LOWEST_USEFUL_BOUND = 0.1
"""A lower bound of Dice that lies below this for most masks says no more than 0 does."""


class CaseSignals(Part):
    """What the probabilities and the members say about the mask of one label in one case.

    Attributes:
        confidence: the soft Dice confidence (Borges et al. 2024), 2 sum(p m) / (sum(p) + sum(m)), for the raw
            probability p and the mask m. For an empty mask it is 1 minus the highest probability.
        max_probability: the highest raw probability.
        pairwise_dice: the mean Dice between the members, or None if there is only one.
        voxels, lesions: as in `MaskSize`.
        doubt: the stored name of its `uncertainty`.
    """

    confidence: UnitInterval
    max_probability: UnitInterval
    pairwise_dice: UnitInterval | None
    voxels: NonNegativeInt
    lesions: NonNegativeInt
    doubt: NonNegativeFloat

    @classmethod
    def of(cls, probability: BoxedMap, assessment: Assessment) -> "CaseSignals":
        """Compute them from the label's raw probability and the assessment of its mask."""
        lesions = assessment.lesions.components
        pairwise_dice = assessment.case["pairwise_dice"]
        highest = min(float(probability.values.max(initial=0)), 1)
        voxels = int(lesions.sizes.sum())
        confidence = 1 - highest
        if voxels:
            inside = (assessment.lesions.means(probability) * lesions.sizes).sum()
            confidence = min(float(2 * inside / (probability.values.sum(dtype=np.float64) + voxels)), 1)
        return cls(
            confidence=confidence,
            max_probability=highest,
            pairwise_dice=None if np.isnan(pairwise_dice) else pairwise_dice,
            voxels=voxels,
            lesions=len(lesions),
            doubt=total_uncertainty(probability.values),
        )

    @property
    def size(self) -> MaskSize:
        """What the intervals for the volume and the number of lesions are made from."""
        return MaskSize(self.voxels, self.lesions, self.doubt)

    def features(self) -> list[float]:
        """Return the six inputs of the regression. An empty mask has only the first and the last."""
        highest = _log_odds(self.max_probability, 0.0001)
        if not self.voxels:
            return [1, 0, 0, 0, 0, highest]
        agreement = 0 if self.pairwise_dice is None else _log_odds(self.pairwise_dice, 0.01)
        return [0, _log_odds(self.confidence, 0.01), agreement, highest, float(np.log1p(self.voxels)), 0]


def _log_odds(share: float, margin: float) -> float:
    return float(logit(min(max(share, margin), 1 - margin)))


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


class CaseModel(Part):
    """What the calibration's cases say about the Dice of one label's masks.

    Attributes:
        threshold: the threshold on the raw probability that made those masks, or None with several exclusive classes.
        coefficients, intercept: the log-odds of the expected Dice are linear in `CaseSignals.features`. Formats 2 and 3
            lack the last coefficient.
        level: the share of new cases whose Dice is at least their lower bound.
        margin: how far that bound lies below the confidence, or None if the cases support no useful bound. It is for
            non-empty masks. Formats 2 and 3 fitted it on all masks.
        scores: the confidence and the Dice of each case, in ascending order.
        keys: the scan of each of the scores. Formats 2 and 3 have none.
        patients: the number of patients that those cases come from.
        scans_per_patient: the number of cases that a case's patient has, on average over the cases.
    """

    threshold: Share | None
    coefficients: Annotated[tuple[float, ...], Field(min_length=5, max_length=6)]
    intercept: float
    level: Share
    margin: float | None
    scores: tuple[tuple[UnitInterval, UnitInterval], ...]
    keys: tuple[ScanKey, ...] = ()
    patients: PositiveInt
    scans_per_patient: PositiveFloat

    @model_validator(mode="after")
    def _has_scores(self) -> Self:
        if len(self.scores) < self.patients or self.scans_per_patient < 1:
            raise ValueError("each patient needs a score")
        if self.keys and not len(self.scores) == len(self.keys) == len({key.scan for key in self.keys}):
            raise ValueError("each score needs a scan of its own")
        return self

    def expected_dice(self, signals: CaseSignals) -> float:
        """Estimate the mean Dice of the masks that have these signals. NaN if no such kind of mask was fitted on."""
        if self.keys and all(key.is_empty == bool(signals.voxels) for key in self.keys):
            return np.nan
        features = signals.features()[: len(self.coefficients)]
        return float(expit(np.dot(self.coefficients, features) + self.intercept))

    def dice_low(self, signals: CaseSignals) -> float:
        """Return the conformal lower bound of a mask's Dice, at most the estimate, or NaN if there is none."""
        if self.margin is None or (self.keys and not signals.voxels):
            return np.nan
        return max(min(signals.confidence - self.margin, self.expected_dice(signals)), 0)

    def columns(self, signals: CaseSignals) -> dict[str, float]:
        """Return both, as columns of cases.csv and triage.csv."""
        return {"expected_dice": self.expected_dice(signals), "dice_low": self.dice_low(signals)}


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


def fit_case_model(cases: Mapping[tuple[int, int], ScoredCase], threshold: float | None, level: float) -> CaseModel:
    """Fit the estimate by logistic regression with a fractional outcome, and the bound by conformal prediction.

    Args:
        cases: each case under the numbers that `number_scans` gave it.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scored = list(cases.values())
    dice = np.array([case.dice for case in scored])
    patients = [case.patient for case in scored]
    scaler = StandardScaler()
    features = scaler.fit_transform([case.signals.features() for case in scored])
    # A case with a Dice of d enters as a success with the weight d, and as a failure with the weight 1 - d.
    weights = np.concatenate([dice, 1 - dice]).clip(1e-6)
    regression = LogisticRegression(C=_INVERSE_PENALTY, tol=1e-8, max_iter=1000)
    regression.fit(np.vstack([features, features]), np.repeat([1, 0], len(scored)), weights)
    coefficients = regression.coef_[0] / scaler.scale_
    rows = sorted(
        ((case.signals.confidence, case.dice), ScanKey(*numbers, is_empty=not case.signals.voxels))
        for numbers, case in cases.items()
    )
    return CaseModel(
        threshold=threshold,
        coefficients=coefficients.tolist(),
        intercept=regression.intercept_[0] - coefficients @ scaler.mean_,
        level=level,
        margin=_fit_margin([case for case in scored if case.signals.voxels], level),
        scores=tuple(score for score, _ in rows),
        keys=tuple(key for _, key in rows),
        patients=len(set(patients)),
        scans_per_patient=scans_per_patient(patients),
    )


def _fit_margin(cases: Sequence[ScoredCase], level: float) -> float | None:
    """Fit the margin on the non-empty masks. Returns None if their bound would say no more than a constant."""
    confidences = np.array([case.signals.confidence for case in cases])
    dice = np.array([case.dice for case in cases])
    margin = conformal_quantile(confidences - dice, [case.patient for case in cases], level)
    if margin is None or constant_errors(confidences - dice).mean() >= constant_errors(dice).mean():
        return None
    return margin if np.median(confidences) - margin >= _LOWEST_USEFUL_BOUND else None
