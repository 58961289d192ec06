"""95% intervals over patients. One patient's voxels, lesions and scans are not independent of each other.

A number is computed again with each patient left out in turn: the jackknife. Its t interval covers too seldom where a
cohort may lack the rare patient with a huge error, so each kind of measure has a more conservative one.
studies/interval_coverage.py measures how often they cover the truth.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import SupportsFloat

import numpy as np
from scipy.special import betaincinv, expit, logit, ndtri, stdtr, stdtrit

from nnunet_unc.metrics import sign_flips
from nnunet_unc.metrics.additive import ratio

MIN_PATIENTS = 10
"""With fewer, intervals cover far less than they claim, and are left empty."""
MAX_GROUPS = 100
"""Beyond so many patients, they are left out a group at a time."""
ROUNDING = 1e-12
_ALPHA = 0.025
"""The chance that the truth lies beyond one end."""
CHEBYSHEV = math.sqrt(1 / (2 * _ALPHA))
"""So many standard deviations hold 95% of any distribution: 4.47."""
VYSOCHANSKIJ_PETUNIN = 2 / 3 * CHEBYSHEV
"""So many hold 95% of any unimodal distribution: 2.98."""
LOSS_LEVEL = 0.01
"""The level of the sign-flip test of a difference in loss. Those are skewed, so it errs more often than its level."""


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
    def exact(value: SupportsFloat) -> "Estimate":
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
class ConservativeEstimate(Estimate):
    """The value ± `factor` standard errors. With limits of 0 and 1 or infinity, that is on the logit or the log scale.

    Attributes:
        factor: `CHEBYSHEV`, `VYSOCHANSKIJ_PETUNIN`, or NaN for no interval. A paired difference has the same, also
            where a subclass finds its own ends in another way.
    """

    factor: float

    def __sub__(self, other: Estimate) -> Estimate:
        difference = Estimate.__sub__(self, other)
        return ConservativeEstimate(difference.value, difference.replicates, factor=self.factor)

    def _ends(self) -> tuple[float, float]:
        steps = np.array([-1, 1]) * self.factor * self.standard_error
        if self.limits[0] != 0:
            return tuple(self.value + steps)
        if not 0 < self.value < self.limits[1]:
            return math.nan, math.nan
        if self.limits[1] == 1:
            return tuple(expit(logit(self.value) + steps / (self.value * (1 - self.value))))
        return tuple(self.value * np.exp(steps / self.value))


@dataclass(frozen=True, kw_only=True)
class BoundedEstimate(ConservativeEstimate):
    """A share, or a mean of scores with two limits, with Gaffke's interval (Learned-Miller and Thomas 2019).

    Each end is a quantile of the Bayesian bootstrap with one more patient, who lies at that limit. It is taken from the
    beta distribution with the same mean and variance. For one 0 or 1 a patient, that is Clopper and Pearson's interval.

    Attributes:
        patients: the number of groups of patients that bear on the value.
    """

    patients: int

    def _ends(self) -> tuple[float, float]:
        if self.patients < MIN_PATIENTS:
            return math.nan, math.nan
        return self._end(0, _ALPHA), self._end(1, 1 - _ALPHA)

    def _end(self, added: int, level: float) -> float:
        n = self.patients
        span = self.limits[1] - self.limits[0]
        share = (self.value - self.limits[0]) / span
        mean = (n * share + added) / (n + 1)
        squares = n * (n - 1) * jackknife_variance(self.replicates) / span**2 + n / (n + 1) * (share - added) ** 2
        variance = squares / ((n + 1) * (n + 2))
        if variance < ROUNDING**2 or variance >= mean * (1 - mean):
            return self.limits[added]
        size = mean * (1 - mean) / variance - 1
        return self.limits[0] + span * float(betaincinv(size * mean, size * (1 - mean), level))


@dataclass(frozen=True, kw_only=True)
class FrocEstimate(BoundedEstimate):
    """A point of a curve with steps, whose variance the jackknife misses. So each patient is one trial at most."""

    def _ends(self) -> tuple[float, float]:
        if self.patients < MIN_PATIENTS:
            return math.nan, math.nan
        return share_interval(self.value, self.replicates, self.patients, self.patients)


@dataclass(frozen=True, kw_only=True)
class GapEstimate(ConservativeEstimate):
    """A calibration error ± the critical value of its sign-flip test. That of a difference is the sum of the two.

    The error is a norm of the bins' gaps, so noise moves it by at most the norm of the noise. The upper end is at
    least Chebyshev's, since the cohort may lack the patient with the largest errors. So are both ends of a difference.
    """

    noise: float

    def __sub__(self, other: Estimate) -> Estimate:
        difference = Estimate.__sub__(self, other)
        noise = self.noise + other.noise if isinstance(other, GapEstimate) else math.nan
        return GapEstimate(difference.value, difference.replicates, factor=self.factor, noise=noise)

    def _ends(self) -> tuple[float, float]:
        if self.n_informative < MIN_PATIENTS:
            return math.nan, math.nan
        above = np.maximum(self.noise, self.factor * self.standard_error)
        is_difference = self.limits[0] < 0
        return self.value - (above if is_difference else self.noise), self.value + above


@dataclass(frozen=True, kw_only=True)
class LossEstimate(ConservativeEstimate):
    """A mean loss over candidates. A difference on the same voxels has the interval that inverts the sign-flip test.

    Attributes:
        voxels: (samples,) their number in each sample of the `Jackknife`.
    """

    voxels: np.ndarray

    def __sub__(self, other: Estimate) -> Estimate:
        difference = super().__sub__(other)
        if not isinstance(other, LossEstimate) or not np.array_equal(self.voxels, other.voxels):
            return difference
        return _LossDifference(difference.value, difference.replicates, factor=self.factor, voxels=self.voxels)


class _LossDifference(LossEstimate):
    def _ends(self) -> tuple[float, float]:
        counts = self.voxels[0] - self.voxels[1:]
        if min(self.n_informative, n_contributing(self.voxels)) < MIN_PATIENTS:
            return math.nan, math.nan
        sums = self.value * self.voxels[0] - self.replicates * self.voxels[1:]
        return sign_flips.ratio_interval(sums[counts > 0], counts[counts > 0], LOSS_LEVEL)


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
        patients = n_contributing(counts)
        if patients < MIN_PATIENTS:
            return cls(median, np.zeros(0), ends=(math.nan, math.nan))
        below = np.select([values < median, values == median, known], [1, 0.5, 0], np.nan)
        levels = share_interval(0.5, jackknife.means(below)[1:], counts[0], patients)
        low, high = np.quantile(values[known], levels, method="inverted_cdf")
        return cls(median, np.zeros(0), ends=(low, high))

    def _ends(self) -> tuple[float, float]:
        return self.ends


def n_contributing(counts: np.ndarray) -> int:
    """Count the groups of patients that have any items, from the number of items (samples,) in each sample."""
    return int(np.count_nonzero(counts[1:] < counts[0]))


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
