"""The verdicts of `triage`: which scans can be used without looking, which need a reader, and which are unusable.

A scan's verdict depends on that scan and the calibration alone, and all of its labels share it.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.file import Calibration
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.results.applicability import Applicability, Limitation, applicable, image_objections, image_shift
from nnunet_unc.results.corrections.decisions import mask_check_code
from nnunet_unc.results.records import INTERVAL_COLUMNS, CaseRecord
from nnunet_unc.results.result import Result
from nnunet_unc.triaging.acceptance import AcceptanceRule, Judgement, score_name
from nnunet_unc.triaging.notices import notices
from nnunet_unc.triaging.obstacles import Obstacle, calibration_obstacle
from nnunet_unc.triaging.selection import Limit, Stratum, ThresholdTests
from nnunet_unc.triaging.table import ACCEPT, REVIEW, UNUSABLE, VERDICTS


@dataclass(frozen=True)
class Triage:
    """The outcome for a folder.

    Attributes:
        labels: those that were judged.
        table: the rows of triage.csv, one for each case and label, the most doubtful first.
        score_name: what the scans are ranked by: their "confidence", or the "score" of a regression.
        tests: the calibration's evidence on each stratum. There is none if the calibration does not hold.
        obstacles: why nothing can be accepted, of the whole folder or of some of its strata.
        notices: what else a reader should know, in sentences.
    """

    limit: Limit
    calibration: Calibration | None
    labels: list[str]
    table: pd.DataFrame
    score_name: str
    tests: Mapping[Stratum, ThresholdTests]
    obstacles: list[Obstacle]
    notices: list[str]

    @property
    def scan_verdicts(self) -> dict[str, str]:
        """The verdict of each case, in the order of the table."""
        return dict(self.table.drop_duplicates("case")[["case", "verdict"]].itertuples(index=False))

    def share_accepted(self, risks: np.ndarray) -> np.ndarray:
        """Return the share of all scans that would be accepted at each of `risks`."""
        lowest = self.table.drop_duplicates("case")["lowest_risk"].to_numpy(float)
        return (lowest <= risks[:, None]).mean(axis=1)


def triage_scans(
    result: Result,
    cases: Mapping[str, CaseRecord],
    failures: Mapping[str, str],
    cohort: Cohort,
    calibration: Calibration | None,
    limit: Limit,
) -> Triage:
    """Give each scan a verdict.

    Args:
        cases: the `current_record` of each case of `result` that could be read.
        failures: the cause for each of the others, which are unusable.
        cohort: each case's patient, for the notices.
    """
    labels = list(result.labels)
    holds = {label: applicable(calibration, result, label) for label in labels}
    obstacle = calibration_obstacle(list(holds.values()))
    models = {label: each.case_model for label, each in holds.items() if each.case_model}
    rule = None if obstacle else AcceptanceRule(models, limit)
    is_own = calibration == result.run.settings.calibration
    rows = []
    for name, case in cases.items():
        objections = _objections(case, calibration)
        if objections:
            judgement = Judgement(UNUSABLE if case.scan and case.scan.is_unusable else REVIEW, " ".join(objections))
        else:
            judgement = rule.judge(case.signals) if rule else Judgement(REVIEW, obstacle.reason if obstacle else "")
        shift = image_shift(case.scan, calibration)
        of_scan = {
            "case": name,
            **asdict(judgement),
            "shift_alarm": str(shift.alarm).lower() if shift else "",
            "check": mask_check_code(name, case, case.mask) if case.mask else "",
            "rests_on": _rests_on(calibration) if judgement.verdict == ACCEPT else "",
            "flagged": bool(objections),
        }
        for label in labels:
            bounds = {} if objections else _bounds(case, label, holds[label], is_own=is_own)
            rows.append(of_scan | {"label": label} | _measures(case, label, models.get(label)) | bounds)
    for name, cause in failures.items():
        rows += [{"case": name, "label": label, "verdict": UNUSABLE, "reasons": cause} for label in labels]
    obstacles = [each for each in (rule.obstacles.values() if rule else [obstacle]) if each]
    tests = rule.tests if rule else {}
    sentences = notices(result, cases, cohort, calibration)
    return Triage(limit, calibration, labels, _in_order(rows), score_name(models), tests, obstacles, sentences)


def _rests_on(calibration: Calibration | None) -> str:
    """Return what an acceptance rests on. Calibrations of formats 1 to 3 do not say."""
    if calibration and calibration.out_of_fold:
        return "cross_validation"
    return (calibration and calibration.rests_on) or ""


def _objections(case: CaseRecord, calibration: Calibration | None) -> list[str]:
    """Say why no guarantee covers a scan, whatever its masks' confidence."""
    sentences = image_objections(case.scan, calibration)
    if case.edited:
        sentences.append("The mask was edited by hand, so the model's uncertainty says nothing about it.")
    return sentences


def _measures(case: CaseRecord, label: str, model: CaseModel | None) -> dict[str, float]:
    """Return the columns that describe a mask. Without a `model`, its score is its confidence."""
    row = case.scores(label)
    signals = case.signals.get(label)
    columns = {name: row[name] for name in ("pairwise_dice", "volume_ml", "volume_voxels", "lesions")}
    if signals is None:
        return columns
    return columns | {"confidence": signals.confidence, "score": model.score(signals) if model else signals.confidence}


def _bounds(case: CaseRecord, label: str, holds: Applicability, *, is_own: bool) -> dict[str, float]:
    """Return the columns that hold only for an ordinary image, and a mask like those of the calibration.

    Args:
        is_own: whether the result was made with this calibration.
    """
    if holds.case_model is None or calibration_obstacle([holds]):
        # A calibration of format 1 has no case model, but gave its results intervals.
        stored = case.scores(label) if Limitation.NO_DICE_MODEL in holds.limitations and is_own else {}
        return {name: stored[name] for name in INTERVAL_COLUMNS if name in stored}
    signals = case.signals[label]
    columns = holds.case_model.columns(signals)
    if holds.case_model_intervals:
        voxel_ml = case.mask.voxel_ml if case.mask else None
        columns |= holds.case_model_intervals.interval_columns(signals.size, voxel_ml or math.nan)
    return columns


def _in_order(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Sort by verdict, then flagged images first, then by rising score. Plain masks have only pairwise Dice."""
    table = pd.DataFrame(rows)
    unit = "ml" if "volume_ml" in table and table["volume_ml"].notna().any() else "voxels"
    columns = ["case", "label", "verdict", "reasons", "expected_dice", "dice_low", "shift_alarm", "confidence"]
    columns += ["pairwise_dice", "lowest_risk", f"volume_{unit}", f"volume_low_{unit}", f"volume_high_{unit}"]
    columns += ["lesions", "lesions_low", "lesions_high", "check", "score", "rests_on"]
    table = table.reindex(columns=[*columns, "flagged"]).fillna({"shift_alarm": "", "check": "", "rests_on": ""})
    table["order"] = table["verdict"].map(VERDICTS.index)
    keys = {"order": True, "flagged": False, "score": True, "pairwise_dice": True, "case": True}
    return table.sort_values(list(keys), ascending=list(keys.values()), ignore_index=True)[columns]
