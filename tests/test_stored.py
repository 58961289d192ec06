"""What earlier releases stored still opens. Never remake these files: add a folder for each new format."""

from pathlib import Path

import fakes
import numpy as np
import pandas as pd
import pytest

import nnunet_unc

pytestmark = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name
)


def test_snapshots_and_settings(stored):
    ensemble = nnunet_unc.Ensemble(stored / "model", precision="fp32", device="cpu")
    assert [member.describe()["training"]["settings"]["epochs"] for member in ensemble.members] == [8, 8]
    found = ensemble.predict_files(stored / "images/s0_0000.nii.gz").probability()
    np.testing.assert_allclose(found, fakes.load(stored / "result/probability/lesion/s0.nii.gz"), atol=1e-4)


def test_result_folder_and_calibration(stored, tmp_path):
    nnunet_unc.apply(stored / "result", tmp_path / "again", threshold=0.5)
    nnunet_unc.apply(stored / "result", tmp_path / "calibrated", calibration=stored / "calibration.json")
    pairs = {f"again/{name}.csv": f"result/{name}.csv" for name in ("lesions", "candidates", "cases")}
    for new, old in (pairs | {"calibrated/cases.csv": "calibrated_cases.csv"}).items():
        expected = fakes.table(stored / old)
        pd.testing.assert_frame_equal(fakes.table(tmp_path / new)[list(expected)], expected)
    assert len(fakes.table(stored / "result/lesions.csv")) > 3
