"""The order in which a reader should look at a case's lesions and candidates, which together are its findings."""

from typing import Literal

import numpy as np
import pandas as pd

from nnunet_unc.uncertainty.lesion_measures import Assessment

RankBy = Literal["volume", "count"]
_NOTHING_KNOWN = 0.5


def chance_of_being_real(findings: pd.DataFrame) -> pd.Series:
    """Estimate for each row of lesions.csv or candidates.csv the probability that the finding is real.

    This is `p_real` where a calibration gave one, and otherwise the mean probability of the finding's voxels. A result
    without probabilities has only 1 - LSU, and a single plain mask has nothing, so that size alone ranks its lesions.
    """
    known = findings.reindex(columns=["p_real", "mean_probability", "lsu"]).astype(float)
    estimate = known["p_real"].fillna(known["mean_probability"]).fillna(1 - known["lsu"])
    return estimate.fillna(_NOTHING_KNOWN).clip(0, 1)


def rank_findings(assessment: Assessment, by: RankBy = "volume") -> pd.DataFrame:
    """List the lesions and the candidates of one label in one case, those with the most expected error first.

    Args:
        assessment: what `CaseResult.assessment` gives for the label.
        by: "volume" ranks by the expected wrong volume, and "count" by the expected change in the number of lesions.

    Returns:
        A row for each finding, with the columns of lesions.csv and four more. `kind` is "lesion" or "candidate", and
        `number` counts each kind from 1. `p_wrong` is the probability that the mask is wrong about the finding: that a
        lesion is false, or that a candidate is real. `expected_error` is `p_wrong` times the finding's voxels, or
        `p_wrong` itself for "count". Of findings with equal errors, the larger comes first.
    """
    lesions, candidates = assessment.lesions.table, assessment.candidates.table
    findings = pd.concat({"lesion": lesions, "candidate": candidates}, names=["kind", "number"]).reset_index()
    real = chance_of_being_real(findings)
    findings["p_wrong"] = np.where(findings["kind"] == "lesion", 1 - real, real)
    findings["expected_error"] = findings["p_wrong"] * findings["voxels"] if by == "volume" else findings["p_wrong"]
    return findings.sort_values(["expected_error", "voxels"], ascending=False, kind="stable", ignore_index=True)
