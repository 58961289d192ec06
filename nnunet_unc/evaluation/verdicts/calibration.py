"""Whether a run's probabilities are miscalibrated beyond chance, and in which way."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Self

import numpy as np
from scipy.special import logit

from nnunet_unc.calibration import reliability
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.differences import ROUNDING, Reason
from nnunet_unc.evaluation.voxels import CANDIDATES, RegionCalibration

_FEW_VOXELS = 100
"""A share of so few voxels is uncertain by about 0.1, even if they were independent."""
_SMALL_GAP = 0.05
_LARGE_ACE = 0.15
_NOTABLE_SHARE_OUTSIDE = 0.05


class Miscalibration(StrEnum):
    """How probabilities are wrong: too near 0 and 1, too near the middle, or on one side of the truth throughout."""

    OVERCONFIDENT = auto()
    UNDERCONFIDENT = auto()
    TOO_HIGH = auto()
    TOO_LOW = auto()


@dataclass(frozen=True)
class ExampleBin:
    """A bin that shows how probabilities are wrong: its voxels, their mean probability, and their reference share."""

    voxels: int
    predicted: float
    observed: float


class Evidence(StrEnum):
    """How strongly the patients speak for a miscalibration.

    Attributes:
        BEYOND_CHANCE: a perfect model would show as much in about one cohort of twenty, or fewer.
        PROBABLE: a perfect model would seldom show as much, unless the cohort lacks a rare, extreme patient.
        INCONCLUSIVE: a perfect model might show as much, and so might one that is far off.
        NONE_FOUND: a perfect model might show as much, and a large error would have shown.
    """

    BEYOND_CHANCE = auto()
    PROBABLE = auto()
    INCONCLUSIVE = auto()
    NONE_FOUND = auto()


@dataclass(frozen=True)
class CalibrationVerdict:
    """Whether probabilities are further off than those of a perfect model on the same patients.

    Attributes:
        ece, ace: the gap between probability and reference, averaged over voxels and over bins.
        chance_ece, chance_ace: what a perfect model would seldom exceed, or NaN with too few patients.
        tendency: how the probabilities seem to be wrong, whether or not that is beyond chance.
        example: the bin with the largest gap of that kind.
        n_patients: the number of patients in the cohort.
        reference_outside: the share of the reference's voxels that lie outside the region, or NaN.
        has_failed_fold: whether a fold has failed, which blurs the probabilities and can hide overconfidence.
    """

    ece: float
    chance_ece: float
    ace: float
    chance_ace: float
    tendency: Miscalibration
    example: ExampleBin
    n_patients: int
    reference_outside: float
    has_failed_fold: bool

    @classmethod
    def of(cls, calibration: RegionCalibration, n_patients: int, *, has_failed_fold: bool = False) -> Self:
        """Judge the calibration of a region that has voxels."""
        estimates = calibration.estimates
        tendency = _tendency(calibration)
        return cls(
            ece=estimates["ece"].value,
            chance_ece=estimates["ece_perfect_high"].value,
            ace=estimates["ace"].value,
            chance_ace=estimates["ace_perfect_high"].value,
            tendency=tendency,
            example=_example_bin(calibration, tendency),
            n_patients=n_patients,
            reference_outside=estimates["reference_outside"].value if "reference_outside" in estimates else math.nan,
            has_failed_fold=has_failed_fold,
        )

    @property
    def evidence(self) -> Evidence:
        """The outcome of the test, which is on the ECE. The ACE only keeps full bins from hiding the others."""
        if self.ece > self.chance_ece + ROUNDING:
            return Evidence.BEYOND_CHANCE
        is_near = self.ece > self.chance_ece / reliability.RARE_PATIENT_MARGIN + ROUNDING
        if is_near or self.ace > self.chance_ace + ROUNDING:
            return Evidence.PROBABLE
        return Evidence.NONE_FOUND if self.chance_ace <= _LARGE_ACE else Evidence.INCONCLUSIVE

    @property
    def is_miscalibrated(self) -> bool:
        """Whether a miscalibration is at least probable."""
        return self.evidence in (Evidence.BEYOND_CHANCE, Evidence.PROBABLE)

    @property
    def is_slight(self) -> bool:
        """Whether the gaps are too small to matter for most uses."""
        return max(self.ece, self.ace) < _SMALL_GAP

    @property
    def is_serious(self) -> bool:
        """Whether the probabilities should not be relied on."""
        return self.has_failed_fold or (self.evidence == Evidence.BEYOND_CHANCE and not self.is_slight)

    @property
    def is_suspect(self) -> bool:
        """Whether the gaps are large enough to matter, though the cohort cannot tell them from chance."""
        return self.evidence == Evidence.INCONCLUSIVE and not self.is_slight

    @property
    def has_high_ace(self) -> bool:
        """Whether the ACE is above what a perfect model would seldom exceed."""
        return self.ace > self.chance_ace

    @property
    def omits_much_reference(self) -> bool:
        """Whether a notable share of the reference lies outside the region, and so is not judged."""
        return self.reference_outside >= _NOTABLE_SHARE_OUTSIDE

    @property
    def reason(self) -> Reason | None:
        """Why the evidence is inconclusive, or None if it is not."""
        if self.evidence != Evidence.INCONCLUSIVE:
            return None
        if not math.isnan(self.chance_ece):
            return Reason.WITHIN_CHANCE
        return Reason.FEW_PATIENTS if self.n_patients < reliability.MIN_PATIENTS else Reason.FEW_INFORMATIVE


def _excess(calibration: RegionCalibration, kind: Miscalibration) -> np.ndarray:
    """Return each bin's gap (bins,), signed to be positive for this kind of error. Empty bins get NaN."""
    histogram = calibration.histogram
    too_high = histogram.predicted - histogram.observed
    too_extreme = np.where(histogram.predicted >= 0.5, too_high, -too_high)
    return {
        Miscalibration.OVERCONFIDENT: too_extreme,
        Miscalibration.UNDERCONFIDENT: -too_extreme,
        Miscalibration.TOO_HIGH: too_high,
        Miscalibration.TOO_LOW: -too_high,
    }[kind]


