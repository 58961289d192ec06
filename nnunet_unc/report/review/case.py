"""What the review page knows of one case: its geometry, its images, and the findings and maps of each label."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image

from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import Grid, enclosing_box, to_canonical
from nnunet_unc.io.images.planes import slice_axis
from nnunet_unc.io.tables import printable
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.metrics.table import review_measures
from nnunet_unc.report.review.pictures import PictureWriter
from nnunet_unc.results.applicability import image_objections
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.corrections.decisions import KINDS, case_check_code, findings_check_code
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.result import Result
from nnunet_unc.uncertainty.findings import Assessment
from nnunet_unc.uncertainty.ranking import chance_of_being_wrong

MAX_VOXELS = 2**29
"""The largest image that a browser is asked to hold."""


def prepare_case(images: ResultImages, channel: int, pictures: Path, name: str) -> dict[str, Any]:
    """Write the volumes of the case `name` into the folder `pictures`, and return the JSON data that the page reads.

    Its `reasons` say how the image or the mask is unlike those that the model knows. Its `confidence` is the soft Dice
    confidence of its least confident label. Its `expectedDice` is the lowest of its labels, or None if any lacks one.

    Args:
        images: the result that holds the case, and its images.
        channel: the number of a channel that the case must have.
    """
    result = images.result
    if channel not in images.files.get(name, {}):
        raise UserError(f"{images.folder} has no image {name}_{channel:04d}{result.dataset.ending}. Add it.")
    case = result.case(name)
    if math.prod(case.grid.shape) > MAX_VOXELS:
        raise UserError(f"{name} has more than {MAX_VOXELS:,} voxels, which is too much for a browser. Use `export`.")
    files = images.of_case(name, case.record)
    writer = PictureWriter(pictures, name, to_canonical(case.grid))
    channels = [write_channel(result, case.grid, number, path, writer) for number, path in sorted(files.items())]
    labels = []
    confidences = []
    estimates = []
    for label in result.probability_labels:
        assessment = case.assessment(label)
        labels.append(_label(case, label, assessment, writer))
        confidences.append(case.signals(label, assessment).confidence)
        estimates.append(assessment.case.get("expected_dice", math.nan))
    content = {
        "name": printable(name),
        "check": case_check_code(case),
        "members": case.members,
        "geometry": describe_geometry(case.grid),
        "channels": channels,
        "labels": labels,
        "mask": writer.numbers(BoxedMap.whole(case.label_map.values)) if len(case.labels.names) > 1 else None,
    }
    objections = image_objections(case.record.scan, result.run.settings.calibration)
    if case.edited:
        objections.append("The mask was edited by hand.")
    return content | {
        "verdict": None,
        "reasons": objections,
        "confidence": min(confidences),
        "expectedDice": None if np.isnan(estimates).any() else float(min(estimates)),
    }


def describe_geometry(grid: Grid) -> dict[str, Any]:
    """`shape` and `spacing` are as shown. `axes` and `flips` lead back to the stored voxels, and `affine` on to RAS."""
    frame = to_canonical(grid)
    spacing = grid.spacing[list(frame.axes)]
    if not grid.physical and isinstance(grid.native, list):  # a TIFF stack has a spacing, but no unit
        spacing = np.array(grid.native, float)
    return {
        "shape": frame.shape,
        "spacing": spacing.tolist(),
        "axes": frame.axes,
        "flips": frame.flips,
        "affine": grid.affine[:3].tolist() if grid.physical else None,
        "voxelMl": grid.voxel_ml if grid.physical else None,
        "acquiredAxis": slice_axis(frame.shape, spacing),
    }


def write_channel(result: Result, grid: Grid, number: int, path: Path, writer: PictureWriter) -> dict[str, Any]:
    """A channel has one plane of grey values, or three if it is a colour picture."""
    image_format = result.dataset.reader.format
    names = result.dataset.channels
    planes = [image_format.read_grey(path, grid)]
    name = names[number] if number < len(names) else f"channel {number}"
    if image_format.colour:
        with PIL.Image.open(path) as picture:
            if picture.mode in ("RGB", "RGBA"):
                name = "colour"
                planes = [np.asarray(picture.getchannel(band))[None] for band in "RGB"]
    return {"number": number, "name": name, "planes": [writer.image(plane) for plane in planes]}


def _label(case: CaseResult, label: str, assessment: Assessment, writer: PictureWriter) -> dict[str, Any]:
    findings = {}
    for kind, of_kind in zip(KINDS, (assessment.lesions, assessment.candidates), strict=True):
        table = of_kind.table
        shown = [row.name for row in review_measures() if row.name in table and table[row.name].notna().any()]
        findings[kind] = {
            "check": findings_check_code(case, label, kind, of_kind.components),
            "estimate": _estimate(case, label, table),
            "p_wrong": _json_numbers(chance_of_being_wrong(table, kind)),
            **{name: _json_numbers(table[name].to_numpy(float)) for name in ("voxels", "votes")},
            "measures": {name: _json_numbers(table[name].to_numpy(float)) for name in shown},
        }
    maps = {
        kind: writer.map(case.boxed_map(kind, label), case.labels.largest(kind)) for kind in case.kinds_to_show(label)
    }
    return {
        "name": label,
        "values": case.labels.values[case.labels.index(label)],
        "scores": {name: float(value) for name, value in assessment.case.items() if not math.isnan(value)},
        "findings": findings,
        "numbers": writer.numbers(_number_findings(assessment)),
        "maps": [{"kind": kind, **volume} for kind, volume in maps.items()],
    }


def _estimate(case: CaseResult, label: str, findings: pd.DataFrame) -> str:
    """Name what `chance_of_being_wrong` reads for these findings, as `Estimate` in review_data.d.ts lists it."""
    if "p_real" in findings and findings["p_real"].notna().all():
        return "p_real"
    calibration = case.maps.calibration
    if calibration is None:
        return "raw"
    return "recalibrated" if calibration.labels[label].changes_probability else "unchanged"


def _number_findings(assessment: Assessment) -> BoxedMap:
    """Number the voxels of the lesions from 1, and those of the candidates on from the last lesion."""
    lesions = assessment.lesions.components
    candidates = assessment.candidates.components
    dtype = np.min_scalar_type(len(lesions) + len(candidates))
    of_lesions = BoxedMap.of_components(lesions)
    of_candidates = BoxedMap.of_components(candidates)
    box = enclosing_box([of_lesions.box, of_candidates.box])
    numbers = of_lesions.within(box).astype(dtype)
    later = of_candidates.within(box).astype(dtype)
    numbers[later > 0] = later[later > 0] + len(lesions)
    return BoxedMap(lesions.shape, box, numbers)


def _json_numbers(values: np.ndarray) -> list[int | float | None]:
    return [_json_number(value) for value in values.tolist()]


def _json_number(value: float) -> int | float | None:
    """Keep a whole number, and four significant digits of any other. NaN and infinity become None."""
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() else float(f"{value:.4g}")
