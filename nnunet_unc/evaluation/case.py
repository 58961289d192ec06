"""The report's one pass over a case: every run and every label, from their voxels to summaries that need none."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.evaluation.members import MemberScores, member_mask, score_members
from nnunet_unc.evaluation.study import Reference, ReferenceFiles, ScoringOptions, Study, select, within
from nnunet_unc.evaluation.voxels import VoxelScores, find_candidates, score_voxels, with_union
from nnunet_unc.io.images.grid import Box, alignment, enclosing_box, whole_box
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Overlaps
from nnunet_unc.lesions.runs import union_of
from nnunet_unc.metrics.case_scores import CaseComparison
from nnunet_unc.metrics.detection import IGNORED, TRUE_POSITIVE, detection_scores, match_lesions
from nnunet_unc.metrics.measure import Need
from nnunet_unc.metrics.raters import outline_band, rater_ncc, rater_scores
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.identity import scan_code
from nnunet_unc.results.layout import GENEROUS
from nnunet_unc.results.records import Provenance
from nnunet_unc.results.result import Result
from nnunet_unc.results.stock import is_validation_folder
from nnunet_unc.runtime.parallel import record_failure
from nnunet_unc.uncertainty.findings import Assessment

Columns = dict[str, np.ndarray]
"""A table as its columns by name. Thousands of small data frames would cost more than the scoring."""


class Bound(StrEnum):
    """The conformal bounds that a scan may have, each with its name in a sentence."""

    VOLUME = "volume interval"
    LESION_COUNT = "interval for the number of lesions"
    DICE = "lower bound of Dice"
    GENEROUS = "generous mask"


@dataclass(frozen=True, kw_only=True)
class CaseScore:
    """All that a report needs of one label in one case.

    Attributes:
        available: what the case has, and so which measures it gets.
        scores: its columns of the report's cases.csv, without those of calibration.
        voxels: the sums over its voxels.
        members: the scores of its members, if it has several.
        fold_dice: the Dice of each fold that predicted it.
        lesions: the predicted lesions' columns of the report's lesions.csv.
        reference_lesions: each reference lesion's size and position, whether it is `missed` or `found`, and the
            `candidate` that overlaps it most.
        bounds: those that it has.
        is_in_sample: whether the model was trained on it, or the calibration fitted on it.
    """

    available: frozenset[Need]
    scores: dict[str, float]
    voxels: VoxelScores
    members: MemberScores | None
    fold_dice: dict[str, float]
    lesions: Columns
    reference_lesions: Columns
    bounds: frozenset[Bound] = frozenset()
    is_in_sample: bool = False


def score_label(
    case: CaseResult,
    label: str,
    reference: Reference,
    voxels: VoxelScores,
    *,
    tolerance_mm: float,
    fold: str,
    calibration: Calibration | None,
) -> CaseScore:
    """Score one label of a case.

    Args:
        voxels: the sums over its voxels, which are kept as they are.
        tolerance_mm: the tolerance of NSD.
        fold: the name under which the case's Dice counts, if it has only one checkpoint.
        calibration: that of its run.
    """
    assessment = case.assessment(label)
    lesions, reference_lesions = _match_lesions(case, label, assessment, reference)
    generous = case.boxed_map(GENEROUS, label) if case.has(GENEROUS, label) else None
    box = _box_of_masks(case, label, reference, generous)
    annotated = reference.annotated.within(box)
    comparison = CaseComparison(
        predicted=within(case.label_map.mask(label, box), annotated),
        reference=reference.label_map.mask(label, box),
        annotated_voxels=reference.annotated.size,
        grid=case.grid,
        tolerance_mm=tolerance_mm,
        result=assessment.case,
        reference_lesions=len(reference_lesions["voxels"]),
        generous=None if generous is None else within(generous.within(box) > 0, annotated),
    )
    bounds = _bounds(comparison)
    available = _available(case, label, assessment, reference, bounds)
    scores = dict(assessment.case)
    if Need.MEMBERS_PER_FOLD not in available:  # with one member a fold, all variance lies between folds
        scores["between_fold_share"] = math.nan
    for measure in MEASURES.values():
        if measure.from_reference and measure.needs in available:
            scores[measure.name] = measure.from_reference(comparison)
    scores |= detection_scores(
        hits=int(np.count_nonzero(lesions["outcome"] == TRUE_POSITIVE)),
        predicted=int(np.count_nonzero(lesions["outcome"] != IGNORED)),
        found=int(np.count_nonzero(reference_lesions["found"])),
        reference=comparison.reference_lesions,
    )
    scores["mean_entropy"] = assessment.mean_entropy
    if reference.raters:
        scores |= _compare_with_raters(case, label, reference)
    votes = assessment.lesions.table.get("votes", ())
    members = score_members(case, label, reference, votes, calibration) if case.members > 1 else None
    return CaseScore(
        available=available,
        scores=scores,
        voxels=voxels,
        members=members,
        fold_dice=members.fold_dice if members and case.checkpoints > 1 else {fold: scores["dice"]},
        lesions=lesions,
        reference_lesions=reference_lesions,
        bounds=bounds,
    )


def _box_of_masks(case: CaseResult, label: str, reference: Reference, generous: BoxedMap | None) -> Box:
    """Return a box around the masks that are compared. In a 3D image it has two slices at least, or it would be 2D."""
    boxes = [case.label_map.box(label), reference.label_map.box(label)]
    if generous is not None:
        boxes.append(whole_box(generous.shape) if generous.outside else generous.box)
    slices, *in_plane = enclosing_box(boxes)
    return slice(max(slices.start - 1, 0), min(slices.stop + 1, case.grid.shape[0])), *in_plane


def _bounds(case: CaseComparison) -> frozenset[Bound]:
    has = {
        Bound.VOLUME: not np.isnan(case.volume_bounds()).any(),
        Bound.LESION_COUNT: not np.isnan(case.lesion_bounds()).any(),
        Bound.DICE: not math.isnan(case.result.get("dice_low", math.nan)),
        Bound.GENEROUS: case.generous is not None,
    }
    return frozenset(bound for bound, is_given in has.items() if is_given)


def _available(
    case: CaseResult, label: str, assessment: Assessment, reference: Reference, bounds: frozenset[Bound]
) -> frozenset[Need]:
    has = {
        Need.MASKS: True,
        Need.PROBABILITIES: case.has("probability", label),
        Need.MEMBERS: case.members > 1,
        Need.MEMBERS_PER_FOLD: 1 < len(set(case.fold_ids())) < case.members,
        Need.BOUNDS: bool(bounds),
        Need.P_REAL: "p_real" in assessment.lesions.table,
        Need.EXPECTED_DICE: "expected_dice" in assessment.case,
        Need.RATERS: bool(reference.raters),
    }
    return frozenset(need for need, is_met in has.items() if is_met)


def _match_lesions(
    case: CaseResult, label: str, assessment: Assessment, reference: Reference
) -> tuple[Columns, Columns]:
    """Return the tables of the predicted lesions and of the reference's."""
    components = reference.label_map.components(label, case.thresholds.options.connectivity)
    matches = match_lesions(assessment.lesions.components, components, reference.annotated.mask)
    table = assessment.lesions.table
    lesions = {
        "lesion": table.index.to_numpy(),
        **dict(zip(table.columns, table.to_numpy(float).T, strict=True)),
        "iou_adj": matches.iou_adj,
        "iou_max": matches.iou_max,
        "outcome": matches.outcome,
        "matched": matches.matched,
    }
    near = Overlaps.between(components, assessment.candidates.components)
    candidate = np.full(len(components), math.nan)
    for pair in np.argsort(near.shared, kind="stable"):  # the candidate that shares most is written last
        candidate[near.predicted_index[pair]] = near.reference_index[pair] + 1
    reference_lesions = {
        "voxels": components.sizes,
        "volume_ml": components.sizes * case.grid.voxel_ml,
        **dict(zip("xyz", components.centroids(case.grid).T, strict=True)),
        "candidate": candidate,
        "missed": matches.missed,
        "found": matches.found,
    }
    return lesions, reference_lesions


