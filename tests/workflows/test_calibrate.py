"""`calibrate`, and its file in `apply`, `combine` and `predict`."""

import json
import shutil
from pathlib import Path

import fakes
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax

import nnunet_unc
from nnunet_unc.report import figures

SHAPE = (12, 32, 32)
STORED = Path(__file__).parents[1] / "stored/format1"
INTERVALS = ["volume_low_ml", "volume_high_ml", "lesions_low", "lesions_high"]


def cohort(root, name, seeds, members=3):
    """Members whose logits are twice too large and shifted, and references in root/truth."""
    maps = {}
    for seed in seeds:
        z = 4 * fakes.noise(SHAPE, seed, 1.2) - 5
        truth = z + fakes.noise(SHAPE, 500 + seed) * 1.7 > 0
        fakes.save(root / "truth" / f"c{seed}.nii.gz", truth.astype(np.uint8))
        maps[f"c{seed}"] = np.array(
            [expit(2 * z + 2.5 + fakes.noise(SHAPE, 1000 * seed + m + 7)) for m in range(members)]
        )
    folders = fakes.make_members(root / f"{name}_members", maps)
    nnunet_unc.combine(folders, root / name)
    return folders


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("calibrate")
    cohort(root, "fit", range(10))
    cohort(root, "new", range(10, 16))
    nnunet_unc.calibrate(root / "fit", root / "truth", root / "cal.json", level=0.8, held_out=True)
    nnunet_unc.apply(root / "new", root / "applied", calibration=root / "cal.json")
    return root


def test_it_repairs_unseen_cases_and_leaves_uncertainty_alone(root, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "_render", lambda draw: {"png": b""})
    page = nnunet_unc.write_report([root / "new", root / "applied"], root / "truth", tmp_path / "report")
    scores = (
        fakes.table(tmp_path / "report/metrics.csv")
        .query("region == 'all'")
        .pivot(index="metric", columns="run", values="value")
    )
    assert scores.loc["mce", "applied"] < 0.25 * scores.loc["mce", "new"]
    assert scores.loc["dice", "applied"] > scores.loc["dice", "new"]
    assert "of these cases (or on cases of the same name)" not in page.read_text(encoding="utf-8")
    for name in ("variance/lesion/c10.nii.gz", "entropy/c10.nii.gz", "members/c10.npz"):
        assert (root / "applied" / name).read_bytes() == (root / "new" / name).read_bytes()
    lesions = fakes.table(tmp_path / "report/lesions.csv").query("run == 'applied' and outcome != 'missed'")
    real = lesions["outcome"] == "true_positive"
    assert lesions["p_real"].mean() == pytest.approx(real.mean(), abs=0.06)
    assert lesions["p_real"][real].mean() > lesions["p_real"][~real].mean() + 0.1
    assert (root / "cal.json").stat().st_size < 20_000

    nnunet_unc.apply(root / "fit", tmp_path / "seen", calibration=root / "cal.json")
    page = nnunet_unc.write_report(tmp_path / "seen", root / "truth", tmp_path / "report").read_text(encoding="utf-8")
    assert page.index("fitted on 10 of these cases") < page.index('id="summary"')


def test_masks_and_lsu_are_those_of_the_raw_threshold(root, tmp_path):
    fit = nnunet_unc.Calibration.read(root / "cal.json").labels["lesion"]
    assert fit.threshold > 0.6
    nnunet_unc.apply(root / "new", tmp_path / "raw", threshold=fit.threshold)
    columns = ["case", "voxels", "lsu", "votes"]
    assert fakes.table(root / "applied/lesions.csv")[columns].equals(fakes.table(tmp_path / "raw/lesions.csv")[columns])

    mapped = float(fit.recalibration(np.float32([0.4]))[0])
    nnunet_unc.apply(root / "applied", tmp_path / "recut", threshold=mapped)
    nnunet_unc.apply(root / "new", tmp_path / "raw", threshold=0.4, overwrite=True)
    recut = fakes.table(tmp_path / "recut/lesions.csv")
    assert recut[columns].equals(fakes.table(tmp_path / "raw/lesions.csv")[columns]) and "p_real" not in recut
    assert not {"volume_high_ml", "lesions_high"} & set(fakes.table(tmp_path / "recut/cases.csv"))
    assert "intervals for the volume" in nnunet_unc.open_result(tmp_path / "recut").run.caveats[-2]


