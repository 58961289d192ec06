"""From a model's training cases to `p_real`, triage and cleaner masks, through the commands."""

import json
import shutil

import fakes
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, stats
from scipy.special import expit, logit

import nnunet_unc

SHAPE = (6, 24, 24)
CENTRES = [(3, 6, 6), (3, 6, 17), (3, 17, 6), (3, 17, 17)]


def make_case(rng, members):
    """A clear lesion, two that are real the more often the stronger they are, and a faint one that no mask has."""
    distances = [np.linalg.norm(np.indices(SHAPE).T - centre, axis=-1).T for centre in CENTRES]
    strengths = [rng.uniform(5, 9), *rng.uniform(0.5, 4, 2), -0.3]
    logits = np.max([s - (s + 3) * (d / 3) ** 2 for s, d in zip(strengths, distances, strict=True)], axis=0).clip(-12)
    truth = np.zeros(SHAPE, np.uint8)
    for strength, distance in zip(strengths[:3], distances, strict=False):
        if rng.random() < expit(2 * (strength - 2.5)):
            truth[(distance < 4) & (logits > 0)] = 1
    truth[0, rng.integers(24), rng.integers(24)] = 1  # so that no two references are alike
    return expit([logits + 0.4 * fakes.noise(SHAPE, rng.integers(10**6)) for _ in range(members)]), truth


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("out_of_fold"), np.random.default_rng(0)
    fakes.describe(root / "model")
    for fold in range(3):
        cases = {f"t{fold}{number:02d}": make_case(rng, 1) for number in range(10)}
        fakes.make_stock_folder(root / f"model/fold_{fold}/validation", {c: p[0] for c, (p, _) in cases.items()})
        for case, (_, truth) in cases.items():
            fakes.save(root / f"labelsTr/{case}.nii.gz", truth)
    cases = {f"n{number:02d}": make_case(rng, 3) for number in range(14)}
    nnunet_unc.combine(fakes.make_members(root, {case: p for case, (p, _) in cases.items()}), root / "raw")
    for case, (_, truth) in cases.items():
        fakes.save(root / f"labelsTs/{case}.nii.gz", truth)
        fakes.save(root / f"roi/{case}.nii.gz", (np.indices(SHAPE)[1] < 16).astype(np.float32))
    nnunet_unc.calibrate(root / "model", root / "labelsTr", root / "fit.json")
    nnunet_unc.apply(root / "raw", root / "calibrated", calibration=root / "fit.json")
    return root


def is_real(root, result, row):
    numbers = fakes.load(result / f"lesions/lesion/{row.case}.nii.gz")
    return fakes.load(root / f"labelsTs/{row.case}.nii.gz")[numbers == row.lesion].any()


def test_validation_folders_give_p_real_and_the_expected_dice(root):
    lesions, candidates, cases = (
        fakes.table(root / f"calibrated/{name}.csv") for name in ("lesions", "candidates", "cases")
    )
    real = np.array([is_real(root, root / "calibrated", row) for row in lesions.itertuples()])
    assert lesions["p_real"][real].mean() > 0.75 and lesions["p_real"][~real].mean() < 0.45
    assert len(candidates) and candidates["p_real"].max() < 0.1
    assert cases["dice_low"].isna().all()

    regression = nnunet_unc.Calibration.read(root / "fit.json").labels["lesion"].case_models[0].regression.non_empty
    members = [np.load(folder / "n00.npz")["probabilities"][1] for folder in root.glob("m?")]
    probability, mask = expit(logit(members).mean(axis=0)), fakes.load(root / "raw/n00.nii.gz") > 0
    features = {
        "confidence_log_odds": logit(2 * probability[mask].sum() / (probability.sum() + mask.sum())),
        "log_size": np.log(mask.sum() / 1000),
        "entropy": stats.bernoulli.entropy(probability[mask].clip(0.5)).mean(),
        "log_elongation": nnunet_unc.open_result(root / "raw").record("n00").signals["lesion"].log_elongation,
    }
    by_hand = expit(regression.intercept + sum(regression.coefficients[name] * features[name] for name in features))
    assert cases.loc[0, "expected_dice"] == pytest.approx(by_hand, abs=2e-4)


