"""What a user of stock nnU-Net has: validation folders, plain masks, ensembles without plans, postprocessed masks."""

import json
import multiprocessing.dummy
import multiprocessing.pool
import pickle
import shutil
import sys
from pathlib import Path

import fakes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnunet_unc
from nnunet_unc import Provenance
from nnunet_unc.results.opening import open_runs

LPS = np.diag([-1.0, -1, 1, 1])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.delenv(name, raising=False)


def make_cross_validation(model, folds=(0, 1, 2), seed=0):
    """Returns the validation folders, and the probability of each case."""
    fakes.describe(model := Path(model))
    folders, maps = [model / f"fold_{fold}" / "validation" for fold in folds], {}
    for number, folder in enumerate(folders):
        cases = {f"{letter}{number}": fakes.blobs(1, seed=seed + 2 * number + n)[0] for n, letter in enumerate("ab")}
        fakes.make_stock_folder(folder, cases)
        for name in ("plans.json", "dataset.json"):
            (folder / name).unlink()
        maps |= cases
    return folders, maps


def provenances(folder):
    result = nnunet_unc.open_result(folder)
    return {case: result.record(case).provenance for case in result.cases}


def test_a_model_and_its_validation_folders_are_one_out_of_fold_result(cli):
    folders, maps = make_cross_validation("model")
    for given_as in ("model", folders):
        assert provenances(given_as) == dict.fromkeys(maps, Provenance.OUT_OF_FOLD)
        np.testing.assert_array_equal(nnunet_unc.open_result(given_as).case("b2").probability(), maps["b2"])
    assert "1 member(s); 6 case(s)" in cli("combine", "-i", *folders, "-o", "out")

    shutil.rmtree(folders[1])
    assert "no validation folder in fold_1" in cli("combine", "-i", "model", "-o", "two_folds")
    shutil.copytree(folders[0], folders[1])
    assert "a0 is in both" in cli("combine", "-i", "model", "-o", "refused", status=2)


def test_provenance_survives_combine_and_apply(cli):
    make_cross_validation("model_2d")
    make_cross_validation("model_3d", seed=20)
    cli("combine", "-i", "model_2d", "model_3d", "-o", "both")
    cli("apply", "-i", "both", "-o", "applied", "--threshold", 0.3)
    assert set(provenances("applied").values()) == {Provenance.OUT_OF_FOLD}
    assert nnunet_unc.open_result("applied").run.settings.out_of_fold

    make_cross_validation("on_all", ["all"])
    fakes.make_stock_folder(Path("plain"), {case: fakes.blobs(1)[0] for case in ("a0", "b0")})
    cli("combine", "-i", "plain", "on_all", "-o", "mixed")
    assert set(provenances("mixed").values()) == {Provenance.TRAINED_ON}
    assert "trained on a0, b0" in cli("calibrate", "-i", "mixed", "--reference", "plain", "-o", "c.json", status=2)


def test_a_stock_models_training_cases_are_recognised_where_its_splits_are_found(cli, monkeypatch):
    model, images = fakes.make_model(Path("model")), fakes.make_images(Path("images"), ["old", "new"])
    fakes.make_stock_folder(Path("stock"), {case: fakes.blobs(1)[0] for case in ("old", "new")})
    assert set(provenances("stock").values()) == {Provenance.UNKNOWN}
    (splits := Path("preprocessed/Dataset001_Test/splits_final.json")).parent.mkdir(parents=True)
    splits.write_text(json.dumps([{"train": ["old"], "val": ["other"]}, {"train": ["other"], "val": ["old"]}]))
    with monkeypatch.context() as patch:
        patch.setenv("nnUNet_preprocessed", "preprocessed")
        expected = {"new": Provenance.HELD_OUT, "old": Provenance.TRAINED_ON}
        assert provenances("stock") == expected
    cli("predict", "-m", model, "-i", images, "-o", "ours", "--disable_tta", "--save_probabilities", "--splits", splits)
    cli("combine", "-i", "ours", "-o", "combined")
    assert provenances("ours") == provenances("combined") == expected


@given(st.lists(st.sampled_from(Provenance), min_size=1), st.lists(st.sampled_from(Provenance), min_size=1))
def test_merging_provenance_never_loses_a_doubt(first, second):
    merged = Provenance.merge(first + second)
    assert merged == Provenance.merge([Provenance.merge(second), Provenance.merge(first)])
    assert (merged == Provenance.HELD_OUT) == (set(first + second) == {Provenance.HELD_OUT})
    assert (merged == Provenance.TRAINED_ON) == (Provenance.TRAINED_ON in first + second)


def test_plain_masks_vote(cli):
    maps = fakes.blobs(5)
    members = fakes.make_members(Path(), {"a": maps})
    for path in Path().glob("m?/a.npz"):
        path.unlink()
    assert "the members vote" in cli("combine", "-i", *members, "-o", "out")
    masks = np.array([fakes.load(member / "a.nii.gz") for member in members])
    np.testing.assert_array_equal(fakes.load("out/a.nii.gz"), masks.sum(axis=0) >= 3)
    lesions, expected = fakes.table("out/lesions.csv"), nnunet_unc.lesion_uncertainty(masks.astype(np.float32))
    np.testing.assert_allclose(lesions["lsu"], expected.lesions["lsu"])
    assert fakes.table("out/cases.csv")["pairwise_dice"][0] == pytest.approx(expected.case["pairwise_dice"])
    assert lesions["mean_probability"].isna().all() and not Path("out/probability").exists()
    assert "only masks" in cli("apply", "-i", "out", "-o", "applied", "--threshold", 0.3, status=2)
    assert "only masks" in cli("combine", "-i", *members, "-o", "refused", "--maps", "variance", status=2)


