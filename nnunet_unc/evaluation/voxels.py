"""Probabilities and uncertainty maps against the reference, by region: summed in a case, and pooled in a cohort.

`score_voxels` gives one case's sums. `pool_regions` adds them up, and `RegionCalibration` estimates from the totals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import SupportsFloat

import numpy as np

from nnunet_unc.calibration.reliability import (
    CANDIDATE_FLOOR,
    Reliability,
    calibration_errors,
    chance_errors,
    perfect_case_mce,
)
from nnunet_unc.calibration.scoring import ProbabilityScore
from nnunet_unc.evaluation.study import Reference, ScoringOptions, VoxelSet, select
from nnunet_unc.io.images.grid import enclosing_box
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.intervals import CHEBYSHEV, Estimate, GapEstimate, Jackknife, LossEstimate
from nnunet_unc.metrics.measure import UNIT_RANGE, Scale
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.metrics.table import MEASURES, error_predictors
from nnunet_unc.results.case import CaseResult
from nnunet_unc.uncertainty.accessors import RAW_PROBABILITY

ALL = "all"
CANDIDATES = "candidates"
MASK = "mask"
RATERS = "raters"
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
    values = probability.within(box)
    truth = reference.label_map.mask(label, box)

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
    probability = case.boxed_map("probability", label)
    voxels = reference.annotated.keep(candidates)
    truth = reference.label_map.has_at(label, voxels)
    regions = {CANDIDATES: ProbabilityScore.of(probability.at(voxels), truth, bins)}
    if reference.raters:
        # Averaging over the raters is the same as scoring against the share of them who marked each voxel.
        rated = reference.rated.keep(voxels)
        values = probability.at(rated)
        first, *others = (ProbabilityScore.of(values, rater.has_at(label, rated), bins) for rater in reference.raters)
        regions[RATERS] = sum(others, first).apply(lambda total: total / len(reference.raters))

    wrong = case.label_map.has_at(label, voxels) != truth
    retention = {}
    for kind in (measure.name for measure in error_predictors(Scale.VOXEL)):
        if case.has(kind, label):
            uncertainty = case.boxed_map(kind, label).at(voxels)
            retention[kind] = Retention.of_voxels(uncertainty, wrong, case.labels.largest(kind))
    return VoxelScores(regions, retention)


def case_calibration(voxels: VoxelScores, options: ScoringOptions) -> dict[str, float]:
    """Return one case's columns of calibration. Those of a region other than `all` end in its name."""
    columns: dict[str, float] = {}
    for region, score in voxels.regions.items():
        starts = options.bin_starts(score.fine)
        histogram = score.histogram(starts)
        metrics: dict[str, SupportsFloat] = {
            **score.metrics(starts),
            "mce_voxels": histogram.mce_voxels,
            "mce_perfect": perfect_case_mce(histogram),
        }
        suffix = "" if region == ALL else f"_{region}"
        columns |= {name + suffix: float(value) for name, value in metrics.items()}
    return columns


def pool_regions(cases: Sequence[VoxelScores], jackknife: Jackknife) -> dict[str, ProbabilityScore]:
    """Sum each region's scores over each sample of the cases. A case that lacks a region adds nothing to it."""
    examples = {region: score for case in cases for region, score in case.regions.items()}
    pooled = {}
    for region, example in examples.items():
        nothing = example.apply(np.zeros_like)
        stacked = ProbabilityScore.stack([case.regions.get(region, nothing) for case in cases])
        pooled[region] = stacked.apply(jackknife.sums)
    return pooled


class RegionCalibration:
    """The calibration of a cohort in one region.

    Args:
        samples: the region's sums, with a row for each sample of a `Jackknife`.
        region: its name. Over the background, differences in loss are too skewed for the sign-flip test.

    Attributes:
        histogram: the cohort's bins, of equal width or of equal count.
        shares: each bin's share of reference voxels, with its interval.
        estimates: the measures of calibration, by name.
    """

    def __init__(self, samples: ProbabilityScore, options: ScoringOptions, region: str = CANDIDATES) -> None:
        starts = options.bin_starts(samples.fine.apply(lambda values: values[0]))
        histograms = samples.histogram(starts)
        self.histogram = histograms.apply(lambda values: values[0])
        self.shares = [MEASURES["reference_share"].estimate(observed) for observed in histograms.observed.T]
        self.estimates = error_estimates([histograms])
        metrics = samples.metrics(starts)
        self.estimates |= {
            name: MEASURES[name].estimate(metrics[name]) for name in ("brier", "nll", "slope", "intercept")
        }
        if region not in (ALL, MASK):
            self.estimates |= {name: loss_estimate(name, metrics[name], histograms) for name in ("brier", "nll")}
        self.estimates["mce_voxels"] = Estimate.exact(self.histogram.mce_voxels)


def error_estimates(histograms: Sequence[Reliability]) -> dict[str, Estimate]:
    """Estimate ECE, MCE and ACE, and what a perfect model would get, as means over histograms (samples, bins)."""
    errors = [calibration_errors(histogram.gaps, histogram.counts) for histogram in histograms]
    by_chance = [chance_errors(histogram) for histogram in histograms]
    estimates = dict[str, Estimate]()
    for name in errors[0]:
        samples = np.mean([each[name] for each in errors], axis=0)
        high = float(np.mean([each[name].high for each in by_chance]))
        estimates[name] = GapEstimate(float(samples[0]), samples[1:], UNIT_RANGE, factor=CHEBYSHEV, noise=high)
        estimates[f"{name}_perfect"] = Estimate.exact(np.mean([each[name].mean for each in by_chance]))
        estimates[f"{name}_perfect_high"] = Estimate.exact(high)
    if len(histograms) == 1:
        estimates["ece_p_value"] = Estimate.exact(by_chance[0]["ece"].p_value)
    return estimates


def loss_estimate(name: str, samples: np.ndarray, histograms: Reliability) -> Estimate:
    """Estimate `brier` or `nll`, from its value (samples,) on the voxels of each of the histograms (samples, bins)."""
    voxels = histograms.counts.sum(axis=1)
    return LossEstimate(float(samples[0]), samples[1:], MEASURES[name].limits, factor=CHEBYSHEV, voxels=voxels)


def reference_outside(candidates: ProbabilityScore, everywhere: ProbabilityScore) -> Estimate:
    """Estimate the share of the reference's voxels that are no candidates, from each sample's sums."""
    inside = candidates.bins.positives.sum(axis=1)
    total = everywhere.bins.positives.sum(axis=1)
    return MEASURES["reference_outside"].estimate(1 - ratio(inside, total))
