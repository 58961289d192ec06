"""The order in which a reader should look at a case's lesions and candidates, which together are its findings."""

from typing import Literal

import numpy as np
import pandas as pd

from nnunet_unc.uncertainty.findings import Assessment

RankBy = Literal["volume", "count"]
_NOTHING_KNOWN = 0.5


def chance_of_being_wrong(findings: pd.DataFrame, kind: str) -> np.ndarray:
    """Estimate the probability that the mask is wrong about each finding: that a lesion is false, or a candidate real.

    The chance of being real is `p_real` where a calibration gave one, and otherwise the mean probability of the
    finding's voxels. A result without probabilities has only 1 - LSU, and a single plain mask has nothing, so that size
    alone ranks its lesions.

    Args:
        findings: rows of lesions.csv or of candidates.csv.
        kind: "lesion" or "candidate".

    Returns:
        The probabilities, of shape (findings,).
    """
    estimates = [findings[name].to_numpy(float) for name in ("p_real", "mean_probability") if name in findings]
    estimates.append(1 - findings["lsu"].to_numpy(float))
    real = np.select([~np.isnan(estimate) for estimate in estimates], estimates, _NOTHING_KNOWN).clip(0, 1)
    return 1 - real if kind == "lesion" else real


def rank_findings(assessment: Assessment, by: RankBy = "volume") -> pd.DataFrame:
    """List the lesions and the candidates of one label in one case, those with the most expected error first.

    Args:
        assessment: what `CaseResult.assessment` gives for the label.
        by: "volume" ranks by the expected wrong volume, and "count" by the expected change in the number of lesions.

    Returns:
        A row for each finding, with the columns of lesions.csv and four more. `kind` is "lesion" or "candidate", and
        `number` counts each kind from 1. `p_wrong` is the `chance_of_being_wrong`. `expected_error` is `p_wrong` times
        the finding's voxels, or `p_wrong` itself for "count". Of findings with equal errors, the larger comes first.
    """
    tables = {"lesion": assessment.lesions.table, "candidate": assessment.candidates.table}
    findings = pd.concat(tables, names=["kind", "number"]).reset_index()
    findings["p_wrong"] = np.concatenate([chance_of_being_wrong(table, kind) for kind, table in tables.items()])
    findings["expected_error"] = findings["p_wrong"] * findings["voxels"] if by == "volume" else findings["p_wrong"]
    return findings.sort_values(["expected_error", "voxels"], ascending=False, kind="stable", ignore_index=True)
