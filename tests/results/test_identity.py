"""Two patients of one name, on one grid, are never confused. tests/exporters has the same for Slicer and DICOM."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import fakes
import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_unc
from nnunet_unc import CasesFailedError, UserError

SHAPE = (8, 16, 16)
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """ann/ and bob/ each have the images and the result of cases a and b. All masks are empty."""
    root = tmp_path_factory.mktemp("weeks")
    model = fakes.make_model(root / "model", background=8)
    ensemble = nnunet_unc.Ensemble(model, mirror=False, precision="fp32", device="cpu")
    for seed, patient in enumerate(("ann", "bob")):
        for number, case in enumerate("ab"):
            image = 100 + 20 * fakes.noise(SHAPE, 10 * seed + number)
            fakes.save(root / patient / f"images/{case}_0000.nii.gz", image)
            fakes.save(root / patient / f"truth/{case}.nii.gz", (image > 120).astype(np.uint8))
        nnunet_unc.predict(ensemble, root / patient / "images", root / patient / "out")
        assert not fakes.load(root / patient / "out/a.nii.gz").any()
    return root


@pytest.fixture(autouse=True)
def copy_of_weeks(weeks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for patient in ("ann", "bob"):
        shutil.copytree(weeks / patient, patient)
        fakes.edit_json(Path(patient, "out/.nnunet-unc.json"), lambda note: note.update(images="moved"))


def page_data(page):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page.read_text(), re.DOTALL)[1])


@pytest.mark.parametrize(
    "command",
    [
        ["review", "-i", "ann/out"],
        ["triage", "-i", "ann/out"],
        ["report", "-i", "ann/out", "--reference", "ann/truth"],
        ["explain", "--train", "ann/out", "--atlas", "none"],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.parametrize("applied", [False, True])
def test_another_patients_images_are_refused(command, applied, cli):
    if applied:
        Path("ann/out").rename("ann/first")
        nnunet_unc.apply("ann/first", "ann/out")
    printed = cli(*command, "--images", "bob/images", "-o", "page", status=2)
    assert re.search(r"bob/images/(.)_0000.nii.gz is not the image that \S*ann/out/\1.nii.gz was predicted", printed)


def test_an_image_that_was_replaced_where_it_was_predicted_is_named_and_not_drawn(cli):
    shutil.copy("bob/images/a_0000.nii.gz", "ann/images")
    commands = {"triage": [], "report": ["--reference", "ann/truth"]}
    for command, flags in commands.items():
        printed = cli(command, "-i", "ann/out", *flags, "-o", f"{command}_replaced")
        assert "a_0000.nii.gz is not the image" in printed and "b_0000.nii.gz is not" not in printed
    Path("ann/images/a_0000.nii.gz").unlink()
    for command, flags in commands.items():
        cli(command, "-i", "ann/out", *flags, "-o", f"{command}_missing")
    for name in ("triage_{}/triage.html", "report_{}/examples_lesion.png"):
        replaced, missing = (Path(name.format(state)).read_bytes() for state in ("replaced", "missing"))
        assert replaced.replace(b"_replaced", b"_missing") == missing


def test_combine_ties_a_stock_folder_to_the_images_that_it_names():
    members = fakes.make_members(Path("stock"), {case: fakes.blobs(2, SHAPE) for case in "ab"})
    arguments = {"list_of_lists_or_source_folder": str(Path("ann/images").absolute())}
    (members[0] / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    nnunet_unc.combine(members, "out")
    nnunet_unc.write_review("out", "ann/images", "page")
    with pytest.raises(UserError, match="is not the image"):
        nnunet_unc.write_review("out", "bob/images", "page")


def test_a_detached_header_stands_for_its_voxels_too():
    model = fakes.make_model(Path("model"), dataset=fakes.dataset_json(ending=".mhd"))
    for patient in ("ann", "bob"):
        Path(patient, "mhd").mkdir()
        sitk.WriteImage(sitk.ReadImage(f"{patient}/images/a_0000.nii.gz"), f"{patient}/mhd/a_0000.mhd")
    assert Path("ann/mhd/a_0000.mhd").read_bytes() == Path("bob/mhd/a_0000.mhd").read_bytes()
    nnunet_unc.predict(nnunet_unc.Ensemble(model, mirror=False, precision="fp32", device="cpu"), "ann/mhd", "out")
    nnunet_unc.write_review("out", "ann/mhd", "page")
    with pytest.raises(UserError, match="is not the image"):
        nnunet_unc.write_review("out", "bob/mhd", "page")


@pytest.mark.parametrize("stored", sorted(STORED.glob("format*")), ids=lambda path: path.name)
def test_the_images_of_every_format_are_checked(stored):
    images = shutil.copytree(
        (stored if (stored / "images").is_dir() else STORED / "format2") / "images", Path("images")
    )
    nnunet_unc.write_review(stored / "result", images, "page")
    shutil.copy(images / "s1_0000.nii.gz", images / "s0_0000.nii.gz")
    with pytest.raises(CasesFailedError, match=r"s0_0000.nii.gz is not the image"):
        nnunet_unc.write_review(stored / "result", images, "other")


def test_a_verdict_is_about_one_mask_of_one_scan():
    nnunet_unc.triage("ann/out", "triage")
    assert page_data(nnunet_unc.write_review("ann/out", "ann/images", "page", triage="triage"))["cases"][0]["verdict"]
    with pytest.raises(UserError, match=r"triage.csv.* belongs to another scan than \S*bob/out/..nii.gz"):
        nnunet_unc.write_review("bob/out", "bob/images", "page", triage="triage")
    shutil.copy("ann/truth/a.nii.gz", "ann/out")
    with pytest.raises(UserError, match=r"triage.csv.* another mask than \S*ann/out/a.nii.gz"):
        nnunet_unc.write_review("ann/out", "ann/images", "page", triage="triage")
    nnunet_unc.triage("ann/out", "triage")
    nnunet_unc.write_review("ann/out", "ann/images", "page", triage="triage")


def test_an_accept_without_a_check_code_is_refused():
    Path("triage.csv").write_text("case,label,verdict\na,lesion,review\nb,lesion,accept\n")
    with pytest.raises(UserError, match="accepts b, but has no `check`"):
        nnunet_unc.write_review("bob/out", "bob/images", "page", triage="triage.csv")


def test_checked_is_said_of_one_scan_although_all_empty_masks_look_alike(caplog):
    case = page_data(nnunet_unc.write_review("ann/out", "ann/images", "page"))["cases"][0]
    row = f"case,label,kind,number,decision,check,format\n{case['name']},,case,,checked,"
    Path("new.csv").write_text(f"{row}{case['check']},3\n")
    with pytest.raises(CasesFailedError, match=r"new.csv.* belongs to another scan than \S*bob/out/..nii.gz"):
        nnunet_unc.apply("bob/out", "wrong", decisions="new.csv")
    nnunet_unc.apply("ann/out", "copy")
    nnunet_unc.apply("copy", "right", decisions="new.csv")
    assert "does not record its scan" not in caplog.text
    Path("old.csv").write_text(f"{row}{case['check'][:11]},2\n")
    nnunet_unc.apply("ann/out", "old", decisions="old.csv")
    assert "does not record its scan" in caplog.text
    for folder in ("right", "old"):
        assert fakes.table(f"{folder}/cases.csv").set_index("case")["review_mark"][case["name"]] == "checked"


@pytest.mark.parametrize("stock", [False, True])
def test_changing_an_array_changes_no_later_answer(stock):
    members = fakes.make_members(Path("stock"), {"a": fakes.blobs(2, SHAPE, offset=0)})
    nnunet_unc.combine(members, "out")
    case = nnunet_unc.open_result(members[0] if stock else "out").case("a")
    for get in (case.probability, case.raw_probability, case.entropy, lambda: case.mask, case.lesions):
        before = np.array(get())
        changed = get()
        changed *= 0
        np.testing.assert_array_equal(get(), before)
    assert not case.edited and not case.boxed_map("probability").values.flags.writeable


def test_apply_keeps_the_precision():
    nnunet_unc.apply("ann/out", "applied", threshold=0.4)
    run = nnunet_unc.open_result("applied").run
    assert (run.device, run.precision) == ("cpu", "fp32")


def test_no_file_of_a_result_and_no_calibration_gives_away_a_path_or_a_name(tmp_path, caplog):
    names = [f"MRN{number:06d}" for number in (471103, 90210, 831552)]
    maps = {name: fakes.blobs(3, SHAPE, seed) for seed, name in enumerate(names)}
    members = fakes.make_members(tmp_path / "stock", maps)
    for name, member_maps in maps.items():
        fakes.save(tmp_path / f"truth/{name}.nii.gz", (member_maps[2] > 0.5).astype(np.uint8))
    nnunet_unc.combine(members[:2], tmp_path / "out")
    calibration = nnunet_unc.calibrate(tmp_path / "out", tmp_path / "truth", tmp_path / "c.json", held_out=True)
    hashes = [hashlib.sha256(json.dumps(name).encode()).hexdigest()[:12] for name in names]
    assert not [word for word in [*names, *hashes, tmp_path.name] if word in Path("c.json").read_text()]
    assert all(calibration.model_copy(update={"fitted_on": tuple(hashes)}).was_fitted_on(name, []) for name in names)

    nnunet_unc.apply(tmp_path / "out", tmp_path / "applied")
    for folder in (tmp_path / "out", tmp_path / "applied", Path("ann/out")):
        visible = [path for path in folder.rglob("*.*") if path.is_file() and "/." not in path.as_posix()]
        assert not [path for path in visible if tmp_path.parent.name.encode() in path.read_bytes()]

    nnunet_unc.combine(members[1:], "other", calibration="c.json")  # other files, known by their references
    nnunet_unc.write_report("other", "truth", "report")
    assert "its calibration was fitted on 3 of these cases" in caplog.text


def test_a_cascade_takes_no_mask_of_another_patient_and_keeps_its_codes_across_formats():
    model = fakes.make_model(Path("cascade"), fakes.plans_json(previous_stage="3d_lowres"), folds=(0,))
    ensemble = nnunet_unc.Ensemble(model, mirror=False, precision="fp32", device="cpu")
    with pytest.raises(
        CasesFailedError, match=r"bob/images/a_0000.nii.gz belongs to another scan than \S*ann/out/a.nii.gz"
    ):
        nnunet_unc.predict(ensemble, "bob/images", "out", previous_stage="ann/out")
    shutil.rmtree("ann/out/probability")
    nnunet_unc.predict(ensemble, "ann/images", "out", previous_stage="ann/out")
    record = nnunet_unc.open_result("out").record("a")
    fakes.edit_json(Path("out/members/a.json"), lambda content: [content.pop(key) for key in ("revision", "images")])
    assert nnunet_unc.open_result("out").record("a") == record
