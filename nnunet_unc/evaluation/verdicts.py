"""What a report's differences and intervals allow one to say. Each verdict rests on measures fixed in advance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.evaluation.cohort import CohortScore, Comparison
from nnunet_unc.evaluation.evaluate import LabelEvaluation
from nnunet_unc.evaluation.voxels import CANDIDATES, UNION_OF
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.intervals import MIN_PATIENTS, Estimate, SkewedEstimate
from nnunet_unc.metrics.measure import Direction, Need, Scale
from nnunet_unc.metrics.table import MEASURES, SIZE_BASELINES

_SMALL_DICE_GAIN, _SMALL_BRIER_GAIN = 0.01, 0.02
"""Smaller gains do not repay running several members. That of the Brier score is a share of one member's."""
_GUIDES = {Scale.LESION: ("lsu", "mean_entropy"), Scale.CASE: ("pairwise_dice", "mean_entropy")}
"""At each scale, the first of these that a run has is compared with size. The best of all would flatter it."""
_PROMISES = ("volume_coverage_empty", "volume_coverage_nonempty", "lesion_count_coverage", "generous_recall")
_SMALL_AREA_GAIN = 0.01
ROUNDING = 1e-12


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
    def min_patients(self) -> float:
        """The fewest patients with whom it gets an interval."""
        return self.estimate.min_patients if isinstance(self.estimate, SkewedEstimate) else MIN_PATIENTS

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
        return Reason.FEW_PATIENTS if self.n_patients < self.min_patients else Reason.FEW_INFORMATIVE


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
        """Better or worse if one of the two is so and the other does not gainsay it; `DIFFERENT` if they disagree."""
        outcomes = {part.outcome for part in (self.masks, self.probabilities) if part} - {Outcome.CANNOT_TELL}
        if len(outcomes) > 1:
            return Outcome.DIFFERENT
        return outcomes.pop() if outcomes else Outcome.CANNOT_TELL


def judge_comparison(comparison: Comparison) -> Gain:
    """Judge a run against its baseline: the masks by Dice, and the probabilities by log loss among the candidates."""
    region = UNION_OF[CANDIDATES]
    probabilities = None
    if (region, "nll") in comparison.metrics:
        probabilities = Difference("nll", comparison("nll", region), comparison.n_patients)
    return Gain(Difference("dice", comparison("dice"), comparison.n_patients), probabilities)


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
        return self.has_same_masks and (math.isnan(self.brier_gain) or self.brier_gain < _SMALL_BRIER_GAIN)


def judge_ensemble(score: CohortScore) -> EnsembleVerdict | None:
    """Judge what the ensemble gains over one of its members. A run in which some case has only one gets None."""
    n_members = max(score.members, default=1)
    if n_members == 1:
        return None
    whole = score.members[n_members]
    single = score.members[1]
    gains = {name: Difference(name, whole[name] - single[name], score.n_patients) for name in whole}
    brier_gain = 1 - float(ratio(whole["brier"].value, single["brier"].value)) if "brier" in whole else math.nan
    return EnsembleVerdict(gains["dice"], gains.get("brier"), n_members, brier_gain)


@dataclass(frozen=True)
class GuideVerdict:
    """A measure of uncertainty against size, as a predictor of errors.

    Attributes:
        guide: the name of the measure.
        baseline: the name of the measure of size.
        against_size: the area under its retention curve minus that of size.
    """

    guide: str
    baseline: str
    against_size: Difference

    @property
    def is_no_better(self) -> bool:
        """Whether a worthwhile gain over size is ruled out."""
        return self.against_size.estimate.low > -_SMALL_AREA_GAIN


def has_uncertainty(score: CohortScore) -> bool:
    """Say whether a run has any measure of uncertainty, which takes probabilities or several members."""
    return Need.PROBABILITIES in score.available or Need.MEMBERS in score.available


def judge_guide(score: CohortScore, scale: Scale) -> GuideVerdict | None:
    """Judge uncertainty as a guide to false lesions, or to poor cases. None if some item lacks every such measure."""
    for guide in _GUIDES[scale]:
        if MEASURES[guide].needs in score.available and guide in score.retention[scale]:
            name = f"retention_{scale}_{guide}_minus_size"
            return GuideVerdict(guide, SIZE_BASELINES[scale], Difference(name, score(name), score.n_patients))
    return None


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


def judge_raters(score: CohortScore) -> RaterVerdict | None:
    """Judge a run against the raters. Without raters the result is None."""
    if Need.RATERS not in score.available:
        return None
    names = ("ncc", "ncc_minus_outline", "model_minus_rater_dice")
    return RaterVerdict(*(Difference(name, score(name), score.n_patients) for name in names))


@dataclass(frozen=True)
class BoundsVerdict:
    """Whether conformal bounds kept their promises.

    Attributes:
        level: the share that they promise.
        shares: the share that was found for each promise that any case bears on, by the name of its measure.
    """

    level: float
    shares: Mapping[str, Estimate]

    @property
    def broken(self) -> list[str]:
        """The promises whose whole interval lies below the level."""
        return [name for name, share in self.shares.items() if share.high < self.level]

    @property
    def untested(self) -> list[str]:
        """The promises on which too few patients bear for an interval."""
        return [name for name, share in self.shares.items() if math.isnan(share.high)]

    @property
    def short(self) -> list[str]:
        """The promises whose share is below the level, whether by chance or not."""
        return [name for name, share in self.shares.items() if share.value < self.level - ROUNDING]


def judge_bounds(score: CohortScore, calibration: Calibration | None) -> BoundsVerdict | None:
    """Judge the bounds that a run got from its `calibration`. A run without bounds gets None."""
    bounds = calibration.labels[score.label].bounds if calibration else None
    shares = {name: score(name) for name in _PROMISES if not math.isnan(score(name).value)}
    return BoundsVerdict(bounds.level, shares) if bounds and shares else None


def worst_first(labels: Sequence[LabelEvaluation]) -> list[LabelEvaluation]:
    """Sort labels by the mean Dice of their first run. Those that no case has come last."""
    return sorted(labels, key=lambda label: float(np.nan_to_num(label.scores[0]("dice").value, nan=math.inf)))
