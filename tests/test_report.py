"""`report` from folders to its tables and notices."""

import shutil

import fakes
import numpy as np
import openpyxl
import oracles
import pandas as pd
import pytest
import scipy.stats
from report_data import AFFINE, CASES, make_study
from scipy.special import expit, logit
from sklearn.calibration import calibration_curve

import nnunet_unc
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.workflows import report


def leave_out_the_page(monkeypatch):
    """The page takes most of a small report's time. Returns the list to which each report's `Evaluation` is added."""
    evaluations = []
    monkeypatch.setattr(report, "page_files", lambda evaluation, *_, **__: evaluations.append(evaluation) or {})
    return evaluations


@pytest.fixture
def undrawn(monkeypatch):
    return leave_out_the_page(monkeypatch)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    members, truths = make_study(root)
    with pytest.MonkeyPatch.context() as monkeypatch:
        leave_out_the_page(monkeypatch)
        nnunet_unc.write_report([root / "out", root / "m0"], root / "truth", root / "report")
    return root, members, truths


def metrics(folder, run=None, name="metrics"):
    rows = fakes.table(folder / f"{name}.csv")
    return rows[rows["run"] == (run or rows["run"][0])].set_index(["region", "metric"])[["value", "low", "high"]]


def mean_with_interval(values):
    """The t interval, with each end moved out by as much as the most extreme patient moves the mean."""
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    pulls = (values - values.mean()) / (len(values) - 1)
    return [values.mean(), low + pulls.min(), high + pulls.max()]


def test_metrics_equal_a_direct_computation(study):
    root, members, truths = study
    p, y, single = (
        np.array([m.mean(axis=0) for m in members.values()]),
        np.array(list(truths.values())),
        np.array([m[0] for m in members.values()]),
    )
    ours = metrics(root / "report")
    assert ",".join(fakes.table(root / "report/metrics.csv")) == "run,label,region,metric,value,low,high"
    for region, chosen in (("all", p >= 0), ("candidates", p >= 0.01)):
        observed, predicted = calibration_curve(y[chosen], p[chosen], n_bins=10)
        assert ours.loc[(region, "mce"), "value"] == pytest.approx(np.abs(observed - predicted).max(), abs=1e-6)
        assert ours.loc[(region, "brier"), "value"] == pytest.approx(np.mean((p[chosen] - y[chosen]) ** 2), abs=1e-6)

    def dice(maps):
        return 2 * ((maps > 0.5) & y).sum(axis=(1, 2, 3)) / ((maps > 0.5).sum(axis=(1, 2, 3)) + y.sum(axis=(1, 2, 3)))

    np.testing.assert_allclose(ours.loc["all", "dice"], mean_with_interval(dice(p)))
    avd = np.abs((p > 0.5).sum(axis=(1, 2, 3)) - y.sum(axis=(1, 2, 3))) * 0.003
    described = ours.loc["all"].loc[["avd_ml", "avd_ml_sd", "avd_ml_median", "avd_ml_q1"], "value"]
    np.testing.assert_allclose(
        described, [avd.mean(), avd.std(ddof=1), np.median(avd), np.percentile(avd, 25)], rtol=1e-6
    )
    paired = metrics(root / "report", "m0", "comparison").loc["all", "dice"]
    np.testing.assert_allclose(paired, mean_with_interval(dice(single) - dice(p)))

    sizes = fakes.table(root / "report/members.csv").query("metric == 'dice'").set_index("members")["value"]
    assert sizes[4] == pytest.approx(dice(p).mean(), abs=2e-3)
    assert sizes[1] == pytest.approx(np.mean([dice(np.array([m[n] for m in members.values()])) for n in range(4)]))


def test_lesion_outcomes(study):
    root, members, truths = study
    rows, hits, found, counts = fakes.table(root / "report/lesions.csv").query("run == 'out'"), 0, 0, np.zeros(2)
    for case, truth in truths.items():
        predicted, reference = oracles.components(members[case].mean(axis=0) > 0.5), oracles.components(truth)
        ious = [oracles.adjusted_iou(lesion, predicted, reference) for lesion in predicted]
        own = rows[rows["case"] == case]
        np.testing.assert_allclose(own["iou_adj"].dropna(), ious)
        everything = oracles.union(predicted, truth.shape)
        assert own.query("outcome == 'missed'")["voxels"].tolist() == [
            r.sum() for r in reference if not (r & everything).any()
        ]
        true = oracles.union([lesion for lesion, iou in zip(predicted, ious, strict=True) if iou >= 0.1], truth.shape)
        hits, found = hits + sum(iou >= 0.1 for iou in ious), found + sum((r & true).any() for r in reference)
        counts += len(predicted), len(reference)
    assert metrics(root / "report").loc[("all", "lesion_f1"), "value"] == pytest.approx(
        scipy.stats.hmean([hits, found] / counts)
    )
    assert rows["candidate"].notna().any()
    by_size = fakes.table(root / "report/lesion_sizes.csv").query("run == 'out' and metric == 'lesion_f1'")
    assert by_size[["lesions", "reference_lesions"]].sum().tolist() == counts.tolist()