def test_bounds_are_claimed_only_for_the_same_ensemble(root, tmp_path, cli):
    rows = fakes.table(root / "applied/cases.csv")
    assert (rows["volume_low_ml"] < rows["volume_high_ml"]).all()
    np.testing.assert_allclose((rows["volume_low_ml"] + rows["volume_high_ml"]) / 2, rows["volume_ml"], rtol=0.05)
    assert (fakes.load(root / "applied/generous/lesion/c10.nii.gz") >= fakes.load(root / "applied/c10.nii.gz")).all()
    members = sorted((root / "new_members").iterdir())
    assert "hold only if" in cli("combine", "-i", *members, "-o", tmp_path / "same", "--calibration", root / "cal.json")
    assert fakes.contents(tmp_path / "same", fakes.HISTORY) == fakes.contents(root / "applied", fakes.HISTORY)
    assert "do not hold here" in cli(
        "combine", "-i", *members[:2], "-o", tmp_path / "other", "--calibration", root / "cal.json"
    )
    assert (
        "volume_low_ml" not in fakes.table(tmp_path / "other/cases.csv") and not (tmp_path / "other/generous").exists()
    )


def test_the_splits_in_the_models_folder_show_what_the_cases_are(tmp_path, cli):
    model, images = fakes.make_model(tmp_path / "model"), fakes.make_images(tmp_path / "in", "abc", shape=(8, 16, 16))
    fit = [
        "calibrate",
        "-i",
        tmp_path / "out",
        "--reference",
        tmp_path / "out",
        "-o",
        tmp_path / "c.json",
        "--overwrite",
    ]
    for trained, rests_on in ((None, "unknown"), ("xy", "held_out"), ("ay", None)):
        if trained:
            splits = [{"train": [case], "val": [other]} for case, other in (trained, trained[::-1])]
            (model / "splits_final.json").write_text(json.dumps(splits))
        cli("predict", "-m", model, "-i", images, "-o", tmp_path / "out", "--disable_tta")
        if rests_on is None:
            assert "were trained on a" in cli(*fit, "--held-out", status=2)
            continue
        cli(*fit)
        fitted = nnunet_unc.Calibration.read(tmp_path / "c.json")
        assert fitted.rests_on == rests_on and bool(fitted.labels["lesion"].case_models) == (rests_on == "held_out")


def test_an_empty_mask_gets_the_generous_mask_of_its_kind(root, tmp_path):
    faint = np.full((3, *SHAPE), 0.001)
    faint[:, 0, 0, :4] = 0.05, 0.2, 0.3, 0.45
    found = faint.copy()
    found[:, 5, 5, 5] = 0.99
    members = fakes.make_members(tmp_path / "members", {"empty": faint, "found": found})
    content = json.loads((root / "cal.json").read_text())
    for threshold, voxels in ((0.125, 3), (None, None)):
        content["labels"]["lesion"]["bounds"] |= {"generous_threshold": 0.375, "empty_generous_threshold": threshold}
        (tmp_path / "c.json").write_text(json.dumps(content))
        for lesions in (None, nnunet_unc.LesionOptions(min_lesion_voxels=2)):  # which empties the other mask too
            out = tmp_path / f"{threshold}{bool(lesions)}"
            nnunet_unc.combine(members, out, calibration=tmp_path / "c.json", lesions=lesions)
            sizes = {path.name: fakes.load(path).sum() for path in (out / "generous/lesion").iterdir()}
            assert (sizes["found.nii.gz"], sizes.get("empty.nii.gz")) == (2, voxels)


