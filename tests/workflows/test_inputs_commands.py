"""Unusual but valid inputs go through the commands, and come out where their images are."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import fakes
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import nnunet_unc
from nnunet_unc.io.nnunet.readers import Reader
from nnunet_unc.report import figures

QFORM = fakes.oblique()
SFORM = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.05, 0.03, 0.08), [6, -9, 12]) @ QFORM
IMAGE = 100 + 20 * fakes.noise((8, 16, 15))


def save_with_forms(path, array, sform=SFORM, qform=QFORM):
    """Write an image that was coregistered by its header: the qform is the scanner's, and the sform is the new."""
    image = nibabel.Nifti1Image(array.T, None)
    image.set_qform(qform, "scanner")
    image.set_sform(sform, "aligned")
    path.parent.mkdir(exist_ok=True)
    nibabel.save(image, path)


@pytest.fixture
def predict(cli, tmp_path):
    """Predicts a folder with a new model that always has the same weights."""

    def run(folder, reader="SimpleITKIO", ending=".nii.gz", status=0):
        model = tmp_path / f"model_{reader}{ending}"
        shutil.rmtree(model, ignore_errors=True)
        fakes.make_model(model, fakes.plans_json(reader), fakes.dataset_json(ending=ending), folds=[0], drift=0.5)
        out = Path(tempfile.mkdtemp(dir=tmp_path))
        sys.stderr.reconfigure(errors="backslashreplace")  # as a real one is, unlike the one that pytest captures
        printed = cli("predict", "-m", model, "-i", folder, "-o", out, "--disable_tta", status=status)
        return printed if status else out

    return run


@pytest.fixture
def dice(monkeypatch, tmp_path):
    """Gives the Dice of each case of a report, which is made without its figures."""
    monkeypatch.setattr(figures, "_render", lambda *_, **__: {"png": b""})

    def report(run, references, **options):
        nnunet_unc.write_report([run], references, tmp_path / "report", workers=0, **options)
        return fakes.table(tmp_path / "report/cases.csv").set_index("case")["dice"].to_dict()

    return report


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient"])
def test_outputs_overlay_an_image_whose_sform_is_not_its_qform(reader, predict, tmp_path):
    save_with_forms(image := tmp_path / "in/a_0000.nii.gz", IMAGE)
    out = predict(image.parent, reader)
    outputs = list(out.rglob("*.nii.gz"))
    assert len(outputs) == 5
    for output in outputs:
        np.testing.assert_array_equal(nibabel.load(output).get_sform(), nibabel.load(image).get_sform())
        np.testing.assert_array_equal(nibabel.load(output).get_qform(), nibabel.load(image).get_qform())
        assert sitk.ReadImage(output).GetOrigin() == sitk.ReadImage(image).GetOrigin()
    lesions, numbers = fakes.table(out / "lesions.csv"), fakes.load(out / "lesions/lesion/a.nii.gz").T
    assert len(lesions)
    centres = ndimage.center_of_mass(numbers > 0, numbers, lesions["lesion"])
    np.testing.assert_allclose(lesions[["x", "y", "z"]], nibabel.affines.apply_affine(SFORM, centres), atol=1e-4)


def test_references_from_sform_and_qform_software_are_aligned(dice, tmp_path):
    probability = fakes.blobs(1)[0]
    mask, cases = (probability > 0.5).astype(np.uint8), ["both", "qform", "sform", "turned"]
    run = fakes.make_stock_folder(tmp_path / "run", dict.fromkeys(cases, probability))
    for case in cases:
        save_with_forms(run / f"{case}.nii.gz", mask)
    save_with_forms(tmp_path / "truth/both.nii.gz", mask)
    fakes.save(tmp_path / "truth/qform.nii.gz", mask, QFORM)
    fakes.save(tmp_path / "truth/sform.nii.gz", mask, SFORM)
    fakes.reorient(fakes.save(tmp_path / "truth/turned.nii.gz", mask, SFORM), [(2, 1), (0, -1), (1, 1)])
    assert dice(run, tmp_path / "truth") == dict.fromkeys(cases, 1)


def test_channels_that_were_coregistered_apart_are_refused(tmp_path):
    files = [tmp_path / "a_0000.nii.gz", tmp_path / "a_0001.nii.gz"]
    save_with_forms(files[0], IMAGE)
    save_with_forms(files[1], IMAGE, sform=SFORM @ nibabel.affines.from_matvec(np.eye(3), [1, 0, 0]))
    with pytest.raises(nnunet_unc.UserError, match="is not on the grid"):
        Reader("SimpleITKIO").read(files)


