"""Does `audit` find wrong labels? Errors are planted in the references, or come from a single rater.

It needs cleanlab, which nnunet-unc does not depend on. It prints the tables of docs/studies/audit.md.
"""

import argparse
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.segmentation.rank import get_label_quality_scores
from lab import DATASETS
from sklearn.metrics import roc_auc_score
from spoiling import NAMED, UNFORESEEN, spoil_a_tenth

from nnunet_unc import open_result
from nnunet_unc.auditing.comparison import Comparison
from nnunet_unc.auditing.evidence import Evidence, gather_evidence
from nnunet_unc.auditing.table import rank, to_table
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.lesions.label_map import LabelMap

RUNS = {"nodules": "stock", "gliomas": "stock", "hippocampus": "final", "ms": "final"}
SPOILED_LABELS = 300
"""Each cohort is spoiled anew until so many labels have been."""
METHODS = ("audit", "audit, masks only", "Dice", "cleanlab")
RATERS = 4
WRONG_BELOW_DICE = 0.5
BOOTSTRAP_SAMPLES = 1000


@dataclass(frozen=True)
class Scored:
    """What the methods see of one case with one version of its label."""

    evidence: Mapping[str, Evidence]
    evidence_of_masks: Mapping[str, Evidence]
    cleanlab: float


class Split:
    """The predictions and references of one part of a cohort, in memory."""

    def __init__(self, data: Path, work: Path, cohort: str, part: str) -> None:
        self.raw = data / "raw" / DATASETS[cohort]
        self.result = open_result(work / "results" / cohort / part / RUNS[cohort])
        paths = self.result.dataset.masks(self.raw / f"labels{part}")
        cases = [case for case in self.result.cases if case != "ms12"]  # a patient of the training set
        table = self.raw / "cases.csv"
        self.patients = Cohort.read(table if cohort == "nodules" else None, cases).patients
        self.comparisons = {}
        for case in cases:
            comparison = Comparison.read(self.result, case, paths[case])
            self.comparisons[case] = replace(comparison, raw_probability=cache(comparison.raw_probability))
        self.references = {case: each.reference.label_map.values for case, each in self.comparisons.items()}

    def score(self, case: str, labels: np.ndarray) -> Scored:
        """Compare a label map with a case's prediction."""
        original = self.comparisons[case]
        label_map = LabelMap(np.ascontiguousarray(labels), self.result.dataset.labels)
        comparison = replace(original, reference=replace(original.reference, label_map=label_map))
        foreground = np.array([comparison.raw_probability(label).dense() for label in comparison.labels])
        probabilities = np.concatenate([1 - foreground.sum(axis=0, keepdims=True), foreground]).clip(0, 1)
        rows = labels.reshape(1, -1, labels.shape[-1])  # cleanlab takes 2D images, so the slices are stacked
        quality, _ = get_label_quality_scores(rows, probabilities.reshape(1, -1, *rows.shape[1:]), verbose=False)
        of_masks = gather_evidence(replace(comparison, raw_probability=lambda _: None))
        return Scored(gather_evidence(comparison), of_masks, 1 - float(quality[0]))


def suspicions(scored: Mapping[str, Scored], patients: Mapping[str, str]) -> pd.DataFrame:
    """Return each method's suspicion of each case, which is that of its worst label, and the finding of `audit`."""
    table = to_table(rank({case: each.evidence for case, each in scored.items()}, patients))
    of_masks = to_table(rank({case: each.evidence_of_masks for case, each in scored.items()}, patients))
    columns = {
        "audit": table.groupby("case")["suspicion"].max(),
        "audit, masks only": of_masks.groupby("case")["suspicion"].max(),
        "Dice": 1 - table.groupby("case")["dice"].min(),
        "cleanlab": pd.Series({case: each.cleanlab for case, each in scored.items()}),
        "finding": table.groupby("case")["finding"].first(),
    }
    return pd.DataFrame(columns)


def trials(split: Split, clean: Mapping[str, Scored], errors: Sequence[Callable], seed: int) -> Iterator[pd.DataFrame]:
    """Yield, for each spoiling, the spoiled cases with their `error`, their `finding`, and who has them on top."""
    rng = np.random.default_rng(seed)
    count = 0
    while count < SPOILED_LABELS:
        spoiled = spoil_a_tenth(split.references, errors, rng)
        count += len(spoiled)
        scored = {**clean, **{case: split.score(case, labels) for case, (_, labels) in spoiled.items()}}
        table = suspicions(scored, split.patients).sample(frac=1, random_state=rng)  # which settles ties at random
        on_top = table[list(METHODS)].rank(method="first", ascending=False) <= len(spoiled)
        planted = pd.Series({case: error for case, (error, _) in spoiled.items()})
        yield on_top.assign(finding=table["finding"], error=planted).dropna(subset="error")


