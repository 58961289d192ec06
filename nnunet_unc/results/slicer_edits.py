"""Masks that went to 3D Slicer by `export`, and come back edited."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest, listing
from nnunet_unc.io.images import itk, nifti
from nnunet_unc.io.images.grid import LPS_TO_RAS, Grid
from nnunet_unc.io.images.pictures import Picture, TiffStack
from nnunet_unc.io.slicer import SEGMENTATION_ENDING, Segmentation
from nnunet_unc.results.case import CaseResult, describe_mask

ORIGIN_TAG = "nnunet-unc.origin"
"""The tag of every exported segment, which holds the `origin_code` of its case."""
VOXELS_TAG = "nnunet-unc.voxels"
"""The tag of an exported candidate, which holds the number of voxels that it had."""


def origin_code(case: CaseResult) -> str:
    """Hash a case's name and mask, so that an edit cannot replace another mask than the one that it started from."""
    return digest([case.name, describe_mask(case.label_map.values, case.grid).voxels])[:16]


def grid_in_slicer(grid: Grid) -> Grid:
    """Return a case's grid with the affine by which Slicer, which reads with ITK, places the case's image."""
    name = grid.path.name.lower()
    if name.endswith((*Picture.endings, *TiffStack.endings)):
        return replace(grid, affine=LPS_TO_RAS @ grid.affine)
    if grid.other_affines and name.endswith(nifti.ENDINGS):
        try:
            return replace(grid, affine=itk.read_grid(grid.path).affine)
        except RuntimeError:  # ITK has no opinion on a file that it cannot read
            return grid
    return grid


def find_edits(folder: Path, cases: list[str]) -> dict[str, Path]:
    """Find the files CASE.seg.nrrd in a folder, by case. One that is named after none of `cases` is refused."""
    files = {
        path.name[: -len(SEGMENTATION_ENDING)]: path
        for path in listing(folder)
        if path.name.lower().endswith(SEGMENTATION_ENDING)
    }
    if not files:
        raise UserError(f"{folder} holds no file named CASE{SEGMENTATION_ENDING}. Name the folder that `export` wrote.")
    for name, path in files.items():
        if name not in cases:
            raise UserError(
                f"{path} is named after no case of the result, so its edits would be lost. Name it as its case, such "
                f"as {cases[0]}{SEGMENTATION_ENDING}, or move it to another folder."
            )
    return files


def read_edit(path: Path, case: CaseResult) -> np.ndarray:
    """Read the label map (z, y, x) that a segmentation of Slicer gives a case."""
    segmentation = Segmentation.read(path, grid_in_slicer(case.grid))
    origins = {segment.tags[ORIGIN_TAG] for segment in segmentation.segments if ORIGIN_TAG in segment.tags}
    if origins - {origin_code(case)}:
        raise UserError(
            f"{path} was exported from another mask than this result has for {case.name}: from another case, or before "
            "the mask changed. Check its name, and apply it to the result that it was exported from."
        )
    for segment in segmentation.segments:
        if not segment.is_candidate or VOXELS_TAG not in segment.tags:
            continue
        if np.count_nonzero(segmentation.voxels(segment)) > int(segment.tags[VOXELS_TAG]):
            raise UserError(
                f"{path}: the segment {segment.name!r} was painted in, but a candidate does not count. Rename it to "
                "its label if it belongs in the mask, or else delete it."
            )
    return segmentation.label_map(case.labels)
