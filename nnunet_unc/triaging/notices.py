"""What a reader of the verdicts should know about the folder as a whole. None of it changes a verdict."""

from collections.abc import Mapping

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.image_checks.shift_alarm import MIN_PATIENTS as MIN_PATIENTS_FOR_ALARM
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.results.applicability import Limitation, applicable
from nnunet_unc.results.failed_members import MemberCheck
from nnunet_unc.results.records import CaseRecord, Provenance
from nnunet_unc.results.result import Result


def notices(
    result: Result, cases: Mapping[str, CaseRecord], cohort: Cohort, calibration: Calibration | None
) -> list[str]:
    """Return the sentences, for the cases of `result` that could be read."""
    members = MemberCheck(result.run)
    members.add(cases.values())
    sentences = [*_cohort_shift(cases, cohort, calibration), *members.sentences()]
    sentences += _spent_patients(result, calibration)
    if others := [label for label in result.dataset.labels.names if label not in result.labels]:
        sentences.append(
            f"The result was made with --labels, so the masks of {', '.join(others)} were not judged and may be wrong "
            "in an accepted scan."
        )
    if unchecked := sum(case.scan is None for case in cases.values()):
        sentences.append(
            f"The images of {unchecked} case(s) were not checked, so a wrong contrast or a half-covered scan would go "
            "unnoticed. Name their folder with --images."
        )
    if calibration and calibration.shift_alarm is None:
        sentences.append(
            "The calibration has no shift alarm, so nothing says whether these images are like its own. An alarm needs "
            f"{MIN_PATIENTS_FOR_ALARM} patients and their images, or the training images."
        )
    if calibration and calibration.rests_on is None and calibration.level:
        sentences.append(
            "The calibration is of an earlier release, which did not record whether its cases were held out. The "
            "guarantee holds only if the model was not trained on them. A new fit on the same cases may accept more."
        )
    if Limitation.UNKNOWN_CHECKPOINTS in applicable(calibration, result, result.labels[0]).limitations:
        sentences.append(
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
        sentences.append(
            f"{len(set(seen))} case(s), such as {seen[0]}, have the name or the files of a case that the model was "
            "trained or calibrated on. The guarantee is for new patients."
        )
    return sentences


def _spent_patients(result: Result, calibration: Calibration | None) -> list[str]:
    """Say so if the masks are at a moved threshold, which the patients who chose it cannot judge."""
    for label, fit in calibration.labels.items() if calibration else ():
        is_at_fitted_threshold = result.thresholds.raw(label, result.dataset.labels) == fit.threshold
        if label in result.labels and fit.case_models and fit.moves_threshold and is_at_fitted_threshold:
            return [
                f"The calibration moved the threshold of {label}, and the patients who chose it cannot judge these "
                "masks. That is about half of them, also of any that you add, and all of them if they are few. Every "
                "patient counts for the raw result: triage that one, with --calibration."
            ]
    return []


def _cohort_shift(cases: Mapping[str, CaseRecord], cohort: Cohort, calibration: Calibration | None) -> list[str]:
    """Test the usable scans together for distribution shift, and describe it if it is significant."""
    if calibration is None or calibration.shift_alarm is None:
        return []
    features = {name: case.scan.features for name, case in cases.items() if case.scan and not case.scan.is_unusable}
    shift = calibration.shift_alarm.judge_cohort(list(features.values()), [cohort.patients[name] for name in features])
    if shift is None or not shift.alarm:
        return []
    by_chance = f"Up to {shift.false_alarm_rate:.0%} of ordinary cohorts get this notice"
    if not cohort.named:
        by_chance += ", and more if patients have several scans that no --cases table names"
    aspects = ", and in their ".join(shift.aspects)
    return [
        f"These scans as a whole differ from those of the calibration in their {aspects}. "
        f"If they are from another source, the risk need not hold: calibrate on patients from there. {by_chance}."
    ]
