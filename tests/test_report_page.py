"""The page of `report`."""

import fakes
import numpy as np
import pytest
from report_data import make_study

import nnunet_unc
from nnunet_unc.report import figures


@pytest.fixture
def undrawn(monkeypatch):
    """Figures take most of a small report's time."""
    monkeypatch.setattr(figures, "_render", lambda draw: {"png": b""})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    members, truths = make_study(root)
    nnunet_unc.write_report([root / "out", root / "m0"], root / "truth", root / "report", images=root / "images")
    return root, members, truths


def test_the_page(study, open_page):
    root = study[0]
    page = open_page(root / "report" / "report.html")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 5
    top = fakes.table(root / "report/reliability.csv").query("run == 'out' and region == 'all'").iloc[-1]
    assert f"{top['reference_share']:.1%} were lesion" in page.inner_text("#summary")
    text = page.inner_text("body")
    assert "m0. It has one member" in text and "the mean of the probabilities of 4 nnU-Net" in text
    assert (root / "report" / "calibration_lesion.pdf").read_bytes().startswith(b"%PDF")


def test_names_stay_text(tmp_path, open_page):
    labels = {"background": 0, "<i>a/b $x$": 1}
    stock = fakes.make_stock_folder(
        tmp_path / "_<b>run", {"<b>x": fakes.blobs()[0], "=1+1": np.zeros((10, 24, 22))}, labels
    )
    (tmp_path / "cases.csv").write_text("case,patient,@site\n<b>x,1,=cmd\n=1+1,2,<b>y\n")
    page = open_page(
        nnunet_unc.write_report(stock, stock, tmp_path / "report", note="<b>note", cases=tmp_path / "cases.csv")
    )
    assert page.locator("i").count() == page.locator(".notice b, td b").count() == 0
    assert "Label: <i>a/b $x$" in page.inner_text("body") and "Dice leaves out 1 case" in page.inner_text("body")
    assert fakes.table(tmp_path / "report/cases.csv")["case"].tolist() == ["<b>x", "'=1+1"]
    assert set(fakes.table(tmp_path / "report/subgroups.csv")["subgroup"]) == {"'=cmd", "<b>y"}


def test_an_mce_on_a_nearly_empty_bin_is_flagged(tmp_path, undrawn):
    probability = np.zeros((4, 8, 8))
    probability[0, 0, :3] = 0.45
    stock = fakes.make_stock_folder(tmp_path / "run", {"a": probability})
    assert "nearly empty bin, of 3 voxel" in nnunet_unc.write_report(stock, stock, tmp_path / "report").read_text()