def spoiled_tenths(data: Path, work: Path, parts: Sequence[str]) -> None:
    """Print how many spoiled labels reach the top tenth, overall and by error, and how often the kind is right."""
    overall = {}
    by_error = {}
    kinds = {}
    for cohort in RUNS:
        for part in parts:
            if (cohort, part) == ("ms", "Ts"):  # two scans have no tenth
                continue
            split = Split(data, work, cohort, part)
            clean = {case: split.score(case, labels) for case, labels in split.references.items()}
            name = f"{cohort} {part}"
            seed = zlib.crc32(name.encode())
            named = pd.concat(trials(split, clean, NAMED, seed))
            unforeseen = pd.concat(trials(split, clean, UNFORESEEN, seed))
            for title, rows in (("named", named), ("unforeseen", unforeseen)):
                overall[title, name] = rows[list(METHODS)].mean()
            for method in ("audit", "Dice", "cleanlab"):
                by_error[name, method] = pd.concat([named, unforeseen]).groupby("error")[method].mean()
            is_right = named["finding"] == named["error"]
            kinds[name] = {
                "right, of those in the top tenth": is_right[named["audit"]].mean(),
                "right, of all spoiled": is_right.mean(),
                "unforeseen errors that get a name": (unforeseen["finding"] != "").mean(),
                "unspoiled cases that get a name": (suspicions(clean, split.patients)["finding"] != "").mean(),
            }
    for table in (pd.DataFrame(overall).T.sort_index(), pd.DataFrame(kinds).T, pd.DataFrame(by_error).T):
        print((100 * table).round().to_csv(sep="|", float_format="%.0f"))


def single_raters(split: Split, part: str) -> pd.DataFrame:
    """Audit four datasets, in each of which a case has the label of another of its raters.

    Returns:
        The methods' suspicions of each rater's label, with its `patient`. It is `wrong` if its Dice with what two of
        the other three raters marked is below 0.5.
    """
    rng = np.random.default_rng(0)
    dataset = split.result.dataset
    files = [dataset.masks(split.raw / f"raters{part}" / f"rater{number}") for number in range(RATERS)]
    masks = {
        case: [dataset.read_mask(files[number][case], comparison.grid) for number in rng.permutation(RATERS)]
        for case, comparison in split.comparisons.items()
    }
    tables = []
    for turn in range(RATERS):
        wrong = {}
        for case, drawn in masks.items():
            own = drawn[turn] > 0
            others = sum(drawn) - own >= 2
            wrong[case] = 2 * np.sum(own & others) < WRONG_BELOW_DICE * (own.sum() + others.sum())
        table = suspicions({case: split.score(case, drawn[turn]) for case, drawn in masks.items()}, split.patients)
        tables.append(table.assign(wrong=pd.Series(wrong), patient=pd.Series(split.patients)))
    return pd.concat(tables, ignore_index=True)


def print_aurocs(name: str, table: pd.DataFrame) -> None:
    """Print each method's AUROC for the wrong labels, with a bootstrap interval over patients."""
    rng = np.random.default_rng(0)
    patients, distinct = pd.factorize(table["patient"])
    weights = rng.multinomial(len(distinct), np.full(len(distinct), 1 / len(distinct)), BOOTSTRAP_SAMPLES)[:, patients]
    print(f"{name}: {len(table)} labels of {len(distinct)} patients, {table['wrong'].mean():.0%} wrong")
    for method in METHODS:
        resampled = [roc_auc_score(table["wrong"], table[method], sample_weight=each) for each in weights]
        low, high = np.percentile(resampled, [2.5, 97.5])
        print(f"| {method} | {roc_auc_score(table['wrong'], table[method]):.3f} ({low:.3f} to {high:.3f}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the datasets in raw/")
    parser.add_argument("work", type=Path, help="the folder in which predict.py made results/")
    parser.add_argument("--spoil", nargs="*", default=["Tr", "Ts"], metavar="PART", help="the parts to spoil")
    parser.add_argument("--raters", nargs="*", default=["Cal", "Ts"], metavar="PART", help="the nodules' parts")
    arguments = parser.parse_args()
    if arguments.spoil:
        spoiled_tenths(arguments.data, arguments.work, arguments.spoil)
    tables = {
        part: single_raters(Split(arguments.data, arguments.work, "nodules", part), part) for part in arguments.raters
    }
    if len(tables) > 1:
        tables["together"] = pd.concat(tables.values())
    for name, table in tables.items():
        print_aurocs(name, table)


if __name__ == "__main__":
    main()
