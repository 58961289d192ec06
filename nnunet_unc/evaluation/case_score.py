"""The report's one pass over a case: from its files to summaries that need no voxels."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.calibration.reliability import CANDIDATE_FLOOR, Reliability
from nnunet_unc.calibration.scoring import ProbabilityScore, equal_count_starts
from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.cohort_score import CaseScore, Totals
from nnunet_unc.evaluation.ensemble_size import Subset, score_subsets
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.grid import alignment
from nnunet_unc.lesions.components import Components, Overlaps
from nnunet_unc.metrics.detection import IGNORED, MISSED, TRUE_POSITIVE, detection_scores, match_lesions
from nnunet_unc.metrics.overlap import overlap_scores
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.results.case import CaseResult
from nnunet_unc.uncertainty.lesion_measures import Assessment


@dataclass(frozen=True)
class _Truth:
    """One label's reference and the regions to score, on one run's grid. A region of None is everywhere."""

    mask: np.ndarray
    regions: Mapping[str, np.ndarray | None]

    @property
    def annotated(self) -> np.ndarray | None:
        return self.regions["all"]


def score_case(
    study: Study, masks: Mapping[str, Path] | None, bins: int, equal_count: bool, name: str
) -> dict[str, list[CaseScore]]:
    """For each label, each run's score. One label's maps are held at a time."""
    cases = [run.case(name) for run in study.runs.values()]
    grid, scheme = cases[0].grid, study.first.dataset.labels
    frames = [alignment(case.grid, grid) for case in cases]
    reference, annotated = study.reference(name, grid)
    chosen = {}
    if masks is not None:
        if name not in masks:
            raise UserError(f"{next(iter(masks.values())).parent} has no mask for {name}. Add it, or leave --mask out.")
        chosen["mask"] = study.first.dataset.reader.format.read(masks[name], grid) != 0

    scores = {}
    for label in study.labels:
        probabilities = [case.map("probability", label) for case in cases]
        # The union over the runs: a run could otherwise flatter itself by having more candidates.
        likely = (frame.view(p) >= np.float32(CANDIDATE_FLOOR) for frame, p in zip(frames, probabilities, strict=True))
        regions = {"candidates": reduce(operator.or_, likely), **chosen}
        everywhere = {"all": annotated} | {key: r if annotated is None else r & annotated for key, r in regions.items()}
        truths = [
            _Truth(
                frame.restore(scheme.mask(reference, label)),
                {key: None if region is None else frame.restore(region) for key, region in everywhere.items()},
            )
            for frame in frames
        ]
        scores[label] = [
            _score(*each, label, bins, equal_count) for each in zip(cases, probabilities, truths, strict=True)
        ]
    return scores


def _score(
    case: CaseResult, probability: np.ndarray, truth: _Truth, label: str, bins: int, equal_count: bool
) -> CaseScore:
    scheme, annotated = case.labels, truth.annotated
    mask = scheme.mask(case.mask, label) if annotated is None else scheme.mask(case.mask, label) & annotated
    voxels = {key: slice(None) if region is None else np.flatnonzero(region) for key, region in truth.regions.items()}
    regions = {
        key: ProbabilityScore.of(probability.ravel()[at], truth.mask.ravel()[at], bins) for key, at in voxels.items()
    }

    wrong = (mask != truth.mask).ravel()[voxels["candidates"]]
    retention = {
        kind: Retention.of_voxels(case.map(kind, label).ravel()[voxels["candidates"]], wrong, scheme.largest(kind))
        for kind in ("entropy", "variance", "mutual_information")
        if case.has(kind, label)
    }
    subset_dice: dict[Subset, float] = {}
    subsets: dict[Subset, Reliability] = {}
    if case.members > 1:
        with case.sparse_members() as stored:
            index = scheme.index(label)
            subset_dice, subsets = score_subsets(
                stored, case.training_runs(), index, truth.mask, annotated, case.thresholds.members[index]
            )

    found = case.assessment(label)
    lesions, references = _lesion_tables(case, found, truth)
    predicted = lesions[~lesions["outcome"].isin([MISSED, IGNORED])]
    hits = (predicted["outcome"] == TRUE_POSITIVE).sum()
    scores = {
        **found.case,
        **overlap_scores(mask, truth.mask, int(regions["all"].bins.counts.sum()), case.grid.voxel_ml),
        **detection_scores(hits, len(predicted), references["found"].sum(), len(references)),
        "mean_entropy": found.mean_entropy,
    }
    own = {key: s.metrics(equal_count_starts(s.fine, bins) if equal_count else None) for key, s in regions.items()}
    return CaseScore(Totals(regions, retention, subsets), scores, own, subset_dice, lesions, references)


def _lesion_tables(case: CaseResult, found: Assessment, truth: _Truth) -> tuple[pd.DataFrame, pd.DataFrame]:
    reference = Components.of_mask(truth.mask, case.thresholds.options.connectivity)
    matches = match_lesions(found.lesions.components, reference, truth.annotated)
    sizes = pd.DataFrame({"voxels": reference.sizes, "volume_ml": reference.sizes * case.grid.voxel_ml})
    missed = sizes.assign(outcome=MISSED, candidate=math.nan)
    missed[["x", "y", "z"]] = reference.centroids(case.grid)
    near = Overlaps.between(reference, found.candidates.components)
    for position in np.argsort(near.shared, kind="stable"):  # the candidate that shares most is written last
        missed.loc[near.predicted_index[position], "candidate"] = near.reference_index[position] + 1
    predicted = found.lesions.table.join(matches.predicted).rename_axis("lesion").reset_index()
    return pd.concat([predicted, missed[matches.missed]], ignore_index=True), sizes.assign(found=matches.found)
