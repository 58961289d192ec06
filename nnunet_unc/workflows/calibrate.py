"""Fit a recalibration, a threshold, a model of which lesions are real, conformal bounds, and what `triage` needs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from nnunet_unc import __version__
from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.file import Calibration, LabelCalibration, RestsOn, case_marks
from nnunet_unc.calibration.fitting import FitOptions, fit_probabilities
from nnunet_unc.calibration.mask_fitting import fit_masks
from nnunet_unc.calibration.paired_test import MIN_PATIENTS
from nnunet_unc.calibration.recalibration import Method
from nnunet_unc.calibration.threshold_search import Objective
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError, name_some
from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.calibration_images import fit_alarm
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.files import StrPath, as_list, write_json
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.records import CaseRecord, Provenance
from nnunet_unc.results.result import Result
from nnunet_unc.runtime.parallel import Progress, no_progress
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
_UNLIKE_NEW_CASES: dict[RestsOn, str] = {
    "out_of_fold": "out-of-fold members are not the ensemble that predicts new cases",
    "unknown": "these may be training cases or out-of-fold predictions; pass --held-out if they are not",
}
"""Why such predictions may not stand for those of new cases."""


def calibrate(
    result: StrPath | Sequence[StrPath],
    reference: StrPath,
    output: StrPath,
    *,
    cases: StrPath | None = None,
    images: StrPath | None = None,
    training_images: StrPath | None = None,
    method: Method | Literal["auto"] = "auto",
    objective: Objective = "dice",
    level: float | None = None,
    held_out: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> Calibration:
    """Fit on held-out or out-of-fold predictions, and write the JSON file that `predict`, `combine` and `apply` take.

    By default the probability and the threshold change only where cross-validation over patients shows a gain. Cases
    without a reference are left out and named. Every other case must be usable, or the fit would be biased.

    Args:
        result: a result folder, or a stock folder with probabilities. A model's folder, or its fold_N/validation
            folders together, are one out-of-fold run.
        reference: the folder of the reference masks.
        output: the calibration file.
        cases: a table with the columns `case` and `patient`. Without it each case is a patient.
        images: the folder of the images, for the shift alarm. Results of `predict` hold what it needs of them.
        training_images: the model's imagesTr, from which the alarm learns too if the patients are fewer than 100. By
            default it is looked for in nnUNet_raw.
        method: the recalibration; "auto" is the spline if it lowers the cross-validated log loss.
        objective: what the threshold is tuned for.
        level: of the conformal bounds. By default 0.9, and they are left out if these cases cannot support that.
        held_out: states that no member was trained on these cases, where that cannot be checked. Without it, such
            cases give no conformal bounds and no triage.
        overwrite: replace an earlier calibration file. No other file is ever replaced.
        workers: the number of cases that are read at once; by default one for each core, up to 8.
        progress: is called with the number of steps that are done, and the total.

    Returns:
        The content of the file.
    """
    options = FitOptions(method, objective, level)
    output = Path(output)
    _check_output(output, overwrite=overwrite)
    study = Study.open(as_list(result), Path(reference))
    predictions = _only_raw_run(study)
    records = {case: predictions.record(case) for case in study.cases}
    rests_on = _check_provenance(predictions, records, held_out=held_out)
    patients = Cohort.read(Path(cases) if cases else None, study.cases).patients
    patient_count = len(set(patients.values()))
    if patient_count < MIN_PATIENTS:
        raise UserError(
            f"Cross-validation needs at least {MIN_PATIENTS} patients with a reference; {predictions.folder} has "
            f"{patient_count}. Add more."
        )
    level = options.level_or_default
    unlike_new_cases = _UNLIKE_NEW_CASES.get(rests_on)
    if patient_count < (needed := patients_needed(level)) and rests_on != "out_of_fold":
        options = _without_bounds(options, f"a level of {level} needs {needed} patients, and there are {patient_count}")
    elif unlike_new_cases:
        options = _without_bounds(options, unlike_new_cases)
    reader = CalibrationCases(study, patients, out_of_fold=rests_on == "out_of_fold")
    with CaseRunner(workers, progress=progress) as runner:
        training_folder = Path(training_images) if training_images else None
        alarm = fit_alarm(ResultImages.find(predictions, images), records, patients, training_folder, runner)
        options = replace(options, out_of_fold=reader.out_of_fold)
        labels = _fit_labels(reader, records, options, unlike_new_cases, runner)
    calibration = _describe(reader, records, labels).model_copy(update={"shift_alarm": alarm, "rests_on": rests_on})

    _check_output(output, overwrite=overwrite)  # again, since fitting takes a while
    output.parent.mkdir(parents=True, exist_ok=True)
    write_json(output, calibration.model_dump(mode="json"))
    return calibration


def _fit_labels(
    reader: CalibrationCases,
    records: Mapping[str, CaseRecord],
    options: FitOptions,
    unlike_new_cases: str | None,
    runner: CaseRunner,
) -> dict[str, LabelCalibration]:
    """Fit each label's probability and then its masks, in one pass over the cases for each.

    `unlike_new_cases` is the reason, if there is one, why these cases give no estimate of Dice.
    """
    study = reader.study
    labels = reader.study.first.dataset.labels
    read = partial(reader.summarise_probabilities, objective=options.objective)
    probabilities = runner.run_all(read, study.cases, runner.progress if reader.out_of_fold else runner.half(0))
    if not all(case[labels.names[0]].is_fully_annotated for case in probabilities):
        unlike_new_cases = "some references have the ignore label, so their true volume is unknown"
        options = _without_bounds(options, unlike_new_cases) if options.with_bounds else options
    fits = {label: fit_probabilities(label, [case[label] for case in probabilities], options) for label in labels.names}
    complete = {label: fit.calibration for label, fit in fits.items()}

    if reader.out_of_fold:
        logger.info("p_real is left out: the uncertainty within one fold is on another scale than an ensemble's.")
    else:
        so_far = _describe(reader, records, complete)
        thresholds = Thresholds.of(so_far.lesion_options, labels, so_far)
        read_masks = partial(reader.summarise_masks, thresholds=thresholds)
        masks = runner.run_all(read_masks, study.cases, runner.half(1))
        complete = {label: fit_masks(fit, [case[label] for case in masks], options) for label, fit in fits.items()}
        if not unlike_new_cases:
            for label, models in reader.fit_case_models(fits, masks, options.level_or_default, runner).items():
                complete[label] = complete[label].model_copy(update={"case_models": models})
    if unlike_new_cases:
        logger.info("The estimate of Dice, which `triage` needs, is left out: %s.", unlike_new_cases)
    return complete


def _check_output(output: Path, *, overwrite: bool) -> None:
    """Only a calibration file is ever replaced, and no input of this command is one."""
    if not output.exists():
        return
    try:
        Calibration.read(output)
    except UserError:
        raise UserError(
            f"{output} exists and is no calibration file that this release reads, so it is not replaced. Choose "
            "another name."
        ) from None
    if not overwrite:
        raise UserError(f"{output} exists. Choose another name, or pass --overwrite.")


def _only_raw_run(study: Study) -> Result:
    if len(study.runs) > 1:
        raise UserError(
            f"{' and '.join(study.runs)} are different runs, and a calibration is fitted on one. Give one folder, or "
            "the validation folders of one model. `nnunet-unc combine` makes one run of an ensemble's members."
        )
    predictions = study.first
    predictions.require_probabilities()
    if predictions.run.settings.calibration:
        raise UserError(f"{predictions.folder} is calibrated already. Fit on the raw result that it came from.")
    return predictions


def _check_provenance(predictions: Result, records: Mapping[str, CaseRecord], *, held_out: bool) -> RestsOn:
    """Refuse training cases, and say what is known of all cases together."""
    if seen := [case for case, record in records.items() if record.provenance == Provenance.TRAINED_ON]:
        raise UserError(
            f"The members of {predictions.folder} were trained on {name_some(seen)}, so they are too good on them. "
            "Predict with --out-of-fold, or use held-out cases under names of their own."
        )
    provenance = Provenance.merge(record.provenance for record in records.values())
    if provenance == Provenance.OUT_OF_FOLD:
        return "out_of_fold"
    if provenance == Provenance.HELD_OUT:
        return "held_out"
    if held_out:
        return "declared_held_out"
    how = (
        "predict them with --splits FILE" if predictions.run.knows_checkpoints else "start again from the stock folders"
    )
    logger.warning(
        "Whether the members of %s were trained on these cases could not be checked, and a fit on training cases is "
        "wrong. To have it checked, set nnUNet_preprocessed to where the dataset's splits_final.json is and %s. If you "
        "know that they were not, pass --held-out.",
        predictions.folder,
        how,
    )
    return "unknown"


def _without_bounds(options: FitOptions, reason: str) -> FitOptions:
    """Go on without conformal bounds, unless the user asked for them."""
    if options.level is not None:
        raise UserError(f"Conformal bounds cannot be given: {reason}. To fit the rest without them, leave --level out.")
    logger.warning("Conformal bounds are left out: %s.", reason)
    return replace(options, with_bounds=False)


def _describe(
    reader: CalibrationCases, records: Mapping[str, CaseRecord], labels: dict[str, LabelCalibration]
) -> Calibration:
    """Put the labels' fits together with what they were fitted on."""
    predictions = reader.study.first
    scheme = predictions.dataset.labels
    lesion_options = predictions.thresholds.options
    marks = case_marks(
        checksums
        for case, record in records.items()
        for checksums in (record.inputs.files, record.images, reader.study.reference_checksums(case))
    )
    count = min(predictions.run.count_members(record.inputs.members) for record in records.values())
    return Calibration(
        version=__version__,
        ensemble=predictions.run.ensemble_id,
        members=count.members,
        checkpoints=count.checkpoints,
        out_of_fold=reader.out_of_fold,
        patients=len(set(reader.patients.values())),
        connectivity=lesion_options.connectivity,  # type: ignore[arg-type]
        min_lesion_voxels=lesion_options.min_lesion_voxels,
        label_values=dict(zip(scheme.names, scheme.values, strict=True)),
        labels=labels,
        fitted_on=tuple(sorted(marks)),
    )
