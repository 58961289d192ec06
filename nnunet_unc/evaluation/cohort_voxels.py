"""A cohort's calibration: the sums over its cases' voxels, pooled in each region."""

from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np

from nnunet_unc.calibration.perfect_model import perfect_case_mce, perfect_cohort_errors
from nnunet_unc.calibration.reliability import Reliability, calibration_errors
from nnunet_unc.calibration.scoring import ProbabilityScore
from nnunet_unc.evaluation.case_voxels import ALL, VoxelScores
from nnunet_unc.evaluation.options import ScoringOptions
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.intervals import Estimate, Jackknife
from nnunet_unc.metrics.measures import MEASURES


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

    Attributes:
        histogram: the cohort's bins, of equal width or of equal count.
        shares: each bin's share of reference voxels, with its interval.
        estimates: the measures of calibration, by name.
    """

    def __init__(self, samples: ProbabilityScore, options: ScoringOptions) -> None:
        starts = options.bin_starts(samples.fine.apply(lambda values: values[0]))
        histograms = samples.histogram(starts)
        self.histogram = histograms.apply(lambda values: values[0])
        self.shares = [
            MEASURES["reference_share"].estimate_share(observed, counts)
            for observed, counts in zip(histograms.observed.T, histograms.counts.T, strict=True)
        ]
        self.estimates = error_estimates(histograms)
        for name, values in samples.metrics(starts).items():
            if name not in self.estimates:
                self.estimates[name] = MEASURES[name].estimate(values)
        self.estimates["mce_voxels"] = Estimate.exact(self.histogram.mce_voxels)


def error_estimates(histograms: Reliability) -> dict[str, Estimate]:
    """Estimate ECE, MCE and ACE, and what a perfect model would get, from each sample's histogram (samples, bins).

    On average, noise moves each error by at most that of the perfect model, so the interval is wider by as much.
    """
    errors, estimates = calibration_errors(histograms.gaps, histograms.counts), dict[str, Estimate]()
    for name, (mean, high) in perfect_cohort_errors(histograms).items():
        estimates[name] = MEASURES[name].estimate(errors[name], noise=mean)
        estimates[f"{name}_perfect"] = Estimate.exact(mean)
        estimates[f"{name}_perfect_high"] = Estimate.exact(high)
    return estimates


def reference_outside(candidates: ProbabilityScore, everywhere: ProbabilityScore) -> Estimate:
    """Estimate the share of the reference's voxels that are no candidates, from each sample's sums."""
    inside, total = candidates.bins.positives.sum(axis=1), everywhere.bins.positives.sum(axis=1)
    return MEASURES["reference_outside"].estimate(1 - ratio(inside, total))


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