def test_an_ensemble_without_plans_is_read_in_the_order_that_fits_its_masks():
    """As NibabelIOWithReorient leaves an LPS image. The empty mask of `faint` says nothing, so `clear` decides."""
    maps = {"clear": fakes.blobs(1)[0], "faint": 0.4 * fakes.blobs(1, seed=1)[0]}
    folder = fakes.make_stock_folder(Path("ensemble"), maps, affine=LPS)
    (folder / "plans.json").unlink()
    for case, lesion in maps.items():
        np.savez(folder / f"{case}.npz", probabilities=np.stack([1 - lesion, lesion])[:, :, ::-1, ::-1])
    result = nnunet_unc.open_result(folder)
    for case in ("faint", "clear"):
        np.testing.assert_array_equal(result.case(case).probability(), maps[case])

    fakes.describe(folder)
    with pytest.raises(nnunet_unc.UserError, match="axes in another order"):
        nnunet_unc.open_result(folder).case("clear")
    for name in ("plans.json", "clear.npz", "clear.nii.gz"):
        (folder / name).unlink()
    with pytest.raises(nnunet_unc.UserError, match="no mask in it shows the axis order"):
        nnunet_unc.open_result(folder).case("faint")


def test_probabilities_must_fit_their_mask_and_sum_to_one():
    lesion = fakes.blobs(1)[0]
    folder = fakes.make_stock_folder(Path("stock"), {"a": lesion})
    postprocessed = (lesion > 0.5) & (np.arange(lesion.shape[2]) < 14)
    fakes.save(folder / "a.nii.gz", postprocessed.astype(np.uint8))
    assert nnunet_unc.open_result(folder).case("a").mask.sum() == postprocessed.sum() < (lesion > 0.5).sum()
    other = fakes.blobs(1, seed=5)[0]
    for heads, message in (([1 - other, other], "not of one prediction"), ([0.5 * (1 - lesion), lesion], "sum to")):
        np.savez(folder / "a.npz", probabilities=np.stack(heads))
        with pytest.raises(nnunet_unc.UserError, match=message):
            nnunet_unc.open_result(folder).case("a")


def test_a_case_whose_name_starts_with_a_dot(cli):
    members = fakes.make_members(Path(), {"a": fakes.blobs(2), ".b": fakes.blobs(2, seed=1)})
    (members[0] / "._a.npz").write_text("what macOS leaves")
    cli("combine", "-i", *members, "-o", "out")
    assert fakes.table("out/cases.csv")["case"].tolist() == [".b", "a"]
    assert "0 case(s) to combine" in cli("combine", "-i", *members, "-o", "out")


def test_nnunets_postprocessing_runs_on_a_result_and_its_output_can_be_scored(monkeypatch):
    from nnunetv2.postprocessing import remove_connected_components as postprocessing
    from scipy import ndimage

    nnunet_unc.combine(fakes.make_members(Path(), {"a": fakes.blobs(2)}), "out")
    steps = [postprocessing.remove_all_but_largest_component_from_segmentation], [{"labels_or_regions": 1}]
    Path("postprocessing.pkl").write_bytes(pickle.dumps(steps))
    flags = ["-i", "out", "-o", "largest", "-pp_pkl_file", "postprocessing.pkl", "-np", "1"]
    monkeypatch.setattr(sys, "argv", ["nnUNetv2_apply_postprocessing", *flags])
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: multiprocessing.dummy)  # threads start faster
    postprocessing.entry_point_apply_postprocessing()
    components, count = ndimage.label(fakes.load("out/a.nii.gz"), np.ones((3, 3, 3)))
    runs = open_runs(["out", "largest"])
    assert count > 1 and runs["largest"].case("a").mask.sum() == np.bincount(components.ravel())[1:].max()


def test_open_result_gives_the_files_content():
    nnunet_unc.combine(fakes.make_members(Path(), {"a": fakes.blobs(3)}, affine=fakes.oblique()), "out")
    result = nnunet_unc.open_result("out")
    case = result.case("a")
    assert (result.cases, result.labels, case.members, case.edited) == (["a"], ["lesion"], 3, False)
    np.testing.assert_array_equal(case.mask, fakes.load("out/a.nii.gz"))
    np.testing.assert_allclose(case.map("variance"), fakes.blobs(3).var(axis=0), atol=5e-4)
    np.testing.assert_allclose(case.lesions()["lsu"], fakes.table("out/lesions.csv")["lsu"])
    assert case.scores()["psu"] == pytest.approx(fakes.table("out/cases.csv")["psu"][0])
    for ask in (lambda: case.map("varience"), lambda: case.probability("liver"), lambda: result.case("b")):
        with pytest.raises(nnunet_unc.UserError):
            ask()
