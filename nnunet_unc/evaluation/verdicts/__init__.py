"""What a report's estimates allow one to say. Each verdict rests on measures and limits that are fixed in advance."""

from nnunet_unc.evaluation.verdicts.advice import advise
from nnunet_unc.evaluation.verdicts.bounds import judge_bounds
from nnunet_unc.evaluation.verdicts.calibration import finds_nothing, has_sparse_mce_bin, judge_calibration
from nnunet_unc.evaluation.verdicts.differences import has_intervals, judge_comparison, judge_difference
from nnunet_unc.evaluation.verdicts.ensemble import judge_ensemble
from nnunet_unc.evaluation.verdicts.labels import worst_calibrated, worst_first
from nnunet_unc.evaluation.verdicts.ranking import has_uncertainty, judge_ranking, ranking_obstacle
from nnunet_unc.evaluation.verdicts.raters import judge_raters

__all__ = [
    "advise",
    "finds_nothing",
    "has_intervals",
    "has_sparse_mce_bin",
    "has_uncertainty",
    "judge_bounds",
    "judge_calibration",
    "judge_comparison",
    "judge_difference",
    "judge_ensemble",
    "judge_ranking",
    "judge_raters",
    "ranking_obstacle",
    "worst_calibrated",
    "worst_first",
]
