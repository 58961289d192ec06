"""The calibration errors that a perfectly calibrated model would get by chance.

ECE, MCE and ACE are sizes of gaps, so noise raises them. The noise is simulated from a fixed seed.
"""

import math

import numpy as np
from scipy.special import chdtri

from nnunet_unc.calibration.reliability import Reliability, calibration_errors
from nnunet_unc.metrics.additive import ratio

MIN_PATIENTS = 3
"""With fewer, nothing can be said about how patients differ."""
RARE_PATIENT_MARGIN = 1.5
"""The factor on the simulated 95th percentile, since the patients at hand may lack the rare one with a huge error."""
_COHORT_DRAWS, _CASE_DRAWS = 1000, 200


def _binomial_variance(histogram: Reliability) -> np.ndarray:
    """Return the variance (bins,) of each bin's share of reference voxels, if all its voxels were independent."""
    return np.nan_to_num(ratio(histogram.predicted * (1 - histogram.predicted), histogram.counts)).clip(0)


def perfect_cohort_errors(samples: Reliability) -> dict[str, tuple[float, float]]:
    """Find the errors of a model that is calibrated over all patients, while single patients stray as they do here.

    The bins' gaps get the jackknife's covariance, which holds the dependence between a patient's voxels, and at least
    the variance that independent voxels would give.

    Args:
        samples: (samples, bins) the histogram of each sample of a `Jackknife`.

    Returns:
        For `ece`, `mce` and `ace`, the mean and a value that is seldom exceeded. Too few patients give NaN.
    """
    cohort = samples.apply(lambda values: values[0])
    n_groups = len(samples.counts) - 1
    n_informative = int(np.count_nonzero(samples.counts[1:].sum(axis=1) < cohort.counts.sum()))
    if n_informative < MIN_PATIENTS:
        return dict.fromkeys(("ece", "mce", "ace"), (math.nan, math.nan))
    gaps = np.nan_to_num(samples.predicted - samples.observed)[1:]  # a bin that one patient fills is all noise
    deviations = (gaps - gaps.mean(axis=0)) * math.sqrt(n_groups - 1) / math.sqrt(n_groups)
    lacking = (_binomial_variance(cohort) - np.square(deviations).sum(axis=0)).clip(0)

    generator = np.random.default_rng(0)
    noise = generator.standard_normal((_COHORT_DRAWS, n_groups)) @ deviations
    noise += generator.standard_normal(noise.shape) * np.sqrt(lacking)
    # The covariance is itself estimated, so the percentile comes from Student's distribution.
    freedom = n_informative - 1
    student = np.sqrt(freedom / chdtri(freedom, (np.arange(_COHORT_DRAWS) + 0.5) / _COHORT_DRAWS))
    return {
        name: (float(errors.mean()), min(RARE_PATIENT_MARGIN * float(np.quantile(errors * student, 0.95)), 1))
        for name, errors in calibration_errors(np.abs(noise), cohort.counts).items()
    }


def perfect_case_mce(histogram: Reliability) -> float:
    """Return the mean MCE of a calibrated model with the bins of one case.

    One case cannot show how its voxels depend on each other. They are taken as independent, so this is a lower bound.
    """
    if not histogram.counts.any():
        return math.nan
    counts = histogram.counts[histogram.counts > 0].round().astype(int).clip(1)
    predicted = histogram.predicted[histogram.counts > 0].clip(0, 1)
    observed = np.random.default_rng(0).binomial(counts, predicted, (_CASE_DRAWS, len(counts))) / counts
    return float(np.abs(observed - predicted).max(axis=1).mean())
