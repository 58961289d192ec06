"""The headers of the images that a SEG refers to, completed so that highdicom takes them."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import generate_uid
from pydicom.valuerep import format_number_as_ds

from nnunet_unc.errors import DamagedFileError, wrap_read_errors
from nnunet_unc.exporters.dicom.placement import Placement
from nnunet_unc.exporters.dicom.stacks import frame_attribute
from nnunet_unc.io.files import sha256

logger = logging.getLogger(__name__)
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
"""These must be present and may be empty. Anonymisers often remove them."""
_SERIES_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")


def read_sources(placement: Placement) -> list[pydicom.Dataset]:
    """Read the header of each file of a placement's frames, in their order, and complete it. No file is changed."""
    headers = {path: _read_header(path) for path in dict.fromkeys(frame.path for frame in placement.frames)}
    first = headers[placement.frames[0].path]
    first.remove_private_tags()
    first.decode()  # the SEG copies its patient and study, into another character set
    if missing := [keyword for keyword in _SERIES_UIDS if not first.get(keyword)]:
        logger.warning(
            "There is no %s in %s. What the SEG has in its place is made up, so an archive will not link the two.",
            " or ".join(missing),
            placement.stack,
        )
    made_up = {keyword: generate_uid(entropy_srcs=[keyword, first.SOPInstanceUID]) for keyword in missing}
    geometry = _shared_geometry(first, placement)
    for header in headers.values():
        header.update(made_up)
        _set_geometry(header, *geometry)
    return list(headers.values())


def referred_instances(seg: Path) -> set[str]:
    """Return the UIDs of the images that a SEG refers to. A file that cannot be read refers to none."""
    with suppress(DamagedFileError), wrap_read_errors(seg, ""):
        header = pydicom.dcmread(seg, stop_before_pixels=True, specific_tags=["ReferencedSeriesSequence"])
        return {
            instance.ReferencedSOPInstanceUID
            for series in header.ReferencedSeriesSequence
            for instance in series.ReferencedInstanceSequence
        }
    return set()


def is_among(placement: Placement, instances: Collection[str]) -> bool:
    """Say whether any frame of a placement is in one of the images with these UIDs."""
    paths = dict.fromkeys(frame.path for frame in placement.frames)
    return bool(instances) and any(_read_header(path).SOPInstanceUID in instances for path in paths)


def _read_header(path: Path) -> pydicom.Dataset:
    with wrap_read_errors(path, "Copy or export the series again."):
        header = pydicom.dcmread(path, stop_before_pixels=True)
    for keyword in _MAY_BE_EMPTY:
        header.setdefault(keyword, "")
    if header.PatientSex not in ("M", "F", "O"):
        header.PatientSex = ""
    for keyword in ("SOPClassUID", "SOPInstanceUID"):
        if not header.get(keyword):
            setattr(header, keyword, header.file_meta.get(f"MediaStorage{keyword}"))
    if not header.SOPInstanceUID:
        header.SOPInstanceUID = generate_uid(entropy_srcs=[sha256(path)])
    return header


def _shared_geometry(header: pydicom.Dataset, placement: Placement) -> tuple[pydicom.Dataset, pydicom.Dataset]:
    """Return the orientation and the pixel measures of the SEG's frames. `header` is that of the first source frame.

    Readers rebuild a volume from the spacing between slices, so it is measured. What scanners state is often another.
    """
    index = placement.frames[0].index
    orientation = pydicom.Dataset()
    measures = pydicom.Dataset()
    orientation.ImageOrientationPatient = frame_attribute(
        header, index, "PlaneOrientationSequence", "ImageOrientationPatient"
    )
    measures.PixelSpacing = frame_attribute(header, index, "PixelMeasuresSequence", "PixelSpacing")
    spacing = format_number_as_ds(float(np.round(placement.affine[:3, 0] @ placement.stack.normal, 6)))
    measures.SpacingBetweenSlices = measures.SliceThickness = spacing
    return orientation, measures


def _set_geometry(header: pydicom.Dataset, orientation: pydicom.Dataset, measures: pydicom.Dataset) -> None:
    """highdicom wants one orientation to the last digit, and in an enhanced file as a shared functional group."""
    if "PerFrameFunctionalGroupsSequence" not in header:
        header.update(orientation)
        header.update(measures)
        return
    shared = pydicom.Dataset()
    for group in header.get("SharedFunctionalGroupsSequence", []):
        shared.update(group)
    shared.PlaneOrientationSequence = [orientation]
    shared.PixelMeasuresSequence = [measures]
    header.SharedFunctionalGroupsSequence = [shared]
