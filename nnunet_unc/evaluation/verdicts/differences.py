"""Paired differences, judged by their 95% intervals."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from nnunet_unc.evaluation.cohort import CohortScore, Comparison
from nnunet_unc.evaluation.voxels import ALL, CANDIDATES, UNION_OF
from nnunet_unc.metrics.intervals import MIN_PATIENTS, ROUNDING, Estimate
from nnunet_unc.metrics.measure import Direction
from nnunet_unc.metrics.table import MEASURES


class Outcome(StrEnum):
    """Where the interval of a difference lies. `DIFFERENT` is for a measure that has no better side."""

    BETTER = auto()
    WORSE = auto()
    DIFFERENT = auto()
    CANNOT_TELL = auto()


class Reason(StrEnum):
    """Why something cannot be told.

    Attributes:
        UNDEFINED: the measure has no value on these cases.
        IDENTICAL: there is no difference in any patient.
        FEW_PATIENTS: the cohort is too small for a test.
        FEW_INFORMATIVE: the cohort is large enough, but too few of its patients bear on this value.
        WITHIN_CHANCE: there is a test, and chance alone may have given the value.
    """

    UNDEFINED = auto()
    IDENTICAL = auto()
    FEW_PATIENTS = auto()
    FEW_INFORMATIVE = auto()
    WITHIN_CHANCE = auto()


@dataclass(frozen=True)
class Difference:
    """A paired difference in one measure, judged by whether its 95% interval leaves out 0.

    Attributes:
        measure: the name of the measure.
        estimate: the difference.
        n_patients: the number of patients in the cohort.
    """

    measure: str
    estimate: Estimate
    n_patients: int

    @property
    def outcome(self) -> Outcome:
        """Whether it is better or worse than 0, beyond chance."""
        is_above = self.estimate.low > 0
        is_below = self.estimate.high < 0
        if not is_above and not is_below:
            return Outcome.CANNOT_TELL
        direction = MEASURES[self.measure].direction
        if direction == Direction.HIGHER:
            return Outcome.BETTER if is_above else Outcome.WORSE
        if direction == Direction.LOWER:
            return Outcome.BETTER if is_below else Outcome.WORSE
        return Outcome.DIFFERENT

    @property
    def reason(self) -> Reason | None:
        """Why the outcome cannot be told, or None if it can."""
        if self.outcome != Outcome.CANNOT_TELL:
            return None
        if math.isnan(self.estimate.value):
            return Reason.UNDEFINED
        if not math.isnan(self.estimate.low):
            return Reason.WITHIN_CHANCE
        if abs(self.estimate.value) < ROUNDING and not self.estimate.n_informative:
            return Reason.IDENTICAL
        return Reason.FEW_PATIENTS if self.n_patients < MIN_PATIENTS else Reason.FEW_INFORMATIVE


def has_intervals(n_patients: int) -> bool:
    """Say whether a cohort is large enough for any interval."""
    return n_patients >= MIN_PATIENTS


def judge_difference(source: CohortScore | Comparison, measure: str, region: str = ALL) -> Difference:
    """Test against 0 either a difference between two runs, or one run's measure that is a difference in itself."""
    return Difference(measure, source(measure, region), source.n_patients)


@dataclass(frozen=True)
class Gain:
    """One set of predictions against another.

    Attributes:
        masks: the difference in Dice.
        probabilities: the difference in a score of the probabilities, or None if either side has none.
    """

    masks: Difference
    probabilities: Difference | None

    @property
    def outcome(self) -> Outcome:
        """Better or worse if either of the two is so, or `DIFFERENT` if they contradict each other."""
        outcomes = {part.outcome for part in (self.masks, self.probabilities) if part} - {Outcome.CANNOT_TELL}
        if len(outcomes) > 1:
            return Outcome.DIFFERENT
        return outcomes.pop() if outcomes else Outcome.CANNOT_TELL


def judge_comparison(comparison: Comparison) -> Gain:
    """Judge a run against its baseline: the masks by Dice, and the probabilities by log loss among the candidates."""
    region = UNION_OF[CANDIDATES]
    probabilities = judge_difference(comparison, "nll", region) if (region, "nll") in comparison.metrics else None
    return Gain(judge_difference(comparison, "dice"), probabilities)
