"""Whether a run's probabilities are miscalibrated beyond chance."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Self

from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.curve import FEW_VOXELS, SMALL_GAP, Curve, describe_curve
from nnunet_unc.evaluation.verdicts.differences import Reason
from nnunet_unc.evaluation.voxels import CANDIDATES, RegionCalibration
from nnunet_unc.metrics import sign_flips
from nnunet_unc.metrics.intervals import Estimate

LARGE_GAP = 0.1
"""A model is cleared only if the intervals of its ECE and its ACE lie below this."""
_NOTABLE_SHARE_OUTSIDE = 0.05


class Evidence(StrEnum):
    """How strongly the patients speak for a miscalibration.

    Attributes:
        BEYOND_CHANCE: the sign-flip test of the ECE rejects a calibrated model.
        INCONCLUSIVE: it does not, but the model may still be far off.
        NONE_FOUND: it does not, and the intervals of the ECE and the ACE rule out a large gap.
    """

    BEYOND_CHANCE = auto()
    INCONCLUSIVE = auto()
    NONE_FOUND = auto()


@dataclass(frozen=True)
class CalibrationVerdict:
    """Whether probabilities are further off than those of a perfect model on the same patients.

    Attributes:
        ece, ace: the gap between probability and reference, averaged over voxels and over bins.
        p_value: that of the ECE, or NaN with too few patients.
        curve: how the probabilities seem to be wrong, whether or not that is beyond chance.
        n_patients: the number of patients in the cohort.
        reference_outside: the share of the reference's voxels that lie outside the region, or NaN.
        has_failed_fold: whether a fold has failed, which blurs the probabilities and can hide overconfidence.
    """

    ece: Estimate
    ace: Estimate
    p_value: float
    curve: Curve
    n_patients: int
    reference_outside: float
    has_failed_fold: bool

    @classmethod
    def of(cls, calibration: RegionCalibration, n_patients: int, *, has_failed_fold: bool = False) -> Self:
        """Judge the calibration of a region that has voxels."""
        estimates = calibration.estimates
        return cls(
            ece=estimates["ece"],
            ace=estimates["ace"],
            p_value=estimates["ece_p_value"].value,
            curve=describe_curve(calibration.histogram),
            n_patients=n_patients,
            reference_outside=estimates["reference_outside"].value if "reference_outside" in estimates else math.nan,
            has_failed_fold=has_failed_fold,
        )

    @property
    def is_miscalibrated(self) -> bool:
        """Whether the test rejects a calibrated model."""
        return self.p_value <= sign_flips.LEVEL

    @property
    def evidence(self) -> Evidence:
        """The conclusion. The ACE keeps a few full bins from clearing the others."""
        if self.is_miscalibrated:
            return Evidence.BEYOND_CHANCE
        return (
            Evidence.NONE_FOUND if self._rules_out(LARGE_GAP, self.ece.high, self.ace.high) else Evidence.INCONCLUSIVE
        )

    @property
    def is_slight(self) -> bool:
        """Whether the gaps are too small to matter for most uses."""
        return self._rules_out(SMALL_GAP, self.ece.value, self.ace.value)

    def _rules_out(self, limit: float, *gaps: float) -> bool:
        """Say whether the gaps are below a limit. That counts only if the region holds most of the reference."""
        return all(gap < limit for gap in gaps) and not self.reference_outside > 0.5

    @property
    def is_serious(self) -> bool:
        """Whether the probabilities should not be relied on."""
        return self.has_failed_fold or (self.is_miscalibrated and not self.is_slight)

    @property
    def is_suspect(self) -> bool:
        """Whether the gaps are large enough to matter, though the cohort cannot tell them from chance."""
        return self.evidence == Evidence.INCONCLUSIVE and not self.is_slight

    @property
    def omits_much_reference(self) -> bool:
        """Whether a notable share of the reference lies outside the region, and so is not judged."""
        return self.reference_outside >= _NOTABLE_SHARE_OUTSIDE

    @property
    def reason(self) -> Reason | None:
        """Why the evidence is inconclusive, or None if it is not."""
        if self.evidence != Evidence.INCONCLUSIVE:
            return None
        if not math.isnan(self.p_value):
            return Reason.WITHIN_CHANCE
        return Reason.FEW_PATIENTS if self.n_patients < sign_flips.MIN_PATIENTS else Reason.FEW_INFORMATIVE


def finds_nothing(score: CohortScore) -> bool:
    """Say whether the references hold the label, and no mask touches it. Nothing else is then worth judging."""
    return score("reference_lesions").value > 0 and score("dice").value == 0


def judge_calibration(score: CohortScore) -> CalibrationVerdict | None:
    """Judge a run's probabilities among its candidates. If it has none, or finds nothing, the result is None."""
    if finds_nothing(score) or math.isnan(score("ece", CANDIDATES).value):
        return None
    return CalibrationVerdict.of(
        score.calibration[CANDIDATES], score.n_patients, has_failed_fold=bool(score.failed_folds)
    )


def has_sparse_mce_bin(score: CohortScore, region: str) -> bool:
    """Say whether a run's MCE in a region comes from a nearly empty bin."""
    return 0 < score("mce_voxels", region).value < FEW_VOXELS
