"""How many scans does `triage` accept, does its risk hold, and would ranking the scans by their size do as well?

Each split calibrates on some patients and triages the others. Their share of bad scans is itself noisy, so the true
risk is measured too: there the calibration is drawn with replacement, and all scans together are the population.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from paired import estimate, print_table, show
from patient_splits import LEVEL, Scan, bootstrap_samples, case_models, parser, read, splits
from sklearn.metrics import roc_auc_score

from nnunet_unc.image_checks.shift_alarm import fit_shift_alarm
from nnunet_unc.triaging.acceptance import AcceptanceRule
from nnunet_unc.triaging.selection import Limit, threshold_tests
from nnunet_unc.triaging.table import ACCEPT


def accepted(rule: AcceptanceRule, scans: list[Scan]) -> np.ndarray:
    """Return whether each scan's masks are accepted."""
    signals = ({label: summary.scored.signals for label, summary in scan.labels.items()} for scan in scans)
    return np.array([rule.judge(each).verdict == ACCEPT for each in signals])


def is_ordinary(known: list[Scan], new: list[Scan]) -> np.ndarray:
    """Return whether each new image passes the input checks and the shift alarm."""
    alarm = fit_shift_alarm([scan.image.features for scan in known], [scan.patient for scan in known])
    return np.array(
        [not scan.image.findings and not (alarm and alarm.judge_scan(scan.image.features).alarm) for scan in new]
    )


def size_rank(scan: Scan) -> float:
    """Return a stand-in for the confidence that only rises with the size of the scan's smallest mask."""
    voxels = min(summary.scored.signals.voxels for summary in scan.labels.values())
    return voxels / (voxels + 1000)


def with_size_as_confidence(scan: Scan) -> Scan:
    labels = {}
    for label, summary in scan.labels.items():
        signals = summary.scored.signals.model_copy(update={"confidence": size_rank(scan)})
        labels[label] = replace(summary, scored=replace(summary.scored, signals=signals))
    return replace(scan, labels=labels)


def over_splits(scans: list[Scan], size: int, limits: list[Limit], repeats: int) -> pd.DataFrame:
    """Return the mean outcome for each limit, with a calibration of `size` patients."""
    rows = []
    for known, new in splits(scans, size, repeats):
        ordinary = is_ordinary(known, new)
        models = case_models(known)
        size_models = case_models([with_size_as_confidence(scan) for scan in known])
        dice = np.array([scan.lowest_dice for scan in new])
        sizes = np.array([size_rank(scan) for scan in new])
        for limit in limits:
            chosen = accepted(AcceptanceRule(models, limit), new) & ordinary
            bad_share = np.mean(dice[chosen] < limit.min_dice) if chosen.any() else np.nan
            by_size = threshold_tests(size_models, limit).get(())
            rows.append(
                {
                    "limit": limit,
                    "accepted": chosen.mean(),
                    "by size": np.mean((sizes >= by_size.threshold(limit.risk)) & ordinary) if by_size else 0,
                    "bad among the accepted": bad_share,
                    "splits above the risk": bad_share > limit.risk,
                }
            )
    dice = np.array([scan.lowest_dice for scan in scans])
    for known in bootstrap_samples(scans, size, repeats):
        models = case_models(known)
        for limit in limits:
            chosen = accepted(AcceptanceRule(models, limit), scans)
            exceeds = chosen.any() and np.mean(dice[chosen] < limit.min_dice) > limit.risk
            rows.append({"limit": limit, "true risk above it": exceeds})
    return pd.DataFrame(rows).groupby("limit", sort=False).agg(lambda values: values.astype(float).mean())


def ranking(scans: list[Scan], min_dice: float) -> dict[str, str]:
    """Return how well the confidence and the size tell good scans from bad ones, among those with no empty mask."""
    table = pd.DataFrame(
        {
            "patient": scan.patient,
            "good": scan.lowest_dice >= min_dice,
            "confidence": min(summary.scored.signals.confidence for summary in scan.labels.values()),
            "size": size_rank(scan),
        }
        for scan in scans
    )
    bad_share = 1 - table["good"].mean()
    confidence, size = (
        estimate(table.query("size > 0"), roc_auc_score, "good", name) for name in ("confidence", "size")
    )
    return {
        "bad scans": f"{bad_share:.0%}",
        "AUROC of the confidence": show(confidence),
        "of size": show(size),
        "difference": show(confidence - size),
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--limit", nargs=2, type=float, action="append", required=True, metavar=("DICE", "RISK"))
    arguments = options.parse_args()
    scans = read(arguments)
    limits = [Limit(min_dice, risk, LEVEL) for min_dice, risk in arguments.limit]
    print_table("Dice", {str(limit.min_dice): ranking(scans, limit.min_dice) for limit in limits})
    rows = {}
    for size in arguments.patients:
        for limit, row in over_splits(scans, size, limits, arguments.repeats).iterrows():
            rows[f"{limit.min_dice}, {limit.risk}, {size}"] = row.dropna().map("{:.0%}".format).to_dict()
    print_table("Dice, risk, patients", rows)


if __name__ == "__main__":
    main()
