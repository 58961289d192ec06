"""`calibrate`, and its file in `apply`, `combine` and `predict`."""

import json
import shutil

import fakes
import numpy as np
import pytest
from scipy.special import expit, logit, softmax

import nnunet_unc
from nnunet_unc.report import figures

SHAPE = (12, 32, 32)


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
    assert "was fitted on" not in page.read_text(encoding="utf-8")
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


def test_what_is_refused(root, tmp_path, cli):
    fit = ["calibrate", "--reference", root / "truth", "-o", tmp_path / "c.json", "-i"]
    assert "needs 19 patients, and there are 10" in cli(*fit, root / "fit", "--level", 0.95, status=2)
    (tmp_path / "cases.csv").write_text("case,patient\n" + "".join(f"c{n},p{n // 2}\n" for n in range(10)))
    assert "there are 5" in cli(*fit, root / "fit", "--level", 0.9, "--cases", tmp_path / "cases.csv", status=2)
    assert "calibrated already" in cli(*fit, root / "applied", status=2)
    assert "bounds are left out" in cli(*fit, root / "new", "--objective", "lesion_f1")
    assert "--overwrite" in cli(*fit, root / "new", status=2)
    shutil.copy(root / "fit/run.json", tmp_path / "c.json")
    assert "is no calibration file" in cli(*fit, root / "new", "--overwrite", status=2)

    apply = ["apply", "-o", tmp_path / "out", "--calibration", tmp_path / "c.json", "-i"]
    for change, message in (
        ({"format": 3}, "Upgrade"),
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
