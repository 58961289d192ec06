"""How much error a reader removes in her first decisions on each case, in the review page's order and in others.

The reader is simulated from the references. A calibration's `p_real` is never fitted on the case that it ranks: it is
fitted on --fit-on, or else on all the other cases, each of which must then be another patient.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc import open_result
from nnunet_unc.calibration.lesion_features import lesion_features
from nnunet_unc.calibration.lesion_model import LesionModel, fit_lesion_model
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.detection import TRUE_POSITIVE, match_lesions
from nnunet_unc.results.maps import mean_logit_probabilities
from nnunet_unc.uncertainty.findings import Assessment
from nnunet_unc.uncertainty.ranking import rank_findings

RESAMPLES = 2000
BASELINE = "falling LSU"
ERRORS = {
    "wrong_ml": "Wrong voxels: she rejects a lesion, or accepts a candidate, if that brings the mask nearer.",
    "false_ml": "Volume of false findings: she rejects a lesion that is no true positive, and adds a true candidate.",
    "false_count": "Number of false findings, for the same reader.",
}


def read(result: Path, reference: Path) -> dict[str, Assessment]:
    """Assess the first label of each case. Each finding gets the columns of `ERRORS`: what deciding on it removes."""
    run, assessments = open_result(result), {}
    label = run.labels[0]
    for name in run.cases:
        case = run.case(name)
        truth = case.labels.mask(run.dataset.read_mask(reference / f"{name}{run.dataset.ending}", case.grid), label)
        true_lesions = Components.of_mask(truth, case.thresholds.options.connectivity)
        assessment = assessments[name] = case.assessment(label)
        probability = mean_logit_probabilities(case.maps)(label)
        for findings, is_in_mask in ((assessment.lesions, True), (assessment.candidates, False)):
            table = findings.table
            for column, values in lesion_features(findings.components, probability, case.grid).items():
                table[column] = values.to_numpy()
            table["is_real"] = match_lesions(findings.components, true_lesions).outcome == TRUE_POSITIVE
            table["false_count"] = (table["is_real"] != is_in_mask).astype(float)
            table["false_ml"] = table["false_count"] * table["volume_ml"]
            wrong_share = findings.means(truth != is_in_mask)
            table["wrong_ml"] = (2 * wrong_share - 1).clip(0) * table["volume_ml"]
    return assessments


def fit(assessments: dict[str, Assessment]) -> LesionModel:
    """Fit `p_real` on these cases' lesions and candidates."""
    lesions, candidates = (
        pd.concat([getattr(assessment, kind).table.assign(patient=name) for name, assessment in assessments.items()])
        for kind in ("lesions", "candidates")
    )
    return fit_lesion_model(lesions, candidates)[0]


def orders(assessment: Assessment, model: LesionModel) -> dict[str, pd.DataFrame]:
    """List a case's findings in each of the orders that are compared."""
    lesions, candidates = assessment.lesions.table, assessment.candidates.table
    calibrated = replace(
        assessment,
        lesions=replace(assessment.lesions, table=lesions.assign(p_real=model.lesions(lesions))),
        candidates=replace(assessment.candidates, table=candidates.assign(p_real=model.candidates(candidates))),
    )
    doubt = lesions["lsu"].fillna(lesions["mean_entropy"])
    most_doubtful_first = lesions.loc[doubt.sort_values(ascending=False, kind="stable").index]
    return {
        BASELINE: pd.concat([most_doubtful_first, candidates.sort_values("lsu", kind="stable")]),
        "falling size": pd.concat([lesions, candidates]).sort_values("voxels", ascending=False, kind="stable"),
        "by volume": rank_findings(assessment, "volume"),
        "by volume, calibrated": rank_findings(calibrated, "volume"),
        "by count": rank_findings(assessment, "count"),
        "by count, calibrated": rank_findings(calibrated, "count"),
    }


def compare(cases: list[dict[str, pd.DataFrame]], error: str, decisions: int) -> pd.DataFrame:
    """Give each order's share of all removable error, and its ratio to the baseline's with a bootstrap over cases."""
    removed = pd.DataFrame([{name: rows[error].head(decisions).sum() for name, rows in case.items()} for case in cases])
    total = sum(case[BASELINE][error].sum() for case in cases)
    best = sum(case[BASELINE][error].nlargest(decisions).sum() for case in cases)
    resamples = np.random.default_rng(0).integers(len(cases), size=(RESAMPLES, len(cases)))
    sums = removed.to_numpy()[resamples].sum(axis=1)
    low, high = np.percentile(sums / sums[:, [removed.columns.get_loc(BASELINE)]], [2.5, 97.5], axis=0)
    ratio = removed.sum() / removed[BASELINE].sum()
    table = pd.DataFrame({"share removed": removed.sum() / total, "ratio": ratio, "2.5%": low, "97.5%": high})
    table.loc["knowing the references", "share removed"] = best / total
    return table


def check_progress(cases: list[dict[str, pd.DataFrame]], decisions: int) -> pd.DataFrame:
    """Set what the page's progress bar says after these decisions beside what the references say."""
    rows = {}
    for order in ("by volume", "by volume, calibrated"):
        ranked = [case[order].assign(expected_ml=lambda rows: rows["p_wrong"] * rows["volume_ml"]) for case in cases]
        columns = ["expected_ml", "wrong_ml", "false_ml"]
        total = pd.concat(ranked)[columns].sum()
        rows[order, "total"] = total
        rows[order, "share dealt with"] = pd.concat([case.head(decisions) for case in ranked])[columns].sum() / total
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pair = {"type": Path, "nargs": 2, "metavar": ("RESULT", "REFERENCE")}
    parser.add_argument("--score", action="append", required=True, help="may be given several times", **pair)
    parser.add_argument("--fit-on", **pair)
    parser.add_argument("--decisions", type=int, nargs="+", default=[10], help="how many she makes in each case")
    arguments = parser.parse_args()

    scored = {name: assessment for pair in arguments.score for name, assessment in read(*pair).items()}
    model = fit(read(*arguments.fit_on)) if arguments.fit_on else None
    cases = []
    for name, assessment in scored.items():
        others = {other: scored[other] for other in scored if other != name}
        cases.append(orders(assessment, model or fit(others)))
    print(f"{len(cases)} cases, {sum(len(case[BASELINE]) for case in cases)} findings")
    for decisions in arguments.decisions:
        for error, meaning in ERRORS.items():
            print(f"\nThe first {decisions} of each case. {meaning}\n{compare(cases, error, decisions).round(2)}")
        print(f"\nThe progress bar after {decisions}:\n{check_progress(cases, decisions).round(2)}")


if __name__ == "__main__":
    main()
