"""Paired differences between two runs."""

from collections.abc import Mapping

from nnunet_unc.evaluation.case_score import CaseScore
from nnunet_unc.evaluation.case_voxels import ALL
from nnunet_unc.evaluation.cohort_score import CohortScore, look_up
from nnunet_unc.evaluation.options import ScoringOptions
from nnunet_unc.metrics.intervals import Estimate, SkewedEstimate


class Comparison:
    """One label of a run minus that of a baseline, on the cases that both could score. Call it as a `CohortScore`.

    Both are scored on the union of their candidates, so that neither can flatter itself by having more.

    Args:
        baseline, run, label: their names.
        pairs: for each case, the baseline's score and the run's.
        patients: each case's patient.

    Attributes:
        n_cases, n_patients: how many the two runs share.
        unit: that of the volumes.
        metrics: the rows of comparison.csv, by region and name.
    """

    def __init__(
        self,
        *,
        baseline: str,
        run: str,
        label: str,
        pairs: Mapping[str, tuple[CaseScore, CaseScore]],
        patients: Mapping[str, str],
        options: ScoringOptions,
    ) -> None:
        self.baseline, self.run, self.label = baseline, run, label
        before = CohortScore(baseline, label, {case: pair[0] for case, pair in pairs.items()}, patients, options)
        after = CohortScore(run, label, {case: pair[1] for case, pair in pairs.items()}, patients, options)
        self.n_cases, self.n_patients, self.unit = len(pairs), after.n_patients, after.unit
        self.metrics = {
            key: estimate - before.metrics[key]
            for key, estimate in after.metrics.items()
            if key in before.metrics and isinstance(estimate, SkewedEstimate)  # not counts and quantiles
        }

    def __call__(self, metric: str, region: str = ALL) -> Estimate:
        """Return a measure's difference, which is NaN if either run lacks it. A misspelt name raises `KeyError`."""
        return look_up(self.metrics, metric, region)
