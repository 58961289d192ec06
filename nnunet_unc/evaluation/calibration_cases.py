"""`calibrate`'s two passes over a case, from its files to the summaries that `calibration.fitting` takes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnunet_unc.calibration.conformal import MaskSize, SizeError, total_doubt
from nnunet_unc.calibration.fitting import MaskSummary, ProbabilitySummary
from nnunet_unc.calibration.generous_mask import RiskCurve
from nnunet_unc.calibration.recalibration import Histograms
from nnunet_unc.calibration.threshold_search import Objective, threshold_counts
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.evaluation.study import Study
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.metrics.overlap import dice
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
        other_scores = case.case_scores(mask)
        for label in case.labels.names:
            probability, truth = case.probability(label), case.labels.mask(reference, label)
            assessment = assess_label(case, mask, label, case.grid, thresholds)
            if case.has("entropy", label):
                assessment.measure("entropy", case.map("entropy", label))
            predicted = assessment.lesions.components
            true_lesions = Components.of_mask(truth, thresholds.options.connectivity)
            size = MaskSize(len(predicted.indices), len(predicted), total_doubt(probability))
            true_voxels = len(true_lesions.indices)
            scored = predicted.indices if annotated is None else predicted.indices[annotated.ravel()[predicted.indices]]
            summaries[label] = MaskSummary(
                patient=patient,
                lesions=assessment.lesions.table.join(match_lesions(predicted, true_lesions, annotated).predicted),
                scores=assessment.case | other_scores[label],
                dice=dice(len(scored), true_voxels, int(np.count_nonzero(truth.ravel()[scored]))),
                size=SizeError(patient, size, true_voxels, len(true_lesions)),
                risk=RiskCurve.of(probability, truth),
            )
        return summaries
