"""`report` from folders to its tables and notices."""

import shutil

import fakes
import numpy as np
import openpyxl
import oracles
import pandas as pd
import pytest
import scipy.ndimage
import scipy.stats
import surface_distance
from report_data import AFFINE, CASES, keep_every_bound, make_study
from scipy.special import expit, logit
from scipy.stats import somersd
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

import nnunet_unc
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.metrics.measure import Measure, Summary
from nnunet_unc.metrics.table import MEASURES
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


def stored(root, kind, case):
    """A map of the ensemble as its file holds it, which is rounded."""
    return fakes.load(root / "out" / kind / "lesion" / f"{case}.nii.gz")


def test_metrics_equal_a_direct_computation(study):
    root, members, truths = study
    p, y, single = (
        np.array([stored(root, "probability", case) for case in members]),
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

    weights = np.random.default_rng(0).dirichlet(np.ones(13), 20_000)
    gaffke = [np.quantile(weights @ np.append(dice(p), end), level) for end, level in ((0, 0.025), (1, 0.975))]
    assert ours.loc[("all", "dice"), "value"] == pytest.approx(dice(p).mean())
    np.testing.assert_allclose(ours.loc["all", "dice"][1:], gaffke, atol=0.03)
    avd = np.abs((p > 0.5).sum(axis=(1, 2, 3)) - y.sum(axis=(1, 2, 3))) * 0.003
    described = ours.loc["all"].loc[["avd_ml", "avd_ml_sd", "avd_ml_median", "avd_ml_q1"], "value"]
    np.testing.assert_allclose(
        described, [avd.mean(), avd.std(ddof=1), np.median(avd), np.percentile(avd, 25)], rtol=1e-6
    )
    paired = metrics(root / "report", "m0", "comparison").loc["all", "dice"]
    losses = dice(single) - dice(p)
    np.testing.assert_allclose(paired, losses.mean() + np.array([0, -2.98, 2.98]) * scipy.stats.sem(losses), atol=1e-4)

    sizes = fakes.table(root / "report/members.csv").query("metric == 'dice'").set_index("members")["value"]
    brier = fakes.table(root / "report/members.csv").query("metric == 'brier' and members == 4")["value"].item()
    assert brier == pytest.approx(np.mean((p - y) ** 2), abs=1e-3)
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
        metrics(tmp_path / f"{name}_report")["value"].filter(regex="^(?!.*(lesion|froc|case))")
        for name in ("whole", "half")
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


def rows_of(folder, name, run):
    return fakes.table(folder / f"{name}.csv").query("run == @run").dropna(axis=1, how="all").reset_index(drop=True)


def notices(evaluation, words):
    return [notice for notice in evaluation.notices if words in notice.text]


def test_what_reviewers_ask_for(study):
    root, members, truths = study
    predicted, ours = {case: members[case].mean(axis=0) > 0.5 for case in CASES}, metrics(root / "report").loc["all"]
    distances = [surface_distance.compute_surface_distances(truths[c], predicted[c], (2, 1.5, 1)) for c in CASES]
    nsd = [surface_distance.compute_surface_dice_at_tolerance(each, 1) for each in distances]
    hd95 = [surface_distance.compute_robust_hausdorff(each, 95) for each in distances]
    assert ours.loc[["nsd", "hd95_mm"], "value"].tolist() == pytest.approx([np.mean(nsd), np.mean(hd95)])
    # With 12 values, the third and the tenth hold the median with a probability of 96%.
    assert ours.loc["nsd_median"].tolist() == pytest.approx([np.median(nsd), sorted(nsd)[2], sorted(nsd)[9]])

    pairs = n_predicted = n_reference = 0
    for case in CASES:
        lesions, references = oracles.components(predicted[case]), oracles.components(truths[case])
        pairs += sum((a & b).sum() >= (a | b).sum() / 2 for a in lesions for b in references)
        n_predicted, n_reference = n_predicted + len(lesions), n_reference + len(references)
    assert ours.loc["lesion_f1_matched", "value"] == pytest.approx(2 * pairs / (n_predicted + n_reference))
    assert ours.loc["false_lesions_per_scan", "value"] == pytest.approx((n_predicted - pairs) / 12)
    assert ours.loc["scan_sensitivity"].tolist() == pytest.approx([1, 0.025 ** (1 / 12), 1])

    lesions = fakes.table(root / "report/lesions.csv").query("run == 'out' and outcome != 'missed'")
    is_false = lesions["outcome"] != "true_positive"
    gain = roc_auc_score(is_false, lesions["lsu"].round(9)) - roc_auc_score(is_false, -lesions["voxels"])
    assert ours.loc["retention_lesion_lsu_minus_size", "value"] == pytest.approx(-gain * (1 - is_false.mean()))
    assert "between_fold_share" not in ours.index, "each fold has one member"


def test_every_name_in_the_tables_is_in_the_table_of_measures(study):
    for name in ("metrics", "comparison", "members", "folds", "lesion_sizes"):
        assert set(fakes.table(study[0] / "report" / f"{name}.csv")["metric"]) <= set(MEASURES)


def test_a_new_score_is_one_function_and_one_row(study, tmp_path, monkeypatch, undrawn):
    root, members, truths = study
    largest = Measure("largest", "", "", summary=Summary.MEAN, from_members=lambda case: case.member_voxels.max())
    hits = Measure("hits", "", "", summary=Summary.MEAN, from_reference=lambda case: case.shared_voxels)
    for measure in (largest, hits):
        monkeypatch.setitem(MEASURES, measure.name, measure)
    two = {case: members[case] for case in CASES[:2]}
    nnunet_unc.combine(fakes.make_members(tmp_path, two, affine=AFFINE), tmp_path / "out")
    nnunet_unc.write_report(tmp_path / "out", root / "truth", tmp_path / "report")
    expected = [(maps > 0.5).sum(axis=(1, 2, 3)).max() for maps in two.values()]
    assert fakes.table(tmp_path / "out/cases.csv")["largest"].tolist() == expected
    score = undrawn[0].labels[0].scores[0]
    assert score("largest").value == np.mean(expected)
    assert score("hits").value == np.mean([((two[case].mean(axis=0) > 0.5) & truths[case]).sum() for case in two])
    with pytest.raises(KeyError, match="Did you mean 'dice'"):
        score("dise")
    with pytest.raises(KeyError, match="no region"):
        score("ece", "candidate")


def test_a_runs_numbers_do_not_depend_on_its_neighbours(study, tmp_path, undrawn):
    root, members, truths = study
    other = shutil.copytree(root / "m1", tmp_path / "other")
    (other / "003.npz").write_bytes((other / "003.npz").read_bytes()[:500])
    for path in other.glob("007.*"):
        path.unlink()
    with pytest.raises(nnunet_unc.CasesFailedError, match=r"003\.npz"):
        nnunet_unc.write_report([other, root / "out"], root / "truth", tmp_path / "report")
    for name in ("metrics", "cases", "reliability", "lesions", "members", "folds", "froc"):
        pd.testing.assert_frame_equal(rows_of(tmp_path / "report", name, "out"), rows_of(root / "report", name, "out"))
    assert [notices(undrawn[0], words)[0].cases for words in ("not be scored", "other lacks")] == [["003"], ["007"]]

    shared = [case for case in CASES if case not in ("003", "007")]
    maps, y = np.array([members[case] for case in shared]), np.array([truths[case] for case in shared])
    ensemble, single = np.array([stored(root, "probability", case) for case in shared]), maps[:, 1]
    union = (ensemble >= 0.01) | (single >= 0.01)
    differences = metrics(tmp_path / "report", name="comparison")["value"]
    expected = np.mean((ensemble - y)[union] ** 2) - np.mean((single - y)[union] ** 2)
    assert differences["candidates_union", "brier"] == pytest.approx(expected, abs=1e-7)
    assert "candidates" not in differences.index


def test_cases_without_a_reference_are_named_and_no_failure(study, tmp_path, cli, undrawn):
    (shutil.copytree(study[0] / "truth", tmp_path / "truth") / "003.nii.gz").unlink()
    (tmp_path / "cases.csv").write_text("case,patient\n" + "".join(f"{c},{c}\n" for c in CASES if c != "003"))
    options = ["--reference", tmp_path / "truth", "--cases", tmp_path / "cases.csv", "-o", tmp_path / "report"]
    assert "left out: 003" in cli("report", "-i", study[0] / "m0", *options)
    assert notices(undrawn[0], "have no reference")[0].cases == ["003"]
    assert len(fakes.table(tmp_path / "report/cases.csv")) == 11


def test_a_models_validation_folders_are_one_run(study, tmp_path, undrawn):
    root, members, _ = study
    fakes.describe(tmp_path / "model")
    for fold in range(3):
        maps = {case: members[case][0] for case in CASES[fold::3]}
        fakes.make_stock_folder(tmp_path / f"model/fold_{fold}/validation", maps, affine=AFFINE)
    nnunet_unc.write_report(tmp_path / "model", root / "truth", tmp_path / "report")
    pd.testing.assert_frame_equal(metrics(tmp_path / "report"), metrics(root / "report", "m0"))
    dice = rows_of(root / "report", "cases", "m0")["dice"]
    folds = fakes.table(tmp_path / "report/folds.csv").query("metric == 'dice'").set_index("fold")["value"]
    assert folds.to_dict() == pytest.approx({f"fold_{fold}": dice[fold::3].mean() for fold in range(3)})
    assert not undrawn[0].notices


def test_plain_masks_give_what_masks_allow(study, tmp_path, undrawn):
    root, members, _ = study
    for member in range(3):
        for case in CASES[:3]:
            fakes.save(tmp_path / f"masks{member}/{case}.nii.gz", (members[case][member] > 0.5).astype("u1"), AFFINE)
    fakes.describe(tmp_path / "masks0")
    nnunet_unc.combine([tmp_path / f"masks{member}" for member in range(3)], tmp_path / "votes")
    runs = [tmp_path / "masks0", root / "m0", tmp_path / "votes"]
    nnunet_unc.write_report(runs, root / "truth", tmp_path / "report")
    masks, votes = (metrics(tmp_path / "report", run).loc["all", "value"] for run in ("masks0", "votes"))
    assert masks["dice"] == pytest.approx(rows_of(root / "report", "cases", "m0")["dice"][:3].mean())
    assert votes[["retention_lesion_lsu", "retention_case_psu", "pairwise_dice", "froc_sensitivity"]].notna().all()
    assert "ece" not in masks and "ece" not in votes and "psu" not in masks
    assert set(fakes.table(tmp_path / "report/reliability.csv")["run"]) == {"m0"}
    assert set(fakes.table(tmp_path / "report/members.csv")["metric"]) == {"dice"}
    pairs = fakes.table(tmp_path / "report/comparison.csv").query("metric == 'dice'")
    assert pairs[["run", "baseline"]].values.tolist() == [["m0", "masks0"], ["votes", "masks0"], ["votes", "m0"]]
    assert pairs["value"].tolist() == pytest.approx([0, *[votes["dice"] - masks["dice"]] * 2])


def test_edits_provenance_and_settings_are_named(study, tmp_path, undrawn):
    root, members, truths = study
    two = fakes.make_members(tmp_path, {case: members[case][:2] for case in CASES[:2]}, affine=AFFINE)
    nnunet_unc.combine(two, tmp_path / "plain")
    nnunet_unc.combine(two, tmp_path / "edited", lesions=nnunet_unc.LesionOptions(0.7))
    fakes.save(tmp_path / "edited/001.nii.gz", truths["001"].astype(np.uint8), AFFINE)
    fakes.edit_json(tmp_path / "plain/members/000.json", lambda record: record.update(provenance="trained_on"))
    nnunet_unc.write_report([tmp_path / "plain", tmp_path / "edited"], root / "truth", tmp_path / "report")
    evaluation = undrawn[0]
    assert [notices(evaluation, words)[0].cases for words in ("by hand", "training case")] == [["001"], ["000"]]
    assert "splits_final.json" in notices(evaluation, "edited: whether the model was trained on 2")[0].text
    assert notices(evaluation, "settings: threshold (plain: 0.5; edited: 0.7).")
    assert rows_of(tmp_path / "report", "cases", "edited")["dice"][1] == 1


def test_several_raters(study, tmp_path, cli, undrawn):
    root, members, truths = study
    raters = {case: [truths[case], members[case][0] > 0.8, members[case][1] > 0.2] for case in CASES[:3]}
    del raters["002"][2]
    for case, masks in raters.items():
        for number, mask in enumerate(masks):
            fakes.save(tmp_path / f"rater{number}/{case}.nii.gz", mask.astype(np.uint8), AFFINE)
    options = ["-i", root / "out", "--reference", root / "truth", "-o", tmp_path / "report", "--raters"]
    assert "at least 2 folders" in cli("report", *options, tmp_path / "rater0", status=2)
    cli("report", *options, *sorted(tmp_path.glob("rater*")))

    def distance(first, second):
        return np.mean([1 - 2 * (a & b).sum() / (a.sum() + b.sum()) for a in first for b in second])

    expected, probabilities, shares = [], [], []
    for case, masks in raters.items():
        maps, mean, n = members[case], stored(root, "probability", case), len(masks)
        ged = 2 * distance(maps > 0.5, masks) - distance(masks, masks) - distance(maps > 0.5, maps > 0.5)
        ncc = np.corrcoef(np.var(masks, axis=0).ravel(), stored(root, "variance", case).ravel())[0, 1]
        expected.append([ged, 1 - distance(masks, masks) * n / (n - 1), 1 - distance([mean > 0.5], masks), ncc])
        probabilities.append(mean[mean >= 0.01])
        shares.append(np.mean(masks, axis=0)[mean >= 0.01])
    ours = metrics(tmp_path / "report")["value"]
    np.testing.assert_allclose(
        ours["all"][["ged", "rater_dice", "model_rater_dice", "ncc"]], np.mean(expected, 0), 1e-5
    )
    outlines = []
    for case, masks in raters.items():
        blurred = scipy.ndimage.gaussian_filter((members[case].mean(axis=0) > 0.5) * 1.0, (1 / 2, 1 / 1.5, 1))
        outlines.append(np.corrcoef(np.var(masks, axis=0).ravel(), (blurred * (1 - blurred)).ravel())[0, 1])
    assert ours["all", "ncc_outline"] == pytest.approx(np.mean(outlines), abs=1e-5)
    assert ours["all", "ncc_minus_outline"] == pytest.approx(ours["all", "ncc"] - np.mean(outlines), abs=1e-5)
    p, share = np.concatenate(probabilities), np.concatenate(shares)
    ece = np.abs(np.histogram(p, 10, (0, 1), weights=p - share)[0]).sum() / len(p)
    assert ours["raters", "ece"] == pytest.approx(ece, abs=1e-6)
    assert notices(undrawn[0], "lack the mask of some rater")[0].cases == CASES[2:]


def test_a_calibrated_copy_shares_its_candidates_and_has_its_promises_scored(study, tmp_path, undrawn, monkeypatch):
    root, _, truths = study
    keep_every_bound(monkeypatch)
    nnunet_unc.calibrate(root / "out", root / "truth", tmp_path / "fit.json", method="platt", level=0.7, held_out=True)
    nnunet_unc.apply(root / "out", tmp_path / "fitted", calibration=tmp_path / "fit.json")
    nnunet_unc.write_report(tmp_path / "fitted", root / "truth", tmp_path / "report")
    assert notices(undrawn[0], "was fitted on 12 of these cases")[0].serious
    ours, score = metrics(tmp_path / "report")["value"], undrawn[0].labels[0].scores[0]
    raw_voxels = rows_of(root / "report", "reliability", "out").query("region == 'candidates'")["voxels"].sum()
    assert score.calibration["candidates"].histogram.counts.sum() == raw_voxels

    cases, volumes = fakes.table(tmp_path / "fitted/cases.csv"), np.sum(list(truths.values()), axis=(1, 2, 3))
    low, high = (cases[f"volume_{end}_ml"] / 0.003 for end in ("low", "high"))
    generous = [fakes.load(tmp_path / f"fitted/generous/lesion/{case}.nii.gz") > 0 for case in CASES]
    lesions = fakes.table(tmp_path / "report/lesions.csv").query("outcome != 'missed'")
    counts = np.array([len(oracles.components(truth)) for truth in truths.values()])
    is_real = lesions["outcome"] == "true_positive"
    dice = fakes.table(tmp_path / "report/cases.csv")["dice"]
    expected = {
        "volume_coverage": np.mean((low - 0.01 <= volumes) & (volumes <= high + 0.01)),
        "volume_coverage_nonempty_cases": 12,
        "volume_coverage_empty_cases": 0,
        "lesion_count_coverage_nonempty_cases": 12,
        "generous_recall_nonempty_cases": 12,
        "generous_recall_empty_cases": 0,
        "volume_interval_width": np.median((high - low) * 0.003 / cases["volume_ml"]),
        "lesion_count_coverage": np.mean((cases["lesions_low"] <= counts) & (counts <= cases["lesions_high"])),
        "dice_low_coverage": np.mean(dice >= cases["dice_low"] - 1e-6),
        "generous_recall": np.mean([mask[truths[case]].mean() for mask, case in zip(generous, CASES, strict=True)]),
        "generous_size": np.median(np.sum(generous, axis=(1, 2, 3)) / volumes),
        "p_real_auroc": roc_auc_score(is_real, lesions["p_real"]),
        "auroc_lesion_p_real": roc_auc_score(is_real, lesions["p_real"]),
        "auroc_case_compared": cases["expected_dice"].count(),
        "auroc_case_expected_dice": (1 + somersd(dice, cases["expected_dice"]).statistic) / 2,
        "in_sample_cases": 12,
        "p_real_brier": brier_score_loss(is_real, lesions["p_real"]),
        "p_real_bias": lesions["p_real"].mean() - is_real.mean(),
    }
    assert ours["all"][list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)
    assert 0.5 < expected["volume_coverage"] < 1

    by_members = fakes.table(tmp_path / "report/members.csv")
    assert set(by_members["metric"]) == {"dice"}, "the members' probabilities are raw"
    assert by_members["value"].iloc[-1] == pytest.approx(ours["all", "dice"], abs=2e-3)


@pytest.mark.parametrize("others", ["empty", "wrong"])
def test_the_one_member_that_has_learnt_is_not_called_failed(others, study, tmp_path, cli, undrawn):
    root, members, _ = study
    maps = {case: members[case].copy() for case in CASES[:4]}
    for of_case in maps.values():
        of_case[:3] = 0.45 * of_case[:3] if others == "empty" else of_case[:3, ::-1, ::-1]
    printed = cli("combine", "-i", *fakes.make_members(tmp_path, maps, affine=AFFINE), "-o", tmp_path / "out")
    assert ("m3 disagrees" in printed) == (others == "wrong"), "without references, nothing tells who is right"
    nnunet_unc.write_report(tmp_path / "out", root / "truth", tmp_path / "report")
    assert not notices(undrawn[0], "disagrees with the others")


def test_a_failed_fold_is_named(study, tmp_path, undrawn):
    root, members, truths = study
    broken = {case: np.concatenate([members[case][:3], 0.4 * members[case][3:]]) for case in CASES[:3]}
    nnunet_unc.combine(fakes.make_members(tmp_path, broken, affine=AFFINE), tmp_path / "broken")
    nnunet_unc.write_report([root / "out", tmp_path / "broken"], root / "truth", tmp_path / "report")
    (notice,) = notices(undrawn[0], "disagrees with the others")
    assert notice.serious and notice.text.startswith("broken") and "m3 disagrees" in notice.text

    def dice(first, second):
        return 2 * (first & second).sum() / (first.sum() + second.sum())

    masks = {case: maps > 0.5 for case, maps in members.items()}
    first_fold = rows_of(tmp_path / "report", "folds", "out").head(3).set_index("metric")["value"]
    assert first_fold["dice"] == pytest.approx(np.mean([dice(masks[case][0], truths[case]) for case in CASES]))
    agreement = np.mean([dice(each[0], other) for each in masks.values() for other in each[1:]])
    assert first_fold["fold_agreement"] == pytest.approx(agreement)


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
