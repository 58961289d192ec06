"""Whether an ensemble is worth its cost: all of its members against one."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.differences import Difference, Gain, Outcome, Reason
from nnunet_unc.metrics.additive import ratio

_SMALL_DICE_GAIN = 0.01
"""A smaller gain does not repay running several members."""
_SMALL_BRIER_GAIN = 0.02
"""The same for the Brier score, as a share of one member's."""


class EnsembleBenefit(StrEnum):
    """What the ensemble adds to one member.

    Attributes:
        BETTER, WORSE: its masks, its probabilities or both are so beyond chance.
        MIXED: the one is better, and the other worse.
        NEGLIGIBLE: one member does about as well, so the others add only their uncertainty.
        NONE_FOR_MASKS: a worthwhile gain in Dice is ruled out, and that in the Brier score is not.
    """

    BETTER = auto()
    WORSE = auto()
    MIXED = auto()
    NEGLIGIBLE = auto()
    NONE_FOR_MASKS = auto()
    CANNOT_TELL = auto()


@dataclass(frozen=True)
class EnsembleVerdict(Gain):
    """All of a run's members against one, in Dice and in the Brier score.

    Attributes:
        n_members: how many members the run has.
        brier_gain: the share by which they lower the Brier score, or NaN if that is not defined.
    """

    n_members: int
    brier_gain: float

    @property
    def has_same_masks(self) -> bool:
        """Whether a worthwhile gain in Dice is ruled out."""
        return self.masks.reason == Reason.IDENTICAL or self.masks.estimate.high < _SMALL_DICE_GAIN

    @property
    def is_negligible(self) -> bool:
        """Whether one member does about as well. Averaging always lowers the Brier score, so its size counts."""
        return self.has_same_masks and self.brier_gain < _SMALL_BRIER_GAIN

    @property
    def lowers_brier(self) -> bool:
        """Whether the ensemble's Brier score is lower by more than rounding, be that chance or not."""
        return self.probabilities is not None and self.probabilities.reason != Reason.IDENTICAL and self.brier_gain > 0

    @property
    def benefit(self) -> EnsembleBenefit:
        """The conclusion. A gain that is beyond chance may still be negligible, but a loss always counts."""
        if self.outcome == Outcome.WORSE:
            return EnsembleBenefit.WORSE
        if self.is_negligible:
            return EnsembleBenefit.NEGLIGIBLE
        if self.outcome == Outcome.DIFFERENT:
            return EnsembleBenefit.MIXED
        has_better_probabilities = self.probabilities is not None and self.probabilities.outcome == Outcome.BETTER
        if self.has_same_masks and not has_better_probabilities:
            return EnsembleBenefit.NONE_FOR_MASKS
        return EnsembleBenefit.BETTER if self.outcome == Outcome.BETTER else EnsembleBenefit.CANNOT_TELL


def judge_ensemble(score: CohortScore) -> EnsembleVerdict | None:
    """Judge what the ensemble gains over one of its members. A run without scores by members gets None."""
    n_members = max(score.members, default=1)
    if n_members == 1:
        return None
    whole = score.members[n_members]
    single = score.members[1]
    gains = {name: Difference(name, whole[name] - single[name], score.n_patients) for name in whole}
    brier_gain = 1 - float(ratio(whole["brier"].value, single["brier"].value)) if "brier" in whole else math.nan
    return EnsembleVerdict(gains["dice"], gains.get("brier"), n_members, brier_gain)
