"""The verdicts of `triage`: which cases can be used without looking, which need a reader, and which are unusable."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.file import Calibration
from nnunet_unc.errors import UserError
from nnunet_unc.image_checks.shift_alarm import MIN_PATIENTS as MIN_PATIENTS_FOR_ALARM
from nnunet_unc.image_checks.shift_alarm import ShiftResult
from nnunet_unc.results.applicability import Applicability, Limitation, applicable, image_objections, image_shift
from nnunet_unc.results.corrections.decisions import mask_check_code
from nnunet_unc.results.failed_members import MemberCheck
from nnunet_unc.results.records import INTERVAL_COLUMNS, CaseRecord, Provenance
from nnunet_unc.results.result import Result
from nnunet_unc.triaging.selection import lowest_risks, patients_needed_to_accept
from nnunet_unc.triaging.table import ACCEPT, REVIEW, UNUSABLE, VERDICTS


@dataclass(frozen=True)
class Limit:
    """What the user asks for: of the accepted cases, at most the share `risk` may have a Dice below `min_dice`."""

    min_dice: float
    risk: float

    def __post_init__(self) -> None:
        if not 0 < self.min_dice <= 1 or not 0 < self.risk < 1:
            raise UserError(
                f"--min-dice and --risk are shares between 0 and 1, such as 0.7 and 0.1, not {self.min_dice} and "
                f"{self.risk}."
            )


@dataclass(frozen=True)
class Obstacle:
    """Why no case can be accepted, in a sentence, and what to do about it."""

    reason: str
    remedy: str


_CALIBRATE = "nnunet-unc calibrate on held-out patients with reference masks"
_OTHER_MASKS = Obstacle(
    "These masks were not made as those of the calibration were.",
    "Use a result without decisions, made with --calibration and no lesion option.",
)
_OBSTACLES = {
    Limitation.NO_CALIBRATION: Obstacle(
        "There is no calibration, so no risk can be stated.", f"Run {_CALIBRATE}, and pass it with --calibration."
    ),
    Limitation.OUT_OF_FOLD: Obstacle(
        "The calibration was fitted out of fold, on single folds and not on their ensemble.", f"Run {_CALIBRATE}."
    ),
    Limitation.OTHER_ENSEMBLE: Obstacle(
        "The calibration was fitted on another ensemble, or with other settings.",
        "Predict both with the same members and flags.",
    ),
    Limitation.NO_DICE_MODEL: Obstacle(
        "The calibration holds no estimate of Dice.", f"Run {_CALIBRATE}; if it leaves the estimate out, it says why."
    ),
    Limitation.NO_PROBABILITY: Obstacle("The result has no probability map.", "Predict again without --maps."),
    Limitation.OTHER_MASKS: _OTHER_MASKS,
    Limitation.REVIEWED: _OTHER_MASKS,
}
"""What each limitation of a calibration means for `triage`. The first that applies is reported."""
_SHIFTED_COHORT = Obstacle(
    "These scans as a whole differ from those of the calibration, so its guarantee does not apply.",
    f"Check how they were acquired and converted. If they are right, run {_CALIBRATE} from the new source, at least "
    f"{MIN_PATIENTS_FOR_ALARM} of them.",
)


@dataclass(frozen=True)
class Triage:
    """The outcome for a cohort.

    Attributes:
        table: the rows of triage.csv, one for each case and label, the most doubtful first.
        obstacles: for each label of which nothing can be accepted, why.
        cohort_shift: how the cohort as a whole differs from the calibration's, or None if it is not seen to.
        notices: what else a reader should know, in sentences.
    """

    limit: Limit
    calibration: Calibration | None
    table: pd.DataFrame
    obstacles: dict[str, Obstacle]
    cohort_shift: ShiftResult | None
    notices: list[str] = field(default_factory=list)

    @property
    def scan_verdicts(self) -> dict[str, str]:
        """The worst verdict among each case's labels, in the order of the table."""
        return dict(self.table.drop_duplicates("case")[["case", "verdict"]].itertuples(index=False))

    def share_accepted(self, label: str, risks: np.ndarray) -> np.ndarray:
        """Return the share of all cases whose mask of `label` would be accepted at each of `risks`."""
        lowest = self.table.loc[self.table["label"] == label, "lowest_risk"].to_numpy(float)
        return (lowest <= risks[:, None]).mean(axis=1)


