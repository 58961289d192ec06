"""Split conformal volume intervals, and conformal risk control of the missed share of a lesion.

A patient gives one score, however many scans they have. Both guarantees are averages over patients who are
exchangeable with these, and over the choice of these.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from nnunet_unc.calibration.fitted import Bounds, volume_guess

_CUTS = np.concatenate([[0], expit(np.linspace(-30, 0, 601))]).astype(np.float32)


def patients_needed(level: float) -> int:
    return math.ceil(round(level / (1 - level), 9))


@dataclass(frozen=True)
class ConformalScore:
    volume_error: float
    missed: np.ndarray
    """For each cut, the share of reference voxels below it; NaN for an empty reference."""

    @classmethod
    def of(cls, probability: np.ndarray, truth: np.ndarray) -> "ConformalScore":
        (centre, unit), inside = volume_guess(probability), np.sort(probability[truth])
        return cls(abs(len(inside) - centre) / unit, np.searchsorted(inside, _CUTS) / (len(inside) or math.nan))


def fit_bounds(scores: Sequence[ConformalScore], patients: Sequence[str], level: float, threshold: float) -> Bounds:
    """There must be `patients_needed`. The generous mask is never cut above the mask's own `threshold`."""
    errors = np.sort(pd.Series([score.volume_error for score in scores]).groupby(list(patients)).max())
    factor = errors[math.ceil(round((len(errors) + 1) * level, 9)) - 1]
    losses = pd.DataFrame([score.missed for score in scores]).groupby(list(patients)).mean().dropna()
    safe = _CUTS[(losses.sum().to_numpy() + 1) / (len(losses) + 1) <= 1 - level + 1e-12]
    return Bounds(
        level=level, volume_factor=factor, generous_threshold=min(float(safe.max()), threshold) if len(safe) else None
    )
