"""Does an error model that is fitted on the training cases, out of fold, hold for the ensemble on new patients?

The pool is held out, and was predicted by all folds. Training patients are drawn at random, and each fit is scored on
the whole pool. With both kinds of case, half of the pool's patients set the limits and the others are scored.

Training and held-out patients also differ by chance. With --single-folds, single folds' predictions of the pool itself
stand in for the training cases, so that only the step from one fold to the ensemble is tested.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from paired import estimate, print_table, show
from patient_splits import LEVEL, Scan, bootstrap_samples, case_models, parser, read_pool, splits
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score
from triage_risk import accepted

from nnunet_unc.calibration.case_model import CaseModel, fit_cross_validated_model, number_scans
from nnunet_unc.calibration.case_signals import CaseSignals
from nnunet_unc.calibration.lesion_model import LesionModel, fit_lesion_model
from nnunet_unc.calibration.logistic import WIDE_PRIOR, fit_logistic
from nnunet_unc.errors import NotFittedError
from nnunet_unc.triaging.acceptance import AcceptanceRule
from nnunet_unc.triaging.selection import Limit

SHARES = (0.1, 0.2)


def table(scans: list[Scan], label: str, kind: str) -> pd.DataFrame:
    """Join the "lesions" or the "candidates" of one label, as `calibrate` sees them."""
    return pd.concat([getattr(scan.labels[label], kind).assign(patient=scan.patient) for scan in scans])


def lesion_models(training: list[Scan]) -> dict[str, LesionModel]:
    """Fit each label's model of `p_real`."""
    return {
        label: fit_lesion_model(table(training, label, "lesions"), table(training, label, "candidates"))[0]
        for label in training[0].labels
    }


def findings(pool: list[Scan], kind: str) -> pd.DataFrame:
    """Join all labels' lesions or candidates, as a result lists them."""
    joined = pd.concat([scan.findings.assign(patient=scan.patient) for scan in pool], ignore_index=True)
    return joined[joined["kind"] == kind]


def with_p_real(rows: pd.DataFrame, models: dict[str, LesionModel]) -> pd.DataFrame:
    """Add `p_real` to findings of one kind, and whether each is kept at each of `SHARES`."""
    parts = []
    for label, part in rows.groupby("label"):
        model = models[label]
        p_real = (model.lesions if part["kind"].iloc[0] == "lesion" else model.candidates)(part)
        thresholds = {share: model.threshold(share) for share in SHARES}
        kept = {f"kept {share}": p_real >= (np.inf if limit is None else limit) for share, limit in thresholds.items()}
        parts.append(part.assign(p_real=p_real, **kept))
    return pd.concat(parts)


def calibration_error(is_real: np.ndarray, p_real: np.ndarray) -> float:
    """Return the expected calibration error, in five bins of equal width."""
    return float(np.abs(np.bincount((5 * p_real).astype(int), p_real - is_real)).sum() / len(p_real))


def against_size(models: dict[str, LesionModel], pool: list[Scan], earlier: list[Scan]) -> None:
    """Compare the fit to all training patients with size, and with a regression on LSU and size of `earlier` scans."""
    lesions = with_p_real(findings(pool, "lesion"), models)
    if earlier:
        known = findings(earlier, "lesion")
        priors = {"lsu": WIDE_PRIOR, "log_size": WIDE_PRIOR}
        lesions["LSU and size"] = fit_logistic(known, known["is_real"], priors)(lesions)
    lesions = lesions.assign(size=lesions["voxels"], LSU=-lesions["lsu"])
    own = estimate(lesions, roc_auc_score, "is_real", "p_real")
    rows = {"p_real": {"AUROC": show(own, 3)}}
    for name in lesions.columns.intersection(["size", "LSU", "LSU and size"]):
        other = estimate(lesions, roc_auc_score, "is_real", name)
        rows[name] = {"AUROC": show(other, 3), "gain of p_real": show(own - other, 3)}
    print_table(f"{len(lesions)} lesions", rows)

    candidates = with_p_real(findings([*earlier, *pool], "candidate"), models)
    rows = {}
    for kind, rows_of_kind in (("lesions", lesions), ("candidates", candidates)):
        is_real = rows_of_kind["is_real"].to_numpy(bool)
        for name in ("p_real", "mean_probability"):
            forecast = rows_of_kind[name].to_numpy()
            rows[f"{len(is_real)} {kind}, {name}"] = {
                "real": f"{is_real.mean():.1%}",
                "forecast": f"{forecast.mean():.1%}",
                "ECE": f"{calibration_error(is_real, forecast):.1%}",
                "Brier": f"{brier_score_loss(is_real, forecast):.3f}",
                "log loss": f"{log_loss(is_real, forecast, labels=[False, True]):.3f}",
                "AUROC": f"{roc_auc_score(is_real, forecast):.2f}" if is_real.any() else "",
            }
    print_table("forecast", rows)


def score_lesions(training: list[Scan], lesions: pd.DataFrame) -> dict[str, float]:
    """Score one fit on the pool's lesions, and on the masks that --max-false-share leaves of them."""
    try:
        lesions = with_p_real(lesions, lesion_models(training))
    except NotFittedError:
        return {"fitted": 0}
    is_real = lesions["is_real"].to_numpy(bool)
    gain = roc_auc_score(is_real, lesions["p_real"]) - roc_auc_score(is_real, lesions["voxels"])
    row = {"fitted": 1, "AUROC over size": gain, "ECE": calibration_error(is_real, lesions["p_real"].to_numpy())}
    for share in SHARES:
        kept = lesions[f"kept {share}"].to_numpy()
        if kept.any():
            by_size = lesions["voxels"].rank(ascending=False, method="first").to_numpy() <= kept.sum()
            row[f"{share}: false"] = 1 - is_real[kept].mean()
            row[f"{share}: true kept"] = kept[is_real].mean()
            row[f"{share}: false among as many by size"] = 1 - is_real[by_size].mean()
    return row


