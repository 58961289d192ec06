"""`calibrate`'s two passes over a case, from its files to the summaries that `calibration.fitting` takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnunet_unc.calibration.bounds.generous import RiskCurve
from nnunet_unc.calibration.bounds.intervals import SizeError
from nnunet_unc.calibration.case_model import CaseModel, CaseSignals, ScoredCase, fit_case_model, number_scans
from nnunet_unc.calibration.fitting import LabelFit, ProbabilitySummary
from nnunet_unc.calibration.mask_fitting import MaskSummary
from nnunet_unc.calibration.recalibration import Histograms
from nnunet_unc.calibration.threshold_search import Objective, threshold_counts
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.evaluation.study import Reference, Study, select
from nnunet_unc.io.images.grid import enclosing_box
from nnunet_unc.metrics.agreement import dice
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.results.maps import mean_logit_probabilities
from nnunet_unc.results.masks import assess_labels, make_mask
from nnunet_unc.runtime.runner import CaseRunner
from nnunet_unc.uncertainty.accessors import MEAN_LOGIT


@dataclass(frozen=True)
class CalibrationCases:
    """The cases of one run that have a reference. Each method reads one case, and returns a summary for each label.

    Attributes:
        study: the run and its references.
        patients: each case's patient.
        out_of_fold: whether each case was predicted only by the folds that did not see it.
    """

    study: Study
    patients: Mapping[str, str]
    out_of_fold: bool

    def summarise_probabilities(self, name: str, objective: Objective) -> dict[str, ProbabilitySummary]:
        """Compare a case's probabilities with its reference."""
        case = self.study.first.case(name)
        reference = Reference.read(self.study.references[name], self.study.first.dataset, case.grid)
        summaries = {}
        from_mean_logits = mean_logit_probabilities(case.maps)
        for label in case.labels.names:
            maps = {"raw": case.boxed_map("probability", label)}
            if self.out_of_fold and case.has(MEAN_LOGIT, label):
                maps["source"] = from_mean_logits(label)
            box = enclosing_box([reference.label_map.box(label), *(boxed.box for boxed in maps.values())])
            values = {key: boxed.within(box) for key, boxed in maps.items()}
            truth = reference.label_map.mask(label, box)
            annotated = reference.annotated.within(box)
            counts = None
            if not case.labels.several_classes:
                counts = threshold_counts(values["raw"], truth, annotated, case.thresholds.options, objective)
            counted = {key: select(voxels, annotated) for key, voxels in values.items()}
            omitted = reference.annotated.size - len(counted["raw"])
            summaries[label] = ProbabilitySummary(
                patient=self.patients[name],
                histograms=Histograms.of(counted["raw"], counted.get("source"), select(truth, annotated), omitted),
                threshold_counts=counts,
                is_fully_annotated=annotated is None,
            )
        return summaries

    def summarise_masks(self, name: str, thresholds: Thresholds) -> dict[str, MaskSummary]:
        """Compare the masks that a case gets at these thresholds with its reference."""
        case = self.study.first.case(name)
        patient = self.patients[name]
        reference = Reference.read(self.study.references[name], self.study.first.dataset, case.grid)
        mask = make_mask(case.maps, thresholds)
        summaries = {}
        for label, assessment in assess_labels(case.maps, mask, case.labels.names, thresholds).items():
            probability = case.boxed_map("probability", label)
            if case.has("entropy", label):
                assessment.measure("entropy", case.boxed_map("entropy", label))
            true_lesions = reference.label_map.components(label, thresholds.options.connectivity)
            matches = match_lesions(assessment.lesions.components, true_lesions, reference.annotated.mask)
            signals = CaseSignals.of(probability, assessment)
            true_voxels = int(true_lesions.sizes.sum())
            box = enclosing_box([reference.label_map.box(label), probability.box])
            truth = reference.label_map.mask(label, box)
            overlap = dice(signals.voxels, true_voxels, int(np.count_nonzero(truth & mask.mask(label, box))))
            summaries[label] = MaskSummary(
                patient=patient,
                lesions=assessment.lesions.table.assign(outcome=matches.outcome),
                size=SizeError(patient, signals.size, true_voxels, len(true_lesions)),
                risk=RiskCurve.of(probability.within(box), truth, math.prod(case.grid.shape) - truth.size),
                scored=ScoredCase(patient, signals, 1.0 if math.isnan(overlap) else overlap),
            )
        return summaries

    def fit_case_models(
        self, fits: Mapping[str, LabelFit], masks: Sequence[Mapping[str, MaskSummary]], level: float, runner: CaseRunner
    ) -> dict[str, tuple[CaseModel, ...]]:
        """Fit each label's estimate of Dice for the calibration's masks, which `masks` summarises case by case.

        Where the calibration moves the threshold, the cases are read again for a second estimate, of the raw masks.
        """
        run = self.study.first
        models = {}
        raw_thresholds = {label: run.thresholds.raw(label, run.dataset.labels) for label in fits}
        moved = [label for label, fit in fits.items() if fit.calibration.threshold != raw_thresholds[label]]
        read_raw = partial(self.summarise_masks, thresholds=run.thresholds)
        raw_masks = runner.run_all(read_raw, self.study.cases) if moved else []
        numbers = number_scans([[summary.scored for summary in case.values()] for case in masks])
        for label, fit in fits.items():
            scored = {number: case[label].scored for number, case in zip(numbers, masks, strict=True)}
            scored = {number: case for number, case in scored.items() if case.patient not in fit.tuning_patients}
            fitted = [fit_case_model(scored, fit.calibration.threshold, level)] if scored else []
            if label in moved:
                scored = {number: case[label].scored for number, case in zip(numbers, raw_masks, strict=True)}
                fitted.append(fit_case_model(scored, raw_thresholds[label], level))
            models[label] = tuple(fitted)
        return models
