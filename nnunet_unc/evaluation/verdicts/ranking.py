"""Whether uncertainty ranks false lesions, or poor cases, better than their size does."""

from dataclasses import dataclass
from enum import StrEnum, auto

from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.differences import Difference, judge_difference
from nnunet_unc.metrics.measure import Need, Scale
from nnunet_unc.metrics.table import MEASURES, SIZE_BASELINES

_PREDICTORS = {Scale.LESION: ("lsu", "mean_entropy"), Scale.CASE: ("pairwise_dice", "mean_entropy")}
"""At each scale, the first of these that a run has is compared with size. The best of all would flatter it."""
_SMALL_AREA_GAIN = 0.01


class RankingObstacle(StrEnum):
    """Why no order of the lesions or cases could be better than another."""

    NO_PREDICTION = auto()
    NO_FALSE_LESION = auto()
    NO_TRUE_LESION = auto()
    FEWER_THAN_TWO_CASES = auto()
    PERFECT_MASKS = auto()
    NO_OVERLAP = auto()


@dataclass(frozen=True)
class RankingVerdict:
    """A measure of uncertainty against size, as a predictor of errors.

    Attributes:
        predictor: the name of the measure.
        baseline: the name of the measure of size.
        against_size: the area under its retention curve minus that of size.
    """

    predictor: str
    baseline: str
    against_size: Difference

    @property
    def is_no_better(self) -> bool:
        """Whether a worthwhile gain over size is ruled out."""
        return self.against_size.estimate.low > -_SMALL_AREA_GAIN


def has_uncertainty(score: CohortScore) -> bool:
    """Say whether a run has any measure of uncertainty, which takes probabilities or several members."""
    return Need.PROBABILITIES in score.available or Need.MEMBERS in score.available


def ranking_obstacle(score: CohortScore, scale: Scale) -> RankingObstacle | None:
    """Say why a run's lesions or cases cannot be ranked by their errors, or return None if they can."""
    if not score("lesions").value:
        return RankingObstacle.NO_PREDICTION
    if scale == Scale.LESION:
        by_precision = {1.0: RankingObstacle.NO_FALSE_LESION, 0.0: RankingObstacle.NO_TRUE_LESION}
        return by_precision.get(score("lesion_precision").value)
    if score("dice_cases").value < 2:
        return RankingObstacle.FEWER_THAN_TWO_CASES
    by_dice = {1.0: RankingObstacle.PERFECT_MASKS, 0.0: RankingObstacle.NO_OVERLAP}
    return by_dice.get(score("dice").value)


def judge_ranking(score: CohortScore, scale: Scale) -> RankingVerdict | None:
    """Judge uncertainty as a predictor of false lesions or poor cases. None if some item lacks every such measure."""
    for predictor in _PREDICTORS[scale]:
        if MEASURES[predictor].needs in score.available and predictor in score.retention[scale]:
            against_size = judge_difference(score, f"retention_{scale}_{predictor}_minus_size")
            return RankingVerdict(predictor, SIZE_BASELINES[scale], against_size)
    return None