def test_what_is_refused(root, tmp_path, cli):
    fit = ["calibrate", "--reference", root / "truth", "-o", tmp_path / "c.json", "-i"]
    assert "needs 19 patients, and there are 10" in cli(*fit, root / "fit", "--level", 0.95, status=2)
    (tmp_path / "cases.csv").write_text("case,patient\n" + "".join(f"c{n},p{n // 2}\n" for n in range(10)))
    assert "there are 5" in cli(*fit, root / "fit", "--level", 0.9, "--cases", tmp_path / "cases.csv", status=2)
    assert "calibrated already" in cli(*fit, root / "applied", status=2)
    assert "pass --held-out if" in cli(*fit, root / "fit", "--level", 0.8, status=2)
    assert "bounds are left out" in cli(*fit, root / "new", "--objective", "lesion_f1")
    assert "--overwrite" in cli(*fit, root / "new", status=2)
    assert "different runs" in cli(*fit, root / "new", root / "fit", "--overwrite", status=2)
    for an_input in (root / "truth/c0.nii.gz", root / "fit/run.json", root / "fit", tmp_path / "cases.csv"):
        assert "is not replaced" in cli(*fit, root / "fit", "--overwrite", "-o", an_input, status=2)
    shutil.copy(root / "fit/run.json", tmp_path / "c.json")
    assert "is no calibration file" in cli(*fit, root / "new", "--overwrite", status=2)

    apply = ["apply", "-o", tmp_path / "out", "--calibration", tmp_path / "c.json", "-i"]
    for change, message in (
        ({"format": 6}, "Upgrade"),
        ({"label_values": {"lesion": [2]}}, "is for the labels"),
        ({"labels": {}}, "is no calibration file"),
        ({"labels": {"lesion": {"threshold": 0.5, "recalibration": {"method": "platt", "slope": -1}}}}, "slope"),
    ):
        (tmp_path / "c.json").write_text(json.dumps(json.loads((root / "cal.json").read_text()) | change))
        assert message in cli(*apply, root / "new", status=2)
    assert "calibrated already" in cli(
        "apply", "-i", root / "applied", "-o", tmp_path / "out", "--calibration", root / "cal.json", status=2
    )


@pytest.mark.parametrize("labels", [fakes.CLASSES, fakes.REGIONS])
def test_predict_with_a_calibration_equals_apply(labels, tmp_path, cli):
    cases = [f"c{number}" for number in range(4)]
    model, images = (
        fakes.make_model(tmp_path / "model", dataset=fakes.dataset_json(labels)),
        fakes.make_images(tmp_path / "in", cases),
    )
    predict = ["predict", "-m", model, "-i", images, "--disable_tta", "-o"]
    cli(*predict, tmp_path / "raw", "--save_probabilities")
    for seed, case in enumerate(cases):
        heads, noise = (
            np.load(tmp_path / "raw" / f"{case}.npz")["probabilities"],
            np.random.default_rng(seed).gumbel(size=(3, 12, 22, 20)),
        )
        truth = (
            softmax(3 * np.log(heads) + noise, axis=0).argmax(axis=0)
            if labels is fakes.CLASSES
            else np.select(list((logit(heads) + noise > 1)[::-1]), [3, 2, 1])
        )
        fakes.save(tmp_path / "truth" / f"{case}.nii.gz", truth.astype(np.uint8))
    cli(
        "calibrate",
        "-i",
        tmp_path / "raw",
        "--reference",
        tmp_path / "truth",
        "-o",
        tmp_path / "c.json",
        "--level",
        0.5,
        "--method",
        "platt",
        "--held-out",
    )
    assert "Its calibration" not in cli(*predict, tmp_path / "direct", "--calibration", tmp_path / "c.json")
    cli("apply", "-i", tmp_path / "raw", "-o", tmp_path / "applied", "--calibration", tmp_path / "c.json")
    assert fakes.contents(tmp_path / "direct", fakes.HISTORY) == fakes.contents(tmp_path / "applied", fakes.HISTORY)
    assert (tmp_path / "direct/generous").is_dir()
    if labels is fakes.CLASSES:
        assert sum(fakes.load(path) for path in (tmp_path / "direct").glob("probability/*/c0.nii.gz")).max() <= 1 + 1e-6
    assert "do not hold here" in cli(
        *predict, tmp_path / "other", "--calibration", tmp_path / "c.json", "-step_size", 1
    )


def test_out_of_fold_results_give_no_bounds(tmp_path, cli):
    model, images = fakes.make_model(tmp_path / "model"), fakes.make_images(tmp_path / "in", "abcd")
    (tmp_path / "s.json").write_text(
        json.dumps([{"train": ["c", "d"], "val": ["a", "b"]}, {"train": ["a", "b"], "val": ["c", "d"]}])
    )
    cli("predict", "-m", model, "-i", images, "-o", tmp_path / "oof", "--out-of-fold", "--splits", tmp_path / "s.json")
    fit = ["calibrate", "-i", tmp_path / "oof", "--reference", tmp_path / "oof", "-o", tmp_path / "c.json"]
    assert "out-of-fold members are not the ensemble" in cli(*fit, "--level", 0.5, status=2)
    cli(*fit)
    assert "fitted on out-of-fold" in cli(
        "predict", "-m", model, "-i", images, "-o", tmp_path / "full", "--calibration", tmp_path / "c.json"
    )


