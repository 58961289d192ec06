"""A cohort's numbers for the parts of an ensemble: each fold, and subsets of growing size."""

from collections.abc import Sequence

import numpy as np

from nnunet_unc.calibration.perfect_model import perfect_cohort_errors
from nnunet_unc.calibration.reliability import Reliability, calibration_errors
from nnunet_unc.evaluation.case_members import MemberScores
from nnunet_unc.evaluation.case_score import CaseScore
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.intervals import Estimate, Jackknife
from nnunet_unc.metrics.measure import Need
from nnunet_unc.metrics.measures import MEASURES
from nnunet_unc.uncertainty.fold_agreement import OutlyingFold, agreement_with_others, outlying_folds


def ensemble_sizes(cases: Sequence[CaseScore], jackknife: Jackknife) -> dict[int, dict[str, Estimate]]:
    """Estimate Dice, ACE and MCE for each number of members, as means over the subsets that all cases have."""
    members = [case.members for case in cases if case.members]
    if len(members) < len(cases):
        return {}
    subsets = [subset for subset in members[0].subset_dice if all(subset in case.subset_dice for case in members)]
    estimates = {}
    for size in sorted({size for size, _ in subsets}):
        of_size = [subset for subset in subsets if subset[0] == size]
        dice = np.array([[case.subset_dice[subset] for subset in of_size] for case in members])
        mean_dice = ratio(jackknife.sums(np.nansum(dice, axis=1)), jackknife.sums(np.isfinite(dice).sum(axis=1)))
        estimates[size] = dict[str, Estimate](dice=MEASURES["dice"].estimate(mean_dice))
        if Need.PROBABILITIES in cases[0].available:
            histograms = [Reliability.stack([case.subset_histograms[subset] for case in members]) for subset in of_size]
            estimates[size] |= _mean_errors([histogram.apply(jackknife.sums) for histogram in histograms])
    return estimates


def _mean_errors(histograms: Sequence[Reliability]) -> dict[str, Estimate]:
    """Average the ACE and the MCE over subsets, each of which has a histogram (samples, bins)."""
    errors = [calibration_errors(histogram.gaps, histogram.counts) for histogram in histograms]
    by_chance = [perfect_cohort_errors(histogram) for histogram in histograms]
    return {
        name: MEASURES[name].estimate(
            np.mean([subset[name] for subset in errors], axis=0),
            bias=(0, np.mean([subset[name][0] for subset in by_chance])),
        )
        for name in ("ace", "mce")
    }


def fold_scores(cases: Sequence[CaseScore], jackknife: Jackknife) -> dict[str, dict[str, Estimate]]:
    """Estimate each fold's Dice and its agreement with the other folds, on the cases that it predicted.

    A run of one fold gives nothing.
    """
    folds = sorted({fold for case in cases for fold in case.fold_dice})
    if len(folds) < 2:
        return {}
    agreements = [_agreement_by_fold(case.members) for case in cases]
    estimates = {}
    for fold in folds:
        dice = np.array([case.fold_dice.get(fold, np.nan) for case in cases])
        agreement = np.array([case.get(fold, np.nan) for case in agreements])
        estimates[fold] = {
            "dice": MEASURES["dice"].estimate(jackknife.means(dice)),
            "dice_cases": Estimate.exact(np.count_nonzero(np.isfinite(dice))),
            "fold_agreement": MEASURES["fold_agreement"].estimate(jackknife.means(agreement)),
        }
    return estimates


def _agreement_by_fold(members: MemberScores | None) -> dict[str, float]:
    if members is None or len(members.fold_dice) < 2:
        return {}
    return dict(zip(members.fold_dice, agreement_with_others(members.fold_agreement), strict=True))


def failed_folds(cases: Sequence[CaseScore]) -> list[OutlyingFold]:
    """Find the folds that disagree with the rest, among the cases that all folds predicted."""
    folds = list(dict.fromkeys(fold for case in cases for fold in case.fold_dice))
    agreements = [case.members.fold_agreement for case in cases if case.members and list(case.fold_dice) == folds]
    return outlying_folds(np.array(agreements), folds) if agreements else []
