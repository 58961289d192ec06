"""95% intervals over patients. One patient's voxels, lesions and scans are not independent of each other.

Every interval comes from the jackknife: a number is computed again with each patient left out in turn. The classes
differ in how they allow for skew and for limits. studies/interval_coverage.py measures how often each covers the truth.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betaincinv, ndtri, stdtr, stdtrit

from nnunet_unc.metrics.additive import ratio

MIN_PATIENTS = 10
"""With fewer, intervals cover far less than they claim, and are left empty."""
MAX_GROUPS = 100
"""Beyond so many patients, they are left out a group at a time."""
LIGHT_TAIL, MEDIUM_TAIL, HEAVY_TAIL = 16, 40, 120
"""Tail weights that were set by simulation. The light one suits scores in which patients count alike. The heavy one
suits those that a few large lesions dominate, such as volumes and sums over voxels."""
_ALPHA = 0.025
"""The chance that the truth lies beyond one end."""


def patient_groups(patients: Sequence[str], groups: int = MAX_GROUPS) -> np.ndarray:
    """Return the group (cases,) of each case's patient. The sorted patients are dealt out to the groups in turn."""
    return np.unique(patients, return_inverse=True)[1] % groups


class Jackknife:
    """The samples of a cohort that each number is computed on: first all cases, then all but each group of patients.

    Args:
        patients: each case's patient.

    Attributes:
        kept: (samples, cases) booleans that say which cases are in each sample.
    """

    def __init__(self, patients: Sequence[str]) -> None:
        groups = patient_groups(patients)
        left_out = np.arange(-1, groups.max() + 1)
        self.kept = groups != left_out[:, None]
        self._weights = self.kept.astype(float)

    def samples(self, cases: np.ndarray) -> Iterator[np.ndarray]:
        """Given the case (items,) that each item belongs to, yield the booleans (items,) that choose each sample's."""
        return (kept[cases] for kept in self.kept)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (cases,) or (cases, columns) over each sample. Returns (samples,) or (samples, columns)."""
        return self._weights @ values

    def means(self, values: np.ndarray) -> np.ndarray:
        """Average the finite `values` over each sample, with the shapes of `sums`. Without any, the mean is NaN."""
        finite = np.isfinite(values)
        return ratio(self.sums(np.where(finite, values, 0)), self.sums(finite))


@dataclass(frozen=True)
class Estimate:
    """A value with the jackknife's interval and Student's t. For a mean, that is the ordinary t interval.

    Attributes:
        value: the number, from all patients.
        replicates: (groups,) what it becomes when each group of patients is left out. With none there is no interval.
        limits: the lowest and the highest value that is possible.
    """

    value: float
    replicates: np.ndarray
    limits: tuple[float, float] = (-math.inf, math.inf)

    @staticmethod
    def exact(value: float | np.integer) -> "Estimate":
        """Wrap a number that has no interval, such as a count."""
        return Estimate(float(value), np.zeros(0))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the paired difference. Both must come from the same patients."""
        if len(self.replicates) != len(other.replicates):
            return Estimate.exact(self.value - other.value)
        return Estimate(self.value - other.value, self.replicates - other.replicates)

    @cached_property
    def n_informative(self) -> int:
        """The number of groups that bear on the value. For a bin, or for a size of lesion, they may be few."""
        return int(np.count_nonzero(np.abs(self.replicates - self.value) > 1e-15 + 1e-11 * abs(self.value)))

    @cached_property
    def standard_error(self) -> float:
        """The jackknife's standard error, or NaN if too few patients bear on the value."""
        if self.n_informative < MIN_PATIENTS:
            return math.nan
        return math.sqrt(jackknife_variance(self.replicates))

    @property
    def margin(self) -> float:
        """Half the width of the t interval."""
        return float(stdtrit(self.n_informative - 1, 1 - _ALPHA) * self.standard_error)

    @property
    def p_value(self) -> float:
        """The two-sided p-value of the t test against 0."""
        if not self.standard_error:
            return math.nan
        return float(2 * stdtr(self.n_informative - 1, -abs(self.value) / self.standard_error))

    def _ends(self) -> tuple[float, float]:
        return self.value - self.margin, self.value + self.margin

    @cached_property
    def _interval(self) -> np.ndarray:
        return np.clip(self._ends(), *self.limits)

    @property
    def low(self) -> float:
        """The lower end of the 95% interval, or NaN if there is no interval."""
        return float(self._interval[0])

    @property
    def high(self) -> float:
        """The upper end of the 95% interval, or NaN if there is no interval."""
        return float(self._interval[1])