def test_with_exclusive_classes_the_default_repairs_the_probability_and_keeps_the_mask(tmp_path):
    heads, rng = {}, np.random.default_rng(0)
    for number in range(8):
        logits = 3 * fakes.noise((10, 24, 22), number) - 2
        liver = np.arange(22) < 11
        heads[f"c{number}"] = [expit(-logits), expit(logits) * liver, expit(logits) * ~liver]
        truth = (rng.random(logits.shape) < expit(0.5 * logits - 0.6)) * (2 - liver)
        fakes.save(tmp_path / f"truth/c{number}.nii.gz", truth.astype(np.uint8))
    stock = fakes.make_stock_folder(tmp_path / "stock", heads, fakes.CLASSES)
    nnunet_unc.calibrate(stock, tmp_path / "truth", tmp_path / "c.json")
    nnunet_unc.apply(stock, tmp_path / "new", calibration=tmp_path / "c.json")
    np.testing.assert_array_equal(fakes.load(tmp_path / "new/c0.nii.gz"), fakes.load(stock / "c0.nii.gz"))
    before, after = (
        nnunet_unc.reliability(probability, fakes.load(tmp_path / "truth/c0.nii.gz") == 1).ece
        for probability in (heads["c0"][1], fakes.load(tmp_path / "new/probability/liver/c0.nii.gz"))
    )
    assert after < 0.6 * before

    nnunet_unc.calibrate(stock, tmp_path / "truth", tmp_path / "c.json", method="platt", overwrite=True)
    nnunet_unc.apply(stock, tmp_path / "platt", calibration=tmp_path / "c.json")
    nnunet_unc.apply(tmp_path / "platt", tmp_path / "again", connectivity=26)
    for folder in ("platt", "again"):
        case = nnunet_unc.open_result(tmp_path / folder).case("c0")
        np.testing.assert_array_equal(case.mask, fakes.load(stock / "c0.nii.gz"))
        np.testing.assert_allclose(case.raw_probability("liver"), heads["c0"][1], atol=5e-4)
        assert (case.probability("liver")[case.mask == 1] < 0.4).any()


def test_an_interval_goes_when_its_mask_is_changed(root, tmp_path):
    shutil.copytree(root / "applied", tmp_path / "edited")
    mask = fakes.load(tmp_path / "edited/c10.nii.gz")
    mask[0] = 1
    fakes.save(tmp_path / "edited/c10.nii.gz", mask)
    assert np.isnan(nnunet_unc.open_result(tmp_path / "edited").case("c10").scores()["volume_low_ml"])
    (tmp_path / "d.csv").write_text("case,label,kind,number,decision\nc11,lesion,lesion,1,reject\n")
    nnunet_unc.apply(tmp_path / "edited", tmp_path / "out", decisions=tmp_path / "d.csv")
    before, after = (fakes.table(folder / "cases.csv")[INTERVALS] for folder in (root / "applied", tmp_path / "out"))
    assert after[:2].isna().all(axis=None)
    pd.testing.assert_frame_equal(after[2:], before[2:], check_dtype=False)


def test_the_output_announces_only_the_bounds_that_the_file_has(root, tmp_path, cli):
    for seed in range(9):  # the tenth case has no reference
        fakes.save(tmp_path / f"empty/c{seed}.nii.gz", np.zeros(SHAPE, np.uint8))
    fit = ["calibrate", "-i", root / "fit", "--reference", tmp_path / "empty", "-o", tmp_path / "c.json"]
    printed = cli(*fit)
    assert "could not be checked" in printed and "bounds are left out" in printed and "bounds at" not in printed
    assert "left out: c9" in printed and "Fitted on 9 patients" in printed
    printed = cli(*fit, "--overwrite", "--held-out")
    assert (
        "could not be checked" not in printed
        and "The generous mask for non-empty masks of lesion is left out" in printed
    )
    assert "a constant estimates it as well" in printed and "bounds at" not in printed
    printed = cli(*fit, "--overwrite", "--held-out", "--reference", root / "truth", "--level", 0.8)
    assert "conformal bounds at 0.8 for non-empty masks: the volume" in printed and "0.8 for empty" not in printed


