"""One case's probabilities and uncertainty maps against its reference, region by region."""

from dataclasses import dataclass, field

import numpy as np

from nnunet_unc.calibration.scoring import ProbabilityScore
from nnunet_unc.evaluation.reference import LabelReference, within
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.measures import doubt_measures
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.results.case import CaseResult

ALL, CANDIDATES, MASK, RATERS = "all", "candidates", "mask", "raters"
UNION_OF = {CANDIDATES: "candidates_union", RATERS: "raters_union"}
"""The names of the two regions that rest on candidates, when those are the candidates of either of two runs."""
REGIONS = {
    ALL: "All voxels",
    CANDIDATES: "Candidates (raw probability ≥ 0.01)",
    MASK: "Within the mask",
    RATERS: "Candidates, against the raters' mean",
    UNION_OF[CANDIDATES]: "Candidates of either run",
    UNION_OF[RATERS]: "Candidates of either run, against the raters' mean",
}
"""The title of each region."""


@dataclass(frozen=True)
class VoxelScores:
    """Sums over the voxels of one label in one case. A run of plain masks has none.

    Attributes:
        regions: the probability's score in each region.
        retention: for each map of uncertainty, its retention curve over the candidates.
    """

    regions: dict[str, ProbabilityScore] = field(default_factory=dict)
    retention: dict[str, Retention] = field(default_factory=dict)


def score_voxels(
    case: CaseResult, label: str, reference: LabelReference, candidates: np.ndarray, bins: int
) -> VoxelScores:
    """Score a label in all regions. `candidates` (z, y, x) are the run's own."""
    probability = case.map("probability", label)
    among_candidates = _score_candidates(case, label, reference, candidates, bins)
    regions = {ALL: _score_region(probability, reference.mask, reference.annotated, bins), **among_candidates.regions}
    if reference.region is not None:
        regions[MASK] = _score_region(probability, reference.mask, reference.region, bins)
    return VoxelScores(regions, among_candidates.retention)


def with_union(
    scores: VoxelScores, case: CaseResult, label: str, reference: LabelReference, union: np.ndarray, bins: int
) -> VoxelScores:
    """Replace the run's own candidates in `scores` by `union` (z, y, x), so that two runs count the same voxels."""
    in_union = _score_candidates(case, label, reference, union, bins)
    regions = {UNION_OF.get(name, name): in_union.regions.get(name, score) for name, score in scores.regions.items()}
    return VoxelScores(regions, in_union.retention)


def _score_region(probability: np.ndarray, truth: np.ndarray, region: np.ndarray | None, bins: int) -> ProbabilityScore:
    voxels = slice(None) if region is None else np.flatnonzero(region)
    return ProbabilityScore.of(probability.ravel()[voxels], truth.ravel()[voxels], bins)


def _score_candidates(
    case: CaseResult, label: str, reference: LabelReference, candidates: np.ndarray, bins: int
) -> VoxelScores:
    probability, candidates = case.map("probability", label), within(candidates, reference.annotated)
    regions = {CANDIDATES: _score_region(probability, reference.mask, candidates, bins)}
    if reference.raters:
        # Averaging over the raters is the same as scoring against the share of them who marked each voxel.
        rated = within(candidates, reference.rated)
        first, *others = (_score_region(probability, rater, rated, bins) for rater in reference.raters)
        regions[RATERS] = sum(others, first).apply(lambda total: total / len(reference.raters))

    voxels = np.flatnonzero(candidates)
    wrong = case.labels.mask(case.mask.ravel()[voxels], label) != reference.mask.ravel()[voxels]
    retention = {}
    for kind in (measure.name for measure in doubt_measures(Scale.VOXEL)):
        if case.has(kind, label):
            uncertainty = case.map(kind, label).ravel()[voxels]
            retention[kind] = Retention.of_voxels(uncertainty, wrong, case.labels.largest(kind))
    return VoxelScores(regions, retention)
