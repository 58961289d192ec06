"""The report's one pass over a case: every run and every label, with one label's maps held at a time."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from nnunet_unc.evaluation.case_score import CaseScore, score_label
from nnunet_unc.evaluation.case_voxels import VoxelScores, find_candidates, score_voxels, with_union
from nnunet_unc.evaluation.options import ScoringOptions
from nnunet_unc.evaluation.reference import Reference, ReferenceFiles
from nnunet_unc.io.grid import alignment
from nnunet_unc.lesions.runs import union_of
from nnunet_unc.parallel import record_failure
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.provenance import Provenance
from nnunet_unc.results.result import Result
from nnunet_unc.results.stock import is_validation_folder


@dataclass
class RunCase:
    """What became of one case in one run.

    Attributes:
        scores: its score for each label.
        pairs: by baseline and label, the baseline's score and this run's, both on the union of their candidates.
        provenance: whether the run's members had seen the case.
        edited: whether its mask was edited by hand.
        calibrated_on: whether the run's calibration was fitted on it.
    """

    provenance: Provenance
    edited: bool
    calibrated_on: bool
    scores: dict[str, CaseScore] = field(default_factory=dict)
    pairs: dict[tuple[str, str], tuple[CaseScore, CaseScore]] = field(default_factory=dict)


@dataclass(frozen=True)
class _ScoredLabel:
    """A label that has just been scored, with the arrays that pairing it with another run needs."""

    case: CaseResult
    reference: Reference
    candidates: np.ndarray | None
    score: CaseScore


def score_case(files: ReferenceFiles, options: ScoringOptions, name: str) -> tuple[dict[str, RunCase], dict[str, str]]:
    """Score a case in each run that has it. A failure in one run leaves the others as they would be alone.

    Returns:
        By the name of the run, the scores where it succeeded, and the cause where it failed.
    """
    study = files.study
    failures: dict[str, dict[str, str]] = {run: {} for run in study.runs}
    references: dict[tuple[tuple[int, ...], bytes], Reference] = {}
    opened: dict[str, tuple[CaseResult, Reference]] = {}
    results: dict[str, RunCase] = {}
    for run, result in study.runs.items():
        if name in result.cases:
            with record_failure(name, failures[run]):
                case = result.case(name)
                geometry = case.grid.shape, case.grid.affine.tobytes()
                if geometry not in references:  # runs mostly share one grid
                    references[geometry] = files.read(name, case.grid)
                calibration = result.run.settings.calibration
                calibrated_on = calibration is not None and calibration.was_fitted_on(name, case.record.inputs.files)
                results[run] = RunCase(case.provenance, case.edited, calibrated_on)
                opened[run] = case, references[geometry]

    for label in study.labels:
        scored = {}
        for run in study.runs_with(label):
            if run in opened and not failures[run]:
                with record_failure(name, failures[run]):
                    case, reference = opened[run]
                    scored[run] = _score(study.runs[run], case, label, reference, options)
                    results[run].scores[label] = scored[run].score
        for baseline, run in study.pairs(label):
            if baseline in scored and run in scored:
                before = _paired(scored[baseline], scored[run], label, options)
                after = _paired(scored[run], scored[baseline], label, options)
                results[run].pairs[baseline, label] = before, after
    causes = {run: failed[name] for run, failed in failures.items() if failed}
    return {run: result for run, result in results.items() if run not in causes}, causes


def _score(result: Result, case: CaseResult, label: str, reference: Reference, options: ScoringOptions) -> _ScoredLabel:
    candidates, voxels = None, VoxelScores()
    if case.has("probability", label):
        candidates = find_candidates(case, label)
        voxels = score_voxels(case, label, reference, candidates, options.bins)
    fold = case.training_runs()[0]
    if is_validation_folder(result.mask_path(case.name).parent):
        fold = result.mask_path(case.name).parent.resolve().parent.name
    score = score_label(case, label, reference, voxels, tolerance_mm=options.tolerance_mm, fold=fold)
    return _ScoredLabel(case, reference, candidates, score)


def _paired(scored: _ScoredLabel, other: _ScoredLabel, label: str, options: ScoringOptions) -> CaseScore:
    """Score a run's probabilities where it or the other run has candidates. Beside plain masks they are dropped."""
    if scored.candidates is None or other.candidates is None:
        return replace(scored.score, voxels=VoxelScores())
    of_other = alignment(scored.case.grid, other.case.grid).restore_indices(other.candidates)
    union = union_of([scored.candidates, of_other], math.prod(scored.case.grid.shape))
    voxels = with_union(scored.score.voxels, scored.case, label, scored.reference, union, options.bins)
    return replace(scored.score, voxels=voxels)