@pytest.mark.slow
def test_triage_says_that_it_rests_on_cross_validation(root, cli, tmp_path):
    flags = ["--calibration", root / "fit.json", "--min-dice", 0.6, "--risk", 0.2, "-o", tmp_path]
    printed = cli("triage", "-i", root / "raw", *flags)
    table = fakes.table(tmp_path / "triage.csv")
    accepted = table[table["verdict"] == "accept"]
    assert len(accepted) >= 7 and set(accepted["rests_on"]) == {"cross_validation"}
    assert accepted["score"].is_monotonic_increasing and (accepted["score"] != accepted["confidence"]).all()
    assert "rests on the cross-validation" in printed and "do not record their checkpoints" in printed
    assert "This rests on cross-validation" in (tmp_path / "triage.html").read_text()

    older = shutil.copytree(root / "raw", tmp_path.with_name("older"))  # as format 4 stored its signals
    for path in older.glob("members/*.json"):
        new = ("of_mean_logits", "entropy", "log_size", "log_elongation")
        fakes.edit_json(path, lambda record, new=new: [record["signals"]["lesion"].pop(key) for key in new])
    cli("triage", "-i", older, *flags)
    pd.testing.assert_frame_equal(fakes.table(tmp_path / "triage.csv"), table)

    cli("combine", "-i", root / "m0", root / "m1", "--average", "logits", "-o", tmp_path.with_name("logits"))
    for averaged in (root / "m0", tmp_path.with_name("logits")):
        assert "hides where the folds disagree" in cli("triage", "-i", averaged, *flags)
        assert set(fakes.table(tmp_path / "triage.csv")["verdict"]) == {"review"}


@pytest.mark.slow
def test_both_kinds_of_case(root, cli, tmp_path):
    fit = ["calibrate", "-i", root / "model", root / "raw", "--held-out", "--overwrite", "-o", tmp_path / "both.json"]
    references = ["--reference", root / "labelsTs", root / "labelsTr"]
    assert "14 patients, with an error model of 30 training patients" in cli(*fit, *references)
    both, alone = (nnunet_unc.Calibration.read(path) for path in (tmp_path / "both.json", root / "fit.json"))
    new, old = both.labels["lesion"], alone.labels["lesion"]
    assert (both.rests_on, both.out_of_fold, both.level) == ("declared_held_out", False, 0.9)
    assert new.case_models[-1].regression == old.case_models[0].regression and len(new.case_models[-1].scores) == 14
    assert set(alone.fitted_on) < set(both.fitted_on) and new.lesion_model.limits != old.lesion_model.limits

    names = [path.name.partition(".")[0] for path in sorted(root.glob("labelsT?/*"))]
    rows = "".join(f"{name},{'t000' if name == 'n03' else name}\n" for name in names)
    (tmp_path / "cases.csv").write_text(f"case,patient\n{rows}")
    assert "n03 of" in cli(*fit, *references, "--cases", tmp_path / "cases.csv", status=2)
    copied = shutil.copytree(root / "labelsTs", tmp_path / "copied")
    shutil.copy(root / "labelsTr/t001.nii.gz", copied / "n05.nii.gz")
    printed = cli(*fit, "--reference", root / "labelsTr", copied)
    assert "copies and are left out: n05" in printed and "Fitted on 13 patients" in printed
    assert "No mask in" in cli(*fit, *references[:2], status=2)


@pytest.mark.slow
def test_a_patient_in_several_folds_is_left_out(root, cli, tmp_path):
    names = [path.name.partition(".")[0] for path in sorted(root.glob("labelsTr/*"))]
    patients = {"t100": "t000", "t201": "t200"}
    (tmp_path / "cases.csv").write_text("case,patient\n" + "".join(f"{n},{patients.get(n, n)}\n" for n in names))
    cli("combine", "-i", root / "model", "-o", tmp_path / "combined")
    cli("apply", "-i", tmp_path / "combined", "-o", tmp_path / "applied")
    gathered = tmp_path / "crossval_results_folds_0_1_2"  # which does not say which fold a case is of
    for folder in root.glob("model/*/validation"):
        shutil.copytree(folder, gathered, dirs_exist_ok=True)
    fit = ["calibrate", "--reference", root / "labelsTr", "--cases", tmp_path / "cases.csv", "-o", tmp_path / "c.json"]
    for result, left_out in ((root / "model", 1), (tmp_path / "applied", 1), (gathered, 2)):
        assert f"{left_out} of the 28 training patients have scans" in cli(*fit, "--overwrite", "-i", result)
        fitted = nnunet_unc.Calibration.read(tmp_path / "c.json")
        (model,) = fitted.labels["lesion"].case_models
        assert (len(model.scores), model.patients) == (30 - 2 * left_out, fitted.training_patients)


