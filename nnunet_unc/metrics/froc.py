"""The free-response ROC (FROC) curve: lesion sensitivity against false lesions a scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_unc.errors import UserError

FALSE_LESION_RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
"""The numbers of false lesions a scan at which the curve is summarised."""


@dataclass(frozen=True)
class FrocCurve:
    """The operating points from keeping no predicted lesion to keeping them all.

    Attributes:
        thresholds: (points,) the lowest confidence that is kept. It falls from infinity.
        false_lesions_per_scan: (points,) the kept lesions that match no reference lesion, over the number of scans.
        sensitivity: (points,) the share of reference lesions that a kept lesion matches; NaN if there are none.
    """

    thresholds: np.ndarray
    false_lesions_per_scan: np.ndarray
    sensitivity: np.ndarray

    def sensitivity_at(self, rate: float) -> float:
        """Return the best sensitivity at `rate` false lesions a scan.

        The curve runs straight between its points, which amounts to choosing at random between two thresholds. Past
        its last point it is flat, since there are no more lesions to keep.
        """
        last_within = np.searchsorted(self.false_lesions_per_scan, rate, side="right") - 1
        segment = slice(last_within, last_within + 2)
        return float(np.interp(rate, self.false_lesions_per_scan[segment], self.sensitivity[segment]))

    def mean_sensitivity(self, rates: Sequence[float] = FALSE_LESION_RATES) -> float:
        """Return the mean of the sensitivities at these numbers of false lesions a scan."""
        return float(np.mean([self.sensitivity_at(rate) for rate in rates]))


def froc_curve(confidence: np.ndarray, matched: np.ndarray, *, n_reference: int, n_scans: int) -> FrocCurve:
    """Trace the curve by keeping the predicted lesions of all scans in order of falling confidence.

    Lesions of equal confidence are kept together, so their order does not matter.

    Args:
        confidence: (predicted lesions,) higher for a lesion that is more likely to be real.
        matched: (predicted lesions,) whether the lesion is matched one-to-one with a reference lesion.
        n_reference: the number of reference lesions in all scans, including the missed ones.
        n_scans: the number of scans, including those without any lesion.

    Returns:
        The origin, and one point for each distinct confidence.
    """
    confidence, matched = np.asarray(confidence, float), np.asarray(matched, bool)
    if not np.isfinite(confidence).all():
        raise UserError("An FROC curve needs a finite confidence for every predicted lesion.")
    levels, level_of_lesion = np.unique(-confidence, return_inverse=True)
    point_of_lesion, n_points = level_of_lesion + 1, len(levels) + 1
    n_true = np.bincount(point_of_lesion[matched], minlength=n_points).cumsum()
    n_false = np.bincount(point_of_lesion[~matched], minlength=n_points).cumsum()
    return FrocCurve(
        thresholds=np.append(np.inf, -levels),
        false_lesions_per_scan=n_false / n_scans,
        sensitivity=n_true / n_reference if n_reference else np.full(n_points, np.nan),
    )