def test_other_endings_units_and_names_give_the_same_maps(predict, tmp_path):
    plain = fakes.save(tmp_path / "plain/a_0000.nii.gz", IMAGE, QFORM)
    expected = nibabel.load(predict(plain.parent) / "probability/lesion/a.nii.gz")
    for ending in (".mhd", ".nhdr", ".seg.nrrd"):
        (folder := tmp_path / ending[1:]).mkdir()
        sitk.WriteImage(sitk.ReadImage(plain), folder / f"a_0000{ending}")
        written = sitk.ReadImage(predict(folder, ending=ending) / f"probability/lesion/a{ending}")
        np.testing.assert_allclose(sitk.GetArrayFromImage(written), expected.get_fdata().T, atol=1e-5)
        np.testing.assert_allclose(written.GetOrigin(), sitk.ReadImage(plain).GetOrigin())

    (folder := tmp_path / "mgz").mkdir()
    nibabel.save(nibabel.MGHImage(IMAGE.T, QFORM), folder / "a_0000.mgz")
    written = nibabel.load(predict(folder, "NibabelIO", ".mgz") / "probability/lesion/a.mgz")
    np.testing.assert_allclose(written.get_fdata(), expected.get_fdata(), atol=1e-5)
    np.testing.assert_array_equal(written.affine, nibabel.load(folder / "a_0000.mgz").affine)

    (folder := tmp_path / os.fsdecode(b"gem\xe4\xdf")).mkdir()
    latin_1, micron = os.fsdecode(b"M\xfcller"), nibabel.Nifti1Image(IMAGE.T, np.diag([1000, 1000, 1000, 1]) @ QFORM)
    micron.header.set_xyzt_units("micron")
    nibabel.save(micron, folder / "micron_0000.nii.gz")
    nibabel.save(nibabel.Nifti2Image(IMAGE.T, QFORM), folder / "two_0000.nii.gz")
    shutil.copy(plain, folder / f"{latin_1}_0000.nii.gz")
    out = predict(folder)
    for case in ("micron", "two", latin_1):
        np.testing.assert_allclose(
            nibabel.load(out / f"probability/lesion/{case}.nii.gz").get_fdata(), expected.get_fdata(), atol=1e-5
        )
    volumes = fakes.table(out / "cases.csv")["volume_ml"]
    np.testing.assert_allclose(volumes, [(expected.get_fdata() > 0.5).sum() / 1000] * 3, rtol=1e-5)


def test_messages_name_the_true_cause_and_spare_raw_data(predict, tmp_path):
    folder = tmp_path / "in"
    for name in ("scan_0001", "scan_0004", "extra_0000", "extra_0001"):
        fakes.save(folder / f"{name}.nii.gz", IMAGE)
    fakes.save(folder / "holes_0000.nii.gz", np.where(IMAGE > 130, np.nan, IMAGE))
    wrong_unit = nibabel.Nifti1Image(IMAGE.T, QFORM)
    wrong_unit.header.set_xyzt_units("micron")
    nibabel.save(wrong_unit, folder / "tiny_0000.nii.gz")
    causes = dict(line.strip().split(": ", 1) for line in predict(folder, status=1).splitlines() if line[:2] == "  ")
    assert "name it scan_0001_0000.nii.gz" in causes["scan"]
    assert "one channel more" in causes["extra"]
    assert "holds NaN" in causes["holes"]
    assert "too small" in causes["tiny"] and "unit" in causes["tiny"]
    assert not any(word in cause.lower() for cause in causes.values() for word in ("remove", "delete", "split"))


def test_a_report_on_slicer_references_with_a_bids_table(dice, tmp_path):
    probability, cases = fakes.blobs(1)[0], [f"sub-{number}_ses-1" for number in range(5)]
    probability[:2] = 0
    run = fakes.make_stock_folder(tmp_path / "run", dict.fromkeys(cases, probability), affine=QFORM)
    (tmp_path / "truth").mkdir()
    for case in cases:
        cropped = 4 * sitk.ReadImage(run / f"{case}.nii.gz")[:, :, 2:]
        cropped.SetMetaData("Segment0_Name", "Lesion")
        cropped.SetMetaData("Segment0_LabelValue", "4")
        sitk.WriteImage(cropped, tmp_path / f"truth/{case}.seg.nrrd")
    rows = [f"sub-{number}\t{sex}" for number, sex in enumerate(["F", "F", "M", "M", "n/a"])]
    (table := tmp_path / "participants.tsv").write_text("\n".join(["participant_id\tsex", *rows]))
    assert dice(run, tmp_path / "truth", cases=table) == dict.fromkeys(cases, 1)
    subgroups = (tmp_path / "report/subgroups.csv").read_text()
    assert ",sex,F," in subgroups and ",sex,M," in subgroups
    assert "n/a" not in subgroups and "unknown" not in subgroups
