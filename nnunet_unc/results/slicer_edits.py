"""Masks that went to 3D Slicer by `export`, and come back edited."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import DamagedFileError, UserError, name_some, wrap_read_errors
from nnunet_unc.io.files import digest, listing, sha256
from nnunet_unc.io.images import itk, nifti
from nnunet_unc.io.images.base import DAMAGED
from nnunet_unc.io.images.grid import LPS_TO_RAS, Grid
from nnunet_unc.io.images.pictures import Picture, TiffStack
from nnunet_unc.io.output_folder import shared_note
from nnunet_unc.io.slicer import POINTS_ENDING, SEGMENTATION_ENDING, Segmentation, read_segments
from nnunet_unc.io.stray_files import may_hold_mask, stray_files
from nnunet_unc.results.case import CaseResult, describe_mask
from nnunet_unc.results.identity import OtherScanError, check_code, fits, scan_code, scan_of, warn_if_untied
from nnunet_unc.results.result import Result

logger = logging.getLogger(__name__)
ORIGIN_TAG = "nnunet-unc.origin"
"""The tag of every exported segment, which holds the `origin_code` of its case."""
VOXELS_TAG = "nnunet-unc.voxels"
"""The tag of an exported candidate, which holds the number of voxels that it had."""
SCANS_KEY = "scans"
"""The entry of an export folder's note that `recorded_scans` reads."""
_MAX_NAMED = 10
_MAX_SPARE_LABELS = 64
"""An image with this many more distinct values than the dataset has labels is no label map."""
_CHANNEL_NAME = re.compile(r"(?P<case>.+)_[0-9]{4}\..+")
_TO_ITS_RESULT = "Apply it to the result that it was exported from, or move it to another folder."


def origin_code(case: CaseResult) -> str:
    """Hash a case's name, mask and scan, so that an edit can replace only the mask that it started from."""
    return check_code(digest([case.name, describe_mask(case.label_map.values, case.grid).voxels])[:16], case.record)


def read_origins(path: Path) -> set[str]:
    """Return the `origin_code` of each segment of a file. A segment that the reader has added has none.

    Raises:
        DamagedFileError: if the file is cut short or cannot be read.
    """
    try:
        with wrap_read_errors(path, DAMAGED):
            itk.require_whole(path)
            segments = read_segments(path)
    except DamagedFileError as error:
        raise DamagedFileError(
            f"{path} is cut short or damaged. Save it again from Slicer, or run `export` again for an unedited one."
        ) from error
    return {segment.tags[ORIGIN_TAG] for segment in segments if ORIGIN_TAG in segment.tags}


def recorded_scans(note: Mapping[str, Any]) -> Mapping[str, str]:
    """Return the `scan_code` that each file was exported from, by file name, from an export folder's note."""
    scans = note.get(SCANS_KEY)
    return scans if isinstance(scans, dict) else {}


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


def find_edits(folder: Path, result: Result) -> dict[str, Path]:
    """Find the files CASE.seg.nrrd in a folder, by case, and account for every other file that `export` did not write.

    Raises:
        UserError: if there is none, or if another file at any depth may hold a mask. Any others get a warning.
    """
    cases = set(result.cases)
    entries = listing(folder)
    edits: dict[str, Path] = {}
    for path in entries:
        case = path.name[: -len(SEGMENTATION_ENDING)]
        if path.name.lower().endswith(SEGMENTATION_ENDING) and case in cases and path.is_file():
            edits[case] = path  # of two endings that differ in capitals, ours comes last, and the other is a stray
    remedy = f"Save each edit from Slicer as CASE{SEGMENTATION_ENDING}, such as {result.cases[0]}{SEGMENTATION_ENDING}"
    if not edits:
        found = f", only {name_some(path.name for path in entries)}" if entries else ""
        raise UserError(
            f"{folder} holds no file named CASE{SEGMENTATION_ENDING} after a case of {result.folder}{found}. "
            f"Name the folder that `export` wrote for this result. {remedy}."
        )

    is_2d = result.dataset.ending.lower().endswith(Picture.endings)
    refused: list[str] = []
    harmless: list[str] = []
    for path in stray_files(folder, set(edits.values())):
        is_refused = may_hold_mask(path, folder, is_2d=is_2d) and not _is_image_of_case(path, result, cases)
        (refused if is_refused else harmless).append(path.relative_to(folder).as_posix())
        if len(refused) > _MAX_NAMED:
            break
    if refused:
        more = " and more" if len(refused) > _MAX_NAMED else ""
        raise UserError(
            f"{folder} holds {', '.join(refused[:_MAX_NAMED])}{more}. Such a file may hold an edit, which would be "
            f"lost: it is named after no case of the result, lies in a subfolder or has another format. {remedy}, "
            f"directly in {folder}, and move the other files out of that folder."
        )
    if harmless:
        # A long list is cut, and point lists are many in a copy that has lost the ledger, so they come last.
        harmless.sort(key=lambda name: name.endswith(POINTS_ENDING))
        logger.warning(
            "Only the files CASE%s in %s are applied, not %s.", SEGMENTATION_ENDING, folder, name_some(harmless)
        )
    return edits


def _is_image_of_case(path: Path, result: Result, cases: Collection[str]) -> bool:
    """Recognise a file that is named as a channel of a case: by its checksum, or by values that no label map has."""
    channel = _CHANNEL_NAME.fullmatch(path.name)
    if not channel or channel["case"] not in cases or not path.is_file():
        return False
    with suppress(UserError), wrap_read_errors(path, DAMAGED):
        if sha256(path) in result.record(channel["case"]).images:
            return True
        if not read_segments(path):
            return len(np.unique(itk.read_voxels(path))) > len(result.dataset.labels.names) + _MAX_SPARE_LABELS
    return False


def _require_origin(path: Path, origins: Collection[str], case: CaseResult) -> None:
    """Refuse an edit of another scan or mask. Where its tags name no scan, the note of its folder may."""
    expected = origin_code(case)
    fitting = [fits(code, expected, file=path, mask_path=case.mask_path, remedy=_TO_ITS_RESULT) for code in origins]
    is_tagged = any(map(scan_of, origins))
    recorded = None if is_tagged else recorded_scans(shared_note(path.parent)).get(case.name + SEGMENTATION_ENDING)
    if recorded and recorded != scan_code(case.record):
        raise OtherScanError.between(path, case.mask_path, _TO_ITS_RESULT)
    if not all(fitting):
        raise UserError(
            f"{path} was exported from another mask than {case.mask_path}: from another case, or before the mask "
            "changed. Check its name, and apply it to the result that it was exported from."
        )
    if origins or not recorded:  # tags of 0.3.1 show that the file is not the one that the note is about
        warn_if_untied(origins, case, path)


def read_edit(path: Path, case: CaseResult) -> np.ndarray:
    """Read the label map (z, y, x) that a segmentation of Slicer gives a case."""
    _require_origin(path, read_origins(path), case)
    segmentation = Segmentation.read(path, grid_in_slicer(case.grid))
    for segment in segmentation.segments:
        if not segment.is_candidate or VOXELS_TAG not in segment.tags:
            continue
        if np.count_nonzero(segmentation.voxels(segment)) > int(segment.tags[VOXELS_TAG]):
            raise UserError(
                f"{path}: the segment {segment.name!r} was painted in, but a candidate does not count. Rename it to "
                "its label if it belongs in the mask, or else delete it."
            )
    return segmentation.label_map(case.labels)
