"""`calibrate`'s two passes over a case, from its files to the summaries that `calibration.fitting` takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from nnunet_unc.calibration.case_model import CaseModel, CaseSignals, ScoredCase, fit_case_model
from nnunet_unc.calibration.conformal import SizeError
from nnunet_unc.calibration.fitting import LabelFit, MaskSummary, ProbabilitySummary
from nnunet_unc.calibration.generous_mask import RiskCurve
from nnunet_unc.calibration.recalibration import Histograms
from nnunet_unc.calibration.threshold_search import Objective, threshold_counts
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.evaluation.study import Study
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.metrics.overlap import dice
from nnunet_unc.parallel import run_all
from nnunet_unc.results.maps import MeanLogitProbability, assess_label, make_mask
from nnunet_unc.uncertainty.prediction import MEAN_LOGIT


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
        reference, annotated = self.study.reference(name, case.grid)
        counted = slice(None) if annotated is None else annotated.ravel()
        from_mean_logits, summaries = MeanLogitProbability(case), {}
        for label in case.labels.names:
            raw, truth = case.probability(label), case.labels.mask(reference, label)
            source = None
            if self.out_of_fold and case.has(MEAN_LOGIT, label):
                source = from_mean_logits(label).ravel()[counted]
            counts = None
            if not case.labels.several_classes:
                counts = threshold_counts(raw, truth, annotated, case.thresholds.options, objective)
            summaries[label] = ProbabilitySummary(
                patient=self.patients[name],
                histograms=Histograms.of(raw.ravel()[counted], source, truth.ravel()[counted]),
                threshold_counts=counts,
                is_fully_annotated=annotated is None,
            )
        return summaries

    def summarise_masks(self, name: str, thresholds: Thresholds) -> dict[str, MaskSummary]:
        """Compare the masks that a case gets at these thresholds with its reference."""
        case, patient = self.study.first.case(name), self.patients[name]
        reference, annotated = self.study.reference(name, case.grid)
        mask, summaries = make_mask(case, case.grid, thresholds), {}
        for label in case.labels.names:
            probability, truth = case.probability(label), case.labels.mask(reference, label)
            assessment = assess_label(case, mask, label, case.grid, thresholds)
            if case.has("entropy", label):
                assessment.measure("entropy", case.map("entropy", label))
            predicted = assessment.lesions.components
            true_lesions = Components.of_mask(truth, thresholds.options.connectivity)
            signals, true_voxels = CaseSignals.of(probability, assessment), len(true_lesions.indices)
            overlap = dice(signals.voxels, true_voxels, int(truth.ravel()[predicted.indices].sum()))
            summaries[label] = MaskSummary(
                patient=patient,
                lesions=assessment.lesions.table.join(match_lesions(predicted, true_lesions, annotated).predicted),
                size=SizeError(patient, signals.size, true_voxels, len(true_lesions)),
                risk=RiskCurve.of(probability, truth),
                scored=ScoredCase(patient, signals, 1.0 if math.isnan(overlap) else overlap),
            )
        return summaries

    def fit_case_models(
        self, fits: Mapping[str, LabelFit], masks: Sequence[Mapping[str, MaskSummary]], level: float, workers: int
    ) -> dict[str, tuple[CaseModel, ...]]:
        """Fit each label's estimate of Dice for the calibration's masks, which `masks` summarises case by case.

        Where the calibration moves the threshold, the cases are read again for a second estimate, of the raw masks.
        """
        run, models = self.study.first, {}
        raw_thresholds = {label: run.thresholds.raw(label, run.dataset.labels) for label in fits}
        moved = [label for label, fit in fits.items() if fit.calibration.threshold != raw_thresholds[label]]
        read_raw = partial(self.summarise_masks, thresholds=run.thresholds)
        raw_masks = run_all(read_raw, self.study.cases, workers) if moved else []
        for label, fit in fits.items():
            scored = [case[label].scored for case in masks if case[label].patient not in fit.tuning_patients]
            fitted = [fit_case_model(scored, fit.calibration.threshold, level)] if scored else []
            if label in moved:
                fitted.append(fit_case_model([case[label].scored for case in raw_masks], raw_thresholds[label], level))
            models[label] = tuple(fitted)
        return models
