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
from nnunet_unc.results.failed_members import MemberCheck
from nnunet_unc.results.maps import INTERVAL_COLUMNS
from nnunet_unc.results.records import Provenance
from nnunet_unc.results.result import Result
from nnunet_unc.triaging.cases import TriageCase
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
    cases: Mapping[str, TriageCase],
    failures: Mapping[str, str],
    patients: Mapping[str, str],
    calibration: Calibration | None,
    limit: Limit,
) -> Triage:
    """Give each case and label a verdict.

    Args:
        cases: the cases of `result` that could be read.
        failures: the cause for each of the others, which are unusable.
        patients: each case's patient.
    """
    usable = {name: case for name, case in cases.items() if not (case.scan and case.scan.is_unusable)}
    cohort_shift = _cohort_shift(usable, patients, calibration)
    rows = []
    obstacles = {}
    for label in result.labels:
        model = _choose_model(result, label, calibration, cohort_shift)
        if isinstance(model, Obstacle):
            obstacles[label] = model
        elif needed := patients_needed_to_accept(model, limit.risk):
            obstacles[label] = Obstacle(
                f"A risk of {limit.risk:g} needs {needed} patients in the calibration, which has {model.patients}.",
                "Calibrate on more patients, or allow a higher risk with --risk.",
            )
        judge = _LabelJudge(result, label, calibration, None if isinstance(model, Obstacle) else model, limit)
        rows += judge.rows(cases, list(usable), obstacles.get(label))
        rows += [
            {"case": name, "label": label, "verdict": UNUSABLE, "reasons": cause} for name, cause in failures.items()
        ]
    return Triage(limit, calibration, _in_order(rows), obstacles, cohort_shift, _notices(result, cases, calibration))


def _cohort_shift(
    cases: Mapping[str, TriageCase], patients: Mapping[str, str], calibration: Calibration | None
) -> ShiftResult | None:
    """A cohort does not differ as a whole if only a minority does, whose cases each raise the alarm."""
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


def _choose_model(
    result: Result, label: str, calibration: Calibration | None, cohort_shift: ShiftResult | None
) -> CaseModel | Obstacle:
    """Return the calibration's model of the masks that this result has, or say why it has none."""
    settings = result.run.settings
    again = "Run nnunet-unc calibrate on held-out patients with reference masks"
    if calibration is None:
        return Obstacle(
            "There is no calibration, so no risk can be stated.", f"{again}, and pass it with --calibration."
        )
    if cohort_shift:
        return Obstacle(
            "These scans as a whole differ from those of the calibration, so its guarantee does not apply.",
            f"Check how they were acquired and converted. If they are right, {again[0].lower()}{again[1:]} from the "
            f"new source, at least {MIN_PATIENTS_FOR_ALARM} of them.",
        )
    if calibration.out_of_fold:
        return Obstacle(
            "The calibration was fitted out of fold, on single folds and not on their ensemble.", f"{again}."
        )
    if not result.run.is_ensemble_of(calibration):
        return Obstacle(
            "The calibration was fitted on another ensemble, or with other settings.",
            "Predict both with the same members and flags.",
        )
    if not calibration.labels[label].case_models:
        return Obstacle(
            "The calibration holds no estimate of Dice.", f"{again}; if it leaves the estimate out, it says why."
        )
    if label not in result.probability_labels:
        return Obstacle("The result has no probability map.", "Predict again without --maps.")
    model = calibration.case_model(
        label, result.thresholds.options, result.thresholds.raw(label, result.dataset.labels)
    )
    if model is None or settings.reviewed:
        return Obstacle(
            "These masks were not made as those of the calibration were.",
            "Use a result without decisions, made with --calibration and no lesion option.",
        )
    return model


