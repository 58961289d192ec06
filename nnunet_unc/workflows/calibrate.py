"""Fit a recalibration, a threshold, the error model, conformal bounds, and what `triage` needs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from nnunet_unc import __version__
from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.file import Calibration, LabelCalibration, RestsOn, case_marks
from nnunet_unc.calibration.fitting import FitOptions, fit_probabilities
from nnunet_unc.calibration.recalibration import Method
from nnunet_unc.calibration.threshold_search import Objective
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.calibration.training_model import TrainingModel
from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.calibration_images import find_images, fit_alarm
from nnunet_unc.evaluation.calibration_masks import IGNORE_LABEL, UNKNOWN_PROVENANCE, fit_masks
from nnunet_unc.evaluation.calibration_sets import CalibrationSet, open_sets
from nnunet_unc.io.files import StrPath, as_list, write_json
from nnunet_unc.runtime.parallel import Progress, no_progress
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
_UNLIKE_NEW_CASES: dict[RestsOn, str] = {
    "out_of_fold": "out-of-fold members are not the ensemble that predicts new cases",
    "unknown": UNKNOWN_PROVENANCE,
}
"""Why such predictions give no conformal bounds."""


def calibrate(
    result: StrPath | Sequence[StrPath],
    reference: StrPath | Sequence[StrPath],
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
    """Fit on out-of-fold or held-out predictions, and write the JSON file that `predict`, `apply` and `triage` take.

    By default the probability and the threshold change only where cross-validation over patients shows a gain. Cases
    without a reference are left out and named. Every other case must be usable, or the fit would be biased.

    Args:
        result: a result folder, or a stock folder with probabilities. A model's folder, or its fold_N/validation
            folders together, are one out-of-fold run. Given such a run and one of held-out cases, the first fits the
            error model, and the second everything else.
        reference: the folder of the reference masks, or one for each run.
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
    references = [Path(folder) for folder in as_list(reference)]
    main, training = open_sets(as_list(result), references, Path(cases) if cases else None, held_out=held_out)
    level = options.level_or_default
    patient_count = len(main.patients)
    if patient_count < (needed := patients_needed(level)) and main is not training:
        options = _without_bounds(options, f"a level of {level} needs {needed} patients, and there are {patient_count}")
    elif main.rests_on in _UNLIKE_NEW_CASES:
        options = _without_bounds(options, _UNLIKE_NEW_CASES[main.rests_on])
    with CaseRunner(workers, progress=progress) as runner:
        training_folder = Path(training_images) if training_images else None
        scans = find_images(main.result, images, training_folder)
        alarm = fit_alarm(scans, main.records, main.reader.patients, training_folder, runner)
        labels = _fit_labels(main, training, replace(options, out_of_fold=main is training), runner)
    calibration = _describe(main, labels).model_copy(update={"shift_alarm": alarm} | _describe_cases(main, training))

    _check_output(output, overwrite=overwrite)  # again, since fitting takes a while
    output.parent.mkdir(parents=True, exist_ok=True)
    write_json(output, calibration.model_dump(mode="json"))
    return calibration


def _fit_labels(
    main: CalibrationSet, training: CalibrationSet | None, options: FitOptions, runner: CaseRunner
) -> dict[str, LabelCalibration]:
    """Fit each label's probability and then its masks, in one pass over the cases for each."""
    labels = main.result.dataset.labels
    read = partial(main.reader.summarise_probabilities, objective=options.objective)
    probabilities = runner.run_all(read, main.records, runner.half(0))
    if options.with_bounds and not all(case[labels.names[0]].is_fully_annotated for case in probabilities):
        options = _without_bounds(options, IGNORE_LABEL)
    fits = {label: fit_probabilities(label, [case[label] for case in probabilities], options) for label in labels.names}
    so_far = _describe(main, {label: fit.calibration for label, fit in fits.items()})
    return fit_masks(fits, Thresholds.of(so_far.lesion_options, labels, so_far), main, training, options, runner)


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


def _without_bounds(options: FitOptions, reason: str) -> FitOptions:
    """Go on without conformal bounds, unless the user asked for them."""
    if options.level is not None:
        raise UserError(f"Conformal bounds cannot be given: {reason}. To fit the rest without them, leave --level out.")
    logger.warning("Conformal bounds are left out: %s.", reason)
    return replace(options, with_bounds=False)


def _describe(main: CalibrationSet, labels: dict[str, LabelCalibration]) -> Calibration:
    """Put the labels' fits together with the ensemble and the options that they belong to."""
    run = main.result.run
    scheme = main.result.dataset.labels
    lesion_options = main.result.thresholds.options
    count = min(run.count_members(record.inputs.members) for record in main.records.values())
    return Calibration(
        version=__version__,
        ensemble=run.ensemble_id,
        members=count.members,
        checkpoints=count.checkpoints,
        out_of_fold=main.reader.out_of_fold,
        rests_on=main.rests_on,
        patients=len(main.patients),
        masked=run.settings.masked,
        connectivity=lesion_options.connectivity,  # type: ignore[arg-type]
        min_lesion_voxels=lesion_options.min_lesion_voxels,
        label_values=dict(zip(scheme.names, scheme.values, strict=True)),
        labels=labels,
        fitted_on=(),
    )


def _describe_cases(main: CalibrationSet, training: CalibrationSet | None) -> dict[str, object]:
    """Return the fields of `Calibration` by which its cases, and the model of its training cases, are known again."""
    marks = case_marks(main.checksums())
    if training is None:
        return {"fitted_on": tuple(sorted(marks))}
    if training is not main:
        marks |= case_marks(training.checksums())
    result = training.result
    return {
        "fitted_on": tuple(sorted(marks)),
        "training_patients": len(set(training.of_unseen_patients.values())),
        "training_model": TrainingModel.of(result.checkpoints(), result.dataset, dict(result.run.settings)),
    }
