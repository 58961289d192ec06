"""Synthetic DICOM series, and a reader of DICOM SEG, made without the package under test."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from nibabel.eulerangles import euler2mat
from pydicom.uid import CTImageStorage, EnhancedMRImageStorage, ExplicitVRLittleEndian, generate_uid

PIXEL_SPACING = (0.8, 1.25)
ALONG_ROW, ALONG_COLUMN, NORMAL = euler2mat(0.2, -0.15, 0.1).T
ORIGIN = np.array([-11.5, 20.25, 7])


def positions(depths, tilt=0.0):
    """The LPS position of each slice. With a gantry `tilt`, they slide along their columns."""
    return [ORIGIN + depth * (NORMAL + np.tan(np.radians(tilt)) * ALONG_COLUMN) for depth in depths]


def affine(gap=2.5):
    """The NIfTI affine of an even series whose array is (slices, rows, columns)."""
    lps = np.eye(4)
    lps[:3] = np.transpose([ALONG_ROW * PIXEL_SPACING[1], ALONG_COLUMN * PIXEL_SPACING[0], NORMAL * gap, ORIGIN])
    return np.diag([-1, -1, 1, 1]) @ lps


def item(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def _decimals(values):
    return [f"{value:.6f}" for value in values]


def write_series(folder, pixels, places=None, patient="P1", enhanced=False, **changes):
    """Write int16 `pixels` (slices, rows, columns) under names that are not in the order of the slices.

    An attribute in `changes` that is None is left out. Returns the UID of the series.
    """
    folder.mkdir(parents=True, exist_ok=True)
    places = positions(2.5 * np.arange(len(pixels))) if places is None else places
    orientation = {"ImageOrientationPatient": _decimals([*ALONG_ROW, *ALONG_COLUMN])}
    measures = {"PixelSpacing": list(PIXEL_SPACING), "SliceThickness": 3, "SpacingBetweenSlices": -1}
    common = {
        "SpecificCharacterSet": "ISO_IR 100",
        "SOPClassUID": EnhancedMRImageStorage if enhanced else CTImageStorage,
        "Modality": "MR" if enhanced else "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientID": patient,
        "PatientName": f"Müller^{patient}",
        "StudyInstanceUID": generate_uid(entropy_srcs=["study", patient]),
        "FrameOfReferenceUID": generate_uid(entropy_srcs=["frame", patient]),
        "SeriesInstanceUID": generate_uid(entropy_srcs=[str(folder)]),
        "SeriesNumber": 2,
    }
    if enhanced:
        groups = [
            item(
                PlanePositionSequence=[item(ImagePositionPatient=_decimals(place))],
                PlaneOrientationSequence=[item(**orientation)],
                PixelMeasuresSequence=[item(**measures)],
            )
            for place in places
        ]
        files = [(pixels, {"NumberOfFrames": len(pixels), "PerFrameFunctionalGroupsSequence": groups})]
    else:
        files = [
            (plane, {"ImagePositionPatient": _decimals(place), **orientation, **measures})
            for plane, place in zip(pixels, places, strict=True)
        ]
    for number, (content, geometry) in enumerate(files):
        instance = generate_uid(entropy_srcs=[str(folder), str(number)])
        attributes = {**common, **geometry, "SOPInstanceUID": instance, "InstanceNumber": number + 1, **changes}
        dataset = item(**{key: value for key, value in attributes.items() if value is not None})
        dataset.set_pixel_data(content.astype(np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.file_meta.MediaStorageSOPClassUID = common["SOPClassUID"]
        dataset.file_meta.MediaStorageSOPInstanceUID = instance
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.preamble = bytes(128)
        dataset.save_as(folder / instance[-12:])
    return common["SeriesInstanceUID"]


def run(program, *arguments):
    """Run dcm2niix or a program of dcmqi, which pip installs beside Python."""
    done = subprocess.run([Path(sys.executable).with_name(program), *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def read_with_dcmqi(path, like):
    """Return each segment of a SEG by its number, as dcmqi reads it, on the voxels of the image file `like`.

    Every voxel of a segment must lie on one of those.
    """
    folder = path.parent.parent / f"dcmqi_{path.stem}"
    folder.mkdir()
    run("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", folder, "--outputType", "nrrd")
    reference, segments = sitk.ReadImage(like), {}
    for file in folder.glob("*.nrrd"):
        image = sitk.ReadImage(file)
        values = sitk.GetArrayFromImage(image)
        indices = np.argwhere(values)
        mapping = np.linalg.solve(_index_to_lps(reference), _index_to_lps(image))
        targets = (indices[:, ::-1] @ mapping[:3, :3].T + mapping[:3, 3])[:, ::-1]
        assert np.abs(targets - targets.round()).max(initial=0) < 0.01 and targets.min(initial=0) > -0.5
        segments[int(file.stem)] = np.zeros(reference.GetSize()[::-1], values.dtype)
        segments[int(file.stem)][*targets.round().astype(int).T] = values[*indices.T]
    return segments


def _index_to_lps(image):
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()])
    return matrix
