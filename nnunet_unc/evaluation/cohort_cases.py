"""A cohort's numbers from the scores of its cases: means, medians, and agreement in volume."""

import math
from collections.abc import Mapping

import numpy as np

from nnunet_unc.metrics.agreement import scan_detection_scores, volume_icc
from nnunet_unc.metrics.intervals import Estimate, Jackknife, MedianEstimate, quantile
from nnunet_unc.metrics.measure import Measure, Summary
from nnunet_unc.metrics.measures import MEASURES

_AGREEMENT_SDS = 1.96


def _sd(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def summarise(measure: Measure, values: np.ndarray, jackknife: Jackknife) -> dict[str, Estimate]:
    """Summarise a case score as its row of the table says.

    Args:
        values: (cases,) with NaN where it is undefined. An infinite value counts for the quantiles, but not the mean.
    """
    name, finite = measure.name, np.isfinite(values)
    n_cases = Estimate.exact(np.count_nonzero(finite))
    if measure.summary == Summary.MEDIAN:
        return {name: MedianEstimate.of(values, jackknife)}
    if measure.summary == Summary.SHARE:
        return {name: measure.estimate_share(jackknife.means(values), jackknife.sums(finite)), f"{name}_cases": n_cases}
    estimates: dict[str, Estimate] = {name: measure.estimate(jackknife.means(values))}
    if measure.summary == Summary.DISTRIBUTION:
        defined = values[~np.isnan(values)]
        estimates |= {
            f"{name}_sd": Estimate.exact(_sd(values[finite])),
            f"{name}_median": MedianEstimate.of(values, jackknife),
            f"{name}_q1": Estimate.exact(quantile(defined, 0.25)),
            f"{name}_q3": Estimate.exact(quantile(defined, 0.75)),
            f"{name}_cases": n_cases,
        }
        if f"{name}_infinite" in MEASURES:
            estimates[f"{name}_infinite"] = Estimate.exact(np.count_nonzero(np.isinf(values)))
    return estimates


def volume_agreement(cases: Mapping[str, np.ndarray], unit: str, jackknife: Jackknife) -> dict[str, Estimate]:
    """Estimate Bland and Altman's limits of agreement and the ICC, from the cases' volumes in `unit`."""
    predicted, reference = cases[f"volume_{unit}"], cases[f"reference_{unit}"]
    bias, spread = (predicted - reference).mean(), _AGREEMENT_SDS * _sd(predicted - reference)
    icc = np.array([volume_icc(predicted[kept], reference[kept]) for kept in jackknife.kept])
    return {
        f"agreement_low_{unit}": Estimate.exact(bias - spread),
        f"agreement_high_{unit}": Estimate.exact(bias + spread),
        "volume_icc": MEASURES["volume_icc"].estimate(icc),
    }


def scan_detection(cases: Mapping[str, np.ndarray], jackknife: Jackknife) -> dict[str, Estimate]:
    """Estimate the sensitivity and the specificity for scans that hold the label."""
    predicted, reference = cases["volume_voxels"], cases["reference_voxels"]
    samples = [scan_detection_scores(predicted[kept], reference[kept]) for kept in jackknife.kept]
    scans = {"scan_sensitivity": reference > 0, "scan_specificity": reference == 0}
    return {
        name: MEASURES[name].estimate_share(np.array([sample[name] for sample in samples]), jackknife.sums(counted))
        for name, counted in scans.items()
    }
