"""The reliability histogram, the calibration errors that are read from it, and their size by chance alone.

ECE, MCE and ACE are sizes of gaps, so noise raises them. How far is found by flipping the patients' signs.
"""

import math
from dataclasses import dataclass

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.metrics import sign_flips
from nnunet_unc.metrics.additive import Additive, ratio
from nnunet_unc.metrics.intervals import ROUNDING

CANDIDATE_FLOOR = 0.01
"""The region `candidates` is the voxels with at least this raw probability."""
_CASE_DRAWS = 200


@dataclass(frozen=True)
class Reliability(Additive):
    """Sums over the voxels of each probability bin.

    Histograms with the same bins add up with `+` and `sum`, so a cohort needs no voxels in memory.

    Attributes:
        counts: (bins,) the number of voxels.
        probability_sums: (bins,) the sum of their probabilities.
        positives: (bins,) how many of them have the label in the reference.
    """

    counts: np.ndarray
    probability_sums: np.ndarray
    positives: np.ndarray

    @property
    def predicted(self) -> np.ndarray:
        """Each bin's mean probability, or NaN if it is empty."""
        return ratio(self.probability_sums, self.counts)

    @property
    def observed(self) -> np.ndarray:
        """Each bin's share of reference voxels, or NaN if it is empty."""
        return ratio(self.positives, self.counts)

    @property
    def gaps(self) -> np.ndarray:
        """The distance between `predicted` and `observed` in each bin."""
        return np.abs(self.predicted - self.observed)

    @property
    def ece(self) -> float:
        """The expected calibration error: the mean of the gaps, weighted by their counts."""
        return float(calibration_errors(self.gaps, self.counts)["ece"])

    @property
    def ace(self) -> float:
        """The average calibration error: the plain mean of the gaps."""
        return float(calibration_errors(self.gaps, self.counts)["ace"])

    @property
    def mce(self) -> float:
        """The maximum calibration error: the largest gap."""
        return float(calibration_errors(self.gaps, self.counts)["mce"])

    @property
    def mce_voxels(self) -> int:
        """The number of voxels in the bin that the MCE comes from."""
        return int(self.counts[np.nanargmax(self.gaps)]) if self.counts.any() else 0


def calibration_errors(gaps: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the ECE, the MCE and the ACE of one histogram, or of many at once.

    Args:
        gaps: (..., bins) the distance between each bin's mean probability and its share of reference voxels.
        counts: (..., bins) the number of voxels in each bin. Empty bins are left out.

    Returns:
        `ece`, `mce` and `ace`, each with the shape (...). They are NaN if all bins are empty.
    """
    filled = counts > 0
    gaps = np.where(filled, gaps, 0)
    return {
        "ece": ratio((gaps * counts).sum(axis=-1), counts.sum(axis=-1)),
        "mce": np.where(filled.any(axis=-1), gaps.max(axis=-1), math.nan),
        "ace": ratio(gaps.sum(axis=-1), filled.sum(axis=-1)),
    }


def reliability(
    probability: np.ndarray, reference: np.ndarray, *, bins: int = 10, mask: np.ndarray | None = None
) -> Reliability:
    """Sort one label's probabilities into bins of equal width, and count the reference's voxels in each.

    Args:
        probability: a map of any shape, with values from 0 to 1.
        reference: 1 where the label is, and 0 elsewhere, with the same shape.
        bins: the number of bins. Each includes its lower edge, and the last includes 1.
        mask: the voxels that count, with the same shape; by default all.

    Returns:
        The histogram, from which the calibration errors are read.

    Examples:
        >>> round(reliability(np.array([0.95, 1.0]), np.array([1, 0])).ece, 3)
        0.475
    """
    probability = np.asarray(probability)
    reference = np.asarray(reference)
    shapes = [np.shape(array) for array in (probability, reference, mask) if array is not None]
    if len(set(shapes)) > 1 or bins < 1:
        raise UserError(f"The probability, reference and mask need one shape, not {shapes}, and at least one bin.")
    if mask is not None:
        counted = np.asarray(mask, bool)
        probability = probability[counted]
        reference = reference[counted]
    if probability.size and not 0 <= probability.min() <= probability.max() <= 1:
        raise UserError("Probabilities must lie in [0, 1]. Pass probabilities, not logits or per cent.")
    if reference.dtype != bool and not ((reference == 0) | (reference == 1)).all():
        raise UserError("The reference must hold only 0 and 1. Pass one label's mask.")
    probability = probability.astype(np.promote_types(probability.dtype, np.float32), copy=False).ravel()
    reference = reference.astype(bool, copy=False).ravel()

    # Nearly every voxel lies in the first bin, so only the others are sorted into bins, and it gets the remainder.
    edges = (np.arange(1, bins) / bins).astype(probability.dtype)
    (upper,) = np.nonzero(probability >= edges.min(initial=math.inf))
    numbers = np.searchsorted(edges, probability[upper], side="right")
    counts = np.bincount(numbers, minlength=bins).astype(np.int64)
    sums = np.bincount(numbers, probability[upper], minlength=bins).astype(np.float64)
    positives = np.bincount(numbers[reference[upper]], minlength=bins).astype(np.int64)
    counts[0] = probability.size - counts.sum()
    sums[0] = max(probability.sum(dtype=np.float64) - sums.sum(), 0) if counts[0] else 0
    positives[0] = np.count_nonzero(reference) - positives.sum()
    return Reliability(counts, sums, positives)


@dataclass(frozen=True)
class ChanceError:
    """A calibration error of a model that is calibrated over all patients, while single patients stray as they do here.

    Attributes:
        mean: its mean.
        high: the critical value of the sign-flip test.
        p_value: that of the cohort's own error.
    """

    mean: float = math.nan
    high: float = math.nan
    p_value: float = math.nan


def chance_errors(samples: Reliability) -> dict[str, ChanceError]:
    """Test `ece`, `mce` and `ace` by flipping the signs of the patients' residuals. Too few patients give NaN.

    A patient's residual in a bin is the sum of the probabilities minus the number of reference voxels.

    Args:
        samples: (samples, bins) the histogram of each sample of a `Jackknife`.
    """
    cohort = samples.apply(lambda values: values[0])
    has_voxels = (samples.counts[1:] < cohort.counts).any(axis=1)
    patients = samples.apply(lambda values: values[0] - values[1:][has_voxels])
    if len(patients.counts) < sign_flips.MIN_PATIENTS:
        return dict.fromkeys(("ece", "mce", "ace"), ChanceError())

    def flipped_errors(residuals: np.ndarray) -> dict[str, np.ndarray]:
        sums = sign_flips.signs(len(residuals)) @ residuals
        return calibration_errors(ratio(np.abs(sums), cohort.counts), cohort.counts)

    residuals = patients.probability_sums - patients.positives
    # The mean must not grow with the model's own error, so it takes centred residuals, corrected for leverage (HC2).
    leverage = ratio(patients.counts, cohort.counts, otherwise=0)
    centred = ratio(residuals - leverage * residuals.sum(axis=0), np.sqrt((1 - leverage).clip(0)))
    typical = flipped_errors(np.where(leverage < 1, centred, residuals))
    return {
        name: ChanceError(
            mean=float(typical[name].mean()),
            high=sign_flips.critical_value(errors),
            p_value=float(np.mean(errors >= errors[0] - ROUNDING)),
        )
        for name, errors in flipped_errors(residuals).items()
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
