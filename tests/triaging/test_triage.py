"""The command that gives the verdicts."""

import json
import shutil
from pathlib import Path

import fakes
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import nnunet_unc

SHAPE = (8, 20, 20)


def make_cohort(folder, prefix, count, seed):
    """Three stock members whose doubt is honest: the fainter a case's lesion, the worse its Dice."""
    rng, maps = np.random.default_rng(seed), {}
    distance = np.linalg.norm(np.indices(SHAPE).T - (4, 10, 10), axis=-1).T
    for number in range(count):
        case, sharpness = f"{prefix}{number:02d}", rng.choice([0.25, 3], p=[0.3, 0.7])
        logits = sharpness * (3 + number % 4 / 3 - distance) - 0.2 * (distance > 5) * distance
        members = [logits + 0.7 * fakes.noise(SHAPE, rng.integers(10**6)) for _ in range(4)]
        maps[case] = expit(members[:3])
        fakes.save(folder / f"labels/{case}.nii.gz", (members[3] > 0).astype(np.uint8))
        fakes.save(folder / f"images/{case}_0000.nii.gz", 100 + 20 * fakes.noise(SHAPE, rng.integers(10**6)))
    nnunet_unc.combine(fakes.make_members(folder, maps), folder / "out")
    return maps


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("triage")
    make_cohort(root / "known", "k", 32, 0)
    make_cohort(root / "new", "n", 14, 1)
    known = root / "known"
    nnunet_unc.calibrate(known / "out", known / "labels", root / "fit.json", images=known / "images", held_out=True)
    shutil.copytree(root / "new/images", root / "spoiled")
    fakes.save(root / "spoiled/n00_0000.nii.gz", np.zeros(SHAPE, np.float32))
    fakes.save(root / "spoiled/n01_0000.nii.gz", np.random.default_rng(0).exponential(50, SHAPE).astype(np.float32))
    return root


@pytest.fixture
def triage(root, cli, tmp_path):
    def run(*flags, result=root / "new/out", status=0):
        printed = cli("triage", "-i", result, "-o", tmp_path / "page", *flags, status=status)
        return fakes.table(tmp_path / "page/triage.csv").set_index("case"), printed

    return run


def true_dice(root, case):
    mask, truth = (fakes.load(root / f"new/{folder}/{case}.nii.gz") > 0 for folder in ("out", "labels"))
    return 2 * (mask & truth).sum() / (mask.sum() + truth.sum())


def test_verdicts_and_the_page(root, triage, cli, tmp_path, open_page):
    flags = ["--calibration", root / "fit.json", "--images", root / "spoiled", "--risk", 0.2]
    table, _ = triage(*flags, "--note", "<b>mine</b>")
    assert list(table)[:6] == ["label", "verdict", "reasons", "expected_dice", "dice_low", "shift_alarm"]
    assert table.loc["n00", "verdict"] == "unusable" and "blank" in table.loc["n00", "reasons"]
    assert (table.loc["n01", "verdict"], table.loc["n01", "shift_alarm"]) == ("review", True)
    assert table.loc[["n00", "n01"], ["expected_dice", "dice_low", "volume_low_ml"]].isna().all(axis=None)
    accepted = table[table["verdict"] == "accept"]
    assert len(accepted) >= 5 and accepted["reasons"].isna().all() and not accepted["shift_alarm"].any()
    assert np.mean([true_dice(root, case) < 0.7 for case in accepted.index]) <= 0.2
    assert max(abs(true_dice(root, case) - dice) for case, dice in table["expected_dice"].dropna().items()) < 0.25
    assert (accepted["volume_low_ml"] <= accepted["volume_ml"]).all()

    probability, mask = (fakes.load(root / "new/out" / f"{folder}n05.nii.gz") for folder in ("probability/lesion/", ""))
    soft_dice = 2 * (probability * mask).sum() / (probability.sum() + mask.sum())
    assert table.loc["n05", "confidence"] == pytest.approx(soft_dice)

    page = open_page(tmp_path / "page/triage.html")
    assert f"Of 14 scans, {len(accepted)} can be used without looking" in page.inner_text("#summary")
    assert page.locator(".scans img").count() == 14 and "<b>mine</b>" in page.inner_text("body")
    cli(
        "review",
        "-i",
        root / "new/out",
        "--images",
        root / "spoiled",
        "--triage",
        tmp_path / "page",
        "-o",
        tmp_path / "r",
    )
    review = open_page(tmp_path / "r/review.html")
    case, first = next(table[table["verdict"] == "review"].iterrows())
    assert review.inner_text("#heading").startswith(case) and review.inner_text("#reasons") == first["reasons"]