@pytest.mark.slow
def test_a_model_is_known_by_its_checkpoints(cli, tmp_path):
    model, cases = fakes.make_model(tmp_path / "model"), list("abcd")
    images = fakes.make_images(tmp_path / "images", cases, shape=(8, 16, 16))
    for fold, names in enumerate((cases[:2], cases[2:])):
        maps = {case: fakes.blobs(1, (8, 16, 16), ord(case))[0] for case in names}
        fakes.make_stock_folder(model / f"fold_{fold}/validation", maps)
        for case, probability in maps.items():
            fakes.save(tmp_path / f"truth/{case}.nii.gz", (probability > 0.6).astype(np.uint8))
    cli("combine", "-i", model, "-o", tmp_path / "combined")
    cli("apply", "-i", tmp_path / "combined", "-o", tmp_path / "applied")
    cli("calibrate", "-i", tmp_path / "applied", "--reference", tmp_path / "truth", "-o", tmp_path / "c.json")
    predict = ["predict", "-m", model, "-i", images, "--calibration", tmp_path / "c.json", "--overwrite"]
    for flags, holds in (([], True), (["-f", 0], False), (["--disable_tta"], False)):
        printed = cli(*predict, *flags, "-o", tmp_path / "out")
        assert ("expected_dice" in fakes.table(tmp_path / "out/cases.csv")) == holds
        assert ("other checkpoints, or with other settings" in printed) != holds


@pytest.mark.parametrize("source", ["raw", "m0"])
def test_dropped_lesions_become_candidates_that_a_reader_can_take_back(root, source, cli, tmp_path):
    apply = ["apply", "-i", root / source, "--calibration", root / "fit.json", "-o"]
    cli(*apply, tmp_path / "whole")
    assert "rests on the cross-validation" in cli(*apply, tmp_path / "clean", "--max-false-share", 0.1)
    before, after = (fakes.table(tmp_path / f"{name}/lesions.csv") for name in ("whole", "clean"))
    threshold = nnunet_unc.Calibration.read(root / "fit.json").labels["lesion"].lesion_model.threshold(0.1)
    columns = ["case", "voxels", "x", "y", "p_real"]
    kept, dropped = before[before["p_real"] >= threshold], before[before["p_real"] < threshold]
    pd.testing.assert_frame_equal(after[columns], kept[columns].reset_index(drop=True))
    assert len(dropped) >= 8 and np.mean([is_real(root, tmp_path / "clean", row) for row in after.itertuples()]) > 0.85
    assert "expected_dice" not in fakes.table(tmp_path / "clean/cases.csv")

    candidates = fakes.table(tmp_path / "clean/candidates.csv").merge(dropped[["case", "p_real"]])
    assert len(candidates) == len(dropped)
    rows = "".join(f"{row.case},lesion,candidate,{row.candidate},accept\n" for row in candidates.itertuples())
    (tmp_path / "decisions.csv").write_text(f"case,label,kind,number,decision\n{rows}")
    cli("apply", "-i", tmp_path / "clean", "--decisions", tmp_path / "decisions.csv", "-o", tmp_path / "back")
    assert sorted(fakes.table(tmp_path / "back/lesions.csv")["p_real"]) == sorted(before["p_real"])
    for case in before["case"].unique():
        np.testing.assert_array_equal(*(fakes.load(tmp_path / f"{name}/{case}.nii.gz") for name in ("back", "whole")))


def test_p_real_stays_in_a_copy_of_a_result_without_probabilities(root, cli, tmp_path):
    members = sorted(root.glob("m?"))
    cli("combine", "-i", *members, "--calibration", root / "fit.json", "--maps", "lesions", "-o", tmp_path / "few")
    cli("apply", "-i", tmp_path / "few", "-o", tmp_path / "copy")
    expected = fakes.table(root / "calibrated/lesions.csv")["p_real"]
    pd.testing.assert_series_equal(fakes.table(tmp_path / "copy/lesions.csv")["p_real"], expected)