def test_a_perfect_model_scores_near_zero_in_every_region(tmp_path, undrawn):
    rng, maps = np.random.default_rng(0), {}
    for seed in range(3):
        maps[str(seed)] = p = expit(3 * fakes.noise((40, 64, 64), seed, 3) - 4)
        fakes.save(tmp_path / "truth" / f"{seed}.nii.gz", (rng.random(p.shape) < p).astype(np.uint8))
        fakes.save(tmp_path / "brain" / f"{seed}.nii.gz", (fakes.noise(p.shape, 9, 5) > 0).astype(np.float32))
    stock = fakes.make_stock_folder(tmp_path / "stock", maps)
    for binning in ("width", "count"):
        nnunet_unc.write_report(
            stock, tmp_path / "truth", tmp_path / "report", mask=tmp_path / "brain", binning=binning
        )
        values = metrics(tmp_path / "report")
        for region in ("all", "candidates", "mask"):
            scores = values.loc[region, "value"]
            assert scores["ece"] < 0.003 and scores["mce"] < 0.03
            assert (scores["slope"], scores["intercept"]) == pytest.approx((1, 0), abs=0.03)
        assert values["low"].isna().all(), "three patients give no intervals"


@pytest.mark.parametrize(
    "change",
    [
        lambda path: fakes.reorient(path, [(2, -1), (0, 1), (1, -1)]),
        lambda path: fakes.save(path, fakes.load(path).astype(np.float64), AFFINE),
        lambda path: fakes.save(path, fakes.load(path) * 255, AFFINE),
    ],
)
def test_references_as_people_save_them(change, study, tmp_path, undrawn):
    root = study[0]
    for path in shutil.copytree(root / "truth", tmp_path / "truth").iterdir():
        change(path)
    nnunet_unc.write_report([root / "out", root / "m0"], tmp_path / "truth", tmp_path / "report")
    assert (tmp_path / "report/metrics.csv").read_bytes() == (root / "report/metrics.csv").read_bytes()


@pytest.mark.parametrize(
    ("change", "messages"),
    [
        (
            lambda path: fakes.save(path, fakes.load(path)[1:], AFFINE),
            ["size 22 x 24 x 9", "size 22 x 24 x 10", "out/003"],
        ),
        (lambda path: fakes.save(path, fakes.load(path), AFFINE @ np.diag([-1, 1, 1, 1])), ["is not on the grid of"]),
        (lambda path: fakes.save(path, fakes.load(path), fakes.oblique((1, 1.5, 2.1))), ["1.5, 2.1)", "1.5, 2)"]),
        (lambda path: fakes.save(path, fakes.load(path) * 2, AFFINE), ["holds the values 2"]),
        (lambda path: fakes.save(path, fakes.load(path) * 0.7, AFFINE), ["holds the values 0.7"]),
    ],
)
def test_a_bad_reference_is_named_and_left_out(change, messages, study, tmp_path, cli, undrawn):
    change(shutil.copytree(study[0] / "truth", tmp_path / "truth") / "003.nii.gz")
    printed = cli(
        "report", "-i", study[0] / "out", "--reference", tmp_path / "truth", "-o", tmp_path / "report", status=1
    )
    assert all(message in printed.replace("\\", "/") for message in [*messages, "003.nii.gz"])
    assert [notice.cases for notice in undrawn[0].notices if "could not be scored" in notice.text] == [["003"]]
    assert len(fakes.table(tmp_path / "report/cases.csv")) == 11


def test_report_keeps_to_its_own_folder(study, tmp_path, cli, undrawn):
    root = study[0]
    assert "is an input" in cli(
        "report", "-i", root / "out", "--reference", root / "truth", "-o", root / "out", status=2
    )
    assert "Check --reference" in cli(
        "report", "-i", root / "out", "--reference", root / "images", "-o", tmp_path / "x", status=2
    )
    (shutil.copytree(root / "report", tmp_path / "again") / "mine.txt").write_text("mine")
    cli("report", "-i", root / "m1", "--reference", root / "truth", "-o", tmp_path / "again")
    assert not (tmp_path / "again/comparison.csv").exists() and (tmp_path / "again/mine.txt").exists()


