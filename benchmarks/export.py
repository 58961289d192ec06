"""`export` on a real CT with the organs that TotalSegmentator found in it, beside dcmqi and slicerio."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import fakes
import numpy as np
import pydicom
import SimpleITK as sitk
import slicerio
from measure import call, command, show

import nnunet_unc

_TISSUE = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}


def _make_case(folder: Path, data: Path) -> tuple[Path, int]:
    """Convert the series, and make a stock folder of its mask. Returns the series and the number of organs."""
    source = data / "dicom/ct_abdomen"
    series = shutil.copytree(source / "series", folder / "series", copy_function=shutil.copyfile)
    _add_uids(series)
    (folder / "images").mkdir()
    command("-z", "y", "-f", "ct_0000", "-o", folder / "images", series, program="dcm2niix")
    image = sitk.ReadImage(folder / "images/ct_0000.nii.gz")
    organs = sitk.Resample(
        sitk.ReadImage(source / "totalseg_output.nii.gz"), image, interpolator=sitk.sitkNearestNeighbor
    )
    values, numbered = np.unique(sitk.GetArrayFromImage(organs), return_inverse=True)
    mask = sitk.GetImageFromArray(numbered.astype(np.uint8))
    mask.CopyInformation(image)
    labels = {"background": 0} | {f"organ {number}": number for number in range(1, len(values))}
    fakes.describe(folder / "masks", dataset=fakes.dataset_json(labels))
    sitk.WriteImage(mask, folder / "masks/ct.nii.gz")
    return series, len(values) - 1


def _add_uids(series: Path) -> None:
    """The series' UIDs were emptied, and dcmqi cannot do without them."""
    for path in series.iterdir():
        image = pydicom.dcmread(path)
        image.SOPClassUID = image.file_meta.MediaStorageSOPClassUID
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID
        image.StudyInstanceUID, image.SeriesInstanceUID = "2.25.1", "2.25.2"
        image.save_as(path)


def _dcmqi_metadata(path: Path, organs: int) -> Path:
    segment = {
        "SegmentedPropertyCategoryCodeSequence": _TISSUE,
        "SegmentedPropertyTypeCodeSequence": _TISSUE,
        "SegmentAlgorithmType": "MANUAL",
    }
    segments = [{"labelID": number, "SegmentLabel": f"organ {number}", **segment} for number in range(1, organs + 1)]
    path.write_text(json.dumps({"SeriesNumber": "9000", "InstanceNumber": "1", "segmentAttributes": [segments]}))
    return path


def _ours(folder: Path, options: dict[str, object]) -> Callable[[], object]:
    export = nnunet_unc.export
    return lambda: export(folder / "masks", folder / "ours", **options)


def _slicerio(folder: Path, organs: int) -> Callable[[], None]:
    def convert() -> None:
        segmentation = slicerio.read_segmentation(str(folder / "masks/ct.nii.gz"))
        segmentation["segments"] = [
            {"labelValue": number, "name": f"organ {number}"} for number in range(1, organs + 1)
        ]
        slicerio.write_segmentation(str(folder / "peer.seg.nrrd"), segmentation)

    return convert


def run(folder: Path, data: Path) -> None:
    """Time both formats. Unlike its peers, ours also searches for the series and compares its pixels."""
    series, organs = _make_case(folder, data)
    name = f"512x512x20, {organs} organs"
    ours = call(_ours, folder, {"format": "slicer"}, repeats=2)
    show(f"export slicer, {name}", ours, "slicerio", call(_slicerio, folder, organs, repeats=2))

    peer = command(
        *("--inputImageList", folder / "masks/ct.nii.gz", "--inputDICOMDirectory", series),
        *("--inputMetadata", _dcmqi_metadata(folder / "meta.json", organs), "--outputDICOM", folder / "peer.dcm"),
        program="itkimage2segimage",
    )
    options = {"format": "dicom-seg", "source": series}
    show(f"export dicom-seg, {name}", call(_ours, folder, options, repeats=2), "dcmqi", peer)
    compared = call(_ours, folder, options | {"images": folder / "images"}, repeats=2)
    show("  and comparing the pixels, in JPEG 2000", compared, "dcmqi, which does not", peer)
    flags = ["--format", "dicom-seg", "--source", series, "--images", folder / "images"]
    show("  the same as a command", command("export", "-i", folder / "masks", *flags, "-o", folder / "command"))