def test_a_calibrated_result_has_the_same_estimates(root, triage, cli, tmp_path):
    cli("apply", "-i", root / "new/out", "--calibration", root / "fit.json", "-o", tmp_path / "applied")
    table, printed = triage(result=tmp_path / "applied")
    columns = ["expected_dice", "dice_low", "volume_low_ml", "volume_high_ml", "lesions_low", "lesions_high"]
    cases = fakes.table(tmp_path / "applied/cases.csv").set_index("case")
    np.testing.assert_allclose(table.sort_index()[columns], cases[columns])
    assert cases[columns[4:]].isna().all(axis=None), "every reference has one lesion"
    assert (
        cases[columns[:4]].notna().all(axis=None)
        and table["shift_alarm"].isna().all()
        and "were not checked" in printed
    )

    fakes.save(tmp_path / "applied/n05.nii.gz", np.ones(SHAPE, np.uint8))
    (tmp_path / "applied/members/n06.json").write_text("{")
    table, _ = triage(result=tmp_path / "applied", status=1)
    assert table.loc[["n05", "n06"], "verdict"].tolist() == ["review", "unusable"]
    assert "edited" in table.loc["n05", "reasons"] and table.loc["n05", "volume_ml"] == pytest.approx(3.2)


def test_nothing_is_accepted_where_no_guarantee_holds(root, triage, cli, tmp_path):
    fitted = ["--calibration", root / "fit.json"]
    cli("apply", "-i", root / "new/out", "--threshold", 0.9, "-o", tmp_path / "strict")
    for number, path in enumerate(sorted((root / "new/images").iterdir())):
        fakes.save(tmp_path / "other_site" / path.name, 100 + 20 * fakes.noise(SHAPE, number, smooth=0.3))
    unknown = nnunet_unc.calibrate(root / "known/out", root / "known/labels", tmp_path / "unknown.json")
    assert unknown.rests_on == "unknown" and unknown.level is None
    for flags, result, reason in (
        ([], root / "new/out", "There is no calibration"),
        ([*fitted, "--risk", 0.02], root / "new/out", "with such scans, if their masks"),
        (fitted, tmp_path / "strict", "were not made as those of the calibration"),
        (fitted, root / "new/m0", "another ensemble"),
        (["--calibration", tmp_path / "unknown.json"], root / "new/out", "again with --held-out"),
        ([*fitted, "--images", tmp_path / "other_site"], root / "new/out", "as a whole differ"),
    ):
        table, printed = triage(*flags, result=result)
        assert reason in printed and set(table["verdict"]) == {"review"} and table["reasons"].notna().all()
        assert "whole" in reason or table["confidence"].is_monotonic_increasing
    assert table["reasons"].str.endswith("About 3% of ordinary scans raise this alarm too.").all()


def test_few_patients_get_an_alarm_from_training_images_that_are_like_theirs(root, cli, tmp_path, monkeypatch):
    new = root / "new"
    fit = ["calibrate", "-i", new / "out", "--reference", new / "labels", "-o", tmp_path / "c.json", "--overwrite"]
    fit += ["--images", new / "images"]
    printed = cli(*fit)
    assert "The shift alarm is left out" in printed and "taken for a different patient" in printed
    assert "learnt from 32 training images" in cli(*fit, "--training-images", root / "known/images")
    assert nnunet_unc.Calibration.read(tmp_path / "c.json").shift_alarm.held_out_patients == 46
    cli(*fit, "--training-images", tmp_path / "nowhere", status=2)

    training = tmp_path / nnunet_unc.open_result(new / "out").dataset.name / "imagesTr"
    for number in range(30):
        fakes.save(training / f"t{number}_0000.nii.gz", 100 + 20 * fakes.noise(SHAPE, number, smooth=0.3))
    monkeypatch.setenv("nnUNet_raw", str(tmp_path))
    printed = cli(*fit)
    assert "unlike the training images" in printed and "The shift alarm is left out" in printed


