"""Do the conformal bounds cover what they promise, how often are they given, and how wide are they?

Each split calibrates on some patients and scores the others. A bound's figures are means over the splits that give it.
"""

import logging

import numpy as np
import pandas as pd
from paired import print_table
from patient_splits import LEVEL, Scan, case_models, parser, read, splits

from nnunet_unc.calibration.bounds.generous import THRESHOLDS
from nnunet_unc.calibration.bounds.intervals import Limits
from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.file import Bounds, LabelCalibration
from nnunet_unc.calibration.fitting import LabelFit
from nnunet_unc.calibration.mask_fitting import MaskSummary, fit_bounds
from nnunet_unc.calibration.recalibration import Recalibration

UNCHANGED = LabelCalibration(recalibration=Recalibration(), threshold=0.5)


def score(bounds: Bounds, model: CaseModel, cases: list[MaskSummary], *, is_empty: bool) -> dict[str, float]:
    """Score the bounds of one kind of mask on new cases. A bound that is left out has no entries."""
    cases = [case for case in cases if (case.size.predicted.voxels == 0) == is_empty]
    if not cases:
        return {}
    limits = (bounds.empty if is_empty else bounds.non_empty) or Limits()
    generous = bounds.empty_generous_threshold if is_empty else bounds.generous_threshold
    sizes = [case.size for case in cases]
    dice = np.array([case.scored.dice for case in cases])
    scores = {
        "expected Dice: error": np.abs([model.expected_dice(case.scored.signals) for case in cases] - dice).mean()
    }
    if limits.volume_margins:
        low, high = np.transpose([limits.volume_interval(size.predicted) for size in sizes])
        truth = [size.true_voxels for size in sizes]
        scores["volume: covers"] = np.mean((low <= truth) & (truth <= high))
        if not is_empty:
            scores["volume: starts at 0"] = np.mean(low == 0)
            scores["volume: width"] = np.median((high - low) / [size.predicted.voxels for size in sizes])
    if limits.lesions is not None:
        low, high = np.transpose([limits.lesion_interval(size.predicted) for size in sizes])
        truth = [size.true_lesions for size in sizes]
        scores["count: covers"] = np.mean((low <= truth) & (truth <= high))
    if generous is not None and (curves := [case.risk for case in cases if case.risk]):
        step = np.searchsorted(THRESHOLDS, np.float32(generous))
        scores["generous: covers"] = 1 - np.mean([curve.missed[step] for curve in curves])
    if np.isfinite(lowest := np.array([model.dice_low(case.scored.signals) for case in cases])).all():
        scores["dice_low: covers"] = np.mean(lowest <= dice)
        scores["dice_low: median"] = np.median(lowest)
    return scores


def over_splits(scans: list[Scan], size: int, repeats: int) -> dict[str, dict[str, str]]:
    """Return a row for each label and kind of mask."""
    rows = []
    for known, new in splits(scans, size, repeats):
        for label, model in case_models(known).items():
            bounds = fit_bounds(LabelFit(label, UNCHANGED), [scan.labels[label] for scan in known], LEVEL)
            cases = [scan.labels[label] for scan in new]
            for kind, is_empty in (("non-empty", False), ("empty", True)):
                if scores := score(bounds or Bounds(level=LEVEL), model, cases, is_empty=is_empty):
                    rows.append({"row": f"{label}, {kind}, {size}", **scores})
    return {
        row: {
            name: describe(name, values) for name, values in table.drop(columns="row").items() if values.notna().any()
        }
        for row, table in pd.DataFrame(rows).groupby("row", sort=False)
    }


def describe(name: str, values: pd.Series) -> str:
    """Format the mean over the splits. A coverage is followed by the share of splits that give the bound."""
    if name.endswith("covers"):
        return f"{values.mean():.1%} (given in {values.notna().mean():.0%})"
    return f"{values.mean():.2f}"


def main() -> None:
    arguments = parser(__doc__).parse_args()
    logging.disable(logging.WARNING)
    scans = read(arguments)
    rows = {}
    for size in arguments.patients:
        rows |= over_splits(scans, size, arguments.repeats)
    print_table("label, masks, patients", rows)


if __name__ == "__main__":
    main()
