"""Summaries and 95% intervals over patients. A patient's voxels are not independent, so patients are the sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

MIN_PATIENTS = 10
"""With fewer, intervals cover far less than they claim, and are left empty."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float = math.nan
    high: float = math.nan


def jackknife(value: float, leaving_one_out: Sequence[float] | np.ndarray, ceiling: float) -> Estimate:
    """The jackknife interval with Student's t, cut to [0, ceiling]. For a mean it is the ordinary t interval."""
    patients = len(leaving_one_out)
    if patients < MIN_PATIENTS or np.isnan(leaving_one_out).any():
        return Estimate(value)
    margin = float(stdtrit(patients - 1, 0.975) * math.sqrt((patients - 1) * np.var(leaving_one_out)))
    return Estimate(value, max(value - margin, 0), min(value + margin, ceiling))


@dataclass(frozen=True)
class Distribution:
    """One score over the cases where it is defined. `sd` divides by n - 1; quartiles interpolate linearly."""

    cases: int
    mean: Estimate
    sd: float
    median: float
    q1: float
    q3: float

    @classmethod
    def of(cls, scores: Sequence[float], ceiling: float = math.inf) -> "Distribution":
        values = np.array([score for score in scores if not math.isnan(score)], float)
        if not (n := len(values)):
            return cls(0, Estimate(math.nan), *[math.nan] * 4)
        mean = jackknife(float(values.mean()), (values.sum() - values) / max(n - 1, 1), ceiling)
        return cls(
            n, mean, float(values.std(ddof=1)) if n > 1 else math.nan, *np.percentile(values, [50, 25, 75]).tolist()
        )
