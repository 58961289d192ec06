"""A case for 3D Slicer: its mask as segments, the doubtful findings apart, and a point in each of those."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from nnunet_unc.errors import UserError
from nnunet_unc.exporters.colours import CANDIDATE_COLOUR, DOUBTFUL_COLOUR, IGNORE_COLOUR, label_colour
from nnunet_unc.exporters.folder import FileGroup, is_damaged, is_edited
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.io.slicer import POINTS_ENDING, SEGMENTATION_ENDING, finding_name
from nnunet_unc.io.slicer_writer import NewSegment, Point, write_points, write_segmentation
from nnunet_unc.metrics.table import review_measures
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.result import Result
from nnunet_unc.results.slicer_edits import ORIGIN_TAG, VOXELS_TAG, grid_in_slicer, origin_code
from nnunet_unc.uncertainty.ranking import rank_findings

logger = logging.getLogger(__name__)
MAX_DOUBTFUL = 200
MIN_P_WRONG = 0.1
"""A finding that is less likely than this to be wrong is not doubtful, however large it is."""


@dataclass(frozen=True, eq=False)
class _Finding:
    """A doubtful lesion or candidate: its row of `rank_findings`, and its voxels as flat indices."""

    label: str
    row: pd.Series
    voxels: np.ndarray

    @property
    def is_candidate(self) -> bool:
        return bool(self.row["kind"] == "candidate")

    @property
    def name(self) -> str:
        return finding_name(self.label, int(self.row["number"]), is_candidate=self.is_candidate)


def file_names(case: str) -> tuple[str, str]:
    """Name a case's segmentation and its point list."""
    return f"{case}{SEGMENTATION_ENDING}", f"{case}{POINTS_ENDING}"


def export_for_slicer(result: Result, folder: OutputFolder, max_doubtful: int, case: str) -> list[Path]:
    """Publish a case's two files, unless its segmentation was edited: `apply` must still find that there."""
    group = FileGroup("slicer", case)
    paths = [folder.path / name for name in file_names(case)]
    if is_edited(folder, group, group.mask_name):
        logger.warning("%s was edited, and stays as it is. Move it away to export it again.", paths[0])
        return [path for path in paths if path.exists()]
    with folder.staging() as stage:
        write_slicer_files(result, case, stage, max_doubtful)
        return group.publish(folder, stage, damaged=[path.name for path in paths if is_damaged(path)])


def write_slicer_files(result: Result, name: str, folder: Path, max_doubtful: int) -> None:
    """Write the segmentation and the point list of the case `name` into a folder.

    Every label of the mask becomes a segment. So do the `max_doubtful` most doubtful findings of all labels together,
    unless the result is one plain mask, which cannot tell what is uncertain.
    """
    is_plain_mask = result.run.settings.from_masks and len(result.run.members) == 1
    case = result.case(name)
    findings = []
    if max_doubtful and not is_plain_mask:
        findings = _most_doubtful(case, result.labels, max_doubtful)
    grid = grid_in_slicer(case.grid)
    segmentation_name, points_name = file_names(case.name)
    write_segmentation(folder / segmentation_name, _segments(case, findings), grid)
    points = [Point(finding.name, _describe(finding), _inner_point(finding.voxels, grid)) for finding in findings]
    write_points(folder / points_name, points, DOUBTFUL_COLOUR)


def _most_doubtful(case: CaseResult, labels: list[str], count: int) -> list[_Finding]:
    """List up to `count` findings, those with the largest expected wrong volume first."""
    findings: list[_Finding] = []
    for label in labels:
        assessment = case.assessment(label)
        ranked = rank_findings(assessment)
        for _, row in ranked[ranked["p_wrong"] >= MIN_P_WRONG].head(count).iterrows():
            components = (assessment.candidates if row["kind"] == "candidate" else assessment.lesions).components
            findings.append(_Finding(label, row, components.indices[components.numbers == row["number"]]))
        findings = sorted(findings, key=lambda finding: -finding.row["expected_error"])[:count]
    return findings


def _segments(case: CaseResult, findings: list[_Finding]) -> list[NewSegment]:
    """Split the mask into a segment for each label and one for each doubtful lesion, and add the candidates."""
    tags = {ORIGIN_TAG: origin_code(case)}
    segments = []
    label_voxels = _voxels_by_label(case)
    for index, (label, voxels) in enumerate(label_voxels.items()):
        for finding in findings:
            if finding.label == label and not finding.is_candidate:
                voxels = voxels[~np.isin(voxels, finding.voxels)]
        segments.append(NewSegment(label, label_colour(index), voxels, tags))
    if case.labels.ignore is not None and len(ignored := np.flatnonzero(case.label_map.values == case.labels.ignore)):
        segments.append(NewSegment("ignore", IGNORE_COLOUR, ignored, tags))
    for finding in findings:
        if finding.is_candidate:
            size = {VOXELS_TAG: str(len(finding.voxels))}
            segments.append(NewSegment(finding.name, CANDIDATE_COLOUR, finding.voxels, tags | size))
        else:
            voxels = finding.voxels[np.isin(finding.voxels, label_voxels[finding.label])]
            segments.append(NewSegment(finding.name, DOUBTFUL_COLOUR, voxels, tags))
    return segments


def _voxels_by_label(case: CaseResult) -> dict[str, np.ndarray]:
    """Find each label's voxels as flat indices, such that painting the labels in order gives the mask again."""
    labels = case.labels
    foreground = np.flatnonzero(case.label_map.values)
    values = case.label_map.values.ravel()[foreground]
    if unpainted := set(np.flatnonzero(np.bincount(values)).tolist()) - {*labels.painted, labels.ignore}:
        raise UserError(
            f"The mask of {case.name} holds the value {min(unpainted)}, which regions_class_order in dataset.json "
            "gives to no region, so no segment can stand for it. Relabel those voxels."
        )
    voxels = {}
    for index, label in enumerate(labels.names):
        painted_over = set(labels.values[index]) & set(labels.painted[index + 1 :])
        voxels[label] = foreground[np.isin(values, [labels.painted[index], *painted_over])]
    return voxels


def _inner_point(voxels: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the RAS position of the voxel that is nearest to the centroid, which may lie outside a curved lesion."""
    positions = apply_affine(grid.affine, np.transpose(np.unravel_index(voxels, grid.shape)))
    return positions[np.linalg.norm(positions - positions.mean(axis=0), axis=1).argmin()]


def _describe(finding: _Finding) -> str:
    """Say what a finding is, with those of its measures that the result has, under their names in lesions.csv."""
    names = dict.fromkeys(["volume_ml", "mean_probability", "p_real", *(row.name for row in review_measures())])
    measures = finding.row.reindex(list(names)).dropna()
    place = "Not in the mask" if finding.is_candidate else "In the mask"
    numbers = [f"voxels {len(finding.voxels)}", *(f"{name} {value:.3g}" for name, value in measures.items())]
    return f"{place}: {', '.join(numbers)}"
