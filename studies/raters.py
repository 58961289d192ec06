"""Do the members disagree on the same scans as the raters, and does that tell more than the size of the mask?

Only scans with a non-empty mask count, since members that find nothing agree.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from paired import estimate, print_table, show
from scipy import stats
from sklearn.metrics import roc_auc_score

from nnunet_unc import open_result
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.lesions.runs import Runs
from nnunet_unc.metrics.raters import dice_between, mean_pairwise_dice


def read_scans(folder: Path, raters: list[Path], cases: Path) -> pd.DataFrame:
    """Return a row for each scan with a non-empty mask, for a model with one label."""
    result = open_result(folder)
    patients = Cohort.read(cases, result.cases).patients
    files = [result.dataset.masks(rater) for rater in raters]
    rows = []
    for name in result.cases:
        case = result.case(name)
        if not case.mask.any():
            continue
        marked = [Runs.of_mask(result.dataset.read_mask(paths[name], case.grid)) for paths in files]
        rows.append(
            {
                "patient": patients[name],
                "members' Dice": case.scores()["pairwise_dice"],
                "size": np.count_nonzero(case.mask),
                "marked by all": all(len(mask) > 0 for mask in marked),
                "raters' Dice": mean_pairwise_dice(dice_between(marked)),
            }
        )
    return pd.DataFrame(rows)


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's correlation."""
    return stats.spearmanr(first, second).statistic


def compare(scans: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Return, for each question, the score of the model's doubt and that of size."""
    outlined = scans[scans["marked by all"]]
    measures = ("members' Dice", "size")
    scores = {
        f"whether all marked it: AUROC, {len(scans)} scans": [
            estimate(scans, roc_auc_score, "marked by all", measure) for measure in measures
        ],
        f"how well their outlines agree: Spearman, {len(outlined)} scans": [
            estimate(outlined, rank_correlation, "raters' Dice", measure) for measure in measures
        ],
    }
    return {
        question: {"members' Dice": show(doubt), "size": show(size), "difference": show(doubt - size)}
        for question, (doubt, size) in scores.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--raters", nargs="+", type=Path, required=True, help="a folder of masks for each rater")
    parser.add_argument("--cases", type=Path, required=True, help="the table of patients")
    arguments = parser.parse_args()
    for folder in arguments.results:
        print_table(folder.name, compare(read_scans(folder, arguments.raters, arguments.cases)))


if __name__ == "__main__":
    main()