def triage_cohort(
    result: Result,
    cases: Mapping[str, CaseRecord],
    failures: Mapping[str, str],
    patients: Mapping[str, str],
    calibration: Calibration | None,
    limit: Limit,
) -> Triage:
    """Give each case and label a verdict.

    Args:
        cases: the `current_record` of each case of `result` that could be read.
        failures: the cause for each of the others, which are unusable.
        patients: each case's patient.
    """
    usable = {name: case for name, case in cases.items() if not (case.scan and case.scan.is_unusable)}
    cohort_shift = _cohort_shift(usable, patients, calibration)
    rows = []
    obstacles = {}
    for label in result.labels:
        holds = applicable(calibration, result, label)
        obstacle = _obstacle(holds, cohort_shift)
        model = None if obstacle else holds.case_model
        if obstacle:
            obstacles[label] = obstacle
        elif model and (needed := patients_needed_to_accept(model, limit.risk)):
            obstacles[label] = Obstacle(
                f"A risk of {limit.risk:g} needs {needed} patients in the calibration, which has {model.patients}.",
                "Calibrate on more patients, or allow a higher risk with --risk.",
            )
        judge = _LabelJudge(result, label, calibration, model, limit)
        rows += judge.rows(cases, list(usable), obstacles.get(label))
        rows += [
            {"case": name, "label": label, "verdict": UNUSABLE, "reasons": cause} for name, cause in failures.items()
        ]
    return Triage(limit, calibration, _in_order(rows), obstacles, cohort_shift, _notices(result, cases, calibration))


def _cohort_shift(
    cases: Mapping[str, CaseRecord], patients: Mapping[str, str], calibration: Calibration | None
) -> ShiftResult | None:
    """Test the cohort for distribution shift, and return the result if it is significant.

    The shift does not count if it vanishes without a minority of scans that each raise the alarm.
    """
    if calibration is None or (alarm := calibration.shift_alarm) is None:
        return None
    features = {name: case.scan.features for name, case in cases.items() if case.scan}
    whole = alarm.judge_cohort(list(features.values()), [patients[name] for name in features])
    if whole is None or not whole.alarm:
        return None
    ordinary = [name for name, image in features.items() if not (shift := alarm.judge_scan(image)) or not shift.alarm]
    if 2 * len(ordinary) <= len(features):
        return whole
    rest = alarm.judge_cohort([features[name] for name in ordinary], [patients[name] for name in ordinary])
    return whole if rest and rest.alarm else None


def _obstacle(holds: Applicability, cohort_shift: ShiftResult | None) -> Obstacle | None:
    """Say why no mask of a label can be accepted, or return None if the calibration's model of Dice holds for them."""
    if cohort_shift:
        return _SHIFTED_COHORT
    return next((obstacle for limitation, obstacle in _OBSTACLES.items() if limitation in holds.limitations), None)


