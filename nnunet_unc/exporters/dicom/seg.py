"""A case's mask and probabilities as DICOM SEG, written by highdicom."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import highdicom
import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from nnunet_unc import __version__
from nnunet_unc.exporters.colours import label_colour
from nnunet_unc.exporters.dicom.placement import Placement
from nnunet_unc.exporters.dicom.sources import read_sources
from nnunet_unc.io.images.grid import LPS_TO_RAS
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.layout import file_name

_TISSUE = Code("85756007", "SCT", "Tissue")
"""A segment needs a coded category and type. dataset.json has only names, so all get this general one."""
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_MASK_SERIES_NUMBER = 9000
_MAX_TEXT_BYTES = 64
_QUANTIZER = 255


def probability_name(label: str, case: str) -> str:
    """Name the SEG of a label's probability, within the export folder."""
    return f"probability/{file_name(label)}/{case}.dcm"


def _describe(number: int, label: str, label_index: int, algorithm: str) -> highdicom.seg.SegmentDescription:
    red, green, blue = (round(255 * part) for part in label_colour(label_index))
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=_long_string(label),
        segmented_property_category=_TISSUE,
        segmented_property_type=_TISSUE,
        algorithm_type=algorithm,
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            name="nnU-Net with nnunet-unc", family=_ARTIFICIAL_INTELLIGENCE, version=__version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(red, green, blue),
    )


def _long_string(text: str) -> str:
    """Fit text to DICOM's Long String, which is short and holds neither a backslash nor a control character."""
    allowed = re.sub(r"[\\\x00-\x1f]", " ", text)
    return allowed.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")


class SegWriter:
    """Writes the SEG files of a case that lies in its series as `placement` says.

    Their frames are those of the series. A case that was resampled keeps its own slices, in the series' frame of
    reference, since resampling it back would change its lesions.
    """

    def __init__(self, case: CaseResult, placement: Placement) -> None:
        self._case = case
        self._placement = placement
        self._sources = read_sources(placement)
        if placement.resampled:
            first_voxels = np.outer(np.arange(placement.to_slices.shape[0]), [1, 0, 0])
            positions = apply_affine(placement.affine, first_voxels)
        else:
            positions = np.array([frame.position for frame in placement.frames])
        self._positions = positions @ LPS_TO_RAS[:3, :3]

    def write_mask(self, folder: Path, *, corrected: bool) -> None:
        """Write CASE.dcm, with a segment for each label. `corrected` says whether a person has changed the mask."""
        mask = self._case.label_map.values
        labels = self._case.labels
        if labels.regions:
            pixels = np.stack([self._to_frames(labels.mask(mask, name)) for name in labels.names], axis=-1)
        else:  # the value of a class is its segment's number
            pixels = self._to_frames(np.where(mask == labels.ignore, 0, mask) if labels.ignore else mask)
        algorithm = "SEMIAUTOMATIC" if corrected else "AUTOMATIC"
        segments = [_describe(index + 1, name, index, algorithm) for index, name in enumerate(labels.names)]
        self._write(folder / f"{self._case.name}.dcm", pixels, segments, "nnU-Net mask", _MASK_SERIES_NUMBER)

    def write_probability(self, folder: Path, label: str, probability: np.ndarray) -> None:
        """Write probability/LABEL/CASE.dcm from a label's probability map (z, y, x)."""
        index = self._case.labels.index(label)
        # It is rounded first, so that a frame whose probabilities all round to 0 is left out.
        pixels = self._to_frames(np.round(probability.clip(0, 1) * _QUANTIZER) / np.float32(_QUANTIZER))
        path = folder / probability_name(label, self._case.name)
        segments = [_describe(1, label, index, "AUTOMATIC")]
        self._write(path, pixels, segments, f"nnU-Net probability of {label}", _MASK_SERIES_NUMBER + 1 + index)

    def _to_frames(self, array: np.ndarray) -> np.ndarray:
        """Turn an array (z, y, x) of the case into (frames, rows, columns). Outside the case they are 0."""
        slices = self._placement.to_slices.view(array)
        if self._placement.resampled:
            return np.ascontiguousarray(slices)
        frames = np.zeros((len(slices), *self._placement.stack.shape), array.dtype)
        for number, voxels in enumerate(slices):
            frames[number][self._placement.window(number)] = voxels
        return frames

    def _write(
        self,
        path: Path,
        pixels: np.ndarray,
        segments: Sequence[highdicom.seg.SegmentDescription],
        description: str,
        series_number: int,
    ) -> None:
        """Write what `_to_frames` gave: floats as a probability, and otherwise as binary segments.

        The UIDs follow from the content, so that an archive knows a file that is exported again.
        """
        pixel_hash = hashlib.sha256(pixels.data.cast("B")).hexdigest()
        content = [pixel_hash, description, str(self._positions.tolist()), *map(str, segments)]
        content += [f"{source.SeriesInstanceUID} {source.SOPInstanceUID}" for source in self._sources]
        slice_spacing, *pixel_spacing = voxel_sizes(self._placement.affine).tolist()
        seg = highdicom.seg.Segmentation(
            source_images=self._sources,
            pixel_array=pixels,
            segmentation_type="FRACTIONAL" if pixels.dtype.kind == "f" else "BINARY",
            segment_descriptions=segments,
            series_instance_uid=generate_uid(entropy_srcs=["series", *content]),
            series_number=series_number,
            series_description=_long_string(description),
            sop_instance_uid=generate_uid(entropy_srcs=["instance", *content]),
            instance_number=1,
            manufacturer="nnunet-unc",
            manufacturer_model_name="nnunet-unc",
            software_versions=__version__,
            device_serial_number="0",
            max_fractional_value=_QUANTIZER,
            content_label="NNUNET",
            content_description="For research use; not a medical device",
            specific_character_set="ISO_IR 192",
            pixel_measures=highdicom.PixelMeasuresSequence(pixel_spacing, slice_spacing, slice_spacing),
            plane_positions=[
                highdicom.PlanePositionSequence("PATIENT", position) for position in self._positions.tolist()
            ],
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        seg.save_as(path)
