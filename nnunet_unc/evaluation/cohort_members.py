"""A cohort's numbers for the parts of an ensemble: each fold, and subsets of growing size."""

from collections.abc import Sequence

import numpy as np

from nnunet_unc.calibration.perfect_model import perfect_cohort_errors
from nnunet_unc.calibration.reliability import Reliability, calibration_errors
from nnunet_unc.evaluation.case_members import MemberScores, SubsetScore
from nnunet_unc.evaluation.case_score import CaseScore
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.intervals import Estimate, Jackknife
from nnunet_unc.metrics.measure import Need
from nnunet_unc.metrics.measures import MEASURES
from nnunet_unc.uncertainty.fold_agreement import OutlyingFold, agreement_with_others, outlying_folds


def ensemble_sizes(cases: Sequence[CaseScore], jackknife: Jackknife) -> dict[int, dict[str, Estimate]]:
    """Estimate Dice and calibration for each number of members, as means over the subsets that all cases have."""
    members = [case.members for case in cases if case.members]
    if len(members) < len(cases):
        return {}
    by_size: dict[int, list[list[SubsetScore]]] = {}
    for subset in members[0].subsets:
        if all(subset in case.subsets for case in members):
            by_size.setdefault(subset[0], []).append([case.subsets[subset] for case in members])
    estimates: dict[int, dict[str, Estimate]] = {}
    for size, subsets in by_size.items():
        dice = np.array([[case.dice for case in subset] for subset in subsets])
        mean_dice = ratio(jackknife.sums(np.nansum(dice, axis=0)), jackknife.sums(np.isfinite(dice).sum(axis=0)))
        estimates[size] = {"dice": MEASURES["dice"].estimate(mean_dice)}
        if Need.PROBABILITIES in cases[0].available:
            estimates[size] |= _mean_calibration(subsets, jackknife)
    return estimates


def _mean_calibration(subsets: Sequence[Sequence[SubsetScore]], jackknife: Jackknife) -> dict[str, Estimate]:
    """Average the ACE, the MCE and the Brier score over subsets, each of which has a score for each case."""
    histograms = [Reliability.stack([case.histogram for case in subset]).apply(jackknife.sums) for subset in subsets]
    squared_errors = np.mean([[case.squared_error for case in subset] for subset in subsets], axis=0)
    brier = ratio(jackknife.sums(squared_errors), histograms[0].counts.sum(axis=1))
    errors = [calibration_errors(histogram.gaps, histogram.counts) for histogram in histograms]
    by_chance = [perfect_cohort_errors(histogram) for histogram in histograms]
    return {
        name: MEASURES[name].estimate(
            np.mean([subset[name] for subset in errors], axis=0),
            noise=float(np.mean([subset[name][0] for subset in by_chance])),
        )
        for name in ("ace", "mce")
    } | {"brier": MEASURES["brier"].estimate(brier)}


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
