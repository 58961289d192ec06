"""Whether the estimate of Dice is good, and whether the risk of `triage` holds.

With one result, its patients are halved at random many times: one half calibrates, and the other is triaged. With
--test, the first result calibrates once and the second is scored, before the same splits over both together.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import roc_auc_score

from nnunet_unc.calibration.case_model import ScoredCase, fit_case_model
from nnunet_unc.calibration.selection import lowest_risks
from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort

LEVEL = 0.9
Limits = list[tuple[float, float]]


def read(result: Path, reference: Path, table: Path | None) -> dict[str, list[ScoredCase]]:
    """Return each label's cases with their Dice."""
    study = Study.open([result], reference)
    reader = CalibrationCases(study, Cohort.read(table, study.cases).patients, out_of_fold=False)
    summaries = [reader.summarise_masks(name, study.first.thresholds) for name in study.cases]
    return {label: [summary[label].scored for summary in summaries] for label in study.labels}


def score(known: list[ScoredCase], new: list[ScoredCase], limits: Limits) -> dict[str, float]:
    """Fit on the `known` cases and score on the `new` ones."""
    model, dice = fit_case_model(known, None, LEVEL), np.array([case.dice for case in new])
    expected = np.array([model.expected_dice(case.signals) for case in new])
    pairwise = np.array([case.signals.pairwise_dice for case in new], float)
    constant = np.mean([case.dice for case in known])
    scores = {
        "mean error": np.abs(expected - dice).mean(),
        "mean error over a constant's": np.abs(expected - dice).mean() / np.abs(constant - dice).mean(),
        "bias": (expected - dice).mean(),
        "Spearman, expected Dice": stats.spearmanr(expected, dice).statistic,
        "Spearman, pairwise Dice": stats.spearmanr(pairwise, dice).statistic,
        "above the lower bound": np.mean([case.dice >= model.dice_low(case.signals) for case in new]),
        "mean lower bound": np.mean([model.dice_low(case.signals) for case in new]),
    }
    good = dice >= limits[0][0]
    if 0 < good.sum() < len(good):
        scores["AUROC, expected Dice"] = roc_auc_score(good, expected)
        scores["AUROC, pairwise Dice"] = roc_auc_score(good, pairwise)
    for min_dice, risk in limits:
        accepted = lowest_risks(model, np.array([case.signals.confidence for case in new]), min_dice) <= risk
        name = f"D {min_dice}, R {risk}"
        scores[f"{name}: bad among all"] = np.mean(dice < min_dice)
        scores[f"{name}: accepted"] = accepted.mean()
        scores[f"{name}: bad among those"] = (dice[accepted] < min_dice).sum() / max(accepted.sum(), 1)
    return scores


def over_splits(cases: list[ScoredCase], limits: Limits, splits: int) -> pd.DataFrame:
    """Return the mean and the standard error of each score over random halvings of the patients."""
    patients, rng, rows = sorted({case.patient for case in cases}), np.random.default_rng(0), []
    for _ in range(splits):
        half = set(rng.permutation(patients)[: len(patients) // 2])
        known, new = ([case for case in cases if (case.patient in half) == side] for side in (True, False))
        rows.append(score(known, new, limits))
    return pd.DataFrame(rows).agg(["mean", "sem"]).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs=2, type=Path, metavar="DIR", help="a result and its references")
    parser.add_argument("--test", nargs=2, type=Path, metavar="DIR", help="the same for other patients")
    parser.add_argument("--cases", type=Path, help="the table of patients")
    parser.add_argument("--limit", nargs=2, type=float, action="append", required=True, metavar=("D", "R"))
    parser.add_argument("--splits", type=int, default=200)
    arguments = parser.parse_args()
    test = read(*arguments.test, arguments.cases) if arguments.test else {}
    for label, cases in read(*arguments.folders, arguments.cases).items():
        table = over_splits(cases + test.get(label, []), arguments.limit, arguments.splits)
        if test:
            table.insert(0, "test", pd.Series(score(cases, test[label], arguments.limit)))
        print(f"\n{label}\n{table.round(3).to_string()}")


if __name__ == "__main__":
    main()
