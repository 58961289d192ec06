"""Fit a recalibration, a threshold, a model of which lesions are real, and conformal bounds."""

import logging
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd

from nnunet_unc import __version__
from nnunet_unc.calibration import conformal, recalibration
from nnunet_unc.calibration.fitted import Calibration, LabelCalibration, Method, case_marks
from nnunet_unc.calibration.lesion_model import MIN_OF_EACH, fit_lesion_model
from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.calibration.scoring import ProbabilityScore
from nnunet_unc.calibration.threshold_search import Objective, choose_threshold, threshold_counts
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.files import StrPath, write_json
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import to_label_map
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.parallel import Progress, default_workers, no_progress, run_all
from nnunet_unc.results.maps import assess_label
from nnunet_unc.results.provenance import Provenance
from nnunet_unc.results.recalibrated import Recalibrated

logger = logging.getLogger(__name__)
MIN_PATIENTS = 3
DEFAULT_LEVEL = 0.9


@dataclass(frozen=True)
class _Summary:
    """One label of one case."""

    fine: Reliability
    thresholds: np.ndarray | None
    conformal: conformal.ConformalScore | None


def calibrate(
    result: StrPath,
    reference: StrPath,
    output: StrPath,
    *,
    cases: StrPath | None = None,
    method: Method | Literal["auto"] = "auto",
    objective: Objective = "dice",
    level: float | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> Calibration:
    """Fit on held-out or out-of-fold predictions, and write the JSON file that `predict` and `apply` take.

    Every case must be usable: leaving out those that fail would bias the fit.

    Args:
        cases: a table with the columns `case` and `patient`. Without it each case is a patient.
        method: the recalibration; "auto" chooses by cross-validation.
        objective: what the threshold is tuned for.
        level: of the conformal bounds. By default 0.9, and they are left out if these cases cannot support that.
    """
    if method not in ("auto", *get_args(Method)) or objective not in get_args(Objective):
        raise UserError(
            f"The method is auto or one of {get_args(Method)}, and the objective one of {get_args(Objective)}."
        )
    if level is not None and not 0.5 <= level < 1:
        raise UserError(f"The level must be from 0.5 to below 1, such as 0.9, not {level}.")
    output, study = Path(output), Study.open([result], Path(reference))
    folder, scheme = study.first, study.first.dataset.labels
    _check_usable(study, output, overwrite=overwrite)
    patient_of = Cohort.read(Path(cases) if cases else None, study.cases).patients
    patients = [patient_of[case] for case in study.cases]
    if len(set(patients)) < MIN_PATIENTS:
        raise UserError(f"Cross-validation needs at least {MIN_PATIENTS} patients; {result} has {len(set(patients))}.")
    out_of_fold = folder.run.settings.out_of_fold
    bounded = _can_bound(level, len(set(patients)), out_of_fold=out_of_fold)
    workers, steps = default_workers(workers), 2 * len(patients)
    summaries = run_all(
        partial(_summarise, study, objective), study.cases, workers, lambda done, _: progress(done, steps)
    )

    fits = {}
    for label in scheme.names:
        own = [summary[label] for summary in summaries]
        fit = _fit_label(own, patients, method, objective)
        scores = [summary.conformal for summary in own if summary.conformal]
        if bounded and len(scores) < len(own):
            _refuse_bounds(level, "some references have the ignore label, so their true volume is unknown")
        elif bounded:
            bounds = conformal.fit_bounds(scores, patients, level or DEFAULT_LEVEL, fit.threshold or 0.5)
            fit = fit.model_copy(update={"bounds": bounds})
            if bounds.generous_threshold is None:
                _refuse_bounds(level, f"too few patients have {label} for a generous mask")
        fits[label] = fit

    options = folder.thresholds.options
    records = {case: folder.record(case) for case in study.cases}
    calibration = Calibration(
        version=__version__,
        ensemble=folder.run.ensemble_id,
        members=min(len(record.inputs.members) for record in records.values()),
        out_of_fold=out_of_fold,
        patients=len(set(patients)),
        connectivity=options.connectivity,  # type: ignore[arg-type]
        min_lesion_voxels=options.min_lesion_voxels,
        label_values=dict(zip(scheme.names, scheme.values, strict=True)),
        labels=fits,
        fitted_on=tuple(
            sorted(mark for case, record in records.items() for mark in case_marks(case, record.inputs.files))
        ),
    )
    found = run_all(
        partial(_lesions, study, calibration), study.cases, workers, lambda done, _: progress(steps / 2 + done, steps)
    )
    for label, fit in fits.items():
        model, quality = fit_lesion_model(
            pd.concat([t[label].assign(patient=p) for t, p in zip(found, patients, strict=True)])
        )
        if model is None:
            logger.info(
                "%s gets no p_real: that needs %d true and %d false lesions, in several patients.",
                label,
                *[MIN_OF_EACH] * 2,
            )
        fits[label] = fit.model_copy(update={"lesion_model": model, "cross_validation": fit.cross_validation | quality})
    calibration = calibration.model_copy(update={"labels": fits})
    output.parent.mkdir(parents=True, exist_ok=True)
    write_json(output, calibration.model_dump(mode="json"))
    return calibration


def _check_usable(study: Study, output: Path, *, overwrite: bool) -> None:
    folder = study.first
    if output.exists():
        Calibration.read(output)  # nothing else is ever replaced
        if not overwrite:
            raise UserError(f"{output} exists. Choose another name, or pass --overwrite.")
    if folder.run.settings.calibration:
        raise UserError(f"{folder.folder} is calibrated already. Fit on the raw result that it came from.")
    if list(study.labels) != list(folder.dataset.labels.names):
        raise UserError(f"{folder.folder} lacks the probability of some labels. Predict again without --labels.")
    if seen := [case for case in study.cases if folder.record(case).provenance == Provenance.TRAINED_ON]:
        raise UserError(
            f"The members of {folder.folder} were trained on {', '.join(seen[:5])}, so they are too good on them. "
            "Predict with --out-of-fold, or use held-out cases under names of their own."
        )


def _refuse_bounds(level: float | None, reason: str) -> None:
    if level is not None:
        raise UserError(f"Conformal bounds at {level} cannot be given: {reason}. Lower --level, or leave it out.")
    logger.warning("Conformal bounds are left out: %s.", reason)


def _can_bound(level: float | None, patients: int, *, out_of_fold: bool) -> bool:
    needed = conformal.patients_needed(level or DEFAULT_LEVEL)
    if out_of_fold:
        _refuse_bounds(level, "out-of-fold members are not the ensemble that predicts new cases")
    elif patients < needed:
        _refuse_bounds(level, f"that level needs {needed} patients, and there are {patients}")
    return not out_of_fold and patients >= needed


def _summarise(study: Study, objective: Objective, name: str) -> dict[str, _Summary]:
    case = study.first.case(name)
    (reference, annotated), scheme = study.reference(name, case.grid), case.labels
    counted, summaries = slice(None) if annotated is None else annotated.ravel(), {}
    for label in scheme.names:
        probability, truth = case.map("probability", label), scheme.mask(reference, label)
        summaries[label] = _Summary(
            recalibration.fitting_region(
                ProbabilityScore.of(probability.ravel()[counted], truth.ravel()[counted], 1).fine
            ),
            None
            if scheme.several_classes
            else threshold_counts(probability, truth, annotated, case.thresholds.options, objective),
            conformal.ConformalScore.of(probability, truth) if annotated is None else None,
        )
    return summaries


def _fit_label(
    cases: list[_Summary], patients: list[str], method: Method | Literal["auto"], objective: str
) -> LabelCalibration:
    by_patient: dict[str, Reliability] = {}
    for patient, case in sorted(zip(patients, cases, strict=True), key=operator.itemgetter(0)):
        by_patient[patient] = by_patient[patient] + case.fine if patient in by_patient else case.fine
    threshold, argmax = None, cases[0].thresholds is None
    chosen, scores = recalibration.choose(list(by_patient.values()), pinned=argmax)
    if not argmax:
        threshold, gains = choose_threshold(np.array([case.thresholds for case in cases]), patients)
        scores |= {f"{objective}_{name}": value for name, value in gains.items()}
    fitted = recalibration.fit(
        chosen if method == "auto" else method, reduce(operator.add, by_patient.values()), pinned=argmax
    )
    if method not in ("auto", fitted.method):
        raise UserError(f"These cases give no increasing {method} recalibration. Check the references, or use auto.")
    return LabelCalibration(recalibration=fitted, threshold=threshold, cross_validation=scores)


def _lesions(study: Study, calibration: Calibration, name: str) -> Mapping[str, pd.DataFrame]:
    """Each label's lesions as `apply` would give them, with their outcome."""
    case = study.first.case(name)
    (reference, annotated), scheme = study.reference(name, case.grid), case.labels
    maps, cut = (
        Recalibrated(case, calibration, case.grid, bounded=False),
        Thresholds.of(calibration.lesion_options, scheme, calibration),
    )
    mask, tables = to_label_map(maps.binarize(cut.mask), case.grid.shape, scheme, cut.options), {}
    for label in scheme.names:
        found = assess_label(maps, mask, label, case.grid, cut)
        if maps.has("entropy", label):
            found.measure("entropy", case.map("entropy", label))
        actual = Components.of_mask(scheme.mask(reference, label), cut.options.connectivity)
        tables[label] = found.lesions.table.join(match_lesions(found.lesions.components, actual, annotated).predicted)
    return tables