def _compare_with_raters(case: CaseResult, label: str, reference: Reference) -> dict[str, float]:
    """Return the measures that need raters. A run without members counts as its own only member."""
    rated = reference.rated
    mask = rated.keep(case.label_map.runs(label).indices())
    members = [mask]
    if case.members > 1:
        with case.maps.open_members() as stored:
            masks = (member_mask(case, stored, member, label) for member in range(case.members))
            members = [rated.keep(of_member.indices()) for of_member in masks]
    raters = [rated.keep(rater.runs(label).indices()) for rater in reference.raters]
    scores = rater_scores(predicted=mask, members=members, raters=raters)
    scores["model_minus_rater_dice"] = scores["model_rater_dice"] - scores["rater_dice"]
    if rated.mask is not None:
        raters = [np.searchsorted(np.flatnonzero(rated.mask), rater) for rater in raters]
    band = outline_band(case.labels.mask(case.label_map.values, label), case.grid.spacing)
    scores |= {"ncc": math.nan, "ncc_outline": rater_ncc(raters, select(band, rated.mask))}
    kind = "variance" if case.has("variance", label) else "entropy"
    if case.has(kind, label):
        scores["ncc"] = rater_ncc(raters, select(case.map(kind, label), rated.mask))
    scores["ncc_minus_outline"] = scores["ncc"] - scores["ncc_outline"]
    return scores


