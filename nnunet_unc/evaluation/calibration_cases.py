"""`calibrate`'s two passes over a case, from its files to the summaries that `calibration.fitting` takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from nnunet_unc.calibration.bounds.generous import RiskCurve
from nnunet_unc.calibration.bounds.intervals import SizeError
from nnunet_unc.calibration.case_model import ScoredCase
from nnunet_unc.calibration.case_signals import CaseSignals
from nnunet_unc.calibration.fitting import ProbabilitySummary
from nnunet_unc.calibration.lesion_features import lesion_features
from nnunet_unc.calibration.mask_fitting import MaskSummary
from nnunet_unc.calibration.recalibration import Histograms
from nnunet_unc.calibration.threshold_search import Objective, threshold_counts
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.evaluation.study import Reference, Study, select
from nnunet_unc.io.images.grid import Grid, enclosing_box
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components, Overlaps
from nnunet_unc.lesions.masks import FIRST_STEP, STEPS
from nnunet_unc.metrics.agreement import dice
from nnunet_unc.metrics.detection import IGNORED, TRUE_POSITIVE, match_lesions
from nnunet_unc.results.maps import mean_logit_probabilities
from nnunet_unc.results.masks import assess_labels, components_above, make_mask
from nnunet_unc.uncertainty.accessors import MEAN_LOGIT

_CANDIDATE_THRESHOLD = FIRST_STEP / STEPS
"""One fold has no other member to give it candidates. Its components above this probability stand in for them."""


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
        maps = case.maps
        mask = make_mask(maps, thresholds)
        from_mean_logits = mean_logit_probabilities(maps)
        summaries = {}
        for label, assessment in assess_labels(maps, mask, case.labels.names, thresholds).items():
            probability = case.boxed_map("probability", label)
            of_mean_logits = from_mean_logits(label)
            lesions = assessment.lesions.components
            faint = components_above(of_mean_logits, _CANDIDATE_THRESHOLD, maps, thresholds.options)
            overlaps = Overlaps.between(faint, lesions)
            candidates = faint.select(overlaps.sum_per_predicted(overlaps.shared) == 0)
            true_lesions = reference.label_map.components(label, thresholds.options.connectivity)
            describe = partial(_with_outcomes, of_mean_logits, case.grid, true_lesions, reference.annotated.mask)
            signals = CaseSignals.of(probability, of_mean_logits, assessment, case.grid, maps.roi)
            true_voxels = int(true_lesions.sizes.sum())
            box = enclosing_box([reference.label_map.box(label), probability.box])
            truth = reference.label_map.mask(label, box)
            overlap = dice(signals.voxels, true_voxels, int(np.count_nonzero(truth & mask.mask(label, box))))
            summaries[label] = MaskSummary(
                patient=patient,
                lesions=describe(lesions),
                candidates=describe(candidates),
                size=SizeError(patient, signals.size, true_voxels, len(true_lesions)),
                risk=RiskCurve.of(probability.within(box), truth, math.prod(case.grid.shape) - truth.size),
                scored=ScoredCase(patient, signals, 1.0 if math.isnan(overlap) else overlap),
                is_fully_annotated=reference.annotated.mask is None,
            )
        return summaries


def _with_outcomes(
    probability: BoxedMap, grid: Grid, true_lesions: Components, annotated: np.ndarray | None, findings: Components
) -> pd.DataFrame:
    """Return the features of the findings that do not lie wholly on the ignore label, and whether each `is_real`."""
    outcome = match_lesions(findings, true_lesions, annotated).outcome
    return lesion_features(findings, probability, grid).assign(is_real=outcome == TRUE_POSITIVE)[outcome != IGNORED]
