"""Every number of a report for one run and one label, from its cases' summaries, with intervals over patients."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.calibration.scoring import ProbabilityScore, equal_count_starts
from nnunet_unc.evaluation.ensemble_size import Subset
from nnunet_unc.metrics.additive import Additive
from nnunet_unc.metrics.detection import IGNORED, MISSED, TRUE_POSITIVE, detection_scores
from nnunet_unc.metrics.intervals import MIN_PATIENTS, Estimate, patient_groups
from nnunet_unc.metrics.retention import Retention

# Each measure, with the sign that makes it grow with doubt.
LESION_MEASURES = {
    "lsu": 1,
    "mean_entropy": 1,
    "mean_variance": 1,
    "mean_mutual_information": 1,
    "mean_probability": -1,
    "voxels": -1,
}
CASE_MEASURES = {"psu": 1, "pairwise_dice": -1, "mean_entropy": 1}
SIZE_EDGES = {"ml": (0, 0.01, 0.1, 1, 10, math.inf), "voxels": (0, 10, 100, 1000, 10_000, math.inf)}
_SIGNED, _POSITIVE = ("slope", "intercept", "volume_difference", "retention_lesion_lsu_minus"), ("nll", "avd")
Key = tuple[str, object, str]
"""The table (metrics, bins, sizes or members), the part (region, bin, size or number of members), and the metric."""


@dataclass(frozen=True)
class Totals(Additive):
    regions: dict[str, ProbabilityScore]
    voxel_retention: dict[str, Retention]
    subsets: dict[Subset, Reliability]


@dataclass(frozen=True)
class CaseScore:
    totals: Totals
    scores: dict[str, float]
    calibration: dict[str, dict[str, float]]
    """The case's own metrics in each region."""
    subset_dice: dict[Subset, float]
    lesions: pd.DataFrame
    """The predicted lesions with their outcome, then the missed ones."""
    reference_lesions: pd.DataFrame
    """`voxels`, `volume_ml` and `found`."""


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


class _Rows:
    """The rows of all cases' tables as arrays, which are cheap to select from for each patient who is left out."""

    def __init__(self, table: pd.DataFrame, groups: np.ndarray) -> None:
        self._groups, self._columns = groups, {name: values.to_numpy() for name, values in table.items()}

    @classmethod
    def stacked(cls, tables: Sequence[pd.DataFrame], groups: np.ndarray) -> "_Rows":
        return cls(pd.concat(tables), np.repeat(groups, [len(table) for table in tables]))

    def without(self, group: int | None) -> dict[str, np.ndarray]:
        kept = self._groups != (-1 if group is None else group)
        return {name: values[kept] for name, values in self._columns.items()}