@dataclass(frozen=True)
class _LabelJudge:
    """Makes the rows of one label. `model` is None if the calibration says nothing about these masks."""

    result: Result
    label: str
    calibration: Calibration | None
    model: CaseModel | None
    limit: Limit

    def rows(
        self, cases: Mapping[str, CaseRecord], usable: list[str], obstacle: Obstacle | None
    ) -> list[dict[str, Any]]:
        """Judge all cases. The `usable` ones are the cohort that the risk is stated for."""
        holds = {
            name: applicable(self.calibration, self.result, self.label, scan=case.scan, edited=case.edited)
            for name, case in cases.items()
        }
        objections = {name: self._objections(case, holds[name]) for name, case in cases.items()}
        risks = dict.fromkeys(cases, math.inf)
        if self.model:
            confidences = [
                math.nan if objections[name] else cases[name].signals[self.label].confidence for name in usable
            ]
            risks.update(zip(usable, lowest_risks(self.model, np.array(confidences), self.limit.min_dice), strict=True))
        rows = []
        for name, case in cases.items():
            verdict = REVIEW
            reasons = objections[name]
            if case.scan and case.scan.is_unusable:
                verdict = UNUSABLE
            elif risks[name] <= self.limit.risk:
                verdict = ACCEPT
            elif not reasons:
                reasons = [obstacle.reason if obstacle else self._too_unsure()]
            shift = image_shift(case.scan, self.calibration)
            row = {
                "case": name,
                "label": self.label,
                "verdict": verdict,
                "reasons": " ".join(reasons),
                "shift_alarm": str(shift.alarm).lower() if shift else "",
                "lowest_risk": risks[name] if risks[name] < 1 else math.nan,
                "check": mask_check_code(name, case, case.mask) if case.mask else "",
                "flagged": bool(objections[name]),
            }
            rows.append(row | self._measures(case) | ({} if objections[name] else self._bounds(case, holds[name])))
        return rows

    def _objections(self, case: CaseRecord, holds: Applicability) -> list[str]:
        sentences = image_objections(case.scan, self.calibration)
        if Limitation.EDITED in holds.limitations:
            sentences.append("The mask was edited by hand, so the model's doubt says nothing about it.")
        return sentences

    def _too_unsure(self) -> str:
        return f"The model is not sure enough that the Dice is at least {self.limit.min_dice:g}."

    def _measures(self, case: CaseRecord) -> dict[str, float]:
        """Return the columns that need no calibration."""
        row = case.scores(self.label)
        signals = case.signals.get(self.label)
        columns = {name: row[name] for name in ("pairwise_dice", "volume_ml", "volume_voxels", "lesions")}
        return columns | {"confidence": signals.confidence if signals else math.nan}

    def _bounds(self, case: CaseRecord, holds: Applicability) -> dict[str, float]:
        """Return the columns that hold only for an ordinary image, and a mask like those of the calibration."""
        if self.model is None:
            # A calibration of format 1 has no case model, but gave its results intervals.
            is_own = self.calibration == self.result.run.settings.calibration
            stored = case.scores(self.label) if is_own and Limitation.NO_DICE_MODEL in holds.limitations else {}
            return {name: stored[name] for name in INTERVAL_COLUMNS if name in stored}
        signals = case.signals[self.label]
        columns = self.model.columns(signals)
        if holds.case_model_intervals:
            voxel_ml = case.mask.voxel_ml if case.mask else None
            columns |= holds.case_model_intervals.interval_columns(signals.size, voxel_ml or math.nan)
        return columns


def _in_order(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Sort by verdict, then flagged images first, then by rising confidence. Plain masks have only pairwise Dice."""
    table = pd.DataFrame(rows)
    unit = "ml" if "volume_ml" in table and table["volume_ml"].notna().any() else "voxels"
    columns = ["case", "label", "verdict", "reasons", "expected_dice", "dice_low", "shift_alarm", "confidence"]
    columns += ["pairwise_dice", "lowest_risk", f"volume_{unit}", f"volume_low_{unit}", f"volume_high_{unit}"]
    columns += ["lesions", "lesions_low", "lesions_high", "check"]
    table = table.reindex(columns=[*columns, "flagged"]).fillna({"shift_alarm": "", "check": ""})
    table["order"] = table["verdict"].map(VERDICTS.index)
    keys = {"order": True, "flagged": False, "confidence": True, "pairwise_dice": True, "case": True}
    return table.sort_values(list(keys), ascending=list(keys.values()), ignore_index=True)[columns]


def _notices(result: Result, cases: Mapping[str, CaseRecord], calibration: Calibration | None) -> list[str]:
    members = MemberCheck(result.run)
    members.add(cases.values())
    notices = members.sentences()
    if others := [label for label in result.dataset.labels.names if label not in result.labels]:
        notices.append(
            f"The result was made with --labels, so the masks of {', '.join(others)} were not judged and may be wrong "
            "in an accepted scan."
        )
    if unchecked := sum(case.scan is None for case in cases.values()):
        notices.append(
            f"The images of {unchecked} case(s) were not checked, so a wrong contrast or a half-covered scan would go "
            "unnoticed. Name their folder with --images."
        )
    if calibration and calibration.shift_alarm is None:
        notices.append(
            "The calibration has no shift alarm, so nothing says whether these images are like its own. An alarm needs "
            f"{MIN_PATIENTS_FOR_ALARM} patients and their images."
        )
    if Limitation.UNKNOWN_CHECKPOINTS in applicable(calibration, result, result.labels[0]).limitations:
        notices.append(
            "Stock folders do not record their checkpoints. The guarantee holds only if these are the ones that the "
            "calibration was fitted with."
        )
    seen = [name for name, record in cases.items() if record.provenance == Provenance.TRAINED_ON]
    if calibration:
        seen += [
            name
            for name, record in cases.items()
            if calibration.was_fitted_on(name, [record.inputs.files, record.images])
        ]
    if seen:
        notices.append(
            f"{len(set(seen))} case(s), such as {seen[0]}, have the name or the files of a case that the model was "
            "trained or calibrated on. The guarantee is for new patients."
        )
    return notices
