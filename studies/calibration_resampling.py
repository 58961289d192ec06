"""What the calibration studies share: fit on a few random patients, many times over, and score the rest.

Each patient is reduced once to the summary that `calibrate` itself fits on, so a repetition reads no voxels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.file import LabelCalibration
from nnunet_unc.calibration.fitting import DEFAULT_LEVEL, FitOptions, ProbabilitySummary, fit_probabilities
from nnunet_unc.calibration.recalibration import Histograms, Recalibration, log_loss_sums
from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD, THRESHOLDS, cohort_score, threshold_counts
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.metrics.additive import Additive, ratio

UNCHANGED = LabelCalibration(recalibration=Recalibration(), threshold=DEFAULT_THRESHOLD)
SIZES = (5, 10, 20, 50)
_FORMATS = {"MCE": ".1f", "ECE": ".1f", "log loss": ".3f", "all voxels": ".3g", "background": ".2f", "Dice": ".3f"}
HEADER = f"| | patients | recalibrated | {' | '.join(_FORMATS)} | worse |\n{'|---' * (len(_FORMATS) + 4)}|"


@dataclass(frozen=True)
class Scored(Additive):
    """One label of one or more cases, from which the scores after any calibration follow.

    Attributes:
        histograms: of the raw probability, and of the one that the calibration is applied to.
        counts: the `threshold_counts` of the raw probability. They are 0 for exclusive classes.
    """

    histograms: Histograms
    counts: np.ndarray

    @classmethod
    def of(cls, raw: np.ndarray, source: np.ndarray | None, truth: np.ndarray) -> "Scored":
        """Summarise (z, y, x) maps. `source` is the probability of the mean logits, for an out-of-fold fit."""
        histograms = Histograms.of(raw.ravel(), None if source is None else source.ravel(), truth.ravel())
        return cls(histograms, threshold_counts(raw, truth, None, LesionOptions(), "dice"))

    def scores(self, fit: LabelCalibration) -> dict[str, float]:
        """Return the scores after a calibration. MCE, ECE and the log loss are those of the candidates.

        "all voxels" is the log loss of the whole image. "background" is the summed probability outside the candidates,
        divided by the number of reference voxels there.
        """
        histograms = self.histograms.source if fit.changes_probability else self.histograms.raw
        candidates = _ten_bins(fit.recalibration, histograms.candidates)
        background = _ten_bins(fit.recalibration, histograms.all - histograms.candidates)
        return {
            "MCE": 100 * candidates.mce,
            "ECE": 100 * candidates.ece,
            "log loss": log_loss_sums(fit.recalibration, histograms.candidates) / candidates.counts.sum(),
            "all voxels": log_loss_sums(fit.recalibration, histograms.all) / histograms.all.counts.sum(),
            "background": ratio(background.probability_sums.sum(), background.positives.sum()),
            "Dice": cohort_score(self.counts[THRESHOLDS.index(fit.threshold or DEFAULT_THRESHOLD)], "dice"),
        }


def _ten_bins(recalibration: Recalibration, fine: Reliability) -> Reliability:
    """Move each fine bin as a whole to where its mean probability goes."""
    probability = recalibration(np.nan_to_num(fine.predicted).clip(0))
    bins = np.minimum(probability * 10, 9).astype(int)
    sums = (fine.counts, fine.counts * probability, fine.positives)
    return Reliability(*(np.bincount(bins, values, minlength=10) for values in sums))


def default_fit(patients: Sequence[Scored], *, out_of_fold: bool) -> LabelCalibration:
    """Return the recalibration and the threshold that `calibrate` chooses by default."""
    has_threshold = any(patient.counts.any() for patient in patients)
    summaries = [
        ProbabilitySummary(f"{number:04}", patient.histograms, patient.counts if has_threshold else None)
        for number, patient in enumerate(patients)
    ]
    with_bounds = not out_of_fold and len(patients) >= patients_needed(DEFAULT_LEVEL)
    options = FitOptions(out_of_fold=out_of_fold, with_bounds=with_bounds)
    return fit_probabilities("label", summaries, options).calibration


def resample(
    patients: Sequence[Scored], test: Scored | None, *, out_of_fold: bool, sizes: Sequence[int] = SIZES, repeats: int
) -> pd.DataFrame:
    """Fit on random patients, and return a row for each repetition with the scores before and after.

    Without `test`, the patients who were not drawn are scored.
    """
    everyone = sum(patients)
    rows = []
    for size in sizes:
        if size > len(patients) or (size == len(patients) and test is None):
            continue
        rng = np.random.default_rng(size)
        for _ in range(repeats if size < len(patients) else 1):
            drawn = [patients[number] for number in rng.choice(len(patients), size, replace=False)]
            fit = default_fit(drawn, out_of_fold=out_of_fold)
            scored = test or everyone - Scored.stack(drawn).apply(lambda values: values.sum(axis=0))
            before = {f"{name} before": value for name, value in scored.scores(UNCHANGED).items()}
            rows.append({"patients": size, "recalibrated": fit.changes_probability, **before, **scored.scores(fit)})
    return pd.DataFrame(rows)


def markdown_rows(name: str, rows: pd.DataFrame) -> str:
    """Format the means over the repetitions as rows under `HEADER`. "worse" is the share whose log loss rose."""
    lines = []
    for size, table in rows.groupby("patients"):
        means = table.mean()
        changes = [f"{means[f'{score} before']:{spec}} to {means[score]:{spec}}" for score, spec in _FORMATS.items()]
        worse = (table["log loss"] > table["log loss before"]).mean()
        lines.append(f"| {name} | {size} | {means['recalibrated']:.0%} | {' | '.join(changes)} | {worse:.0%} |")
    return "\n".join(lines).replace("nan to nan", "")
