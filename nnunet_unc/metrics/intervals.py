"""95% intervals over patients. One patient's voxels, lesions and scans are not independent of each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

MIN_PATIENTS = 10
"""With fewer, intervals cover far less than they claim, and are left empty."""
MAX_GROUPS = 100
"""Beyond so many patients, they are left out a group at a time."""


def patient_groups(patients: Sequence[str], groups: int = MAX_GROUPS) -> np.ndarray:
    """For each case, the group of its patient. Sorted patients are dealt out in turn."""
    return np.unique(patients, return_inverse=True)[1] % groups


@dataclass(frozen=True)
class Estimate:
    """A value, and what it becomes when each group of patients in turn is left out."""

    value: float
    replicates: np.ndarray
    limits: tuple[float, float] = (-math.inf, math.inf)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference: both must come from the same patients."""
        return Estimate(self.value - other.value, self.replicates - other.replicates)

    @property
    def _error(self) -> tuple[float, int]:
        """The jackknife's standard error and its degrees of freedom.

        Only patients who bear on the value count, which for a bin or a size of lesion may be few.
        """
        n_informative = int(np.count_nonzero(~np.isclose(self.replicates, self.value, rtol=1e-11, atol=1e-15)))
        if n_informative < MIN_PATIENTS:
            return math.nan, 1
        return math.sqrt((len(self.replicates) - 1) * np.var(self.replicates)), n_informative - 1

    @property
    def margin(self) -> float:
        """With Student's t; for a mean, that is the ordinary t interval."""
        error, freedom = self._error
        return float(stdtrit(freedom, 0.975) * error)

    @property
    def p_value(self) -> float:
        """Two-sided, against 0."""
        error, freedom = self._error
        return float(2 * stdtr(freedom, -abs(self.value) / error)) if error else math.nan

    @property
    def low(self) -> float:
        return float(np.clip(self.value - self.margin, *self.limits))

    @property
    def high(self) -> float:
        return float(np.clip(self.value + self.margin, *self.limits))
