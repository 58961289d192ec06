"""A new lesion measure is one function and one row, and reaches every output from there."""

import json
import shutil
from pathlib import Path

import browsers
import fakes
import numpy as np
import oracles
import pandas as pd
import pytest
from scipy.special import entr
from sklearn.metrics import roc_auc_score

import nnunet_unc
from nnunet_unc.metrics import table
from nnunet_unc.metrics.measure import NON_NEGATIVE, Measure, Need, Scale
from nnunet_unc.report import figures
from nnunet_unc.report.scores import plots

SHAPE = (10, 24, 22)
BLOBS = {f"c{seed}": fakes.blobs(5, seed=seed, offset=-4.5) for seed in range(8)}
MEMBERS = {case: maps[:4] for case, maps in BLOBS.items()} | {"none": np.zeros((4, *SHAPE), np.float32)}
STORED = Path(__file__).parents[1] / "stored"


def first_slice(lesions, grid):
    first = np.full(len(lesions), grid.shape[0])
    np.minimum.at(first, lesions.numbers - 1, lesions.coordinates()[0])
    return first


def lowest_iou(matches):
    return matches.iou.min(axis=0)


def maximum(values):
    highest = np.zeros(len(values.lesions))
    np.maximum.at(highest, values.lesions.numbers - 1, values.at_voxels)
    return highest


