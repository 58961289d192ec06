"""Whether a run's uncertainty correlates with the inter-rater variance, and how its masks compare with the raters'."""

from dataclasses import dataclass
from enum import StrEnum, auto

from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.differences import Difference, Outcome, judge_difference
from nnunet_unc.metrics.measure import Need


class RaterCorrelation(StrEnum):
    """The correlation between uncertainty and inter-rater variance, against 0 and against that of the mask's outline.

    Attributes:
        ABOVE_OUTLINE, BELOW_OUTLINE: it is positive, and differs from the outline's beyond chance.
        POSITIVE: it is positive, but cannot be told from the outline's.
    """

    ABOVE_OUTLINE = auto()
    BELOW_OUTLINE = auto()
    POSITIVE = auto()
    NEGATIVE = auto()
    CANNOT_TELL = auto()


@dataclass(frozen=True)
class RaterVerdict:
    """A model against several raters.

    Attributes:
        ncc: the correlation between its uncertainty and their disagreement, against 0.
        beyond_outline: that correlation minus the one that the outline of its mask has.
        dice: its Dice with a rater, minus the Dice between two raters.
    """

    ncc: Difference
    beyond_outline: Difference
    dice: Difference

    @property
    def correlation(self) -> RaterCorrelation:
        """The conclusion. The outline is only consulted if the correlation is positive beyond chance."""
        if self.ncc.outcome == Outcome.WORSE:
            return RaterCorrelation.NEGATIVE
        if self.ncc.outcome != Outcome.BETTER:
            return RaterCorrelation.CANNOT_TELL
        by_outcome = {Outcome.BETTER: RaterCorrelation.ABOVE_OUTLINE, Outcome.WORSE: RaterCorrelation.BELOW_OUTLINE}
        return by_outcome.get(self.beyond_outline.outcome, RaterCorrelation.POSITIVE)


def judge_raters(score: CohortScore) -> RaterVerdict | None:
    """Judge a run against the raters. Without raters the result is None."""
    if Need.RATERS not in score.available:
        return None
    return RaterVerdict(
        ncc=judge_difference(score, "ncc"),
        beyond_outline=judge_difference(score, "ncc_minus_outline"),
        dice=judge_difference(score, "model_minus_rater_dice"),
    )
