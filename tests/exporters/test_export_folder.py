"""An export folder never mixes patients, and no edit in it is lost."""

import errno
import json
import shutil
import zipfile
from pathlib import Path

import dicom_fakes
import fakes
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_fakes import write_series
from PIL import Image

import nnunet_unc
from nnunet_unc.io.output_folder import OutputFolder

STORED = Path(__file__).parents[1] / "stored"
SHAPE = (6, 15, 13)
PIXELS = [(1000 * fakes.noise(SHAPE, seed)).astype(np.int16) for seed in range(4)]
SCANS = {"alice": {"a": 0, "b": 1}, "bob": {"a": 2, "c": 3}, "grown": {"a": 0, "b": 1, "c": 3}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Results with empty masks on one grid, whose images are on record, and the series of each scan."""
    root = tmp_path_factory.mktemp("patients")
    for number, pixels in enumerate(PIXELS):
        write_series(root / f"dicom/{number}", pixels, patient=f"P{number}")
    for name, scans in SCANS.items():
        make_result(root, name, scans)
    return root


def make_result(root, name, scans):
    for case, number in scans.items():
        fakes.save(root / f"{name}_images/{case}_0000.nii.gz", PIXELS[number], dicom_fakes.affine())
    maps = {case: np.full((2, *SHAPE), 0.01 * (number + 1)) for case, number in scans.items()}
    members = fakes.make_members(root / f"{name}_members", maps, affine=dicom_fakes.affine())
    for member in members:
        arguments = {"list_of_lists_or_source_folder": str(root / f"{name}_images")}
        (member / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    nnunet_unc.combine(members, root / name, workers=1)
    assert nnunet_unc.open_result(root / name).record("a").images


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def slicer(root, out, cli):
    return lambda name, status=0: cli("export", "-i", root / name, "--format", "slicer", "-o", out, status=status)


@pytest.fixture
def dicom(root, out, cli):
    def run(name, *flags, source="dicom", status=0):
        common = ["--format", "dicom-seg", "--source", root / source, "-o", out]
        return cli("export", "-i", root / name, *common, *flags, status=status)

    return run


@pytest.fixture
def apply(root, out, tmp_path, cli):
    def run(name, status=0):
        return cli("apply", "-i", root / name, "--edited", out, "-o", tmp_path / "new", "--overwrite", status=status)

    return run


def paint(path, target=None, *, keep="tags"):
    """Paint one voxel. What is kept of the header is its "tags", only the "segments", or "nothing" of either."""
    voxels, header = nrrd.read(str(path), index_order="C")
    voxels[0, 0, 0] = 1
    dropped = {"tags": "no such field", "segments": "_Tags", "nothing": "Segment"}[keep]
    header = {key: value for key, value in header.items() if dropped not in key}
    nrrd.write(str(path.with_name("painted.nrrd")), voxels, header, index_order="C")
    (target or path).parent.mkdir(parents=True, exist_ok=True)
    path.with_name("painted.nrrd").replace(target or path)


def visible(folder):
    files = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_bytes() for name in sorted(files) if not name.startswith(".")}


def lose_hidden_files(folder):
    shutil.rmtree(folder / ".nnunet-unc")
    (folder / ".nnunet-unc.json").unlink()


def interrupt(done, total):
    raise KeyboardInterrupt


def full_disk(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("keep", ["tags", "segments", "nothing"])
def test_an_edit_goes_only_to_its_own_scan(keep, root, out, tmp_path, slicer, apply):
    slicer("alice")
    paint(out / "a.seg.nrrd", keep=keep)
    edit = (out / "a.seg.nrrd").read_bytes()
    both = f"{out / 'a.seg.nrrd'} belongs to another scan than {root / 'bob/a.nii.gz'}"
    assert both in apply("bob", status=1) and not (tmp_path / "new/a.nii.gz").exists()
    assert both in slicer("bob", status=1) and (out / "a.seg.nrrd").read_bytes() == edit
    assert both in apply("bob", status=1)
    assert "only the name" not in apply("alice")
    assert fakes.load(tmp_path / "new/a.nii.gz").sum() == 1


def test_without_the_hidden_files_tags_tie_an_edit_and_else_the_name_does(out, tmp_path, slicer, apply):
    slicer("alice")
    lose_hidden_files(out)
    (out / "b.seg.nrrd").unlink()
    paint(out / "a.seg.nrrd")
    assert "another scan" in apply("bob", status=1)
    assert "only the name" not in apply("alice")
    paint(out / "a.seg.nrrd", keep="nothing")
    assert "only the name ties the two" in apply("alice")
    assert fakes.load(tmp_path / "new/a.nii.gz").sum() == 1


def test_the_record_is_right_after_an_interruption(root, out, slicer, apply):
    slicer("alice")
    with pytest.raises(KeyboardInterrupt):
        nnunet_unc.export(root / "bob", out, format="slicer", workers=1, progress=interrupt)
    assert (out / "b.seg.nrrd").exists()
    paint(out / "a.seg.nrrd", keep="nothing")
    paint(out / "b.seg.nrrd", keep="nothing")
    printed = apply("alice", status=1)
    assert "a.seg.nrrd belongs to another scan" in printed and "b.seg.nrrd" not in printed


def test_the_record_is_not_written_for_each_case(root, out, monkeypatch):
    notes = []
    write_note = OutputFolder.write_note
    monkeypatch.setattr(OutputFolder, "write_note", lambda self, note: notes.append(note) or write_note(self, note))
    nnunet_unc.export(root / "grown", out, format="slicer")
    assert len(notes) == 2


def test_files_of_0_3_1_still_apply_and_their_folder_is_taken_over(root, out, tmp_path, slicer, apply):
    result = STORED / "format3/result"
    shutil.copytree(STORED / "slicer_0_3_1", out)
    paint(out / "s0.seg.nrrd")
    assert "Only the files" not in apply(result)
    wanted = fakes.load(result / "s0.nii.gz")
    wanted[0, 0, 0] = 1
    assert np.array_equal(fakes.load(tmp_path / "new/s0.nii.gz"), wanted)
    assert "s0.seg.nrrd" in slicer("alice", status=2)

    assert slicer(result).count("was edited") == 1
    assert sorted(json.loads((out / ".nnunet-unc.json").read_text())["scans"]) == ["s1.seg.nrrd", "s2.seg.nrrd"]
    (out / "s0.seg.nrrd").replace(out / "s1.seg.nrrd")
    assert "another mask than" in apply(result, status=1)


def test_a_folder_of_0_3_1_loses_its_other_cases_and_keeps_an_edit_of_another_mask(out, tmp_path, slicer):
    shutil.copytree(STORED / "slicer_0_3_1", out)
    paint(out / "s0.seg.nrrd", out / "a.seg.nrrd")
    printed = slicer("alice", status=1)
    assert "a.seg.nrrd was exported from another mask" in printed and "s2.seg.nrrd" in printed
    assert list(visible(out)) == ["a.seg.nrrd", "b.mrk.json", "b.seg.nrrd"]


@pytest.mark.parametrize("has_ledger", [True, False])
def test_an_edit_under_any_other_name_is_refused(has_ledger, out, tmp_path, slicer, apply):
    slicer("alice")
    if not has_ledger:
        lose_hidden_files(out)
    names = ["a.nrrd", "a.seg (1).nrrd", "a.SEG.nrrd", "a.seg.nhdr", "done/a.seg.nrrd", ".old/deep/a.seg.nrrd", ".a"]
    for name in [*names, "a", "a.seg.nrrd.bak", "a.txt", "a.png", "a.mrml", "a.dcm", "a_0000.nrrd", "z.seg.nrrd"]:
        paint(out / "a.seg.nrrd", out / name)
        assert f"holds {name}. Such a file may hold an edit" in apply("alice", status=2)
        (out / name).unlink()
    fakes.save(out / "a.nii.gz", np.ones(SHAPE, np.uint8))
    fakes.save(out / "b_0000.nii.gz", np.ones(SHAPE, np.uint8))
    with zipfile.ZipFile(out / "scene.mrb", "w") as scene:
        scene.write(out / "a.seg.nrrd", "Data/a.seg.nrrd")
    (out / "scene.mrml").write_text('<MRML><SegmentationStorage id="1" fileName="../a.seg.nrrd"/></MRML>')
    (out / "a.stl").write_text("solid lesion")
    assert "a.nii.gz, a.stl, b_0000.nii.gz, scene.mrb, scene.mrml." in apply("alice", status=2)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("has_ledger", [True, False])
def test_what_holds_no_mask_is_named_and_does_not_block(has_ledger, root, out, slicer, dicom, apply):
    slicer("alice")
    dicom("alice", "--probability")
    for name in (".DS_Store", "._a.seg.nrrd", "Thumbs.db"):
        (out / name).write_bytes(b"\0")
    (out / "loop").symlink_to(out)
    assert "Only the files" not in apply("alice")
    if not has_ledger:
        lose_hidden_files(out)
        assert "a.dcm" in apply("alice")
        shutil.rmtree(out / "probability")
    (out / "notes.txt").write_text("b is hard")
    (out / "scene.mrml").write_text('<MRML><SegmentationStorage id="1" fileName="a.seg.nrrd"/></MRML>')
    Image.new("RGB", (9, 9)).save(out / "scene.png")
    (out / "a.mrk.json").write_text("{}")
    paint(out / "a.seg.nrrd", out / "set_aside/1/a.seg.nrrd")
    shutil.copy(root / "alice_images/a_0000.nii.gz", out)
    sitk.WriteImage(sitk.ReadImage(root / "alice_images/b_0000.nii.gz"), out / "b_0000.nrrd")
    printed = apply("alice")
    for name in ("notes.txt", "scene.mrml", "scene.png", "a.mrk.json", "set_aside", "a_0000.nii.gz", "b_0000.nrrd"):
        assert name in printed


def test_a_picture_beside_a_2d_dataset_may_be_a_mask(out, tmp_path, slicer, apply):
    fakes.describe(tmp_path / "masks", fakes.plans_json("NaturalImage2DIO"), fakes.dataset_json(ending=".png"))
    Image.new("L", (9, 9)).save(tmp_path / "masks/a.png")
    slicer(tmp_path / "masks")
    Image.new("L", (9, 9), 1).save(out / "a.png")
    assert "holds a.png." in apply(tmp_path / "masks", status=2)


def test_the_new_result_may_lie_within_the_folder(root, out, slicer):
    slicer("alice")
    for _ in range(2):
        nnunet_unc.apply(root / "alice", out / "corrected", edited=out)


def test_a_large_wrong_folder_is_refused_after_a_few_files(out, slicer, apply, monkeypatch):
    slicer("alice")
    for number in range(2000):
        (out / f"{number}.bin").touch()
    opened = []
    monkeypatch.setattr(
        "nnunet_unc.results.corrections.slicer_edits.may_hold_mask", lambda path, *_, **__: not opened.append(path)
    )
    assert "and more" in apply("alice", status=2) and len(opened) == 11


def test_a_second_result_replaces_the_first_in_both_formats(out, slicer, dicom):
    slicer("alice")
    dicom("alice", "--probability")
    (out / "mine.seg.nrrd").write_text("not of an export")
    printed = slicer("bob")
    aside = [f"set_aside/1/{name}.dcm" for name in ("a", "b", "probability/lesion/a", "probability/lesion/b")]
    assert list(visible(out)) == ["a.mrk.json", "a.seg.nrrd", "c.mrk.json", "c.seg.nrrd", "mine.seg.nrrd", *aside]
    assert all(name in printed for name in [*aside, "b.seg.nrrd", "b.mrk.json"])
    assert "b." not in (out / ".nnunet-unc.json").read_text()
    dicom("alice")
    assert sorted(path.name for path in out.glob("[a-c].*")) == ["a.dcm", "b.dcm"]


def test_a_folder_that_grows_keeps_its_edits(out, slicer):
    slicer("alice")
    paint(out / "a.seg.nrrd")
    edit = (out / "a.seg.nrrd").read_bytes()
    assert "Removed" not in slicer("grown")
    assert len(visible(out)) == 6 and (out / "a.seg.nrrd").read_bytes() == edit


@pytest.mark.parametrize("name", ["b.seg.nrrd", "b.mrk.json"])
def test_an_edited_leftover_stops_the_export_before_it_writes(name, out, slicer, dicom):
    slicer("alice")
    if name == "b.seg.nrrd":
        paint(out / name)
    else:
        (out / name).write_text("{}")
    before = visible(out)
    assert name in slicer("bob", status=2) and name in dicom("bob", status=2)
    assert visible(out) == before


def test_a_failed_export_withdraws_only_the_files_of_other_scans(out, slicer, monkeypatch):
    slicer("alice")
    before = visible(out)
    monkeypatch.setattr("nnunet_unc.exporters.slicer.write_points", full_disk)
    slicer("alice", status=2)
    assert visible(out) == before
    assert "a.seg.nrrd" in slicer("bob", status=2)
    assert visible(out) == {name: before[name] for name in ("b.mrk.json", "b.seg.nrrd")}


@pytest.mark.parametrize("source", ["dicom/2", "dicom"])
def test_a_seg_that_the_pixels_refute_is_set_aside(source, tmp_path, out, dicom):
    make_result(tmp_path, "one", {"a": 0})
    images = (tmp_path / "one_images").rename(tmp_path / "moved")
    dicom(tmp_path / "one", "--probability", source="dicom/2")
    has_own_series = source == "dicom"
    printed = dicom(tmp_path / "one", "--images", images, source=source, status=0 if has_own_series else 2)
    aside = ["set_aside/1/a.dcm", "set_aside/1/probability/lesion/a.dcm"]
    assert list(visible(out)) == ["a.dcm"] * has_own_series + aside
    assert all(name in printed for name in aside) and "Withdraw them from any archive" in printed
    assert not has_own_series or pydicom.dcmread(out / "a.dcm").PatientID == "P0"


def test_the_plain_conversion_stands_in_only_for_an_image_that_was_made_from_it(root, tmp_path, out, dicom):
    make_result(tmp_path, "one", {"a": 0})
    stripped = (PIXELS[0] + 5000.0) * np.linspace(0.8, 1.2, SHAPE[0])[:, None, None]
    stripped[:, :4] = 0
    fakes.save(tmp_path / "one_images/a_0000.nii.gz", stripped, dicom_fakes.affine())
    (tmp_path / "one_members/m0/a.nii.gz").touch()  # as if it were predicted from that
    nnunet_unc.combine(sorted((tmp_path / "one_members").iterdir()), result := tmp_path / "stripped")
    assert "give the unprocessed one with --images" in dicom(result, status=2)
    assert "checksum differs" in dicom(result, "--images", root / "bob_images", status=2)
    dicom(result, "--images", root / "alice_images")
    assert pydicom.dcmread(out / "a.dcm").PatientID == "P0"


def test_a_seg_of_an_unknown_scan_and_another_series_is_kept(out, dicom):
    dicom("alice")
    (out / ".nnunet-unc.json").write_text('{"command": "export"}')  # as 0.3.1 wrote it
    shutil.copytree(out, out.with_name("before"))
    dicom("bob", source="dicom/2", status=1)
    assert pydicom.dcmread(out / "a.dcm").PatientID == "P2"
    assert (out / "set_aside/1/a.dcm").read_bytes() == (out.with_name("before") / "a.dcm").read_bytes()


def test_a_right_seg_stays_when_a_later_export_fails(root, tmp_path, out, dicom, monkeypatch):
    make_result(tmp_path, "one", {"a": 0})
    result = tmp_path / "one"
    dicom(result, "--probability")
    before = visible(out)
    assert "shows another image" in dicom(result, source="dicom/2", status=2)
    assert "hold no DICOM" in dicom(result, source="bob", status=2)
    assert "checksum differs" in dicom(result, "--images", root / "bob_images", status=2)
    with monkeypatch.context() as patch:
        patch.setattr("nnunet_unc.exporters.dicom.seg.SegWriter.write_mask", full_disk)
        assert "disk is full" in dicom(result, status=2)
    shutil.copy(root / "bob_images/a_0000.nii.gz", tmp_path / "one_images")
    printed = dicom(result, source="dicom/2", status=2)
    assert "a_0000.nii.gz is not the image that" in printed and "a.dcm refers to another series" in printed
    assert visible(out) == before


@pytest.mark.parametrize("length", [0, 200, -30, -4])
def test_a_cut_segmentation_is_no_edit(length, out, slicer, apply):
    slicer("alice")
    whole = (out / "a.seg.nrrd").read_bytes()
    (out / "a.seg.nrrd").write_bytes(whole[:length])
    assert "a.seg.nrrd is cut short or damaged" in apply("alice", status=1)
    assert "was edited" not in slicer("alice")
    assert len(visible(out)) == 4
    apply("alice")


def test_what_is_left_of_a_cut_edit_is_kept(out, slicer):
    slicer("alice")
    paint(out / "a.seg.nrrd")
    cut = (out / "a.seg.nrrd").read_bytes()[:-20]
    (out / "a.seg.nrrd").write_bytes(cut)
    kept = out / ".nnunet-unc/damaged/1/a.seg.nrrd"
    assert str(kept) in slicer("alice") and kept.read_bytes() == cut
    assert not nrrd.read(str(out / "a.seg.nrrd"))[0].any()