def _tendency(calibration: RegionCalibration) -> Miscalibration:
    """Name the error by the fitted curve: too high or too low if it is so at both 1% and 99%, and else by its slope."""
    slope, intercept = (calibration.estimates[name].value for name in ("slope", "intercept"))
    if math.isnan(slope):  # there are too few distinct probabilities for a fit
        return max(Miscalibration, key=lambda kind: np.nanmean(_excess(calibration, kind)))
    if abs(intercept) > abs(slope - 1) * logit(0.99):
        return Miscalibration.TOO_LOW if intercept > 0 else Miscalibration.TOO_HIGH
    return Miscalibration.OVERCONFIDENT if slope < 1 else Miscalibration.UNDERCONFIDENT


def _example_bin(calibration: RegionCalibration, tendency: Miscalibration) -> ExampleBin:
    """Choose the bin that shows the tendency most. A nearly empty bin is taken only if no other shows it."""
    histogram = calibration.histogram
    excess = _excess(calibration, tendency)
    telling = (histogram.counts >= _FEW_VOXELS) & (excess > 0)
    index = np.nanargmax(np.where(telling, excess, np.nan) if telling.any() else excess)
    return ExampleBin(int(histogram.counts[index]), float(histogram.predicted[index]), float(histogram.observed[index]))


def judge_calibration(score: CohortScore) -> CalibrationVerdict | None:
    """Judge a run's probabilities among its candidates. Without probabilities or candidates the result is None."""
    if math.isnan(score("ece", CANDIDATES).value):
        return None
    return CalibrationVerdict.of(
        score.calibration[CANDIDATES], score.n_patients, has_failed_fold=bool(score.failed_folds)
    )


def has_sparse_mce_bin(score: CohortScore, region: str) -> bool:
    """Say whether a run's MCE in a region comes from a nearly empty bin."""
    return 0 < score("mce_voxels", region).value < _FEW_VOXELS