def out_of_fold_file(path, labels, recalibration, **changes):
    """A calibration of format 1, as an out-of-fold fit had it."""
    values = {name: np.atleast_1d(value).tolist() for name, value in labels.items() if value}
    model = {"doubt": "lsu", "size": "voxels", "coefficients": [-1, 1], "intercept": 0}
    fit = {"recalibration": recalibration, "threshold": None if labels is fakes.CLASSES else 0.5, "lesion_model": model}
    content = json.loads((STORED / "calibration.json").read_text())
    content |= {"out_of_fold": True, "label_values": values, "labels": dict.fromkeys(values, fit), **changes}
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize("labels", [fakes.LESION, fakes.CLASSES, fakes.REGIONS])
def test_an_out_of_fold_fit_is_applied_to_the_mean_logits(labels, tmp_path):
    heads = 2 if labels is fakes.LESION else 3
    logits = np.array([[4 * fakes.noise(seed=10 * member + head) for head in range(heads)] for member in range(3)])
    logits = logits.clip(-9, 9)  # beyond that, a float32 probability no longer tells its logit
    activate = expit if labels is fakes.REGIONS else lambda values: softmax(values, axis=-4)
    members = fakes.make_members(tmp_path / "members", {"a": activate(logits)}, labels)
    file = out_of_fold_file(tmp_path / "c.json", labels, {"method": "platt", "slope": 0.5, "intercept": -1}, members=3)
    nnunet_unc.combine(members, tmp_path / "raw")
    nnunet_unc.combine(members, tmp_path / "direct", calibration=file)
    nnunet_unc.apply(tmp_path / "raw", tmp_path / "applied", calibration=file)
    assert fakes.contents(tmp_path / "direct", fakes.HISTORY) == fakes.contents(tmp_path / "applied", fakes.HISTORY)

    raw, case = (nnunet_unc.open_result(tmp_path / name).case("a") for name in ("raw", "applied"))
    expected = expit(0.5 * logit(activate(logits.mean(axis=0).astype(float))) - 1)[case.labels.first_head :]
    error = np.abs([case.probability(label) for label in case.labels.names] - expected)
    assert error[expected > 0.06].max() < 1e-3 and error.max() < 4e-3  # it lifts low values, and their rounding too
    np.testing.assert_array_equal(case.mask, raw.mask)
    for label in case.labels.names:
        np.testing.assert_array_equal(case.raw_probability(label), raw.probability(label))
        assert "p_real" not in case.lesions(label)


@pytest.mark.parametrize("labels", [fakes.LESION, fakes.CLASSES, fakes.REGIONS])
@pytest.mark.parametrize(("members", "out_of_fold"), [(1, False), (2, False), (2, True)])
def test_a_lesion_of_the_calibrated_map_that_the_mask_lacks_is_a_candidate(labels, members, out_of_fold, tmp_path):
    probability = np.full(SHAPE, 1e-4)
    probability[2:5, 2:7, 2:7] = 0.3  # the rim of a lesion in the mask
    probability[3, 4, 4] = 0.9
    faint = np.zeros(SHAPE, bool)
    faint[8, 20:23, 20:23] = True
    probability[faint] = 0.3
    absent = np.full(SHAPE, 1e-6)
    heads = [probability, absent, absent] if labels is fakes.REGIONS else [1 - probability, probability, absent]
    maps = np.array([heads[: 2 if labels is fakes.LESION else 3]] * members)
    nnunet_unc.combine(fakes.make_members(tmp_path / "members", {"a": maps}, labels), tmp_path / "raw")
    label = list(labels)[1]

    def applied(name, source="raw", **more):
        lifting = {"method": "platt", "intercept": 2, **more}
        file = out_of_fold_file(tmp_path / "c.json", labels, lifting, out_of_fold=out_of_fold)
        nnunet_unc.apply(tmp_path / source, tmp_path / name, calibration=file)
        return nnunet_unc.open_result(tmp_path / name).case("a")

    stored = applied("stored")
    assert stored.assessment(label).candidates.table.empty
    case = applied("new", candidate_threshold=0.5)
    np.testing.assert_array_equal(case.mask, stored.mask)
    assert case.probability(label)[faint].min() > 0.5 and not case.mask[faint].any()
    np.testing.assert_array_equal(fakes.load(tmp_path / f"new/candidates/{label}/a.nii.gz"), faint)
    (row,) = fakes.table(tmp_path / "new/candidates.csv").itertuples()
    assert row.mean_probability == pytest.approx(expit(logit(0.3) + 2), abs=2e-3)
    assert row.votes == 0 if members > 1 else np.isnan(row.votes)

    (tmp_path / "d.csv").write_text(f"case,label,kind,number,decision\na,{label},candidate,1,accept\n")
    nnunet_unc.apply(tmp_path / "new", tmp_path / "accepted", decisions=tmp_path / "d.csv")
    np.testing.assert_array_equal(fakes.load(tmp_path / "accepted/a.nii.gz") > 0, (case.mask > 0) | faint)
    assert fakes.table(tmp_path / "accepted/candidates.csv").empty


