"""How much of the target a model explains in patients that it was not fitted on, with 95% intervals over patients."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.interpret.regression.sample import Sample
from nnunet_unc.interpret.regression.search import r_squared
from nnunet_unc.metrics.intervals import Estimate, patient_groups

MIN_ROWS_PER_PATIENT = 5
"""A patient with fewer rows has no R^2 of their own."""


def widening(split: str, patients: int) -> float:
    """Return by how much the jackknife's interval is widened, so that it covers in studies/explain_coverage.py.

    The jackknife takes the predictions as given. In cross-validation they come from fits to the same patients, and
    from other fits than the final one, so with few patients the plain interval covers in only about 85% of cohorts.
    """
    if split == "test":
        return 1.3
    return 1.3 + 0.45 * min(20 / patients, 1)


@dataclass(frozen=True)
class Predictions:
    """What one model predicts for rows that it was not fitted on.

    Attributes:
        sample: the rows.
        values: (seeds, rows) the predicted targets.
        split: "cv" if the rows were predicted in cross-validation, or "test".
    """

    sample: Sample
    values: np.ndarray
    split: str

    def _unexplained(self) -> np.ndarray:
        """Return 1 - R^2, averaged over the seeds: for all patients, and then without each group of them in turn."""
        target = self.sample.target
        groups = patient_groups(list(self.sample.patients))
        squared_errors = np.square(self.values - target).mean(axis=0)
        subsets = [np.ones(len(target), bool), *(groups != group for group in np.unique(groups))]
        shares = np.full(len(subsets), np.nan)
        for index, rows in enumerate(subsets):
            if rows.any() and np.ptp(target[rows]) > 0:
                shares[index] = squared_errors[rows].mean() / target[rows].var()
        return shares

    def _margin(self, values: np.ndarray) -> float:
        return widening(self.split, self.sample.n_patients) * Estimate(values[0], values[1:]).margin

    def scores(self) -> dict[str, float]:
        """Return the model's columns of scores.csv.

        The interval of R^2 is found for log(1 - R^2), a ratio of variances, so that it never reaches 1.
        """
        pooled = pd.Series(r_squared(self.sample.target, self.values))
        log_unexplained = np.log(self._unexplained().clip(1e-12))
        margin = self._margin(log_unexplained)
        rows_of_patients = pd.Series(self.sample.target).groupby(self.sample.patients).indices.values()
        per_patient = [
            r_squared(self.sample.target[rows], self.values[:, rows])
            for rows in rows_of_patients
            if len(rows) >= MIN_ROWS_PER_PATIENT
        ]
        mean_over_patients = pd.DataFrame(per_patient, dtype=float).mean()
        return {
            "r2": pooled.mean(),
            "se": pooled.sem(),
            "low": 1 - np.exp(log_unexplained[0] + margin),
            "high": 1 - np.exp(log_unexplained[0] - margin),
            "patient_r2": mean_over_patients.mean(),
            "patient_se": mean_over_patients.sem(),
            "rows": len(self.sample),
            "patients": self.sample.n_patients,
        }

    def gain_over(self, baseline: "Predictions") -> dict[str, float]:
        """Return the `gain` in R^2 over a baseline's predictions for the same rows, with `gain_low` and `gain_high`.

        If no feature was selected in any fit, the gain is 0 in every subset of the patients, and has no interval.
        """
        gains = (baseline._unexplained() - self._unexplained()).round(9)
        margin = self._margin(gains)
        return {"gain": gains[0], "gain_low": gains[0] - margin, "gain_high": gains[0] + margin}