def test_a_scan_has_the_same_row_alone_as_in_any_folder(root, tmp_path):
    options = {"calibration": root / "fit.json", "images": root / "spoiled", "risk": 0.2}
    together = nnunet_unc.triage(root / "new/out", tmp_path / "all", **options).set_index("case")
    for verdict in ("accept", "review"):
        case = together.index[together["verdict"] == verdict][-1]
        for member in range(3):
            others = [f"{other}.*" for other in together.index if other != case]
            shutil.copytree(
                root / f"new/m{member}", tmp_path / case / f"m{member}", ignore=shutil.ignore_patterns(*others)
            )
        nnunet_unc.combine(sorted((tmp_path / case).iterdir()), tmp_path / case / "out")
        alone = nnunet_unc.triage(tmp_path / case / "out", tmp_path / case / "page", **options).set_index("case")
        pd.testing.assert_series_equal(alone.loc[case], together.loc[case])


def test_the_labels_of_a_scan_share_its_verdict(tmp_path, cli):
    """The liver is always right. The tumour is faint and wrong in every fourth scan."""
    heads = {}
    for number in range(24):
        truth = np.zeros(SHAPE, np.uint8)
        truth[:, :8], truth[2:6, 10:, 10 - number % 3 :] = 1, 2
        is_faint = number % 4 == 0
        liver, tumour = 0.98 * (truth == 1), (0.6 if is_faint else 0.95) * (truth == 2)
        heads[f"c{number:02d}"] = [1 - liver - tumour, liver, tumour]
        fakes.save(tmp_path / f"truth/c{number:02d}.nii.gz", truth * (truth == 1) if is_faint else truth)
    stock = fakes.make_stock_folder(tmp_path / "stock", heads, fakes.CLASSES)
    fit = nnunet_unc.calibrate(stock, tmp_path / "truth", tmp_path / "c.json", held_out=True, method="none")
    assert fit.rests_on == "declared_held_out"
    table = nnunet_unc.triage(stock, tmp_path / "page", calibration=tmp_path / "c.json", risk=0.2)
    verdicts = table.pivot(index="case", columns="label", values="verdict")
    assert verdicts["liver"].tolist() == verdicts["tumour"].tolist() == ["review", *["accept"] * 3] * 6
    assert "Dice of tumour is" in table["reasons"][0]
    assert "with such scans, if their masks" in cli(
        "triage",
        "-i",
        stock,
        "-o",
        tmp_path / "page",
        "--calibration",
        tmp_path / "c.json",
        "--risk",
        0.2,
        "--level",
        0.999,
    )

    content = json.loads((tmp_path / "c.json").read_text())
    for each in content["labels"].values():
        del each["case_models"][0]["keys"]
    (tmp_path / "c.json").write_text(json.dumps(content | {"format": 3, "rests_on": None}))
    table = nnunet_unc.triage(stock, tmp_path / "page", calibration=tmp_path / "c.json", risk=0.2)
    assert table["reasons"].str.contains("earlier release").all() and table["expected_dice"].notna().all()
    assert "A new fit on the same cases may accept more" in (tmp_path / "page/triage.html").read_text()


def test_it_says_that_a_moved_threshold_costs_patients(cli, tmp_path):
    """The references are larger than the masks at 0.5."""
    distance = np.linalg.norm(np.indices(SHAPE).T - (4, 10, 10), axis=-1).T
    logits = {f"c{number:02d}": 3 * (3 + number / 30 - distance) for number in range(24)}
    for case, values in logits.items():
        fakes.save(tmp_path / f"truth/{case}.nii.gz", (values > -2).astype(np.uint8))
    stock = fakes.make_stock_folder(tmp_path / "stock", {case: expit(values) for case, values in logits.items()})
    nnunet_unc.calibrate(stock, tmp_path / "truth", tmp_path / "c.json", held_out=True)
    nnunet_unc.apply(stock, tmp_path / "applied", calibration=tmp_path / "c.json")
    flags = ["-o", tmp_path / "page", "--calibration", tmp_path / "c.json", "--min-dice", 0.5]
    moved, raw = (cli("triage", "-i", result, *flags) for result in (tmp_path / "applied", stock))
    assert "12 patients support" in moved and "moved the threshold of lesion" in moved
    assert "24 scan(s) accepted" in raw and "moved the threshold" not in raw


