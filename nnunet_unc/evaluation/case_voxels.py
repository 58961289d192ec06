"""One case's probabilities and uncertainty maps against its reference, region by region."""

from dataclasses import dataclass, field

import numpy as np

from nnunet_unc.calibration.reliability import CANDIDATE_FLOOR
from nnunet_unc.calibration.scoring import ProbabilityScore
from nnunet_unc.evaluation.reference import Reference, VoxelSet, select
from nnunet_unc.io.boxes import enclosing_box
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.measures import doubt_measures
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.layout import RAW_PROBABILITY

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


def find_candidates(case: CaseResult, label: str) -> np.ndarray:
    """Return the ascending flat indices of the voxels that are a run's candidates for a label."""
    raw = case.boxed_map(RAW_PROBABILITY, label)
    return raw.runs_where(raw.values >= np.float32(CANDIDATE_FLOOR)).indices()


def score_voxels(case: CaseResult, label: str, reference: Reference, candidates: np.ndarray, bins: int) -> VoxelScores:
    """Score a label in all regions. `candidates` are the run's own, as `find_candidates` gives them."""
    probability = case.boxed_map("probability", label)
    box = enclosing_box([probability.box, reference.label_map.box(label)])
    values, truth = probability.within(box), reference.label_map.mask(label, box)

    def score(region: VoxelSet) -> ProbabilityScore:
        counted = select(values, region.within(box))
        return ProbabilityScore.of(counted, select(truth, region.within(box)), bins, region.size - len(counted))

    among_candidates = _score_candidates(case, label, reference, candidates, bins)
    regions = {ALL: score(reference.annotated), **among_candidates.regions}
    if reference.region is not None:
        regions[MASK] = score(reference.region)
    return VoxelScores(regions, among_candidates.retention)


def with_union(
    scores: VoxelScores, case: CaseResult, label: str, reference: Reference, union: np.ndarray, bins: int
) -> VoxelScores:
    """Replace the run's own candidates in `scores` by the flat indices `union`, so that two runs count the same."""
    in_union = _score_candidates(case, label, reference, union, bins)
    regions = {UNION_OF.get(name, name): in_union.regions.get(name, score) for name, score in scores.regions.items()}
    return VoxelScores(regions, in_union.retention)


def _score_candidates(
    case: CaseResult, label: str, reference: Reference, candidates: np.ndarray, bins: int
) -> VoxelScores:
    probability, voxels = case.boxed_map("probability", label), reference.annotated.keep(candidates)
    truth = reference.label_map.has_at(label, voxels)
    regions = {CANDIDATES: ProbabilityScore.of(probability.at(voxels), truth, bins)}
    if reference.raters:
        # Averaging over the raters is the same as scoring against the share of them who marked each voxel.
        rated = reference.rated.keep(voxels)
        values = probability.at(rated)
        first, *others = (ProbabilityScore.of(values, rater.has_at(label, rated), bins) for rater in reference.raters)
        regions[RATERS] = sum(others, first).apply(lambda total: total / len(reference.raters))

    wrong, retention = case.label_map.has_at(label, voxels) != truth, {}
    for kind in (measure.name for measure in doubt_measures(Scale.VOXEL)):
        if case.has(kind, label):
            uncertainty = case.boxed_map(kind, label).at(voxels)
            retention[kind] = Retention.of_voxels(uncertainty, wrong, case.labels.largest(kind))
    return VoxelScores(regions, retention)
