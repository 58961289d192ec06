"""The estimate of Dice, the selection, and the command that gives the verdicts."""

import json
import shutil
from pathlib import Path

import fakes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import nnunet_unc
from nnunet_unc.calibration.case_model import CaseModel, CaseSignals, ScoredCase, fit_case_model
from nnunet_unc.triaging.selection import lowest_risks, patients_needed_to_accept

SHAPE = (8, 20, 20)


def signals(confidence):
    return CaseSignals(confidence=confidence, max_probability=1, pairwise_dice=None, voxels=100, lesions=1, doubt=1)


def model_of(confidences, dice, scans):
    """`scans` holds each patient's number of cases."""
    return CaseModel.model_construct(
        scores=np.column_stack([confidences, dice]),
        patients=len(scans),
        scans_per_patient=(scans**2).sum() / scans.sum(),
    )


def simulate(rng, patients, kind):
    """Each patient's number of scans, and the confidence and the Dice of all scans. A patient's scans are alike."""
    ease = rng.normal(size=patients)
    scans = {
        "one scan": np.ones(patients, int),
        "equal": np.full(patients, 4),
        "the hard patients have most": 1 + rng.poisson(np.exp(0.5 - 0.8 * ease)),
    }[kind]
    ease = np.repeat(ease, scans) + 0.2 * rng.normal(size=scans.sum())
    hidden = np.repeat(rng.normal(size=patients), scans)
    return scans, expit(1 + ease), expit(1 + ease + 0.7 * hidden)


@pytest.mark.parametrize("kind", ["one scan", "equal", "the hard patients have most"])
@pytest.mark.parametrize("patients", [12, 60])
def test_the_risk_holds(kind, patients):
    rng, bad_shares, accepted_shares = np.random.default_rng(0), [], []
    for _ in range(400):
        scans, confidences, dice = simulate(rng, patients, kind)
        _, new_confidences, new_dice = simulate(rng, 30, kind)
        accepted = lowest_risks(model_of(confidences, dice, scans), new_confidences, 0.7) <= 0.2
        bad_shares.append((new_dice[accepted] < 0.7).sum() / max(accepted.sum(), 1))
        accepted_shares.append(accepted.mean())
    assert np.mean(bad_shares) <= 0.2 + 2 * np.std(bad_shares) / 20
    assert np.mean(accepted_shares) > (0.2 if patients == 60 else 0.02), "accepting nothing would hold any risk"


@given(
    st.lists(st.tuples(*[st.integers(0, 10)] * 2), min_size=1, max_size=25), st.lists(st.integers(0, 10), min_size=1)
)
def test_selection_equals_the_papers_procedure(known, new):
    known, new = np.array(known) / 10, np.array(new) / 10
    p = [(1 + sum(c >= confidence and d < 0.5 for c, d in known)) / (len(known) + 1) for confidence in new]
    passing = [k for k in range(1, len(p) + 1) if sorted(p)[k - 1] <= 0.3 * k / len(p) + 1e-12]
    expected = [bool(passing) and value <= sorted(p)[max(passing) - 1] for value in p]
    model = model_of(*known.T, np.ones(len(known)))
    assert (lowest_risks(model, new, 0.5) <= 0.3).tolist() == expected


def test_a_barred_case_counts_but_is_never_accepted():
    model = model_of(np.full(9, 0.9), np.ones(9), np.ones(9))
    np.testing.assert_allclose(lowest_risks(model, np.array([0.9, np.nan]), 0.7), [0.2, np.inf])
    assert [patients_needed_to_accept(model, risk) for risk in (0.1, 0.05)] == [None, 19]
    assert patients_needed_to_accept(model_of(np.ones(12), np.ones(12), np.full(4, 3)), 0.1) == 9


def test_the_estimate_is_unbiased_and_its_bound_covers():
    rng, covered, errors = np.random.default_rng(1), [], []
    for _ in range(30):
        _, confidences, dice = simulate(rng, 140, "one scan")
        cases = [ScoredCase(str(n), signals(c), d) for n, (c, d) in enumerate(zip(confidences, dice, strict=True))]
        model = fit_case_model(cases[:40], 0.5, 0.9)
        covered += [model.dice_low(case.signals) <= case.dice for case in cases[40:]]
        errors += [(model.expected_dice(case.signals) - case.dice, dice[:40].mean() - case.dice) for case in cases[40:]]
    assert 0.88 <= np.mean(covered) <= 0.94
    ours, constant = np.array(errors).T
    assert abs(ours.mean()) < 0.01 and np.abs(ours).mean() < 0.7 * np.abs(constant).mean()


def make_cohort(folder, prefix, count, seed):
    """Three stock members whose doubt is honest: the fainter a case's lesion, the worse its Dice."""
    rng, maps = np.random.default_rng(seed), {}
    distance = np.linalg.norm(np.indices(SHAPE).T - (4, 10, 10), axis=-1).T
    for number in range(count):
        case, sharpness = f"{prefix}{number:02d}", rng.choice([0.25, 3], p=[0.3, 0.7])
        logits = sharpness * (3.5 - distance) - 0.2 * (distance > 5) * distance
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
    table, _ = triage("--calibration", root / "fit.json", "--images", root / "spoiled", "--note", "<b>mine</b>")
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
    assert cases[columns].notna().all(axis=None) and table["shift_alarm"].isna().all() and "were not checked" in printed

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
    for flags, result, reason in (
        ([], root / "new/out", "There is no calibration"),
        ([*fitted, "--risk", 0.02], root / "new/out", "needs 49 patients in the calibration, which has 32"),
        (fitted, tmp_path / "strict", "were not made as those of the calibration"),
        (fitted, root / "new/m0", "another ensemble"),
        ([*fitted, "--images", tmp_path / "other_site"], root / "new/out", "as a whole differ"),
    ):
        table, printed = triage(*flags, result=result)
        assert reason in printed and set(table["verdict"]) == {"review"} and table["reasons"].notna().all()
        assert "whole" in reason or table["confidence"].is_monotonic_increasing
    page = (tmp_path / "page/triage.html").read_text()
    assert page.index("The guarantee does not apply") < page.index('id="summary"')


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
    assert "are not at hand" in cli("combine", "-i", *members, *fitted, "-o", tmp_path / "unchecked")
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
