"""What earlier releases stored still opens. Never remake these files: add a folder for each new format."""

import json
import shutil
from pathlib import Path

import fakes
import numpy as np
import pandas as pd
import pytest

import nnunet_unc

pytestmark = pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parents[1] / "stored").glob("format*")), ids=lambda p: p.name
)


def inputs_of(stored):
    """The ensemble and the images of a sample. Samples after format 2 use that one's."""
    home, passes = (stored, None) if (stored / "model").is_dir() else (stored.with_name("format2"), 4)
    return nnunet_unc.Ensemble(home / "model", precision="fp32", device="cpu", passes=passes), home / "images"


def test_snapshots_and_settings(stored):
    ensemble, images = inputs_of(stored)
    trainings = [member.describe()["training"] for member in ensemble.members]
    assert [training["settings"]["epochs"] for training in trainings] == [8] * (ensemble.passes or 2)
    probability = ensemble.predict_files(images / "s0_0000.nii.gz").probability()
    expected = fakes.load(stored / "result/probability/lesion/s0.nii.gz")
    np.testing.assert_allclose(probability, expected, atol=6e-4 if ensemble.passes else 1e-4)


def test_result_folder_and_calibration(stored, tmp_path):
    nnunet_unc.apply(stored / "result", tmp_path / "again", threshold=0.5)
    nnunet_unc.apply(stored / "result", tmp_path / "calibrated", calibration=stored / "calibration.json")
    pairs = {f"again/{name}.csv": f"result/{name}.csv" for name in ("lesions", "candidates", "cases")}
    if (stored / "cleaned").is_dir():  # made with --mask and --max-false-share, which a new mask must obey too
        nnunet_unc.apply(stored / "cleaned", tmp_path / "cleaned", connectivity=18)
        pairs |= {f"cleaned/{name}.csv": f"cleaned/{name}.csv" for name in ("lesions", "candidates", "cases")}
    for new, old in (pairs | {"calibrated/cases.csv": "calibrated_cases.csv"}).items():
        expected = fakes.table(stored / old)
        pd.testing.assert_frame_equal(fakes.table(tmp_path / new)[list(expected)], expected)
    assert len(fakes.table(stored / "result/lesions.csv")) > 3


def test_a_rerun_with_a_stored_calibration_makes_no_case_again(stored, tmp_path):
    nnunet_unc.apply(stored / "result", tmp_path, calibration=stored / "calibration.json")
    as_stored = json.loads((stored / "calibration.json").read_text())
    for path in (tmp_path / "run.json", *tmp_path.glob("members/*.json")):  # as the calibration's own release left them
        fakes.edit_json(path, lambda record: record.update({"id" if "id" in record else "run": "earlier"}))
    fakes.edit_json(tmp_path / "run.json", lambda run: run["settings"].update(calibration=as_stored))
    written = (tmp_path / "s0.nii.gz").stat().st_mtime_ns
    nnunet_unc.apply(stored / "result", tmp_path, calibration=stored / "calibration.json")
    assert (tmp_path / "s0.nii.gz").stat().st_mtime_ns == written


def test_triage(stored, tmp_path):
    nnunet_unc.triage(stored / "result", tmp_path, calibration=stored / "calibration.json", min_dice=0.5, risk=0.2)
    table = fakes.table(tmp_path / "triage.csv")
    if stored.name == "format1":  # its calibration has no estimate of Dice
        assert table["verdict"].tolist() == ["review"] * 3
    else:
        expected = fakes.table(stored / "triage.csv")
        if stored.name < "format4":  # their releases accepted by another rule
            expected = expected.drop(columns=["reasons", "lowest_risk"])
        pd.testing.assert_frame_equal(table[list(expected)], expected)


def test_a_rerun_keeps_an_edited_mask(stored, tmp_path):
    out = shutil.copytree(stored / "result", tmp_path / "out")
    fakes.save(out / "s1.nii.gz", 1 - fakes.load(out / "s1.nii.gz"))
    nnunet_unc.predict(*inputs_of(stored), out)
    masks = {
        case: [fakes.load(folder / f"{case}.nii.gz") for folder in (out, stored / "result")] for case in ("s0", "s1")
    }
    assert np.mean(np.equal(*masks["s0"])) > 0.99 and not np.equal(*masks["s1"]).any()
