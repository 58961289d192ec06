"""What fewer forward passes cost, and how well the views of a lone checkpoint find errors.

It prints the tables of docs/studies/passes.md from the reports that `score.py` left in the working folder.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from paired import print_table, show, with_interval
from score import FIVE_FOLDS, SNAPSHOTS, report_name
from sklearn.metrics import roc_auc_score

from nnunet_unc.metrics.intervals import Estimate, Jackknife

FAILED_BELOW = {"nodules": 0.5, "hippocampus": 0.75, "ms": 0.5}
"""The Dice under which a case counts as failed."""


class Scores:
    """The tables of one report, with each case's patient. A hippocampus or an MS scan counts as a patient."""

    def __init__(self, work: Path, name: str) -> None:
        folder, self._cohort = work / "reports" / name, name.partition("/")[0]
        self.cases, self._lesions = pd.read_csv(folder / "cases.csv"), pd.read_csv(folder / "lesions.csv")
        self._comparison = pd.read_csv(folder / "comparison.csv").set_index(["label", "run", "region", "metric"])
        self.runs, self.labels = self.cases["run"].unique().tolist(), self.cases["label"].unique().tolist()
        patients = self.names = pd.Index(self.cases["case"].unique())
        if self._cohort == "nodules":
            patients = pd.read_csv(work / "patients.csv", index_col="case")["patient"][self.names]
        self._jackknife = Jackknife(patients.tolist())

    def difference(self, label: str, metric: str, region: str = "all") -> str:
        """Format the report's own paired difference between the second run and the first."""
        row = self._comparison.loc[label, self.runs[1], region, metric]
        return with_interval(row.value, row.low, row.high, 3)

    def lesion_auroc(self, label: str, run: str, measure: str, sign: int = 1) -> Estimate:
        """Return how well a measure tells the false predicted lesions from the others."""
        lesions = self.rows(self._lesions, label, run).query("outcome != 'missed'")
        return self._auroc(lesions["case"], lesions["outcome"] == "false_positive", sign * lesions[measure])

    def case_auroc(self, label: str, run: str, measure: str, sign: int = 1) -> Estimate:
        """Return how well a measure tells the failed cases from the others, among those with a predicted mask."""
        cases = self.rows(self.cases, label, run).query("volume_voxels > 0")
        return self._auroc(cases["case"], cases["dice"] < FAILED_BELOW[self._cohort], sign * cases[measure])

    def rows(self, table: pd.DataFrame, label: str, run: str) -> pd.DataFrame:
        """Return the rows of a table for one label and run."""
        return table[(table["label"] == label) & (table["run"] == run)]

    def _auroc(self, cases: pd.Series, is_wrong: pd.Series, doubt: pd.Series) -> Estimate:
        if doubt.isna().any():  # one member has no LSU and no pairwise Dice
            return Estimate.exact(np.nan)
        values = [
            roc_auc_score(is_wrong[kept], doubt[kept]) if is_wrong[kept].nunique() == 2 else np.nan
            for kept in self._jackknife.samples(self.names.get_indexer(cases))
        ]
        return Estimate(values[0], np.array(values[1:]))


def fast_rows(scores: Scores, name: str) -> dict[str, dict[str, str]]:
    """Return the rows that set --fast beside the full computation."""
    rows = {}
    for label in scores.labels:
        full_lesions, fast_lesions = (scores.lesion_auroc(label, run, "lsu") for run in scores.runs)
        full_cases, fast_cases = (scores.case_auroc(label, run, "pairwise_dice", -1) for run in scores.runs)
        rows[f"{name} {label} ({len(scores.names)} cases)"] = {
            "Dice": scores.difference(label, "dice"),
            "log loss": scores.difference(label, "nll", "candidates_union"),
            "false lesions a scan": scores.difference(label, "false_lesions_per_scan"),
            "AUROC for lesions": f"{full_lesions.value:.3f}, {show(fast_lesions - full_lesions, 3)}",
            "AUROC for cases": f"{full_cases.value:.3f}, {show(fast_cases - full_cases, 3)}",
        }
    return rows


def lone_rows(scores: Scores, name: str) -> dict[str, dict[str, str]]:
    """Return the rows that set a lone checkpoint beside five folds."""
    return {
        f"{name} {label} {run}": {
            "Dice": f"{scores.rows(scores.cases, label, run)['dice'].mean():.3f}",
            "lesions by LSU": show(scores.lesion_auroc(label, run, "lsu")),
            "by entropy": show(scores.lesion_auroc(label, run, "mean_entropy")),
            "by size": show(scores.lesion_auroc(label, run, "voxels", -1)),
            "cases by pairwise Dice": show(scores.case_auroc(label, run, "pairwise_dice", -1)),
            "by mean entropy": show(scores.case_auroc(label, run, "mean_entropy")),
            "by volume": show(scores.case_auroc(label, run, "volume_voxels", -1)),
        }
        for label in scores.labels
        for run in scores.runs
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="the working folder of the other steps")
    work = parser.parse_args().work
    for title, kind, results, rows_of in (
        ("--fast minus full", "fast", (*FIVE_FOLDS, *SNAPSHOTS), fast_rows),
        ("lone checkpoint", "lone", FIVE_FOLDS, lone_rows),
    ):
        rows: dict[str, dict[str, str]] = {}
        for name in (report_name(result, kind) for result in results):
            rows |= rows_of(Scores(work, name), name)
        print_table(title, rows)


if __name__ == "__main__":
    main()
