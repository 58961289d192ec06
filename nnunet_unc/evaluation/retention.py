"""Does uncertainty find the errors? A cohort's retention curves, and their areas against that of size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_unc.evaluation.voxels import VoxelScores
from nnunet_unc.metrics.intervals import Estimate, Jackknife
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.metrics.table import MEASURES, SIZE_BASELINES, error_predictors

IDEAL = "ideal"


@dataclass(frozen=True)
class Ranking:
    """How well one measure ranks errors.

    Attributes:
        curve: the cohort's retention curve.
        areas: (samples,) the area under that of each sample of a `Jackknife`.
    """

    curve: Retention
    areas: np.ndarray


def rank_voxels(cases: Sequence[VoxelScores], jackknife: Jackknife) -> dict[str, Ranking]:
    """Rank the candidates by each map of uncertainty that all cases have, and ideally."""
    curves = {}
    for kind in cases[0].retention:
        if all(kind in case.retention for case in cases):
            curves[kind] = Retention.stack([case.retention[kind] for case in cases]).apply(jackknife.sums)
    if curves:
        curves[IDEAL] = next(iter(curves.values())).ideal()
    return {name: Ranking(curve.apply(lambda samples: samples[0].copy()), curve.area) for name, curve in curves.items()}


def rank_items(
    scale: Scale, items: Mapping[str, np.ndarray], errors: np.ndarray, cases: np.ndarray, jackknife: Jackknife
) -> dict[str, Ranking]:
    """Rank lesions or cases by each predictor of errors that all of them have, and ideally.

    Args:
        items: their columns (items,).
        errors: (items,) from 0 to 1. An item with NaN is left out.
        cases: (items,) the position of each item's case.
    """
    known = ~np.isnan(errors)
    uncertainties = {}
    for measure in error_predictors(scale):
        if measure.name in items and not np.isnan(items[measure.name][known]).any():
            uncertainties[measure.name] = measure.uncertainty_sign[scale] * items[measure.name][known]
    uncertainties[IDEAL] = errors[known]
    rankings = {}
    for name, uncertainty in uncertainties.items():
        samples = Retention.of_samples(uncertainty, errors[known], jackknife.samples(cases[known]))
        rankings[name] = Ranking(Retention.of(uncertainty, errors[known]), np.array([curve.area for curve in samples]))
    return rankings


def area_estimates(scale: Scale, rankings: Mapping[str, Ranking]) -> dict[str, Estimate]:
    """Estimate the area under each curve, and those paired differences of areas that the table of measures lists."""
    areas = {f"retention_{scale}_{name}": ranking.areas for name, ranking in rankings.items()}
    for baseline, subtracted in rankings.items():
        suffix = "size" if baseline == SIZE_BASELINES.get(scale) else baseline
        for name, ranking in rankings.items():
            if (difference := f"retention_{scale}_{name}_minus_{suffix}") in MEASURES:
                areas[difference] = ranking.areas - subtracted.areas
    return {name: MEASURES[name].estimate(samples) for name, samples in areas.items()}
