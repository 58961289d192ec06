"""The reliability histogram and the calibration errors that are read from it."""

import math
from dataclasses import dataclass

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.metrics.additive import Additive

CANDIDATE_FLOOR = 0.01
"""The region `candidates` is the voxels with at least this probability."""


@dataclass(frozen=True)
class Reliability(Additive):
    """Sums over the voxels of each probability bin. Histograms add, so a cohort needs no voxels in memory."""

    counts: np.ndarray
    probability_sums: np.ndarray
    positives: np.ndarray

    @property
    def predicted(self) -> np.ndarray:
        """Each bin's mean probability; NaN if it is empty."""
        return self.probability_sums / np.where(self.counts > 0, self.counts, np.nan)

    @property
    def observed(self) -> np.ndarray:
        """Each bin's share of reference voxels; NaN if it is empty."""
        return self.positives / np.where(self.counts > 0, self.counts, np.nan)

    @property
    def gaps(self) -> np.ndarray:
        return np.abs(self.predicted - self.observed)

    @property
    def ece(self) -> float:
        """Expected calibration error: the gaps weighted by their counts."""
        return float(np.nansum(self.gaps * self.counts) / self.counts.sum()) if self.counts.any() else math.nan

    @property
    def ace(self) -> float:
        """Average calibration error: the plain mean of the gaps."""
        return float(np.nanmean(self.gaps)) if self.counts.any() else math.nan

    @property
    def mce(self) -> float:
        """Maximum calibration error: the largest gap."""
        return float(np.nanmax(self.gaps)) if self.counts.any() else math.nan

    @property
    def mce_voxels(self) -> int:
        """How many voxels the MCE rests on."""
        return int(self.counts[np.nanargmax(self.gaps)]) if self.counts.any() else 0


def reliability(
    probability: np.ndarray, reference: np.ndarray, *, bins: int = 10, mask: np.ndarray | None = None
) -> Reliability:
    """Bin one label's probabilities against its 0/1 reference, within `mask`. Bins are [low, high), the last closed.

    >>> round(reliability(np.array([0.95, 1.0]), np.array([1, 0])).ece, 3)
    0.475
    """
    probability, reference = np.asarray(probability), np.asarray(reference)
    shapes = [np.shape(array) for array in (probability, reference, mask) if array is not None]
    if len(set(shapes)) > 1 or bins < 1:
        raise UserError(f"The probability, reference and mask need one shape, not {shapes}, and at least one bin.")
    if mask is not None:
        counted = np.asarray(mask, bool)
        probability, reference = probability[counted], reference[counted]
    if probability.size and not 0 <= probability.min() <= probability.max() <= 1:
        raise UserError("Probabilities must lie in [0, 1]. Pass probabilities, not logits or per cent.")
    if reference.dtype != bool and not ((reference == 0) | (reference == 1)).all():
        raise UserError("The reference must hold only 0 and 1. Pass one label's mask.")
    probability = probability.astype(np.promote_types(probability.dtype, np.float32), copy=False).ravel()
    reference = reference.astype(bool, copy=False).ravel()

    # Nearly every voxel lies in the first bin, so only the others are sorted into bins, and it gets the remainder.
    edges = (np.arange(1, bins) / bins).astype(probability.dtype)
    (upper,) = np.nonzero(probability >= (edges[0] if bins > 1 else 2))
    numbers = np.searchsorted(edges, probability[upper], side="right")
    counts = np.bincount(numbers, minlength=bins).astype(np.int64)
    sums = np.bincount(numbers, probability[upper], minlength=bins).astype(np.float64)
    positives = np.bincount(numbers[reference[upper]], minlength=bins).astype(np.int64)
    counts[0] = probability.size - counts.sum()
    sums[0] = max(probability.sum(dtype=np.float64) - sums.sum(), 0) if counts[0] else 0
    positives[0] = np.count_nonzero(reference) - positives.sum()
    return Reliability(counts, sums, positives)
