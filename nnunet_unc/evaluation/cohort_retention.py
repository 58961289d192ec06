"""Does uncertainty find the errors? A cohort's retention curves, and their areas against that of size."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnunet_unc.evaluation.case_voxels import VoxelScores
from nnunet_unc.metrics.intervals import Estimate, Jackknife
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.measures import MEASURES, SIZE_BASELINES, doubt_measures
from nnunet_unc.metrics.retention import Retention

IDEAL = "ideal"


def voxel_curves(cases: Sequence[VoxelScores], jackknife: Jackknife) -> dict[str, Retention]:
    """Return the curves (samples, levels) of each map of uncertainty that all cases have, and the ideal one."""
    curves = {}
    for kind in cases[0].retention:
        if all(kind in case.retention for case in cases):
            curves[kind] = Retention.stack([case.retention[kind] for case in cases]).apply(jackknife.sums)
    if curves:
        curves[IDEAL] = next(iter(curves.values())).ideal()
    return curves


def item_curves(
    scale: Scale, items: Mapping[str, np.ndarray], errors: np.ndarray, kept: np.ndarray
) -> dict[str, Retention]:
    """Return the curves (samples, levels) of each guide to errors that all lesions or cases have, and the ideal one.

    Args:
        items: the columns (items,) of the lesions or of the cases.
        errors: (items,) from 0 to 1. An item with NaN is left out.
        kept: (samples, items) which items are in each sample.
    """
    known = ~np.isnan(errors)
    errors, kept = errors[known], kept[:, known]
    curves = {}
    for measure in doubt_measures(scale):
        if measure.name in items and not np.isnan(items[measure.name][known]).any():
            curves[measure.name] = Retention.of(measure.doubt[scale] * items[measure.name][known], errors, kept)
    return curves | {IDEAL: Retention.of(errors, errors, kept)}


def area_estimates(scale: Scale, curves: Mapping[str, Retention]) -> dict[str, Estimate]:
    """Estimate the area under each curve, and the paired differences from the curve of size."""
    areas = {f"retention_{scale}_{name}": curve.area for name, curve in curves.items()}
    baselines = {"size": SIZE_BASELINES.get(scale), "mean_entropy": "mean_entropy"}
    for name, curve in curves.items():
        for suffix, baseline in baselines.items():
            difference = f"retention_{scale}_{name}_minus_{suffix}"
            if difference in MEASURES and baseline in curves:
                areas[difference] = curve.area - curves[baseline].area
    return {name: MEASURES[name].estimate(samples) for name, samples in areas.items()}
