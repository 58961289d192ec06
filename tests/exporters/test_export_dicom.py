"""`export --format dicom-seg`, read back by dcmqi and by plain pydicom."""

import shutil

import dicom_fakes
import fakes
import nibabel
import numpy as np
import pydicom
import pytest
from dicom_fakes import read_with_dcmqi, write_series
from scipy import ndimage

import nnunet_unc

SHAPE = (6, 15, 13)
PIXELS = [(1000 * fakes.noise(SHAPE, seed)).astype(np.int16) for seed in range(3)]


def probability_of(image):
    """A prediction that follows the intensities, so that it can be checked against a series' own pixels."""
    return np.where(image > 500, 0.8, np.where(image > 0, 0.2, 0))


def add_case(root, case, image, affine=None, labels=fakes.LESION, heads=None):
    affine = dicom_fakes.affine() if affine is None else affine
    fakes.save(root / f"images/{case}_0000.nii.gz", image, affine)
    fakes.make_stock_folder(root / "result", {case: probability_of(image) if heads is None else heads}, labels, affine)


@pytest.fixture
def export(tmp_path, cli):
    def run(*flags, images=True, status=0, source=tmp_path / "dicom"):
        flags += ("--images", tmp_path / "images") if images else ()
        common = ["-i", tmp_path / "result", "--format", "dicom-seg", "--source", source, "-o", tmp_path / "out"]
        return cli("export", *common, *flags, status=status)

    return run


def frames_with_their_sources(path, source):
    """Yield each frame of a SEG with the pixels of the image that it refers to, whose position it must have."""
    seg = pydicom.dcmread(path)
    images = [pydicom.dcmread(file) for file in source.rglob("*") if file.is_file()]
    by_uid = {image.file_meta.MediaStorageSOPInstanceUID: image for image in images}
    for frame, groups in zip(
        seg.pixel_array.reshape(-1, seg.Rows, seg.Columns), seg.PerFrameFunctionalGroupsSequence, strict=True
    ):
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        image = by_uid[reference.ReferencedSOPInstanceUID]
        pixels, geometry = image.pixel_array, image
        if "ReferencedFrameNumber" in reference:
            pixels = pixels[reference.ReferencedFrameNumber - 1]
            geometry = image.PerFrameFunctionalGroupsSequence[
                reference.ReferencedFrameNumber - 1
            ].PlanePositionSequence[0]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == geometry.ImagePositionPatient
        assert reference.SpatialLocationsPreserved == "YES"
        yield frame, pixels


@pytest.mark.parametrize("enhanced", [False, True])
@pytest.mark.parametrize("order", [[[0, 1], [1, 1], [2, 1]], [[0, -1], [1, 1], [2, -1]], [[2, 1], [0, -1], [1, -1]]])
def test_every_voxel_is_on_its_pixel_in_any_axis_order(order, enhanced, tmp_path, export):
    shuffled = [3, 0, 5, 1, 4, 2]
    places = dicom_fakes.positions(2.5 * np.array(shuffled))
    write_series(tmp_path / "dicom", PIXELS[0][shuffled], places, enhanced=enhanced)
    fakes.reorient(fakes.save(tmp_path / "turned.nii", PIXELS[0], dicom_fakes.affine()), order)
    turned = nibabel.load(tmp_path / "turned.nii")
    add_case(tmp_path, "a", np.array(turned.dataobj).T, turned.affine)
    export("--probability")
    masks = list(frames_with_their_sources(tmp_path / "out/a.dcm", tmp_path / "dicom"))
    assert all(np.array_equal(frame, pixels > 500) for frame, pixels in masks)
    assert sum(frame.sum() for frame, _ in masks) == (PIXELS[0] > 500).sum()
    levels = list(frames_with_their_sources(tmp_path / "out/probability/lesion/a.dcm", tmp_path / "dicom"))
    assert len(levels) == 6 and all(np.array_equal(frame, 255 * probability_of(pixels)) for frame, pixels in levels)
    assert pydicom.dcmread(tmp_path / "out/a.dcm").PatientName == "Müller^P1"