@dataclass
class RunCase:
    """What became of one case in one run.

    Attributes:
        scores: its score for each label.
        pairs: by baseline and label, the baseline's score and this run's, both on the union of their candidates.
        scan: its `scan_code`.
        provenance: whether the run's members had seen the case.
        edited: whether its mask was edited by hand.
        calibrated_on: whether the run's calibration was fitted on it.
    """

    scan: str
    provenance: Provenance
    edited: bool
    calibrated_on: bool
    scores: dict[str, CaseScore] = field(default_factory=dict)
    pairs: dict[tuple[str, str], tuple[CaseScore, CaseScore]] = field(default_factory=dict)

    @property
    def is_in_sample(self) -> bool:
        """Whether the model was trained on the case, or the calibration fitted on it."""
        return self.calibrated_on or self.provenance == Provenance.TRAINED_ON


@dataclass(frozen=True)
class _ScoredLabel:
    """A label that has just been scored, with the arrays that pairing it with another run needs."""

    case: CaseResult
    reference: Reference
    candidates: np.ndarray | None
    score: CaseScore


def score_case(files: ReferenceFiles, options: ScoringOptions, name: str) -> tuple[dict[str, RunCase], dict[str, str]]:
    """Score a case in each run that has it. A failure in one run leaves the others as they would be alone.

    Returns:
        By the name of the run, the scores where it succeeded, and the cause where it failed.
    """
    study = files.study
    failures: dict[str, dict[str, str]] = {run: {} for run in study.runs}
    references: dict[tuple[tuple[int, ...], bytes], Reference] = {}
    opened: dict[str, tuple[CaseResult, Reference]] = {}
    results: dict[str, RunCase] = {}
    for run, result in study.runs.items():
        if name in result.cases:
            with record_failure(name, failures[run]):
                case = result.case(name)
                geometry = case.grid.shape, case.grid.affine.tobytes()
                if geometry not in references:  # runs mostly share one grid
                    references[geometry] = files.read(name, case.grid)
                calibrated_on = _was_calibrated_on(study, result, case, references[geometry])
                results[run] = RunCase(scan_code(case.record), case.provenance, case.edited, calibrated_on)
                opened[run] = case, references[geometry]

    for label in study.labels:
        scored = {}
        for run in study.runs_with(label):
            if run in opened and not failures[run]:
                with record_failure(name, failures[run]):
                    case, reference = opened[run]
                    scored[run] = _score(study.runs[run], case, label, reference, options, results[run].is_in_sample)
                    results[run].scores[label] = scored[run].score
        for baseline, run in study.pairs(label):
            if baseline in scored and run in scored:
                before = _paired(scored[baseline], scored[run], label, options)
                after = _paired(scored[run], scored[baseline], label, options)
                results[run].pairs[baseline, label] = before, after
    causes = {run: failed[name] for run, failed in failures.items() if failed}
    return {run: result for run, result in results.items() if run not in causes}, causes


def _was_calibrated_on(study: Study, result: Result, case: CaseResult, reference: Reference) -> bool:
    calibration = result.run.settings.calibration
    if calibration is None:
        return False
    groups = [case.record.inputs.files, case.record.images]
    if reference.label_map.values.any():  # the empty references of different patients can be equal
        groups.append(study.reference_checksums(case.name))
    return calibration.was_fitted_on(case.name, groups)


def _score(
    result: Result, case: CaseResult, label: str, reference: Reference, options: ScoringOptions, is_in_sample: bool
) -> _ScoredLabel:
    candidates = None
    voxels = VoxelScores()
    if case.has("probability", label):
        candidates = find_candidates(case, label)
        voxels = score_voxels(case, label, reference, candidates, options.bins)
    fold = case.fold_ids()[0]
    if is_validation_folder(result.mask_path(case.name).parent):
        fold = result.mask_path(case.name).parent.resolve().parent.name
    score = score_label(
        case,
        label,
        reference,
        voxels,
        tolerance_mm=options.tolerance_mm,
        fold=fold,
        calibration=result.run.settings.calibration,
    )
    return _ScoredLabel(case, reference, candidates, replace(score, is_in_sample=is_in_sample))


def _paired(scored: _ScoredLabel, other: _ScoredLabel, label: str, options: ScoringOptions) -> CaseScore:
    """Score a run's probabilities where it or the other run has candidates. Beside plain masks they are dropped."""
    if scored.candidates is None or other.candidates is None:
        return replace(scored.score, voxels=VoxelScores())
    of_other = alignment(scored.case.grid, other.case.grid).restore_indices(other.candidates)
    union = union_of([scored.candidates, of_other], math.prod(scored.case.grid.shape))
    voxels = with_union(scored.score.voxels, scored.case, label, scored.reference, union, options.bins)
    return replace(scored.score, voxels=voxels)