@dataclass(frozen=True)
class _LabelJudge:
    """Makes the rows of one label. `model` is None if the calibration says nothing about these masks."""

    result: Result
    label: str
    calibration: Calibration | None
    model: CaseModel | None
    limit: Limit

    def rows(
        self, cases: Mapping[str, TriageCase], usable: list[str], obstacle: Obstacle | None
    ) -> list[dict[str, Any]]:
        """Judge all cases. The `usable` ones are the cohort that the risk is stated for."""
        objections = {name: self._objections(case) for name, case in cases.items()}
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
            shift = case.scan.shift(self.calibration) if case.scan else None
            row = {
                "case": name,
                "label": self.label,
                "verdict": verdict,
                "reasons": " ".join(reasons),
                "shift_alarm": str(shift.alarm).lower() if shift else "",
                "lowest_risk": risks[name] if risks[name] < 1 else math.nan,
                "flagged": bool(objections[name]),
            }
            rows.append(row | self._measures(case) | ({} if objections[name] else self._bounds(case)))
        return rows

    def _objections(self, case: TriageCase) -> list[str]:
        sentences = case.scan.objections(self.calibration) if case.scan else []
        if case.edited:
            sentences.append("The mask was edited by hand, so the model's doubt says nothing about it.")
        return sentences

    def _too_unsure(self) -> str:
        return f"The model is not sure enough that the Dice is at least {self.limit.min_dice:g}."

    def _measures(self, case: TriageCase) -> dict[str, float]:
        """Return the columns that need no calibration."""
        row = case.rows[self.label]
        signals = case.signals.get(self.label)
        columns = {name: row[name] for name in ("pairwise_dice", "volume_ml", "volume_voxels", "lesions")}
        return columns | {"confidence": signals.confidence if signals else math.nan}

    def _bounds(self, case: TriageCase) -> dict[str, float]:
        """Return the columns that hold only for an ordinary image, and a mask like those of the calibration."""
        if self.model is None or self.calibration is None:
            stored = case.rows[self.label]
            is_own = self.calibration == self.result.run.settings.calibration
            # A calibration of format 1 has no case model, but gave its results intervals.
            has_only_intervals = is_own and self.calibration and not self.calibration.labels[self.label].case_models
            return {name: stored[name] for name in INTERVAL_COLUMNS if name in stored and has_only_intervals}
        signals = case.signals[self.label]
        fit = self.calibration.labels[self.label]
        columns = self.model.columns(signals)
        if fit.bounds and self.model.threshold == fit.threshold:
            columns |= fit.bounds.interval_columns(signals.size, case.voxel_ml)
        return columns


def _in_order(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Sort by verdict, then flagged images first, then by rising confidence. Plain masks have only pairwise Dice."""
    table = pd.DataFrame(rows)
    unit = "ml" if "volume_ml" in table and table["volume_ml"].notna().any() else "voxels"
    columns = ["case", "label", "verdict", "reasons", "expected_dice", "dice_low", "shift_alarm", "confidence"]
    columns += ["pairwise_dice", "lowest_risk", f"volume_{unit}", f"volume_low_{unit}", f"volume_high_{unit}"]
    columns += ["lesions", "lesions_low", "lesions_high"]
    table = table.reindex(columns=[*columns, "flagged"]).fillna({"shift_alarm": ""})
    table["order"] = table["verdict"].map(VERDICTS.index)
    keys = {"order": True, "flagged": False, "confidence": True, "pairwise_dice": True, "case": True}
    return table.sort_values(list(keys), ascending=list(keys.values()), ignore_index=True)[columns]


def _notices(result: Result, cases: Mapping[str, TriageCase], calibration: Calibration | None) -> list[str]:
    members = MemberCheck(result.run)
    members.add(case.record for case in cases.values())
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
    if calibration and result.run.is_ensemble_of(calibration) and not result.run.knows_checkpoints:
        notices.append(
            "Stock folders do not record their checkpoints. The guarantee holds only if these are the ones that the "
            "calibration was fitted with."
        )
    records = {name: case.record for name, case in cases.items()}
    seen = [name for name, record in records.items() if record.provenance == Provenance.TRAINED_ON]
    if calibration:
        seen += [name for name, record in records.items() if calibration.was_fitted_on(name, record.inputs.files)]
    if seen:
        notices.append(
            f"{len(set(seen))} case(s), such as {seen[0]}, have the name or the files of a case that the model was "
            "trained or calibrated on. The guarantee is for new patients."
        )
    return notices
