"""`triage`'s one pass over a case. It reads no image or map where the case's record says enough."""

import math
from dataclasses import dataclass

from nnunet_unc.calibration.case_model import CaseSignals
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.records import CaseRecord


@dataclass(frozen=True)
class TriageCase:
    """What is known of a case without a reference.

    Attributes:
        record: its record, without the tables of its lesions.
        scan: what is known of its image, or None if that was never checked and is not available.
        edited: whether its mask was edited by hand.
        voxel_ml: the volume of a voxel, or NaN for an image without units.
        rows: for each label, its row of cases.csv.
        signals: for each label that has a probability map, what that says about the mask.
    """

    record: CaseRecord
    scan: ScanRecord | None
    edited: bool
    voxel_ml: float
    rows: dict[str, dict[str, float]]
    signals: dict[str, CaseSignals]

    @classmethod
    def read(cls, images: ResultImages, name: str) -> "TriageCase":
        """Read the case `name` of the result that `images` belongs to."""
        result = images.result
        record = result.record(name)
        scan = images.scan_record(name, record)
        short_record = record.model_copy(update={"tables": {}})
        if record.mask and result.mask_checksums(name).items() <= record.checksums.items():
            rows = {label: record.case_row(label) for label in result.labels}
            return cls(short_record, scan, record.edited, _voxel_ml(record), rows, record.signals)

        case = result.case(name)
        rows = {}
        signals = {}
        for label in result.labels:
            assessment = case.assessment(label)
            rows[label] = assessment.case | {"volume_voxels": int(assessment.lesions.components.sizes.sum())}
            if case.has("probability", label):
                signals[label] = case.signals(label, assessment)
        return cls(short_record, scan, case.edited, case.grid.voxel_ml, rows, signals)


def _voxel_ml(record: CaseRecord) -> float:
    return math.nan if record.mask is None or record.mask.voxel_ml is None else record.mask.voxel_ml