def test_ignored_voxels_do_not_count(tmp_path, undrawn):
    p = fakes.blobs(2)
    truth = (p[1] > 0.5).astype(np.uint8)
    labels, truth[:, 12:] = {**fakes.LESION, "ignore": 2}, 2
    for name, kept in (("whole", slice(None)), ("half", slice(12))):
        fakes.save(tmp_path / f"{name}_truth" / "a.nii.gz", truth[:, kept])
        stock = fakes.make_stock_folder(tmp_path / name, {"a": p[0][:, kept]}, labels)
        nnunet_unc.write_report(stock, tmp_path / f"{name}_truth", tmp_path / f"{name}_report")
    whole, half = (
        metrics(tmp_path / f"{name}_report")["value"].filter(regex="^(?!.*(lesion|froc|case))") for name in ("whole", "half")
    )
    pd.testing.assert_series_equal(whole, half)
    assert "ignored" in set(fakes.table(tmp_path / "whole_report/lesions.csv")["outcome"])


def test_stock_validation_folders_and_regions(tmp_path, undrawn):
    heads = np.array([expit(logit(fakes.blobs(1)[0]) - region) for region in range(3)])
    validation = fakes.make_stock_folder(tmp_path / "model/fold_0/validation", {"a": heads}, fakes.REGIONS)
    for name in ("plans.json", "dataset.json"):
        (validation / name).rename(tmp_path / "model" / name)
    nnunet_unc.write_report(validation, validation, tmp_path / "report")
    assert fakes.table(tmp_path / "report/cases.csv")[["label", "dice"]].values.tolist() == [
        ["whole", 1],
        ["core", 1],
        ["enhancing", 1],
    ]


def test_copies_of_a_patients_scan_do_not_narrow_the_intervals(study, tmp_path, undrawn):
    root, members, truths = study
    doubled = {f"{case}{copy}": members[case][0] for case in CASES for copy in "ab"}
    for case in doubled:
        fakes.save(tmp_path / "truth" / f"{case}.nii.gz", truths[case[:3]].astype(np.uint8), AFFINE)
    lines = [f"{case},{case[:3]},{case[3]}" for case in doubled]
    (tmp_path / "cases.csv").write_text("\n".join(["case,patient,visit", *lines]))
    stock = fakes.make_stock_folder(tmp_path / "twice", doubled, affine=AFFINE)
    nnunet_unc.write_report(stock, tmp_path / "truth", tmp_path / "report", cases=tmp_path / "cases.csv")
    keys = [("all", metric) for metric in ("ece", "dice", "slope", "lesion_f1", "retention_lesion_mean_entropy")]
    once = metrics(root / "report", "m0").loc[keys]
    assert once.notna().all(axis=None)
    np.testing.assert_allclose(metrics(tmp_path / "report").loc[keys], once, atol=1e-7)
    visit = fakes.table(tmp_path / "report/subgroups.csv").query("subgroup == 'b'").set_index(["region", "metric"])
    np.testing.assert_allclose(visit.loc[keys, ["value", "low", "high"]], once, atol=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "case,patient,site\n001,P1,A\n002,P1,B\nNA,P2,A\n",
        "\ufeffOur cohort;;;\r\n;;;\r\nSubject ID;Case;Site;Age\r\nP1;1;A;61,5\r\n"
        "p1 ;2;B;62\r\n;;;\r\nP2;NA; a;40\r\nP3;other;C;1\r\n",
        "scan\tpatient\tsite\n001_0000.nii.gz\tP1\tA\n002.nii.gz\tP1\tB\nna\tP2\tA\n",
        [["Our cohort"], [], ["Case", "Patient", "Site"], [1, "P1", "A"], [2.0, "P1", "B"], ["NA", "P2", "A"]],
    ],
)
def test_cases_tables_as_people_save_them(text, tmp_path):
    if isinstance(text, str):
        (path := tmp_path / "cases.csv").write_bytes(text.encode())
    else:
        book = openpyxl.Workbook()
        for row in text:
            book.active.append(row)
        book.save(path := tmp_path / "cases.xlsx")
    cohort = Cohort.read(path, ["001", "002", "NA"])
    assert cohort.named and cohort.patients == {"001": "P1", "002": "P1", "NA": "P2"}
    assert cohort.subgroups() == {"site": {"001": "A", "002": "B", "NA": "A"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"name,patient\n1,a", "no header row"),
        (b"case,patient\n01,a", "no row for 1 case"),
        (b"case,patient\n01,a\n001,", "line 3: 001 has no patient"),
        (b"case,patient\n01,a\n001,a\n01,b", "line 4"),
        (b"case,patient\n1,a", "could be the case 01 or 001"),
        (b"case,patient\n01,a,b", "more cells"),
        ("case,patient\n01,\xe9".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_ambiguous_cases_tables(text, message, tmp_path):
    (tmp_path / "cases.csv").write_bytes(text)
    with pytest.raises(nnunet_unc.UserError, match=message):
        Cohort.read(tmp_path / "cases.csv", ["01", "001"])
