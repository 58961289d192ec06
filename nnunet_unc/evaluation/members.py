"""The parts of an ensemble against the reference, in a case and in a cohort: each fold, and subsets of growing size.

`score_members` scores one case. `ensemble_sizes`, `fold_scores` and `failed_folds` pool such scores over a cohort.

The members are read from members/, where probabilities are known to 0.005 and count as 0 below 0.05. That leaves
the upper bins of a histogram nearly as they are. They are raw, and a recalibration is fitted to the whole ensemble, so
the subsets of a calibrated run have only their masks scored.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.calibration.reliability import Reliability, reliability
from nnunet_unc.evaluation.study import Reference
from nnunet_unc.evaluation.voxels import error_estimates
from nnunet_unc.lesions.masks import STEPS, lesions_of
from nnunet_unc.lesions.runs import Runs, union_of
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.agreement import dice
from nnunet_unc.metrics.intervals import Estimate, Jackknife
from nnunet_unc.metrics.raters import dice_matrix, pack_mask
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.results.case import CaseResult
from nnunet_unc.uncertainty.fold_agreement import (
    OutlyingFold,
    agreement_with_others,
    fold_dice,
    has_majority_lesion,
    outlying_folds,
)
from nnunet_unc.uncertainty.sparse_members import MemberReader

if TYPE_CHECKING:
    from nnunet_unc.evaluation.case import CaseScore

_SIZES = (1, 2, 3, 5, 10, 20, 30, 50, 100)
_REPEATS = 5
Subset = tuple[int, int]
"""A number of members, and which of the disjoint subsets of that size."""


@dataclass(frozen=True)
class SubsetScore:
    """The mean probability of some members against the reference.

    Attributes:
        dice: that of its mask.
        histogram: ten bins over all voxels.
        squared_error: the sum over all voxels that the Brier score comes from.
    """

    dice: float
    histogram: Reliability
    squared_error: float


@dataclass(frozen=True)
class MemberScores:
    """The scores of one label in a case that has several members.

    Attributes:
        subsets: the score of each subset of the members.
        has_raw_probability: whether the run's probability is that of its members, with no recalibration.
        has_majority_lesion: whether most members find some lesion.
        fold_dice: for each fold, the mean Dice of its members against the reference.
        fold_agreement: (folds, folds) the mean Dice between those folds.
    """

    subsets: dict[Subset, SubsetScore]
    has_raw_probability: bool
    has_majority_lesion: bool
    fold_dice: dict[str, float]
    fold_agreement: np.ndarray


def member_mask(case: CaseResult, stored: MemberReader, member: int, label: str) -> Runs:
    """Return a member's mask of a label, made by the same rule as the ensemble's."""
    voxels_of = stored.binarize(member, case.thresholds.members)
    options = case.thresholds.options
    if options.min_lesion_voxels == 1 and not case.labels.regions:  # no components need to be found
        return voxels_of(case.labels.index(label))
    return lesions_of(voxels_of, label, case.grid.shape, case.labels, options).runs


def _choose_subsets(folds: Sequence[str]) -> dict[Subset, list[int]]:
    """Choose the members of each subset, given each member's fold.

    Small ensembles take each fold's last member first, since members of different folds differ most.
    """
    n_members = len(folds)
    order = sorted(range(n_members), key=lambda member: (folds[member + 1 :].count(folds[member]), member))
    subsets = {}
    for size in [*(size for size in _SIZES if size < n_members), n_members]:
        for repeat in range(min(n_members // size, _REPEATS)):
            subsets[size, repeat] = order[repeat * size : (repeat + 1) * size]
    return subsets


def score_members(
    case: CaseResult, label: str, reference: Reference, votes: Iterable[float], calibration: Calibration | None
) -> MemberScores:
    """Score the folds and the subsets of a case that has several members. `votes` are those of its lesions."""
    with case.maps.open_members() as stored:
        subsets = _score_subsets(case, stored, label, reference)
        member_dice, between_members = _score_single_members(case, stored, label, reference)
    folds = case.fold_ids()
    by_fold = {}
    for fold in dict.fromkeys(folds):
        defined = member_dice[np.equal(folds, fold) & ~np.isnan(member_dice)]
        by_fold[fold] = float(ratio(defined.sum(), len(defined)))
    return MemberScores(
        subsets=subsets,
        has_raw_probability=case.has("probability", label) and calibration is None,
        has_majority_lesion=has_majority_lesion(votes, case.members),
        fold_dice=by_fold,
        fold_agreement=fold_dice(between_members, folds),
    )


def _score_single_members(
    case: CaseResult, stored: MemberReader, label: str, reference: Reference
) -> tuple[np.ndarray, np.ndarray]:
    """Return each member's Dice against the reference (members,), and the Dice between members (members, members)."""

    def masks() -> Iterator[Runs]:
        return (member_mask(case, stored, member, label) for member in range(case.members))

    support = Runs.union(masks())
    reference_voxels = reference.label_map.runs(label).voxels
    scores = []
    packed = []
    for mask in masks():
        counted = reference.annotated.keep(mask.indices())
        shared_voxels = int(np.count_nonzero(reference.label_map.has_at(label, counted)))
        scores.append(dice(len(counted), reference_voxels, shared_voxels))
        packed.append(pack_mask(mask, support))
    return np.array(scores), dice_matrix(packed)


