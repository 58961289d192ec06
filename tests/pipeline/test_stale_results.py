"""A result must never pass for current once its inputs, its mask or what is known about it have changed."""

import json
import shutil

import fakes
import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_unc
from nnunet_unc import CasesFailedError, Provenance, UserError
from nnunet_unc.io import output_folder

SHAPE = (10, 24, 22)
CASES = ["c0", "c1", "c2", "c3"]


@pytest.fixture
def members(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fakes.make_members(tmp_path, {case: fakes.blobs(3, SHAPE, seed) for seed, case in enumerate(CASES)})


def cases_in_table(folder):
    return fakes.table(f"{folder}/cases.csv")["case"].tolist()


def test_splits_that_come_later_reveal_training_cases(cli, tmp_path):
    model, images = fakes.make_model(tmp_path / "model"), fakes.make_images(tmp_path / "images", shape=(8, 16, 16))
    splits = tmp_path / "splits.json"
    splits.write_text(json.dumps([{"train": ["a"], "val": ["x"]}, {"train": ["x"], "val": ["a"]}]))
    command = ["predict", "-m", model, "-i", images, "-o", tmp_path / "out", "--disable_tta"]
    known = [Provenance.TRAINED_ON, Provenance.HELD_OUT]
    for flags, expected in ([], [Provenance.UNKNOWN] * 2), (["--splits", splits], known), ([], known):
        cli(*command, *flags)
        assert [nnunet_unc.open_result(tmp_path / "out").record(case).provenance for case in "ab"] == expected


@pytest.mark.parametrize("kept_bytes", [10, 2000])
def test_a_case_that_overwrite_could_not_replace_is_unfinished(cli, tmp_path, kept_bytes):
    model, images = fakes.make_model(tmp_path / "model"), fakes.make_images(tmp_path / "images", shape=(8, 16, 16))
    out, image = tmp_path / "out", images / "a_0000.nii.gz"
    command = ["predict", "-m", model, "-i", images, "-o", out, "--disable_tta"]
    cli(*command)
    whole = image.read_bytes()
    image.write_bytes(whole[:kept_bytes])
    cli(*command, "--overwrite", status=1)
    assert cases_in_table(out) == ["b"] and (out / "a.nii.gz").is_file()
    image.write_bytes(whole)
    assert "0 case(s) to predict" in cli(*command)
    assert cases_in_table(out) == ["a", "b"]


def test_an_interrupted_overwrite_leaves_no_mixture(members, tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    nnunet_unc.combine(members[:2], "out")
    nnunet_unc.combine(members[1:], "fresh")
    with pytest.raises(KeyboardInterrupt):
        nnunet_unc.combine(members[1:], "out", overwrite=True, workers=1, progress=interrupt)
    result = nnunet_unc.open_result("out")
    assert result.record("c0").inputs == nnunet_unc.open_result("fresh").record("c0").inputs
    with pytest.raises(UserError, match="no finished result for c3"):
        result.record("c3")
    assert "c0" not in nnunet_unc.combine(members[1:], "out")
    assert fakes.contents(tmp_path / "out") == fakes.contents(tmp_path / "fresh")


@pytest.mark.parametrize("ending", [".nhdr", ".mhd"])
def test_an_edit_in_a_detached_data_file_is_seen(members, tmp_path, ending):
    for member in members:
        for mask in member.glob("*.nii.gz"):
            sitk.WriteImage(sitk.ReadImage(mask), str(mask).replace(".nii.gz", ending))
            mask.unlink()
        fakes.edit_json(member / "dataset.json", lambda dataset: dataset.update(file_ending=ending))
    nnunet_unc.combine(members, "out")
    for value in (0, 1):
        mask = sitk.ReadImage(f"out/c0{ending}") * 0 + value
        sitk.WriteImage(mask, f"out/c0{ending}", useCompression=ending == ".nhdr")
        (tmp_path / "out/c0.zraw").unlink(missing_ok=True)
        row = nnunet_unc.triage("out", "page").set_index("case").loc["c0"]
        assert "edited" in row["reasons"] and row["volume_ml"] == pytest.approx(value * np.prod(SHAPE) / 1000)
        if value:
            with pytest.raises(UserError, match="other input files"):
                nnunet_unc.apply("out", "applied")
        else:
            nnunet_unc.apply("out", "applied")
    assert nnunet_unc.combine(members, "out") == [] and cases_in_table("out") == CASES


def test_an_edit_in_a_stock_folder_is_not_undone(members):
    mask = fakes.load(members[0] / "c0.nii.gz")
    mask[0, :3, :3] = 1 - mask[0, :3, :3]
    fakes.save(members[0] / "c0.nii.gz", mask)
    with pytest.raises(CasesFailedError, match=r"c0\.nii\.gz was edited"):
        nnunet_unc.apply(members[0], "recut", threshold=0.4)
    assert cases_in_table("recut") == CASES[1:]


def test_a_damaged_run_without_a_marker_asks_for_a_new_folder(members, tmp_path):
    nnunet_unc.combine(members, "out")
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    (tmp_path / "copy/run.json").write_text("{")
    with pytest.raises(UserError, match="Choose a new or empty output folder"):
        nnunet_unc.combine(members, "copy")


def test_a_relative_image_folder_holds_only_where_nnunet_ran(members, tmp_path, monkeypatch):
    arguments = {"list_of_lists_or_source_folder": "images", "output_folder_or_list_of_truncated_output_files": "m0"}
    (members[0] / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    assert nnunet_unc.open_result("m0").image_folder().resolve() == tmp_path / "images"
    monkeypatch.chdir(fakes.make_images(tmp_path / "other_site/images", CASES, shape=SHAPE).parent)
    assert nnunet_unc.open_result(members[0]).image_folder() is None


def test_stale_maps_are_gone_before_the_record_appears(members, tmp_path, monkeypatch):
    move, was_stale = output_folder._move, []

    def watch(source, target):
        if target.name == "c0.json":
            was_stale.append((tmp_path / "out/entropy/c0.nii.gz").exists())
        move(source, target)

    nnunet_unc.combine(members, "out")
    monkeypatch.setattr(output_folder, "_move", watch)
    nnunet_unc.combine(members, "out", maps=["probability"], overwrite=True)
    assert was_stale == [False]