@pytest.mark.parametrize("labels", [{"background": 0, "left/é": 1, "absent": 2, "x" * 70: 3}, fakes.REGIONS])
def test_dcmqi_reads_classes_and_regions_of_a_cropped_case(labels, tmp_path, export):
    write_series(tmp_path / "dicom", PIXELS[0])
    image = PIXELS[0][1:5, 2:, :9]
    mask = np.select([image > 900, image > 0], [3, 1]) * (np.arange(4) != 1)[:, None, None]
    if labels is fakes.REGIONS:
        heads = wanted = [mask >= value for value in (1, 2, 3)]
    else:
        heads = [mask == value for value in range(4)]
        wanted = heads[1:]
    shift = nibabel.affines.from_matvec(np.eye(3), [0, 2, 1])
    add_case(tmp_path, "a", image, dicom_fakes.affine() @ shift, labels, heads)
    export()
    segments = read_with_dcmqi(tmp_path / "out/a.dcm", tmp_path / "result/a.nii.gz")
    for number, voxels in enumerate(wanted, 1):
        assert np.array_equal(segments.get(number, 0 * mask) > 0, voxels)
    written = [segment.SegmentLabel for segment in pydicom.dcmread(tmp_path / "out/a.dcm").SegmentSequence]
    assert written == [name[:64] for name in labels][1:]


def series_of(path):
    return pydicom.dcmread(path).ReferencedSeriesSequence[0].SeriesInstanceUID


def test_series_with_one_geometry_are_told_apart_by_their_pixels(tmp_path, export):
    write_series(tmp_path / "dicom/a/other sequence", PIXELS[2], patient="A")
    first = write_series(tmp_path / "dicom/b/1", PIXELS[0], patient="A", RescaleSlope=2, RescaleIntercept=-1024)
    second = write_series(tmp_path / "dicom/a/1", PIXELS[1], patient="B")
    shutil.copytree(tmp_path / "dicom/a/1", tmp_path / "dicom/copy")
    (tmp_path / "dicom/notes.txt").write_text("not DICOM")
    (tmp_path / "dicom/loop").symlink_to(tmp_path / "dicom")
    add_case(tmp_path, "a", PIXELS[0])
    add_case(tmp_path, "b", PIXELS[1])
    assert "Both the series" in export(images=False, status=2) and not list(tmp_path.glob("out/*.dcm"))
    export()
    assert [series_of(tmp_path / f"out/{case}.dcm") for case in "ab"] == [first, second]
    assert [pydicom.dcmread(tmp_path / f"out/{case}.dcm").PatientID for case in "ab"] == ["A", "B"]

    write_series(tmp_path / "dicom/pseudonym", PIXELS[1], patient="C")
    assert "b: Both the series" in export(status=1)


def test_many_series_are_written_in_processes(tmp_path, export, monkeypatch):
    monkeypatch.setattr("nnunet_unc.workflows.export._MIN_SERIES_FOR_PROCESSES", 2)
    series = []
    for case, pixels, gap in zip("ab", PIXELS, (2.5, 4), strict=False):
        places = dicom_fakes.positions(gap * np.arange(len(pixels)))
        series.append(write_series(tmp_path / "dicom" / case, pixels, places, patient=case))
        add_case(tmp_path, case, pixels, dicom_fakes.affine(gap))
    assert "The images of 2 case(s) are not at hand" in export("-np", 2, images=False)
    assert "not at hand" not in export("-np", 2)
    assert [series_of(tmp_path / f"out/{case}.dcm") for case in "ab"] == series