def cross_validated_models(training: list[Scan]) -> dict[str, CaseModel]:
    """Fit each label's model of Dice on out-of-fold cases alone, as `calibrate` does."""
    numbers = number_scans([[summary.scored for summary in scan.labels.values()] for scan in training])
    cases = {label: [scan.labels[label].scored for scan in training] for label in training[0].labels}
    return {
        label: fit_cross_validated_model(dict(zip(numbers, scored, strict=True)), None, LEVEL)
        for label, scored in cases.items()
    }


def with_averaged_logits(scan: Scan) -> Scan:
    """Give a scan the signals that stock nnU-Net's probability would give its masks. `triage` refuses those."""
    labels = {}
    for label, summary in scan.labels.items():
        signals = summary.scored.signals
        averaged = signals.model_copy(update=dict(signals.of_mean_logits))
        labels[label] = replace(summary, scored=replace(summary.scored, signals=averaged))
    return replace(scan, labels=labels)


class _Unfiltered(CaseModel):
    def expected_dice(self, signals: CaseSignals) -> float:
        return 1


def outcomes(models: dict[str, CaseModel], new: list[Scan], limits: list[Limit], rule: str) -> Iterator[dict]:
    """Triage the new scans at each limit."""
    dice = np.array([scan.lowest_dice for scan in new])
    errors = [
        models[label].expected_dice(summary.scored.signals) - summary.scored.dice
        for scan in new
        for label, summary in scan.labels.items()
    ]
    unfiltered = {label: _Unfiltered.model_construct(**vars(model)) for label, model in models.items()}
    for limit in limits:
        chosen = accepted(AcceptanceRule(models, limit), new)
        bad_share = np.mean(dice[chosen] < limit.min_dice) if chosen.any() else np.nan
        yield {
            "row": f"{limit.min_dice}, {limit.risk}, {rule}",
            "accepted": chosen.mean(),
            "without the filter on the expected Dice": accepted(AcceptanceRule(unfiltered, limit), new).mean(),
            "bad among the accepted": bad_share,
            "draws above the risk": float(bad_share > limit.risk),
            "expected Dice: bias": np.nanmean(errors),
            "expected Dice: error": np.nanmean(np.abs(errors)),
        }


def triage_outcomes(training: list[Scan], pool: list[Scan], arguments: argparse.Namespace) -> Iterator[dict]:
    """Yield the outcome of each draw, limit and kind of calibration."""
    limits = [Limit(min_dice, risk, LEVEL) for min_dice, risk in arguments.limit]
    averaged = [with_averaged_logits(scan) for scan in pool]
    for size in arguments.patients:
        for drawn in bootstrap_samples(training, size, arguments.repeats):
            models = cross_validated_models(drawn)
            yield from outcomes(models, pool, limits, f"{size} training patients")
            if size == max(arguments.patients):
                yield from outcomes(models, averaged, limits, f"{size} training patients, averaged logits")
    if arguments.single_folds:
        folds = [read_pool(result, arguments.pool[0][1], arguments.cases) for result in arguments.single_folds]
        dealt = [folds[number % len(folds)][number] for number in range(len(pool))]
        for drawn in bootstrap_samples(dealt, max(arguments.patients), arguments.repeats):
            models = cross_validated_models(drawn)
            yield from outcomes(models, pool, limits, "single folds on the pool")
            yield from outcomes(models, averaged, limits, "single folds on the pool, averaged logits")
    half = (len({scan.patient for scan in pool}) + 1) // 2
    for known, new in splits(pool, half, arguments.repeats):
        yield from outcomes(case_models(known), new, limits, f"{half} held out")
        yield from outcomes(case_models(known, training), new, limits, f"{half} held out and all training patients")


def main() -> None:
    options = parser(__doc__)
    pair = {"nargs": 2, "type": Path, "metavar": ("RESULT", "REFERENCE")}
    options.add_argument("--training", required=True, **pair)
    options.add_argument("--limit", nargs=2, type=float, action="append", default=[], metavar=("DICE", "RISK"))
    options.add_argument("--single-folds", nargs="+", type=Path, help="each fold's own result for the only pool")
    arguments = options.parse_args()
    training = read_pool(*arguments.training, arguments.cases)
    pools = [read_pool(result, reference, arguments.cases) for result, reference in arguments.pool]
    pool = [scan for scans in pools for scan in scans]

    print("On the last of the pools:\n")
    against_size(lesion_models(training), pools[-1], pools[0] if len(pools) > 1 else [])
    lesions = findings(pool, "lesion")
    rows = {}
    for size in arguments.patients:
        draws = (score_lesions(drawn, lesions) for drawn, _ in splits(training, size, arguments.repeats))
        rows[str(size)] = pd.DataFrame(draws).mean().map("{:.3f}".format).to_dict()
    print_table("training patients, on all pools", rows)
    if arguments.limit:
        means = pd.DataFrame(triage_outcomes(training, pool, arguments)).groupby("row").mean()
        print_table("Dice, risk, calibration", means.map("{:.3f}".format).to_dict("index"))


if __name__ == "__main__":
    main()
