"""What the calibration studies share: fit on a few random patients, many times over, and score the rest.

Each case is reduced once to the summaries that `calibrate` itself fits on, so a repetition reads no voxels.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.file import LabelCalibration
from nnunet_unc.calibration.fitting import DEFAULT_LEVEL, FitOptions, ProbabilitySummary, fit_probabilities
from nnunet_unc.calibration.recalibration import Histograms, Recalibration, log_loss_sums
from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD, THRESHOLDS, cohort_score, threshold_counts
from nnunet_unc.lesions.masks import LesionOptions

UNCHANGED = LabelCalibration(recalibration=Recalibration(), threshold=DEFAULT_THRESHOLD)
SIZES = (5, 10, 20, 50)


def data_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the arguments of a study on real predictions."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("result", type=Path, help="the predictions to fit on")
    add("reference", type=Path)
    add("--test", nargs=2, type=Path, metavar=("RESULT", "REFERENCE"), help="by default the patients who are not drawn")
    add("--cases", type=Path, help="the table of patients")
    add("--repeats", type=int, default=100)
    return parser


@dataclass(frozen=True)
class Scored:
    """One label of one or more test cases, from which the scores after any calibration follow.

    Attributes:
        histograms: of the raw probability, and of the one that the calibration is applied to.
        counts: the `threshold_counts` of the raw probability.
    """

    histograms: Histograms
    counts: np.ndarray

    @classmethod
    def of(cls, raw: np.ndarray, source: np.ndarray | None, truth: np.ndarray) -> "Scored":
        """Summarise (z, y, x) maps. `source` is the probability of the mean logits, for an out-of-fold fit."""
        histograms = Histograms.of(raw.ravel(), None if source is None else source.ravel(), truth.ravel())
        return cls(histograms, threshold_counts(raw, truth, None, LesionOptions(), "dice"))

    @classmethod
    def total(cls, cases: Sequence["Scored"]) -> "Scored":
        """Add up cases."""
        return cls(
            Histograms.stack([case.histograms for case in cases]).apply(lambda values: values.sum(axis=0)),
            sum(case.counts for case in cases),
        )

    def scores(self, fit: LabelCalibration) -> dict[str, float]:
        """Return the scores after a calibration: ECE over all voxels, the others over the candidates."""
        histograms = self.histograms.source if fit.changes_probability else self.histograms.raw
        candidates = _ten_bins(fit.recalibration, histograms.candidates)
        return {
            "log loss": log_loss_sums(fit.recalibration, histograms.candidates) / candidates.counts.sum(),
            "ECE all": 100 * _ten_bins(fit.recalibration, histograms.all).ece,
            "ECE": 100 * candidates.ece,
            "MCE": 100 * candidates.mce,
            "Dice": cohort_score(self.counts[THRESHOLDS.index(fit.threshold or DEFAULT_THRESHOLD)], "dice"),
        }


def _ten_bins(recalibration: Recalibration, fine: Reliability) -> Reliability:
    """Move each fine bin as a whole to where its mean probability goes."""
    probability = recalibration(np.nan_to_num(fine.predicted))
    bins = np.minimum(probability * 10, 9).astype(int)
    sums = (fine.counts, fine.counts * probability, fine.positives)
    return Reliability(*(np.bincount(bins, values, minlength=10) for values in sums))


def default_fit(cases: Sequence[ProbabilitySummary], *, out_of_fold: bool) -> LabelCalibration:
    """Return the recalibration and the threshold that `calibrate` chooses by default."""
    with_bounds = not out_of_fold and len({case.patient for case in cases}) >= patients_needed(DEFAULT_LEVEL)
    return fit_probabilities("label", cases, FitOptions(out_of_fold=out_of_fold, with_bounds=with_bounds)).calibration


def resample(
    cases: Sequence[ProbabilitySummary],
    test: Scored | None,
    *,
    out_of_fold: bool,
    sizes: Sequence[int] = SIZES,
    repeats: int,
) -> pd.DataFrame:
    """Fit on random patients, and return a row for each repetition with the scores before and after.

    Without `test`, the patients who were not drawn are scored.
    """
    rng, patients, rows = np.random.default_rng(0), sorted({case.patient for case in cases}), []
    for size in sizes:
        if size > len(patients) or (size == len(patients) and test is None):
            continue
        for _ in range(repeats if size < len(patients) else 1):
            drawn = set(rng.choice(patients, size, replace=False))
            fit = default_fit([case for case in cases if case.patient in drawn], out_of_fold=out_of_fold)
            scored = test or Scored.total([_as_scored(case) for case in cases if case.patient not in drawn])
            before = {f"{name} before": value for name, value in scored.scores(UNCHANGED).items()}
            changes = {"recalibrated": fit.changes_probability, "new threshold": fit.moves_threshold}
            rows.append({"patients": size, **changes, **before, **scored.scores(fit)})
    return pd.DataFrame(rows)


def _as_scored(case: ProbabilitySummary) -> Scored:
    counts = np.zeros((len(THRESHOLDS), 2)) if case.threshold_counts is None else case.threshold_counts
    return Scored(case.histograms, counts)


def markdown_rows(name: str, rows: pd.DataFrame) -> str:
    """Format the means over the repetitions as rows of the table under `HEADER`, after one for no calibration."""
    formats = {"log loss": ".3f", "ECE all": ".3f", "ECE": ".1f", "MCE": ".1f", "Dice": ".3f"}

    def cells(table: pd.DataFrame, suffix: str) -> str:
        return " | ".join(format(table[score + suffix].mean(), spec) for score, spec in formats.items())

    lines = [f"| {name} | none | | | {cells(rows, ' before')} | |"]
    for size, table in rows.groupby("patients"):
        # Where the scored patients differ between repetitions, show each change from one common baseline.
        shifted = table.assign(
            **{s: table[s] - table[f"{s} before"] + rows[f"{s} before"].mean() for s in formats},
        )
        worse = (table["log loss"] > table["log loss before"]) | (table["Dice"] < table["Dice before"])
        shares = f"{table['recalibrated'].mean():.0%} | {table['new threshold'].mean():.0%}"
        lines.append(f"| | {size} | {shares} | {cells(shifted, '')} | {worse.mean():.0%} |")
    return "\n".join(lines).replace("nan", "")


HEADER = (
    "| | patients | recalibrated | new threshold | log loss | ECE, all voxels | ECE | MCE | Dice | worse |\n"
    + "|---" * 10
    + "|"
)