def test_the_only_series_is_not_taken_for_another_patient(tmp_path, export):
    write_series(tmp_path / "dicom", PIXELS[0])
    add_case(tmp_path, "a", PIXELS[0])
    assert "only their position" in export(images=False)
    shutil.rmtree(tmp_path / "out")
    add_case(tmp_path, "b", PIXELS[0] + PIXELS[1] // 20)
    assert "The case b lies in the series" in export(images=False, status=2)
    assert "b: The case has the position of" in export(status=1)
    assert [path.name for path in tmp_path.glob("out/*.dcm")] == ["a.dcm"]


def test_the_right_echo_of_a_series_is_referred_to(tmp_path, export):
    echoes = np.stack(PIXELS[:2], axis=1).reshape(-1, *SHAPE[1:])
    write_series(tmp_path / "dicom", echoes, dicom_fakes.positions(np.repeat(2.5 * np.arange(6), 2)))
    add_case(tmp_path, "a", PIXELS[1])
    export()
    frames = list(frames_with_their_sources(tmp_path / "out/a.dcm", tmp_path / "dicom"))
    assert frames and all(np.array_equal(frame, pixels > 500) for frame, pixels in frames)


@pytest.mark.parametrize(
    ("slices", "change", "cause"),
    [
        ([0, 1, 2, 4, 5], np.eye(4), "no image for 1 of the case's 6 slices"),
        ([0, 1, 2, 3], np.eye(4), "no image for 2 of the case's 6 slices"),
        (range(6), nibabel.affines.from_matvec(np.eye(3), [0, 0, 0.2]), "up to 0.5 mm off"),
        (range(6), nibabel.affines.from_matvec(np.eye(3), [1, 0, 0]), "beyond the edge"),
        (range(6), nibabel.affines.from_matvec(np.eye(3), [0, 0, 45]), "lies 100 mm from the case"),
        (range(6), np.diag([2, 2, 1, 1]), "0.8 x 1.25 mm, and those of the case 1.6 x 2.5 mm"),
        (range(6), np.diag([1, 1, 2, 1]), "up to 2.5 mm off"),
        (range(6), nibabel.affines.from_matvec(np.diag([1, -1, 1]), [0, 14, 0]), "shows another image"),
    ],
)
def test_a_series_that_does_not_fit_is_refused_with_the_cause(slices, change, cause, tmp_path, export):
    write_series(tmp_path / "dicom", PIXELS[0][slices], dicom_fakes.positions(2.5 * np.array(slices)))
    add_case(tmp_path, "a", PIXELS[0], dicom_fakes.affine() @ change)
    assert cause in export(status=2) and not list(tmp_path.glob("out/*.dcm"))


def test_the_cause_is_given_for_the_series_that_is_most_alike(tmp_path, export):
    write_series(tmp_path / "dicom/near", PIXELS[1], PixelSpacing=[1, 1])
    write_series(tmp_path / "dicom/own", PIXELS[0][:1])
    add_case(tmp_path, "a", PIXELS[0])
    assert "own, but it has no image for 5" in export(status=2)


def test_a_turned_case_is_refused(tmp_path, export):
    write_series(tmp_path / "dicom", PIXELS[0])
    turn = nibabel.affines.from_matvec(
        nibabel.quaternions.angle_axis2mat(np.radians(3), dicom_fakes.NORMAL * [-1, -1, 1])
    )
    add_case(tmp_path, "a", PIXELS[0], turn @ dicom_fakes.affine())
    assert "turned by 3 degrees" in export(status=2)


def test_an_anonymised_series_and_an_empty_mask(tmp_path, export):
    emptied = dict.fromkeys(["SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID"], "")
    removed = dict.fromkeys(["PatientID", "PatientName", "SliceThickness", "SeriesNumber"])
    for case, pixels in zip("ab", PIXELS, strict=False):
        write_series(tmp_path / "dicom" / case, pixels, **emptied, **removed, PatientSex="U")
        add_case(tmp_path, case, pixels, heads=probability_of(pixels) * (case == "a"))
    assert "an archive will not link" in export()
    first, second = (pydicom.dcmread(tmp_path / f"out/{case}.dcm") for case in "ab")
    assert first.StudyInstanceUID != second.StudyInstanceUID and not second.pixel_array.any()
    frames = list(frames_with_their_sources(tmp_path / "out/a.dcm", tmp_path / "dicom/a"))
    assert frames and all(np.array_equal(frame, pixels > 500) for frame, pixels in frames)

    export()
    assert pydicom.dcmread(tmp_path / "out/a.dcm").SOPInstanceUID == first.SOPInstanceUID
    fakes.make_stock_folder(tmp_path / "result", {"a": np.ones(SHAPE)}, affine=dicom_fakes.affine())
    export()
    assert pydicom.dcmread(tmp_path / "out/a.dcm").SOPInstanceUID != first.SOPInstanceUID


def test_a_damaged_file_is_named(tmp_path, export):
    write_series(tmp_path / "dicom", PIXELS[0])
    add_case(tmp_path, "a", PIXELS[0])
    damaged = min((tmp_path / "dicom").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert damaged.name in export(status=2)


def test_refusals(tmp_path, export, cli):
    add_case(tmp_path, "a", PIXELS[0])
    common = ["export", "-i", tmp_path / "result", "-o", tmp_path / "out", "--format"]
    assert "with --source" in cli(*common, "dicom-seg", status=2)
    assert "belong to --format dicom-seg" in cli(*common, "slicer", "--probability", status=2)
    assert "belongs to --format slicer" in export("--max-doubtful", 3, status=2)
    assert "hold no DICOM image" in export(source=tmp_path / "images", status=2)
    with pytest.raises(nnunet_unc.UserError, match="no format 'nifti'"):
        nnunet_unc.export(tmp_path / "result", tmp_path / "out", format="nifti")


def convert(series, root, volumes):
    """Convert a series with dcm2niix, and make a case of each of `volumes`: the name of a file, and a time point."""
    (root / "converted").mkdir()
    dicom_fakes.run("dcm2niix", "-z", "n", "-f", "scan", "-o", root / "converted", series)
    for case, (name, time) in volumes.items():
        converted = nibabel.load(root / "converted" / f"{name}.nii")
        image = np.array(converted.dataobj if time is None else converted.dataobj[..., time]).T
        bright = (image > np.quantile(image[::2, ::3, ::3], 0.97)) * np.float32(0.8)
        fakes.make_stock_folder(root / "result", {case: bright})
        for path, voxels in ((f"images/{case}_0000.nii", image), (f"result/{case}.nii.gz", (bright > 0).astype("u1"))):
            (root / path).parent.mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels.T, None, converted.header, dtype=voxels.dtype), root / path)