class CohortScore:
    """`estimates` holds every number. Runs that are scored on the same cases can be subtracted from each other."""

    def __init__(
        self, run: str, label: str, cases: Mapping[str, CaseScore], patients: Mapping[str, str], equal_count: int | None
    ) -> None:
        self.run, self.label, self.cases = run, label, cases
        scores, groups = list(cases.values()), patient_groups([patients[case] for case in cases])
        by_group = [
            reduce(operator.add, (scores[i].totals for i in np.flatnonzero(groups == group)))
            for group in range(groups.max() + 1)
        ]
        self.totals: Totals = reduce(operator.add, by_group)
        self.starts = {
            region: equal_count_starts(score.fine, equal_count) if equal_count else None
            for region, score in self.totals.regions.items()
        }
        self.table = pd.DataFrame([case.scores for case in scores], list(cases), dtype=float)
        self.unit = "voxels" if self.table["volume_ml"].isna().any() else "ml"
        self._subset_dice = pd.DataFrame([case.subset_dice for case in scores], dtype=float)
        self._groups = groups
        self._cases = _Rows(self.table, groups)
        self._lesions = _Rows.stacked([_scored_lesions(case.lesions) for case in scores], groups)
        self._references = _Rows.stacked([case.reference_lesions for case in scores], groups)

        values = self._numbers(self.totals, None)
        enough = len(by_group) >= MIN_PATIENTS
        others = [self._numbers(self.totals - part, group) for group, part in enumerate(by_group) if enough]
        self.estimates = {
            key: Estimate(value, np.array([numbers.get(key, math.nan) for numbers in others]), _limits(key[2]))
            for key, value in values.items()
        }

    def __call__(self, metric: str, part: object = "all", table: str = "metrics") -> Estimate:
        return self.estimates.get((table, part, metric), Estimate(math.nan, np.zeros(0)))

    def parts(self, table: str) -> list[Any]:
        return list(dict.fromkeys(part for name, part, _ in self.estimates if name == table))

    def histogram(self, region: str) -> Reliability:
        return self.totals.regions[region].histogram(self.starts[region])

    def distribution(self, score: str) -> dict[str, float]:
        """Over the cases where a score is defined. `sd` divides by n - 1, and quartiles interpolate linearly."""
        values = self.table[score].dropna()
        quartiles = dict(zip(("median", "q1", "q3"), values.quantile([0.5, 0.25, 0.75]), strict=True))
        return {"sd": values.std(), **quartiles, "cases": len(values)}

    def volumes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each case's predicted and reference volume, in `unit`."""
        return self.table[f"volume_{self.unit}"].to_numpy(), self.table[f"reference_{self.unit}"].to_numpy()

    def agreement_limits(self) -> tuple[float, float]:
        """Bland and Altman's: the mean volume difference, minus and plus 1.96 SD."""
        differences = pd.Series(np.subtract(*self.volumes()))
        return differences.mean() - 1.96 * differences.std(), differences.mean() + 1.96 * differences.std()

    def retention(self, totals: Totals | None = None, group: int | None = None) -> dict[str, dict[str, Retention]]:
        """For each scale, the curve of each measure that all items have, and the ideal one."""
        voxel = dict((totals or self.totals).voxel_retention)
        curves = {"voxel": voxel and voxel | {"ideal": next(iter(voxel.values())).ideal()}}
        lesions, cases = self._lesions.without(group), self._cases.without(group)
        for scale, rows, errors, measures in (
            ("lesion", lesions, 1 - lesions["hit"], LESION_MEASURES),
            ("case", cases, 1 - cases["dice"], CASE_MEASURES),
        ):
            known = ~np.isnan(errors)
            doubts = {name: sign * rows[name][known] for name, sign in measures.items()} | {"ideal": errors[known]}
            curves[scale] = {
                name: Retention.of(d, errors[known]) for name, d in doubts.items() if not np.isnan(d).any()
            }
        return curves

    def _numbers(self, totals: Totals, group: int | None) -> dict[Key, float]:
        numbers: dict[Key, float] = {}

        def add(table: str, part: object, values: Mapping[str, float]) -> None:
            numbers.update({(table, part, metric): float(value) for metric, value in values.items()})

        for region, score in totals.regions.items():
            add("metrics", region, score.metrics(self.starts[region]))
            for number, share in enumerate(score.histogram(self.starts[region]).observed):
                add("bins", (region, number), {"reference_share": share})
        inside, everywhere = (totals.regions[region].bins.positives.sum() for region in ("candidates", "all"))
        add("metrics", "candidates", {"reference_outside": 1 - inside / everywhere if everywhere else math.nan})

        cases, unit = self._cases.without(group), self.unit
        means = {name: cases[name] for name in ("dice", "normalised_dice", f"avd_{unit}", "between_fold_share")}
        means[f"volume_difference_{unit}"] = cases[f"volume_{unit}"] - cases[f"reference_{unit}"]
        add("metrics", "all", {name: _mean(values) for name, values in means.items()})

        lesions, references = self._lesions.without(group), self._references.without(group)
        size = "volume_ml" if unit == "ml" else "voxels"
        for low, high in [(0, math.inf), *itertools.pairwise(SIZE_EDGES[unit])]:
            hit, found = (
                r[name][(low <= r[size]) & (r[size] < high)] for r, name in ((lesions, "hit"), (references, "found"))
            )
            scores = detection_scores(hit.sum(), len(hit), found.sum(), len(found))
            overall = (low, high) == (0, math.inf)
            add("metrics" if overall else "sizes", "all" if overall else (low, high), scores)

        areas = {
            f"retention_{scale}_{measure}": curve.area
            for scale, curves in self.retention(totals, group).items()
            for measure, curve in curves.items()
        }
        if {"retention_lesion_lsu", "retention_lesion_mean_entropy"} <= set(areas):
            areas["retention_lesion_lsu_minus_mean_entropy"] = (
                areas["retention_lesion_lsu"] - areas["retention_lesion_mean_entropy"]
            )
        add("metrics", "candidates", {name: area for name, area in areas.items() if "_voxel_" in name})
        add("metrics", "all", {name: area for name, area in areas.items() if "_voxel_" not in name})

        subset_dice = self._subset_dice.to_numpy()[self._groups != (-1 if group is None else group)]
        for members in sorted({size for size, _ in totals.subsets}):
            subsets = [subset for subset in totals.subsets if subset[0] == members]
            columns = [list(self._subset_dice).index(subset) for subset in subsets]
            errors = {name: np.mean([getattr(totals.subsets[s], name) for s in subsets]) for name in ("ace", "mce")}
            add("members", members, {"dice": _mean(subset_dice[:, columns].ravel()), **errors})
        return numbers

    def lesion_counts(self, low: float = 0, high: float = math.inf) -> tuple[int, int]:
        """Predicted and reference lesions within a range of sizes."""
        sizes = (
            rows.without(None)["volume_ml" if self.unit == "ml" else "voxels"]
            for rows in (self._lesions, self._references)
        )
        predicted, reference = (int(((low <= size) & (size < high)).sum()) for size in sizes)
        return predicted, reference


def _scored_lesions(lesions: pd.DataFrame) -> pd.DataFrame:
    predicted = lesions[~lesions["outcome"].isin([MISSED, IGNORED])]
    return predicted[[*LESION_MEASURES, "volume_ml"]].assign(hit=predicted["outcome"] == TRUE_POSITIVE).astype(float)


def _limits(metric: str) -> tuple[float, float]:
    if metric.startswith(_SIGNED):
        return -math.inf, math.inf
    return (0, math.inf) if metric.startswith(_POSITIVE) else (0, 1)