@dataclass(frozen=True, kw_only=True)
class SkewedEstimate(Estimate):
    """The t interval, widened for the rare patients who matter most, and whom a small cohort often lacks.

    Each end moves out by as much as the most extreme patient moves the value that way. With n patients, its distance
    from the value is then multiplied by sqrt(1 + tail / n).

    Attributes:
        tails: the weights of the lower and of the upper tail, from 0 to `HEAVY_TAIL`.
        noise: a further allowance at both ends. A calibration error needs it, since it adds up gaps without their sign.
        min_patients: with fewer patients who bear on the value, there is no interval.
    """

    tails: tuple[float, float] = (0, 0)
    noise: float = 0
    min_patients: float = MIN_PATIENTS

    def __sub__(self, other: Estimate) -> Estimate:
        if not isinstance(other, SkewedEstimate):
            return Estimate.exact(self.value - other.value)
        tail = max(*self.tails, *other.tails)  # Rare patients mostly enlarge a difference, but may also reverse it.
        return SkewedEstimate(
            self.value - other.value,
            self.replicates - other.replicates,
            tails=(tail, tail / 2) if self.value < other.value else (tail / 2, tail),
            noise=self.noise + other.noise,
            min_patients=max(self.min_patients, other.min_patients),
        )

    def _ends(self) -> tuple[float, float]:
        if self.n_informative < self.min_patients:
            return math.nan, math.nan
        pulls = self.value - self.replicates
        below = (self.margin - pulls.min(initial=0)) * math.sqrt(1 + self.tails[0] / self.n_informative)
        above = (self.margin + pulls.max(initial=0)) * math.sqrt(1 + self.tails[1] / self.n_informative)
        return self.value - below - self.noise, self.value + above + self.noise


@dataclass(frozen=True, kw_only=True)
class ShareEstimate(SkewedEstimate):
    """For a share of lesions or scans, which may be near 0 or 1. It takes in the interval of Korn and Graubard.

    Attributes:
        trials: the number of items that it is a share of.
        patients: the number of groups of patients that have such items.
    """

    trials: float
    patients: int

    def _ends(self) -> tuple[float, float]:
        if self.patients < self.min_patients or math.isnan(self.value):
            return math.nan, math.nan
        low, high = share_interval(self.value, self.replicates, self.trials, self.patients)
        skewed_low, skewed_high = super()._ends()
        return np.fmin(low, skewed_low), np.fmax(high, skewed_high)


@dataclass(frozen=True, kw_only=True)
class MedianEstimate(Estimate):
    """A median over cases, with Woodruff's interval. The difference of two has no interval.

    Attributes:
        ends: the two values of cases between which the interval lies.
    """

    ends: tuple[float, float]

    @classmethod
    def of(cls, values: np.ndarray, jackknife: Jackknife) -> "MedianEstimate":
        """Estimate the median of `values` (cases,), leaving out NaN. The values may be infinite."""
        known = ~np.isnan(values)
        median = quantile(values[known], 0.5)
        counts = jackknife.sums(known)
        patients = int(np.count_nonzero(counts[1:] < counts[0]))
        if patients < MIN_PATIENTS:
            return cls(median, np.zeros(0), ends=(math.nan, math.nan))
        below = np.select([values < median, values == median, known], [1, 0.5, 0], np.nan)
        levels = share_interval(0.5, jackknife.means(below)[1:], counts[0], patients)
        low, high = np.quantile(values[known], levels, method="inverted_cdf")
        return cls(median, np.zeros(0), ends=(low, high))

    def _ends(self) -> tuple[float, float]:
        return self.ends


def jackknife_variance(replicates: np.ndarray) -> float:
    """Return the sampling variance of a number, from its `replicates` (groups,)."""
    return float((len(replicates) - 1) * replicates.var())


def share_interval(share: float, replicates: np.ndarray, trials: float, patients: int) -> tuple[float, float]:
    """Return the interval of Korn and Graubard: Clopper and Pearson's, on as many independent trials as vary as much.

    Args:
        share: the estimate, from 0 to 1.
        replicates: (groups,) the share with each group of patients left out.
        trials: the number of items that it is a share of.
        patients: the number of groups that have such items. A share of 0 or 1 counts as one trial for each.
    """
    effective = float(patients)
    if 0 < share < 1:
        variance = max(jackknife_variance(replicates), share * (1 - share) / trials)
        effective = share * (1 - share) / variance * (ndtri(_ALPHA) / stdtrit(patients - 1, _ALPHA)) ** 2
    successes = effective * share
    failures = effective * (1 - share)
    low = betaincinv(successes, failures + 1, _ALPHA) if share > 0 else 0
    high = betaincinv(successes + 1, failures, 1 - _ALPHA) if share < 1 else 1
    return float(low), float(high)


def quantile(values: np.ndarray, level: float) -> float:
    """Interpolate a quantile linearly, as NumPy does, but let the values be infinite. Without values it is NaN."""
    if not len(values):
        return math.nan
    higher = np.quantile(values, level, method="higher")
    if math.isinf(higher):
        return math.inf
    return float(np.quantile(np.minimum(values, higher), level))