@pytest.mark.parametrize(
    ("depths", "tilt", "corrected"),
    [
        ([0, 2, 4, 6, 8, 10], -15, "scan_Tilt_1"),
        ([0, 2, 4, 6, 9, 12], -15, "scan_Tilt_Eq_1"),
        ([0, 2, 4, 7, 10, 13], 0, "scan_Eq_1"),
    ],
)
def test_a_tilted_or_uneven_series_fits_only_the_image_that_dcm2niix_corrected(
    depths, tilt, corrected, tmp_path, export
):
    body = 1000 * fakes.noise((15, 50, 24), smooth=4)
    shifts = np.array(depths) * np.tan(np.radians(tilt)) / dicom_fakes.PIXEL_SPACING[0]
    pixels = np.array(
        [ndimage.shift(body[depth], (-shift, 0))[:40] for depth, shift in zip(depths, shifts, strict=True)]
    )
    places = [[-10, -20, depth / np.cos(np.radians(tilt))] for depth in depths]
    cosines = [1, 0, 0, 0, round(np.cos(np.radians(tilt)), 6), round(np.sin(np.radians(tilt)), 6)]
    for folder, content in (("right", pixels), ("wrong", pixels[:, :, ::-1])):
        series = write_series(
            tmp_path / "dicom" / folder,
            content,
            places,
            folder,
            ImageOrientationPatient=cosines,
            GantryDetectorTilt=-tilt,
            SpacingBetweenSlices=None,
        )
        if folder == "right":
            right = series
    convert(tmp_path / "dicom/right", tmp_path, {"corrected": (corrected, None), "plain": ("scan", None)})
    printed = export(status=1)
    assert (
        "plain: No series fits" in printed
        and ("gantry tilt of 15 degrees" if tilt else "uneven gaps of 2 to 3") in printed
    )
    mask = tmp_path / "result/corrected.nii.gz"
    assert np.array_equal(read_with_dcmqi(tmp_path / "out/corrected.dcm", mask)[1], fakes.load(mask))
    assert series_of(tmp_path / "out/corrected.dcm") == right

    header = nibabel.load(mask).affine
    moved = header @ nibabel.affines.from_matvec(np.eye(3), [0, 0, 0.25])
    add_case(tmp_path, "moved", fakes.load(tmp_path / "images/corrected_0000.nii"), moved)
    assert f"outer slices {nibabel.affines.voxel_sizes(header)[2] / 4:.3g} mm from" in export(status=1)


@pytest.mark.parametrize(
    ("series", "name", "time"),
    [
        ("ct_abdomen/series", "scan", None),
        ("ct_head_tilt/series", "scan_Tilt_Eq_1", None),
        ("mr_enhanced/series", "scan", 3),
        ("dcmqi/ct-3slice", "scan", None),
    ],
)
def test_real_series_are_found_among_all_and_dcmqi_has_every_voxel_in_place(
    series, name, time, real_data, tmp_path, export
):
    convert(real_data / "dicom" / series, tmp_path, {"a": (name, time)})
    export(source=real_data / "dicom")
    mask = fakes.load(tmp_path / "result/a.nii.gz")
    assert mask.any() and np.array_equal(read_with_dcmqi(tmp_path / "out/a.dcm", tmp_path / "result/a.nii.gz")[1], mask)
    if time:
        (instance,) = pydicom.dcmread(tmp_path / "out/a.dcm").ReferencedSeriesSequence[0].ReferencedInstanceSequence
        fourth = pydicom.dcmread(real_data / "dicom" / series / "0252.dcm")
        assert instance.ReferencedSOPInstanceUID == fourth.SOPInstanceUID


def test_the_frames_equal_those_of_dcmqis_own_seg(real_data, tmp_path, export):
    def frames_by_height(path):
        seg = pydicom.dcmread(path)
        places = [
            groups.PlanePositionSequence[0].ImagePositionPatient for groups in seg.PerFrameFunctionalGroupsSequence
        ]
        return {round(place[2], 2): frame.tobytes() for place, frame in zip(places, seg.pixel_array, strict=True)}

    sample = real_data / "dicom/dcmqi"
    fakes.describe(tmp_path / "result", dataset=fakes.dataset_json(ending=".nrrd"))
    shutil.copyfile(sample / "liver_seg.nrrd", tmp_path / "result/a.nrrd")
    export(images=False, source=sample)
    assert frames_by_height(tmp_path / "out/a.dcm") == frames_by_height(sample / "liver.dcm")
