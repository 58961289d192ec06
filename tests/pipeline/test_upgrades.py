"""An upgrade makes a case again only if its numbers change, and no replacement leaves less than there was."""

import json
import shutil
from pathlib import Path

import fakes
import numpy as np
import pytest

import nnunet_unc
from nnunet_unc import CasesFailedError, UserError
from nnunet_unc.pipeline import from_stock, run
from nnunet_unc.runtime.code_version import REVISIONS

STORED = Path(__file__).parents[1] / "stored"
CASES = ["a", "b", "c", "d"]
SHAPE = (8, 16, 16)
OTHER = {"lesions": nnunet_unc.LesionOptions(0.3), "overwrite": True}


@pytest.fixture(autouse=True)
def members(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fakes.make_members(Path(), {case: fakes.blobs(2, SHAPE, seed) for seed, case in enumerate(CASES)})


def interrupt(done, total):
    if done:
        raise KeyboardInterrupt


def interrupted(*arguments, **options):
    with pytest.raises(KeyboardInterrupt):
        nnunet_unc.combine(*arguments, **options, workers=1, progress=interrupt)


def finished(folder):
    result = nnunet_unc.open_result(folder)
    return [case for case, _ in result.finished_records(result.cases) if result.case(case).probability().any()]


def stored_ensemble(**options):
    return nnunet_unc.Ensemble(STORED / "format2/model", precision="fp32", device="cpu", **options)


def test_other_code_with_the_same_numbers_makes_nothing_again(members, monkeypatch):
    nnunet_unc.combine(members, "out")
    nnunet_unc.apply("out", "applied", threshold=0.3)
    monkeypatch.setattr(run, "code_version", lambda: "later")
    fakes.make_members(Path(), {"new": fakes.blobs(2, SHAPE, 9)})
    assert nnunet_unc.combine(members, "out") == ["new"]
    assert nnunet_unc.apply("out", "applied", threshold=0.3) == ["new"]


def test_a_result_of_format_3_grows_without_being_predicted_again():
    shutil.copytree(STORED / "format3/result", "out")
    images = shutil.copytree(STORED / "format2/images", Path("images"))
    nnunet_unc.apply("out", "applied", threshold=0.3)
    before = Path("out/members/s0.json").read_bytes()
    for name in ("s3", "s4"):
        fakes.save(images / f"{name}_0000.nii.gz", fakes.load(images / "s0_0000.nii.gz") + int(name[1]))
        assert nnunet_unc.predict(stored_ensemble(passes=4), images, "out") == [name]
    assert Path("out/members/s0.json").read_bytes() == before and not Path("out/set_aside/1/s0.nii.gz").exists()
    assert finished("out") == fakes.table("out/cases.csv")["case"].tolist() == ["s0", "s1", "s2", "s3", "s4"]
    assert nnunet_unc.apply("out", "applied", threshold=0.3) == ["s3", "s4"]
    with pytest.raises(UserError, match=r"passes 4 \(now 2\)"):
        nnunet_unc.predict(stored_ensemble(passes=2), images, "out")


def test_a_result_of_format_2_stays_whole_until_it_is_replaced():
    shutil.copytree(STORED / "format2/result", "out")
    before = fakes.contents(Path("out"))

    def stop_at_the_last_case(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    arguments = stored_ensemble(), STORED / "format2/images", "out"
    with pytest.raises(KeyboardInterrupt):
        nnunet_unc.predict(*arguments, write_workers=0, progress=stop_at_the_last_case)
    assert fakes.contents(Path("out")) == before
    assert nnunet_unc.predict(*arguments) == ["s2"]
    assert finished("out") == ["s0", "s1", "s2"] and json.loads(Path("out/run.json").read_text())["format"] == 5


def test_another_revision_makes_all_cases_again_and_keeps_the_old_files(members, monkeypatch, caplog):
    nnunet_unc.combine(members, "out")
    before = fakes.contents(Path("out"))
    combine_members = from_stock.combine_members
    monkeypatch.setitem(REVISIONS, "predict", 99)
    assert nnunet_unc.combine(members, "out") == []
    monkeypatch.setitem(REVISIONS, "combine", 99)
    monkeypatch.setattr(from_stock, "combine_members", lambda m, *rest: combine_members([m[0], m[0]], *rest))
    interrupted(members, "out")
    assert "4 case(s) were made by another release" in caplog.text and fakes.contents(Path("out")) == before
    assert nnunet_unc.combine(members, "out") == CASES[1:]
    assert not fakes.load("out/variance/lesion/a.nii.gz").any()
    assert fakes.content(Path("out/set_aside/1/variance/lesion/a.nii.gz")) == before["variance/lesion/a.nii.gz"]


def test_a_calibration_that_is_fitted_again_alike_makes_nothing_again():
    calibration = json.loads((STORED / "format3/calibration.json").read_text())
    Path("new.json").write_text(json.dumps(calibration | {"version": "9.9", "fitted_on": []}))
    nnunet_unc.apply(STORED / "format3/result", "out", calibration=STORED / "format3/calibration.json")
    assert nnunet_unc.apply(STORED / "format3/result", "out", calibration="new.json") == []


def test_an_interrupted_addition_keeps_the_tables(members):
    nnunet_unc.combine(members, "out")
    fakes.make_members(Path(), {case: fakes.blobs(2, SHAPE, 9) for case in "ef"})
    interrupted(members, "out")
    assert finished("out") == [*CASES, "e"] and fakes.table("out/cases.csv")["case"].tolist() == CASES


def test_other_settings_replace_a_result_only_as_a_whole(members):
    nnunet_unc.combine(members, "out")
    nnunet_unc.combine(members, "fresh", **OTHER)
    before = fakes.contents(Path("out"))
    interrupted(members, "out", **OTHER)
    assert fakes.contents(Path("out")) == before

    whole = Path("m1/c.npz").read_bytes()
    np.savez("m1/c.npz", probabilities=np.full((2, *SHAPE), 7, np.float32))
    with pytest.raises(CasesFailedError, match="out still holds the earlier result"):
        nnunet_unc.combine(members, "out", **OTHER)
    assert fakes.contents(Path("out")) == before
    Path("m1/c.npz").write_bytes(whole)
    assert nnunet_unc.combine(members, "out", **OTHER) == ["c"]
    assert fakes.contents(Path("out")) == fakes.contents(Path("fresh"))
    assert not [path for path in Path("out/.nnunet-unc/waiting").rglob("*") if path.is_file()]


def test_a_case_that_waits_is_made_again_if_its_input_has_changed(members):
    nnunet_unc.combine(members, "out")
    interrupted(members, "out", **OTHER)
    fakes.make_members(Path(), {"a": fakes.blobs(2, SHAPE, 9)})
    assert nnunet_unc.combine(members, "out", **OTHER) == CASES
    nnunet_unc.combine(members, "fresh", **OTHER)
    assert fakes.contents(Path("out")) == fakes.contents(Path("fresh"))


def test_the_last_part_replaces_the_result_and_no_other_scan_passes_meanwhile():
    ensemble = nnunet_unc.Ensemble(fakes.make_model(Path("model")), mirror=False, precision="fp32", device="cpu")
    images = fakes.make_images(Path("images"), CASES, shape=SHAPE)
    nnunet_unc.predict(ensemble, images, "out")
    fakes.save(images / "a_0000.nii.gz", fakes.noise(SHAPE, 99))
    nnunet_unc.predict(ensemble, images, "out", num_parts=2, part_id=0, **OTHER)
    assert nnunet_unc.open_result("out").run.settings.threshold == 0.5
    assert finished("out") == fakes.table("out/cases.csv")["case"].tolist() == CASES[1:]
    nnunet_unc.predict(ensemble, images, "out", num_parts=2, part_id=1, **OTHER)
    nnunet_unc.predict(ensemble, images, "fresh", **OTHER)
    assert fakes.contents(Path("out")) == fakes.contents(Path("fresh"))