ROWS = (
    Measure("first_slice", "First slice", "Where it begins.", Scale.LESION, style="count", from_geometry=first_slice),
    Measure("min_iou", "Lowest IoU", "The worst match.", Scale.LESION, from_matches=lowest_iou, in_review=False),
    Measure(
        "max_entropy",
        "Maximum entropy",
        "The highest entropy among a lesion's voxels.",
        Scale.LESION,
        limits=NON_NEGATIVE,
        needs=Need.PROBABILITIES,
        uncertainty_sign={Scale.LESION: 1},
        from_map=("entropy", maximum),
    ),
)
NAMES = [row.name for row in ROWS]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The result "old" was made before the rows were added to the table, and "new" afterwards."""
    root = tmp_path_factory.mktemp("measures")
    members = fakes.make_members(root, MEMBERS)
    fakes.make_images(root / "in", MEMBERS, shape=SHAPE)
    for case in MEMBERS:
        fakes.save(root / f"labels/{case}.nii.gz", (BLOBS.get(case, BLOBS["c0"])[4] > 0.7).astype(np.uint8))
    nnunet_unc.combine(members, root / "old")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_ROWS", (*table._ROWS, *ROWS))
        for name, row in table._table().items():
            patch.setitem(table.MEASURES, name, row)
        nnunet_unc.combine(members, root / "new")
        yield root


def expected(case, numbers):
    """The new measures of the findings in an image of their numbers, by their literal definitions."""
    mean = MEMBERS[case].mean(axis=0, dtype=float)
    entropy = entr(mean) + entr(1 - mean)
    members = [oracles.components(member > 0.5) for member in MEMBERS[case]]
    rows = {}
    for number in range(1, numbers.max() + 1):
        finding = numbers == number
        best = [max((oracles.iou(finding, part) for part in parts), default=0) for parts in members]
        rows[number] = np.nonzero(finding)[0].min(), min(best), entropy[finding].max()
    return pd.DataFrame.from_dict(rows, "index", columns=NAMES)


def expected_in(folder, case, kind="lesions"):
    return expected(case, fakes.load(folder / f"{kind}/lesion/{case}.nii.gz"))


def assert_close(actual, wanted):
    """Stored maps are quantized."""
    assert len(wanted)
    np.testing.assert_allclose(actual[NAMES].to_numpy(float), wanted.to_numpy(float), atol=1e-3)


@pytest.mark.parametrize("kind", ["lesions", "candidates"])
def test_it_is_a_column_after_those_that_were_there(root, kind):
    old, new = (fakes.table(root / f"{name}/{kind}.csv") for name in ("old", "new"))
    assert list(new) == [*old, *NAMES]
    pd.testing.assert_frame_equal(new[list(old)], old)
    assert_close(new, pd.concat(expected_in(root / "new", case, kind) for case in BLOBS))


def test_it_is_in_python_and_follows_an_edit(root, tmp_path):
    arrays = nnunet_unc.lesion_uncertainty(MEMBERS["c1"])
    assert_close(arrays.lesions, expected("c1", arrays.lesion_map))
    assert_close(arrays.candidates, expected("c1", arrays.candidate_map))
    wanted = expected_in(root / "new", "c1")
    assert_close(nnunet_unc.open_result(root / "new").case("c1").lesions(), wanted)
    edited = shutil.copytree(root / "new", tmp_path / "edited")
    fakes.save(edited / "c1.nii.gz", (fakes.load(edited / "lesions/lesion/c1.nii.gz") > 1).astype(np.uint8))
    assert_close(nnunet_unc.open_result(edited).case("c1").lesions(), wanted[1:])


def test_it_is_empty_without_its_map_or_without_members(root, tmp_path):
    nnunet_unc.combine([root / "m0", root / "m1"], tmp_path / "out", maps=["probability"])
    assert fakes.table(tmp_path / "out/lesions.csv")[NAMES].count().astype(bool).tolist() == [True, True, False]
    of_one_member = nnunet_unc.open_result(root / "m0").case("c1").lesions()
    assert of_one_member[NAMES].count().astype(bool).tolist() == [True, False, True]


def test_the_report_ranks_lesions_by_it(root, tmp_path, monkeypatch, open_page):
    curves = []

    def read_legends(draw):
        if getattr(draw, "__func__", None) is plots.RunPlots.retention:
            curves.extend(line.get_label() for axes in draw().axes for line in axes.lines)
        return {"png": b""}

    monkeypatch.setattr(figures, "_render", read_legends)
    nnunet_unc.write_report([root / "old", root / "new"], root / "labels", tmp_path)
    lesions = fakes.table(tmp_path / "lesions.csv").dropna(subset="lesion")
    assert lesions.query("run == 'old'")[NAMES].isna().all(axis=None)
    lesions = lesions.query("run == 'new'")
    assert_close(lesions, pd.concat(expected_in(root / "new", case) for case in BLOBS))

    areas = fakes.table(tmp_path / "metrics.csv").set_index(["run", "metric"])["value"]
    assert ("old", "retention_lesion_max_entropy") not in areas.index
    # The area under the retention curve follows from the AUROC and the share of errors.
    is_false = lesions["outcome"] != "true_positive"
    area = 0.5 - (1 - is_false.mean()) * (roc_auc_score(is_false, lesions["max_entropy"]) - 0.5)
    assert areas["new", "retention_lesion_max_entropy"] == pytest.approx(area, abs=1e-3)
    assert curves.count("LSU") == 2 and curves.count("Maximum entropy") == 1
    page = open_page(tmp_path / "report.html")
    assert f"{area:.3f}" in page.locator("tr", has_text="Lesions: Maximum entropy").text_content()
    assert ROWS[2].definition in page.locator("body").text_content()


def test_the_review_page_lists_it(root, tmp_path, browser):
    with browsers.chromium(browser) as reader:
        reader.open(nnunet_unc.write_review(root / "new", root / "in", tmp_path / "new"))
        buttons = reader.box("#verdicts")
        for kind in ("lesion", "candidate"):
            reader.choose("#kind", kind)
            case, _, _, number = reader.text("#heading").split()
            wanted = expected_in(root / "new", case, f"{kind}s").loc[int(number)]
            lsu, *others = reader.texts("#facts span")
            assert lsu.startswith("LSU")
            assert others == [f"First slice {wanted.first_slice:.0f}", f"Maximum entropy {wanted.max_entropy:.2f}"]
        assert reader.js("return facts.querySelectorAll('span')[2].title") == ROWS[2].definition
        assert reader.js("return [facts, ...facts.children].every(node => node.scrollWidth <= node.clientWidth)")
        assert reader.js("return facts.scrollHeight <= facts.clientHeight")
        reader.write("#search", "none")
        assert reader.box("#verdicts") == buttons

        reader.open(nnunet_unc.write_review(root / "old", root / "in", tmp_path / "old"))
        assert [text.split()[0] for text in reader.texts("#facts span")] == ["LSU"]
        reader.leave()


def test_slicer_lists_it(root, tmp_path):
    for name, is_listed in {"old": False, "new": True}.items():
        nnunet_unc.export(root / name, tmp_path / name, format="slicer")
        points = json.loads((tmp_path / name / "c1.mrk.json").read_text())["markups"][0]["controlPoints"]
        assert {", max_entropy 0." in point["description"] for point in points} == {is_listed}
        assert not any("min_iou" in point["description"] for point in points)


def test_it_can_be_explained(root, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "_render", lambda draw: {"png": b""})
    options = {"target": "max_entropy", "atlas": "none", "seeds": 1}
    page = nnunet_unc.explain(root / "new", root / "in", tmp_path / "new", **options)
    assert "The highest entropy among a lesion" in page.read_text()
    with pytest.raises(nnunet_unc.UserError, match="no column 'max_entropy'"):
        nnunet_unc.explain(root / "old", root / "in", tmp_path / "old", **options)


def test_apply_adds_it_to_a_stored_result(root, tmp_path):
    stored = STORED / "format3/result"
    assert "max_entropy" not in nnunet_unc.open_result(stored).case("s0").lesions()
    nnunet_unc.apply(stored, tmp_path / "out")
    lesions = fakes.table(tmp_path / "out/lesions.csv").query("case == 's0'")
    entropy, numbers = (fakes.load(tmp_path / f"out/{kind}/s0.nii.gz") for kind in ("entropy", "lesions/lesion"))
    highest = [entropy[numbers == number].max() for number in lesions["lesion"]]
    assert highest and lesions["max_entropy"].tolist() == pytest.approx(highest, abs=1e-4)
