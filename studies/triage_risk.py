"""How many masks does `triage` accept, does its risk hold, and would ranking the masks by their size do as well?

The patients are halved at random many times: one half calibrates, and the other is triaged, without the shift alarm.
With --test, the halves are drawn from both results together, and the first result also calibrates once for the second.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from paired import estimate, print_table, show
from sklearn.metrics import roc_auc_score

from nnunet_unc.calibration.case_model import ScoredCase, fit_case_model
from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.triaging.selection import lowest_risks

LEVEL = 0.9
RISKS = (0.05, 0.1, 0.2, 0.3)


def read(result: Path, reference: Path, table: Path | None) -> dict[str, list[ScoredCase]]:
    """Return each label's cases with their Dice."""
    study = Study.open([result], reference)
    reader = CalibrationCases(study, Cohort.read(table, study.cases).patients, out_of_fold=False)
    summaries = [reader.summarise_masks(name, study.first.thresholds) for name in study.cases]
    return {label: [summary[label].scored for summary in summaries] for label in study.labels}


def ranked_by_size(cases: list[ScoredCase]) -> list[ScoredCase]:
    """Replace each case's confidence by a number that only rises with the size of its mask."""
    confidences = [case.signals.voxels / (case.signals.voxels + 1000) for case in cases]
    return [
        replace(case, signals=case.signals.model_copy(update={"confidence": confidence}))
        for case, confidence in zip(cases, confidences, strict=True)
    ]


def triage(known: list[ScoredCase], new: list[ScoredCase], min_dice: float) -> pd.DataFrame:
    """Calibrate on the `known` cases, and return for each risk what is accepted of the `new` ones."""
    is_bad = np.array([case.dice < min_dice for case in new])
    risks, size_risks = (
        lowest_risks(
            fit_case_model(fitted, None, LEVEL), np.array([case.signals.confidence for case in judged]), min_dice
        )
        for fitted, judged in ((known, new), (ranked_by_size(known), ranked_by_size(new)))
    )
    rows = {}
    for risk in RISKS:
        accepted = risks <= risk
        bad_share = is_bad[accepted].mean() if accepted.any() else 0
        rows[risk] = {
            "accepted": accepted.mean(),
            "bad among those": bad_share,
            "above the risk": float(bad_share > risk),
            "accepted by size": np.mean(size_risks <= risk),
        }
    return pd.DataFrame(rows).T


def over_halvings(cases: list[ScoredCase], min_dice: float, repeats: int) -> pd.DataFrame:
    """Return the mean of `triage` over random halvings of the patients."""
    patients, rng, tables = sorted({case.patient for case in cases}), np.random.default_rng(0), []
    for _ in range(repeats):
        half = set(rng.permutation(patients)[: len(patients) // 2])
        known = [case for case in cases if case.patient in half]
        new = [case for case in cases if case.patient not in half]
        tables.append(triage(known, new, min_dice))
    by_risk = pd.concat(tables).groupby(level=0)
    return by_risk.mean().assign(**{"standard error of bad": by_risk["bad among those"].sem()})


def ranking(cases: list[ScoredCase], min_dice: float) -> dict[str, str]:
    """Return how well the confidence and the size tell good masks from bad ones."""
    scans = pd.DataFrame(
        {"patient": case.patient, "good": case.dice >= min_dice, **case.signals.model_dump()} for case in cases
    )
    confidence, size = (estimate(scans, roc_auc_score, "good", measure) for measure in ("confidence", "voxels"))
    return {
        "bad masks": f"{1 - scans['good'].mean():.0%}",
        "AUROC of confidence": show(confidence),
        "of size": show(size),
        "difference": show(confidence - size),
    }


def dice_estimate(known: list[ScoredCase], new: list[ScoredCase]) -> dict[str, str]:
    """Fit the estimate of Dice on the `known` cases and score it on the `new` ones, beside a fit to size alone."""
    model = fit_case_model(known, None, LEVEL)
    known_sizes, new_sizes = (np.log1p([case.signals.voxels for case in cases]) for cases in (known, new))
    by_size = np.polynomial.Polynomial.fit(known_sizes, [case.dice for case in known], deg=3)
    dice = np.array([case.dice for case in new])
    scans = pd.DataFrame({"patient": [case.patient for case in new]})
    scans["error"] = np.abs([model.expected_dice(case.signals) for case in new] - dice)
    scans["error by size"] = np.abs(by_size(new_sizes).clip(0, 1) - dice)
    scans["bound"] = [model.dice_low(case.signals) for case in new]
    scans["covered"] = dice >= scans["bound"]
    error, size_error = (estimate(scans, np.mean, column) for column in ("error", "error by size"))
    return {
        "mean error": show(error, 3),
        "of size": show(size_error, 3),
        "difference": show(error - size_error, 3),
        "Dice above dice_low": f"{scans['covered'].mean():.0%}",
        "mean dice_low": f"{scans['bound'].mean():.2f}",
    }


def print_shares(title: str, shares: pd.DataFrame) -> None:
    """Print a table of `triage` in per cent."""
    print_table(title, {str(risk): row.map("{:.1%}".format).to_dict() for risk, row in shares.iterrows()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs=2, type=Path, metavar="DIR", help="a result and its references")
    parser.add_argument("--test", nargs=2, type=Path, metavar="DIR", help="the same for other patients")
    parser.add_argument("--cases", type=Path, help="the table of patients")
    parser.add_argument("--min-dice", nargs="+", type=float, default=[0.7])
    parser.add_argument("--repeats", type=int, default=300)
    arguments = parser.parse_args()
    test = read(*arguments.test, arguments.cases) if arguments.test else {}
    for label, cases in read(*arguments.folders, arguments.cases).items():
        for min_dice in arguments.min_dice:
            title = f"{label}, --min-dice {min_dice}"
            print_table(title, {"ranking": ranking(test.get(label, cases), min_dice)})
            print_shares("risk, halvings", over_halvings(cases + test.get(label, []), min_dice, arguments.repeats))
            if test:
                print_shares("risk, test", triage(cases, test[label], min_dice))
        known, new = (cases, test[label]) if test else (cases[::2], cases[1::2])
        print_table(label, {"estimate of Dice": dice_estimate(known, new)})


if __name__ == "__main__":
    main()