@pytest.mark.parametrize("maps", [["probability"], ["variance"]])
def test_a_new_fit_lists_such_lesions_and_they_are_found_again_from_the_files(root, tmp_path, maps):
    probability = np.full((3, *SHAPE), 1e-4)
    probability[:, 8, 20:23, 20:23] = 0.3
    for seed in range(10):  # these references make the model underconfident
        raw = fakes.load(root / f"fit/probability/lesion/c{seed}.nii.gz")
        truth = np.random.default_rng(seed).random(SHAPE) < expit(logit(raw) + 3)
        fakes.save(tmp_path / f"truth/c{seed}.nii.gz", truth.astype(np.uint8))
    fit = nnunet_unc.calibrate(root / "fit", tmp_path / "truth", tmp_path / "c.json", held_out=True, level=0.9)
    assert not fit.labels["lesion"].moves_threshold  # the intervals take all patients
    members = fakes.make_members(tmp_path / "members", {"a": probability})
    nnunet_unc.combine(members, tmp_path / "out", calibration=tmp_path / "c.json", maps=maps)
    found_again = nnunet_unc.open_result(tmp_path / "out").case("a").assessment("lesion").candidates.table
    expected = [9] if "probability" in maps else []
    assert fakes.table(tmp_path / "out/candidates.csv")["voxels"].tolist() == found_again["voxels"].tolist() == expected


def test_a_result_without_mean_logits_keeps_its_probability(tmp_path, cli):
    file = out_of_fold_file(tmp_path / "c.json", fakes.LESION, {"method": "temperature", "slope": 0.5})
    assert "did not store" in cli("apply", "-i", STORED / "result", "-o", tmp_path / "out", "--calibration", file)
    for name in ("probability/lesion/s0.nii.gz", "s0.nii.gz"):
        np.testing.assert_array_equal(fakes.load(tmp_path / "out" / name), fakes.load(STORED / "result" / name))


def test_a_models_validation_folders_are_one_out_of_fold_run(tmp_path, cli):
    rng, model = np.random.default_rng(0), tmp_path / "model"
    fakes.describe(model)
    for fold in range(3):
        logits = {f"c{fold}{number}": 3 * fakes.noise(seed=2 * fold + number) - 2 for number in range(2)}
        fakes.make_stock_folder(model / f"fold_{fold}/validation", {case: expit(2 * z) for case, z in logits.items()})
        for case, z in logits.items():
            fakes.save(tmp_path / f"truth/{case}.nii.gz", (rng.random(z.shape) < expit(z)).astype(np.uint8))
    fit = ["calibrate", "--reference", tmp_path / "truth", "-o"]
    assert "6 patients, out of fold" in cli(*fit, tmp_path / "a.json", "-i", model, "--held-out")
    cli(*fit, tmp_path / "b.json", "-i", *model.glob("fold_*/validation"))
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()
    fitted = nnunet_unc.Calibration.read(tmp_path / "a.json").labels["lesion"]
    np.testing.assert_allclose(fitted.recalibration.logits(np.array([-4, 0, 4])), [-2, 0, 2], atol=0.06)
    assert not fitted.bounds and fitted.lesion_model and fitted.case_models
    for path in model.glob("*/*/*.npz"):
        path.unlink()
    assert "nnUNetv2_train --val --npz" in cli(*fit, tmp_path / "c.json", "-i", model, status=2)
