"""Whether uncertainty ranks false lesions, or poor cases, better than their size does."""

from dataclasses import dataclass
from enum import StrEnum, auto

from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.differences import Difference, judge_difference
from nnunet_unc.metrics.measure import Need, Scale
from nnunet_unc.metrics.table import MEASURES, SIZE_BASELINES

_SMALL_AUROC_GAIN = 0.02
_SOURCES_OF_UNCERTAINTY = {Need.PROBABILITIES, Need.MEMBERS, Need.P_REAL, Need.EXPECTED_DICE}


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
        against_size: its AUROC minus that of size.
        is_fitted: whether it is the one that a calibration fits.
    """

    predictor: str
    baseline: str
    against_size: Difference
    is_fitted: bool = False

    @property
    def is_no_better(self) -> bool:
        """Whether a worthwhile gain over size is ruled out."""
        return self.against_size.estimate.high < _SMALL_AUROC_GAIN


def has_uncertainty(score: CohortScore) -> bool:
    """Say whether a run has any measure of uncertainty, which takes probabilities, several members or a calibration."""
    return not score.available.isdisjoint(_SOURCES_OF_UNCERTAINTY)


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
    """Judge uncertainty as a predictor of false lesions or poor cases. None if no item has any such measure.

    The first predictor that the run has is compared with size. The best of all would flatter it.
    """
    size = SIZE_BASELINES[scale]
    for predictor in score.discrimination[scale].predictors:
        needs = MEASURES[predictor].needs
        if predictor != size and needs in score.available:
            against_size = judge_difference(score, f"auroc_{scale}_{predictor}_minus_size")
            return RankingVerdict(predictor, size, against_size, is_fitted=needs in (Need.P_REAL, Need.EXPECTED_DICE))
    return None
