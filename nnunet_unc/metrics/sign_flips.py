"""The sign-flip test over patients, which is the wild cluster bootstrap with Rademacher weights (Cameron et al. 2008).

Under the null hypothesis, each patient's summed residual might as well have had the other sign.
"""

from functools import lru_cache

import numpy as np

LEVEL = 0.05
MIN_PATIENTS = 6
"""The smallest p-value is 2 / 2^patients, so fewer patients cannot reach the level."""
MAX_FLIPS = 2048


@lru_cache(maxsize=8)
def signs(patients: int) -> np.ndarray:
    """Return the signs (flips, patients), of which the first row flips nobody.

    A flip and its opposite give the same statistic, so up to 12 patients these are all flips. Beyond, they are seeded.
    """
    if 2 ** (patients - 1) <= MAX_FLIPS:
        is_flipped = np.arange(2 ** (patients - 1))[:, None] >> np.arange(patients) & 1
    else:
        is_flipped = np.random.default_rng(0).integers(2, size=(MAX_FLIPS, patients))
        is_flipped[0] = 0
    flips = 1.0 - 2 * is_flipped
    flips.flags.writeable = False
    return flips


def critical_value(statistics: np.ndarray, level: float = LEVEL) -> float:
    """Return the value above which a statistic has a p-value of at most `level`, from that of each flip (flips,)."""
    return float(np.sort(statistics)[-1 - int(level * len(statistics))])


def ratio_interval(sums: np.ndarray, counts: np.ndarray, level: float) -> tuple[float, float]:
    """Return the values of sum(sums) / sum(counts) that the test does not reject. Both have the shape (patients,).

    A flip is at least as extreme as the data for each value between the ratios of the flipped and the other patients.
    """
    is_flipped = signs(len(sums)) < 0
    with np.errstate(invalid="ignore"):
        ratios = np.array([(half @ sums) / (half @ counts) for half in (is_flipped, ~is_flipped)])
    low = -critical_value(np.nan_to_num(-ratios.min(axis=0), nan=np.inf), level)
    high = critical_value(np.nan_to_num(ratios.max(axis=0), nan=np.inf), level)
    return low, high