def _score_subsets(
    case: CaseResult, stored: MemberReader, label: str, reference: Reference
) -> dict[Subset, SubsetScore]:
    """Score each subset's mean probability."""
    index = case.labels.index(label)
    subsets = _choose_subsets(case.fold_ids())
    stored_voxels = (stored.read(member, index).indices for member in range(case.members))
    voxels = union_of(
        itertools.chain([reference.label_map.runs(label).indices()], stored_voxels), case.label_map.values.size
    )
    half_steps = {subset: np.zeros(len(voxels), np.uint32) for subset in subsets}
    for member in range(case.members):
        sparse = stored.read(member, index)
        positions = np.searchsorted(voxels, sparse.indices)
        middle_of_step = 2 * sparse.steps.astype(np.uint32) + 1
        for subset, members in subsets.items():
            if member in members:
                half_steps[subset][positions] += middle_of_step

    counted = np.searchsorted(voxels, reference.annotated.keep(voxels))
    truth = reference.label_map.has_at(label, voxels[counted])
    scores = {}
    for subset, members in subsets.items():
        probability = half_steps[subset][counted] / (2 * STEPS * len(members))
        mask = probability > case.thresholds.members[index]
        overlap = dice(mask.sum(), truth.sum(), (mask & truth).sum())
        histogram = reliability(probability, truth)
        histogram.counts[0] += reference.annotated.size - len(truth)
        scores[subset] = SubsetScore(overlap, histogram, float(np.square(probability - truth).sum()))
    return scores


def ensemble_sizes(cases: Sequence["CaseScore"], jackknife: Jackknife) -> dict[int, dict[str, Estimate]]:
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
        subset_dice = np.array([[case.dice for case in subset] for subset in subsets])
        dice_sums = jackknife.sums(np.nansum(subset_dice, axis=0))
        n_defined = jackknife.sums(np.isfinite(subset_dice).sum(axis=0))
        mean_dice = ratio(dice_sums, n_defined)
        estimates[size] = {"dice": MEASURES["dice"].estimate(mean_dice)}
        if members[0].has_raw_probability:
            estimates[size] |= _mean_calibration(subsets, jackknife)
    return estimates


def _mean_calibration(subsets: Sequence[Sequence[SubsetScore]], jackknife: Jackknife) -> dict[str, Estimate]:
    """Average the ACE, the MCE and the Brier score over subsets, each of which has a score for each case."""
    histograms = [Reliability.stack([case.histogram for case in subset]).apply(jackknife.sums) for subset in subsets]
    squared_errors = np.mean([[case.squared_error for case in subset] for subset in subsets], axis=0)
    brier = ratio(jackknife.sums(squared_errors), histograms[0].counts.sum(axis=1))
    errors = error_estimates(histograms)
    return {"ace": errors["ace"], "mce": errors["mce"], "brier": MEASURES["brier"].estimate(brier)}


def fold_scores(cases: Sequence["CaseScore"], jackknife: Jackknife) -> dict[str, dict[str, Estimate]]:
    """Estimate each fold's Dice and its agreement with the other folds, on the cases that it predicted.

    A run of one fold gives nothing.
    """
    folds = sorted({fold for case in cases for fold in case.fold_dice})
    if len(folds) < 2:
        return {}
    agreements = [_agreement_by_fold(case.members) for case in cases]
    estimates = {}
    for fold in folds:
        case_dice = np.array([case.fold_dice.get(fold, np.nan) for case in cases])
        agreement = np.array([case.get(fold, np.nan) for case in agreements])
        estimates[fold] = {
            "dice": MEASURES["dice"].estimate(jackknife.means(case_dice)),
            "dice_cases": Estimate.exact(np.count_nonzero(np.isfinite(case_dice))),
            "fold_agreement": MEASURES["fold_agreement"].estimate(jackknife.means(agreement)),
        }
    return estimates


def _agreement_by_fold(members: MemberScores | None) -> dict[str, float]:
    if members is None or len(members.fold_dice) < 2:
        return {}
    return dict(zip(members.fold_dice, agreement_with_others(members.fold_agreement), strict=True))


def failed_folds(cases: Sequence["CaseScore"]) -> list[OutlyingFold]:
    """Find the folds that disagree with the rest and are not nearer to the references, where all folds predicted."""
    folds = list(dict.fromkeys(fold for case in cases for fold in case.fold_dice))
    complete = [case.members for case in cases if case.members and list(case.fold_dice) == folds]
    judged = [members for members in complete if members.has_majority_lesion]
    if not judged:
        return []
    dice_sums = np.nansum([[members.fold_dice[fold] for fold in folds] for members in judged], axis=0)
    outliers = outlying_folds(np.array([members.fold_agreement for members in judged]), folds)
    return [outlier for outlier in outliers if dice_sums[folds.index(outlier.name)] <= dice_sums.mean()]