@pytest.mark.slow
def test_a_false_share_without_support_is_refused(root, cli, tmp_path):
    apply = ["apply", "-o", tmp_path / "out", "--max-false-share"]
    assert "needs a calibration" in cli(*apply, 0.2, "-i", root / "raw", status=2)
    assert "between 0 and 1" in cli(*apply, 20, "-i", root / "calibrated", status=2)
    assert "support no --max-false-share below" in cli(*apply, 0.001, "-i", root / "calibrated", status=2)
    assert "holds only for" in cli(*apply, 0.2, "-i", root / "calibrated", "--threshold", 0.7, status=2)
    combine = ["combine", "-i", root / "m0", root / "m1", "-o", tmp_path / "out", "--max-false-share", 0.2]
    assert "Leave --maps" in cli(*combine, "--calibration", root / "fit.json", "--maps", "lesions", status=2)
    cli("calibrate", "-i", root / "raw", "--reference", root / "labelsTs", "-o", tmp_path / "unknown.json")
    assert "--held-out" in cli(*apply, 0.2, "-i", root / "raw", "--calibration", tmp_path / "unknown.json", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_mask_keeps_whole_lesions_and_stays_with_the_result(root, cli, tmp_path):
    roi = shutil.copytree(root / "roi", tmp_path / "roi")
    fakes.save(roi / "n00.nii.gz", (np.indices(SHAPE)[1] < 19).astype(np.uint8))  # which cuts a lesion's edge
    fakes.reorient(roi / "n01.nii.gz", [[1, -1], [0, 1], [2, 1]])
    combine = ["combine", "-i", *root.glob("m?"), "--mask", roi, "-o", tmp_path / "masked"]
    cli(*combine)
    for case in nnunet_unc.open_result(root / "raw").cases:
        mask = fakes.load(root / f"raw/{case}.nii.gz")
        numbers, count = ndimage.label(mask, ndimage.generate_binary_structure(3, 2))
        inside = ndimage.mean(np.indices(SHAPE)[1] < (19 if case == "n00" else 16), numbers, range(1, count + 1))
        expected = np.isin(numbers, 1 + np.flatnonzero(inside >= 0.5))
        np.testing.assert_array_equal(fakes.load(tmp_path / f"masked/{case}.nii.gz"), expected)
    cli("apply", "-i", tmp_path / "masked", "--threshold", 0.2, "-o", tmp_path / "lower")
    for name in ("masked/candidates", "lower/lesions", "lower/candidates"):
        assert not (fakes.table(tmp_path / f"{name}.csv").query("case != 'n00'")["y"].abs() > 16).any()
    assert (fakes.table(root / "raw/candidates.csv")["y"].abs() > 16).any()

    triage = [
        "triage",
        "-i",
        tmp_path / "masked",
        "--min-dice",
        0.5,
        "--risk",
        0.3,
        "-o",
        tmp_path / "t",
        "--calibration",
    ]
    assert "--mask, but not both" in cli(*triage, root / "fit.json")
    fit = ["calibrate", "-i", tmp_path / "masked", "--reference", root / "labelsTs", "--held-out"]
    cli(*fit, "-o", tmp_path / "masked.json")
    assert json.loads((tmp_path / "masked.json").read_text())["masked"]
    cli(*triage, tmp_path / "masked.json")
    assert "accept" in set(fakes.table(tmp_path / "t/triage.csv")["verdict"])

    cli("apply", "-i", root / "raw", "--calibration", tmp_path / "masked.json", "-o", tmp_path / "first")
    cli("apply", "-i", tmp_path / "first", "--mask", roi, "-o", tmp_path / "two_steps")
    cli(
        "apply",
        "-i",
        root / "raw",
        "--calibration",
        tmp_path / "masked.json",
        "--mask",
        roi,
        "-o",
        tmp_path / "at_once",
    )
    two_steps, at_once = (fakes.table(tmp_path / f"{name}/cases.csv") for name in ("two_steps", "at_once"))
    pd.testing.assert_frame_equal(two_steps, at_once, check_like=True)
    assert "expected_dice" in at_once and "expected_dice" not in fakes.table(tmp_path / "first/cases.csv")

    fakes.save(roi / "n02.nii.gz", np.zeros(SHAPE, np.uint8))
    assert "other input files (n02)" in cli(*combine, status=2)
    (roi / "n03.nii.gz").unlink()
    fakes.save(roi / "n04.nii.gz", np.ones((3, 3, 3), np.uint8))
    printed = cli(*combine[:-1], tmp_path / "other", status=1)
    assert "n02.nii.gz is empty" in printed and "has no mask n03" in printed and "n04.nii.gz" in printed


@pytest.mark.parametrize("labels", [fakes.CLASSES, fakes.REGIONS])
def test_a_mask_with_several_labels(labels, cli, tmp_path):
    expected = np.zeros(SHAPE, np.uint8)
    expected[1:5, 2:8, 2:8], expected[2:4, 3:5, 3:5] = 1, 2
    whole = expected + np.roll(expected, 14, axis=1)
    heads = [whole == value for value in range(3)] if labels is fakes.CLASSES else [whole > value for value in range(3)]
    folder = fakes.make_stock_folder(tmp_path / "stock", {"a": heads}, labels)
    fakes.save(tmp_path / "roi/a.nii.gz", (np.indices(SHAPE)[1] < 12).astype(np.uint8))
    cli("apply", "-i", folder, "--mask", tmp_path / "roi", "-o", tmp_path / "out")
    np.testing.assert_array_equal(fakes.load(tmp_path / "out/a.nii.gz"), expected)
    signals = nnunet_unc.open_result(tmp_path / "out").record("a").signals
    assert [each.confidence for each in signals.values()] == [1] * len(signals), "what was removed does not count"
    assert [path.name for path in (tmp_path / "out/roi").iterdir()] == ["a.nii.gz"]
