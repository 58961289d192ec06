"""Do the conformal bounds hold? Fit them on random patients many times over, and score the others.

The threshold stays at 0.5. Each case is read once.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from calibration_resampling import UNCHANGED, data_parser

from nnunet_unc.calibration.fitted import Bounds
from nnunet_unc.calibration.fitting import LabelFit, MaskSummary, fit_bounds
from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort


def read(result: Path, reference: Path, table: Path | None) -> list[dict[str, MaskSummary]]:
    """Return each case's summaries by label."""
    study = Study.open([result], reference)
    reader = CalibrationCases(study, Cohort.read(table, study.cases).patients, out_of_fold=False)
    return [reader.summarise_masks(name, study.first.thresholds) for name in study.cases]


def score(bounds: Bounds, cases: Sequence[MaskSummary]) -> dict[str, float]:
    """Return the shares of these cases that the bounds cover, and the median widths. Missing bounds give no entry."""
    covered, widths, within = [], [], []
    for case in cases:
        size, predicted = case.size, case.size.predicted
        if limits := bounds.non_empty if predicted.voxels else bounds.empty:
            low, high = predicted.volume_interval(limits.volume)
            fewest, most = predicted.lesion_interval(limits.lesions)
            volume = "volume, non-empty" if predicted.voxels else "volume, empty"
            covered.append({volume: low <= size.true_voxels <= high, "lesions": fewest <= size.true_lesions <= most})
            if predicted.voxels:
                width = high - low
                widths.append(
                    {
                        "width / volume": width / predicted.voxels,
                        "width / reference": width / (size.true_voxels or np.nan),
                    }
                )
        if case.risk and bounds.generous_threshold is not None:
            within.append({"patient": case.patient, "share": 1 - case.risk.missed_at(bounds.generous_threshold)})
    scores = {**pd.DataFrame(covered, dtype=float).mean(), **pd.DataFrame(widths).median()}
    if within:
        scores["within generous mask"] = pd.DataFrame(within).groupby("patient")["share"].mean().mean()
    return scores | {"generous mask given": float(bool(within))}


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--level", type=float, default=0.9)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # each repetition would say which bounds it leaves out
    summaries = read(arguments.result, arguments.reference, arguments.cases)
    test = read(*arguments.test, arguments.cases) if arguments.test else None

    rng, rows = np.random.default_rng(0), []
    for label in summaries[0]:
        cases = [summary[label] for summary in summaries]
        patients = sorted({case.patient for case in cases})
        sizes = [size for size in (10, 20, 50) if size < len(patients)] * arguments.repeats
        if test:
            sizes.append(len(patients))
        for size in sizes:
            drawn = set(rng.choice(patients, size, replace=False))
            fitted_on = [case for case in cases if case.patient in drawn]
            scored = [case[label] for case in test] if test else [case for case in cases if case.patient not in drawn]
            if bounds := fit_bounds(LabelFit(label, UNCHANGED), fitted_on, arguments.level):
                rows.append({"label": label, "patients": size, **score(bounds, scored)})
    print(pd.DataFrame(rows).groupby(["label", "patients"]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
