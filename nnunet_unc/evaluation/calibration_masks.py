"""`calibrate`'s second step: which cases fit the error model, and which set its limits and the conformal bounds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from nnunet_unc.calibration.case_model import (
    CaseModel,
    ScoredCase,
    fit_case_model,
    fit_cross_validated_model,
    number_scans,
)
from nnunet_unc.calibration.file import LabelCalibration
from nnunet_unc.calibration.fitting import FitOptions, LabelFit
from nnunet_unc.calibration.mask_fitting import MaskSummary, fit_bounds, with_lesion_model
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.evaluation.calibration_sets import CalibrationSet
from nnunet_unc.runtime.parallel import Progress, no_progress
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
Summaries = Sequence[Mapping[str, MaskSummary]]
"""For each case, the summary of each label's mask."""
IGNORE_LABEL = "some references have the ignore label, so their true volume is unknown"
UNKNOWN_PROVENANCE = "these may be training cases or out-of-fold predictions; pass --held-out if they are not"


@dataclass(frozen=True)
class _Masks:
    """The masks that one set of thresholds makes of the out-of-fold cases and of the others. Either may be none."""

    training: Summaries
    held_out: Summaries


def fit_masks(
    fits: Mapping[str, LabelFit],
    thresholds: Thresholds,
    main: CalibrationSet,
    training: CalibrationSet | None,
    options: FitOptions,
    runner: CaseRunner,
) -> dict[str, LabelCalibration]:
    """Add the error model and the bounds to each label's fit. What the cases do not support is left out with a message.

    Args:
        thresholds: those that `fits` have chosen.
        main, training: as `open_sets` returns them.
    """
    training_cases = list(training.of_unseen_patients) if training else []

    def read(thresholds: Thresholds, progress: Progress = no_progress) -> _Masks:
        of_training: Summaries = []
        if training:
            job = partial(training.reader.summarise_masks, thresholds=thresholds)
            of_training = runner.run_all(job, training_cases, progress if main is training else no_progress)
        job = partial(main.reader.summarise_masks, thresholds=thresholds)
        return _Masks(of_training, [] if main is training else runner.run_all(job, main.records, progress))

    masks = read(thresholds, runner.half(1))
    is_unknown = main.rests_on == "unknown"
    complete = {}
    for label, fit in fits.items():
        held_out = [case[label] for case in masks.held_out]
        complete[label] = with_lesion_model(
            fit, [case[label] for case in masks.training], held_out, is_held_out=not is_unknown
        )
        if options.with_bounds:
            bounds = fit_bounds(fit, held_out, options.level_or_default)
            complete[label] = complete[label].model_copy(update={"bounds": bounds})

    if reason := UNKNOWN_PROVENANCE if is_unknown else _why_no_dice(masks.held_out or masks.training):
        logger.info("The estimate of Dice, which `triage` needs, is left out: %s.", reason)
        return complete
    raw = main.result.thresholds
    raw_thresholds = {label: raw.raw(label, main.result.dataset.labels) for label in fits}
    moved = [label for label, fit in fits.items() if fit.calibration.threshold != raw_thresholds[label]]
    raw_masks = read(raw) if moved else masks
    numbers = number_scans([[each.scored for each in case.values()] for case in masks.held_out or masks.training])
    fit_model = partial(_fit_case_model, numbers=numbers, level=options.level_or_default)
    for label, fit in fits.items():
        models = [fit_model(masks, label, fit.calibration.threshold, fit.tuning_patients)]
        if label in moved:
            models.append(fit_model(raw_masks, label, raw_thresholds[label], frozenset()))
        complete[label] = complete[label].model_copy(update={"case_models": tuple(filter(None, models))})
    return complete


def _why_no_dice(cases: Summaries) -> str | None:
    if not cases:
        return "no training patient was unseen by a fold"
    return None if all(each.is_fully_annotated for case in cases for each in case.values()) else IGNORE_LABEL


def _fit_case_model(
    masks: _Masks,
    label: str,
    threshold: float | None,
    tuning_patients: frozenset[str],
    *,
    numbers: Sequence[tuple[int, int]],
    level: float,
) -> CaseModel | None:
    """Fit the model of one label's masks. The patients who chose `threshold` give no score, so there may be none."""
    training: list[ScoredCase] = [] if _why_no_dice(masks.training) else [case[label].scored for case in masks.training]
    if not masks.held_out:
        return fit_cross_validated_model(dict(zip(numbers, training, strict=True)), threshold, level)
    held_out = {number: case[label].scored for number, case in zip(numbers, masks.held_out, strict=True)}
    held_out = {number: case for number, case in held_out.items() if case.patient not in tuning_patients}
    return fit_case_model(held_out, threshold, level, training) if held_out else None