def test_the_page_claims_no_more_than_holds(tmp_path):
    """Each patient has two healthy scans, whose empty masks have a confidence of 0.99999 or so."""
    maps = {f"c{number:02d}": np.full(SHAPE, 1e-5) for number in range(24)}
    for case in maps:
        fakes.save(tmp_path / f"truth/{case}.nii.gz", np.zeros(SHAPE, np.uint8))
    stock = fakes.make_stock_folder(tmp_path / "stock", maps)
    (stock / "splits_final.json").write_text(json.dumps([{"train": ["a"], "val": ["b"]}]))
    pd.DataFrame({"case": list(maps), "patient": np.arange(24) // 2}).to_csv(tmp_path / "cases.csv", index=False)
    nnunet_unc.calibrate(stock, tmp_path / "truth", tmp_path / "c.json", cases=tmp_path / "cases.csv")
    nnunet_unc.triage(stock, tmp_path / "page", calibration=tmp_path / "c.json", risk=0.2)
    page = (tmp_path / "page/triage.html").read_text()
    assert "probability of about" in page and "a confidence of 0.9999" in page and "other scans of them" in page


def test_predict_names_a_blank_image_and_a_failed_fold(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fakes.make_model(Path("model"), folds=[0])
    for fold in (1, 2, 3):
        shutil.copytree(model / "fold_0", model / f"fold_{fold}")
    images = fakes.make_images(Path("images"), "abc", shape=(8, 16, 16))
    fakes.save(images / "d_0000.nii.gz", np.zeros((8, 16, 16), np.float32))
    command = ["predict", "-m", model, "-i", images, "--disable_tta", "-o"]
    printed = cli(*command, "healthy")
    assert "d: The image is blank" in printed and "disagrees" not in printed
    fakes.set_logits(model / "fold_2/checkpoint_final.pth", [5.0, 0.0])
    printed = cli(*command, "out")
    assert "model/fold_2 disagrees" in printed and "`-f 0 1 3`" in printed

    shutil.rmtree(images)
    table = nnunet_unc.triage("out", "page")
    assert table.set_index("case")["verdict"].to_dict() == {"d": "unusable", **dict.fromkeys("abc", "review")}
    assert "fold_2 disagrees" in Path("page/triage.html").read_text()


def test_combine_names_a_failed_member_and_tables_keep_their_columns(cli, tmp_path):
    maps = {f"c{seed:02d}": fakes.blobs(4, SHAPE, seed) for seed in range(3)}
    assert "disagrees" not in cli("combine", "-i", *fakes.make_members(tmp_path, maps), "-o", tmp_path / "healthy")
    for members in maps.values():
        members[1] = members[1, ::-1, ::-1]
    assert "m1 disagrees" in cli("combine", "-i", *fakes.make_members(tmp_path, maps), "-o", tmp_path / "out")


def test_combine_and_apply_give_no_bounds_for_a_blank_image(root, cli, tmp_path):
    members = [shutil.copytree(root / f"new/m{number}", tmp_path / f"m{number}") for number in range(3)]
    fitted = ["--calibration", root / "fit.json"]
    assert "are not available" in cli("combine", "-i", *members, *fitted, "-o", tmp_path / "unchecked")
    arguments = {"list_of_lists_or_source_folder": str(root / "spoiled")}
    (members[0] / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    cli("combine", "-i", *members, "-o", tmp_path / "raw")
    for command in (["combine", "-i", *members], ["apply", "-i", tmp_path / "raw"]):
        assert "n00: The image is blank" in cli(*command, *fitted, "-o", tmp_path / command[0])
        bounds = fakes.table(tmp_path / command[0] / "cases.csv").set_index("case")[["volume_low_ml", "dice_low"]]
        assert bounds.loc[["n00", "n01"]].isna().all(axis=None) and bounds.loc["n05"].notna().all()


def test_a_result_without_probability_maps(root, triage, tmp_path):
    members = [root / f"new/m{number}" for number in range(3)]
    nnunet_unc.combine(members, tmp_path / "out", maps=["lesions"], calibration=root / "fit.json")
    nnunet_unc.apply(tmp_path / "out", tmp_path / "again")
    before, after = (fakes.table(tmp_path / name / "cases.csv")["expected_dice"] for name in ("out", "again"))
    assert before.notna().all() and before.equals(after)
    triage(result=tmp_path / "out")
    assert "nnunet-unc review" not in (tmp_path / "page/triage.html").read_text(), "review would refuse this result"


def test_the_page_says_which_labels_were_not_judged(triage, tmp_path):
    liver, tumour = fakes.blobs(2, SHAPE, 0), fakes.blobs(2, SHAPE, 1)
    heads = np.stack([(1 - liver) * (1 - tumour), liver * (1 - tumour), tumour], axis=1)
    nnunet_unc.combine(fakes.make_members(tmp_path, {"a": heads}, fakes.CLASSES), tmp_path / "out", labels=["liver"])
    _, printed = triage(result=tmp_path / "out")
    assert "tumour were not judged" in printed and "For liver alone" in (tmp_path / "page/triage.html").read_text()
