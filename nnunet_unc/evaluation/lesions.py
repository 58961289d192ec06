"""A cohort's numbers that are pooled over its lesions: detection, FROC and the scores of `p_real`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_unc.evaluation.case import CaseScore, Columns
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.detection import (
    FALSE_LESION_RATES,
    IGNORED,
    TRUE_POSITIVE,
    FrocCurve,
    detection_scores,
    froc_curve,
    matched_scores,
)
from nnunet_unc.metrics.intervals import (
    MIN_PATIENTS,
    VYSOCHANSKIJ_PETUNIN,
    Estimate,
    FrocEstimate,
    Jackknife,
    n_contributing,
)
from nnunet_unc.metrics.measure import UNIT_RANGE, Scale
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.metrics.table import MEASURES

SIZE_EDGES = {"ml": (0, 0.01, 0.1, 1, 10, math.inf), "voxels": (0, 10, 100, 1000, 10_000, math.inf)}
_FROC_RANKINGS = ("mean_probability", "lsu")
"""The FROC curve ranks lesions by the first of these that all of them have."""


def join_tables(tables: Sequence[Columns]) -> Columns:
    """Join the cases' tables, and add the column `case` with each row's position in `tables`.

    A column that a table lacks is NaN in its rows.
    """
    lengths = [len(table["voxels"]) for table in tables]
    joined = {"case": np.repeat(np.arange(len(tables)), lengths)}
    for name in dict.fromkeys(name for table in tables for name in table):
        parts = zip(tables, lengths, strict=True)
        joined[name] = np.concatenate([table[name] if name in table else np.full(n, np.nan) for table, n in parts])
    return joined


@dataclass(frozen=True)
class Froc:
    """A cohort's FROC curve.

    Attributes:
        ranked_by: the name of the measure that orders the lesions.
        curve: all its points.
        sensitivities: the sensitivity at each of the usual numbers of false lesions a scan.
        mean_sensitivity: the mean of those.
    """

    ranked_by: str
    curve: FrocCurve
    sensitivities: Mapping[float, Estimate]
    mean_sensitivity: Estimate


class CohortLesions:
    """The lesions of all cases. Predicted lesions that lie wholly on the ignore label are left out.

    Attributes:
        predicted, reference: the two tables.
        is_true: (predicted lesions,) whether each is a true positive.
        errors: (predicted lesions,) 0 for a true positive, and 1 for any other.
    """

    def __init__(self, cases: Sequence[CaseScore], jackknife: Jackknife) -> None:
        predicted = join_tables([case.lesions for case in cases])
        scored = predicted["outcome"] != IGNORED
        self.predicted = {name: values[scored] for name, values in predicted.items()}
        self.reference = join_tables([case.reference_lesions for case in cases])
        self.is_true = self.predicted["outcome"] == TRUE_POSITIVE
        self.errors = np.where(self.is_true, 0.0, 1.0)
        self._jackknife = jackknife
        self._n_cases = len(cases)
        self._n_scans = jackknife.kept.sum(axis=1)
        self._n_predicted = self._sums(self.predicted)
        self._n_reference = self._sums(self.reference)

    def _sums(self, table: Columns, values: np.ndarray | None = None) -> np.ndarray:
        """Sum a column (rows,) of one of the tables over each sample, or else count its rows. Returns (samples,)."""
        return self._jackknife.sums(np.bincount(table["case"], values, minlength=self._n_cases))

    def detection(self, size: str = "voxels", low: float = 0, high: float = math.inf) -> dict[str, Estimate]:
        """Estimate precision, recall and F1 among the lesions whose column `size` is from `low` to below `high`."""
        predicted, reference = ((low <= t[size]) & (t[size] < high) for t in (self.predicted, self.reference))
        n_predicted = self._sums(self.predicted, predicted)
        n_reference = self._sums(self.reference, reference)
        hits = self._sums(self.predicted, predicted & self.is_true)
        found = self._sums(self.reference, reference & self.reference["found"])
        samples = list(map(detection_scores, hits, n_predicted, found, n_reference))
        trials = {
            "lesion_precision": n_predicted,
            "lesion_recall": n_reference,
            "lesion_f1": (n_predicted + n_reference) / 2,
        }
        estimates: dict[str, Estimate] = {
            name: MEASURES[name].estimate(np.array([sample[name] for sample in samples]), counts)
            for name, counts in trials.items()
        }
        estimates["lesions"] = Estimate.exact(n_predicted[0])
        estimates["reference_lesions"] = Estimate.exact(n_reference[0])
        return estimates

    def detection_by_size(self, unit: str) -> dict[tuple[float, float], dict[str, Estimate]]:
        """Do `detection` for each range of sizes in `unit`, which is "ml" or "voxels"."""
        column = "volume_ml" if unit == "ml" else "voxels"
        return {(low, high): self.detection(column, low, high) for low, high in itertools.pairwise(SIZE_EDGES[unit])}

    def one_to_one(self) -> dict[str, Estimate]:
        """Estimate the F1 and the false lesions a scan when lesions are matched one to one."""
        n_matched = self._sums(self.predicted, self.predicted["matched"])
        samples = matched_scores(
            n_matched=n_matched, n_predicted=self._n_predicted, n_reference=self._n_reference, n_scans=self._n_scans
        )
        trials = (self._n_predicted + self._n_reference) / 2
        return {
            "lesion_f1_matched": MEASURES["lesion_f1_matched"].estimate(samples["lesion_f1_matched"], trials),
            "false_lesions_per_scan": MEASURES["false_lesions_per_scan"].estimate(samples["false_lesions_per_scan"]),
        }

    def froc(self) -> Froc | None:
        """Trace the FROC curve, unless there are no lesions, or nothing to rank them by."""
        rankings = [name for name in _FROC_RANKINGS if np.isfinite(self.predicted[name]).all()]
        if not rankings or not self._n_predicted[0] or not self._n_reference[0]:
            return None
        confidence = -MEASURES[rankings[0]].uncertainty_sign[Scale.LESION] * self.predicted[rankings[0]]
        matched = self.predicted["matched"]
        n_scans = self._n_scans.clip(1)
        samples = np.empty((len(n_scans), len(FALSE_LESION_RATES)))
        for row, kept in enumerate(self._jackknife.samples(self.predicted["case"])):
            curve = froc_curve(
                confidence[kept], matched[kept], n_reference=self._n_reference[row], n_scans=n_scans[row]
            )
            samples[row] = [curve.sensitivity_at(rate) for rate in FALSE_LESION_RATES]
        patients = n_contributing(self._n_reference)

        def estimate(values: np.ndarray) -> Estimate:
            return FrocEstimate(
                float(values[0]), values[1:], UNIT_RANGE, factor=VYSOCHANSKIJ_PETUNIN, patients=patients
            )

        # A point that rests on a handful of false lesions has no interval, like a value that rests on few patients.
        sensitivities = {
            rate: estimate(values) if rate * n_scans[0] >= MIN_PATIENTS else Estimate.exact(values[0])
            for rate, values in zip(FALSE_LESION_RATES, samples.T, strict=True)
        }
        return Froc(
            ranked_by=rankings[0],
            curve=froc_curve(confidence, matched, n_reference=self._n_reference[0], n_scans=n_scans[0]),
            sensitivities=sensitivities,
            mean_sensitivity=estimate(samples.mean(axis=1)),
        )

    def p_real_scores(self) -> dict[str, Estimate]:
        """Score `p_real` as a forecast of which lesions are true positives. Those of an edited mask have none."""
        known = ~np.isnan(self.predicted["p_real"])
        p_real = self.predicted["p_real"][known]
        is_false = self.errors[known]
        table = {"case": self.predicted["case"][known]}
        excess = p_real - (1 - is_false)
        rankings = Retention.of_samples(-p_real, is_false, self._jackknife.samples(table["case"]))
        samples = {
            "p_real_auroc": np.array([ranking.auroc for ranking in rankings]),
            "p_real_brier": ratio(self._sums(table, excess**2), self._sums(table)),
            "p_real_mean": ratio(self._sums(table, p_real), self._sums(table)),
            "p_real_bias": ratio(self._sums(table, excess), self._sums(table)),
        }
        return {name: MEASURES[name].estimate(values) for name, values in samples.items()}
