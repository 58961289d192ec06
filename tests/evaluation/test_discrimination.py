"""The AUROCs of `report`, against scikit-learn and a count of pairs."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from nnunet_unc.evaluation.case import CaseScore
from nnunet_unc.evaluation.cohort import CohortScore, Comparison
from nnunet_unc.evaluation.study import ScoringOptions
from nnunet_unc.evaluation.verdicts import judge_ranking
from nnunet_unc.evaluation.voxels import VoxelScores
from nnunet_unc.metrics.concordance import concordance
from nnunet_unc.metrics.measure import Need, Scale
from nnunet_unc.report.scores.answers import about_ranking

CASES = [f"{number:02d}" for number in range(40)]
PATIENTS = {case: str(int(case) // 2) for case in CASES}
CALIBRATED = SimpleNamespace(settings=SimpleNamespace(calibration=True))
NEEDS = {"p_real": Need.P_REAL, "expected_dice": Need.EXPECTED_DICE}


def by_pairs(uncertainty, errors):
    credits = [
        0.5 if first == second else float(first > second)
        for (first, first_error), (second, second_error) in itertools.permutations(
            zip(uncertainty, errors, strict=True), 2
        )
        if first_error > second_error
    ]
    return np.mean(credits)


def scan(number, *, without=(), is_in_sample=False, **changes):
    """A case whose p_real and expected Dice are nearly right, and whose size says nothing."""
    rng = np.random.default_rng(number)
    is_true = rng.random(6) < 0.6
    dice = rng.random()
    voxels = rng.integers(1, 9, 6).astype(float)
    lesions = {
        "voxels": voxels,
        "volume_ml": voxels / 1000,
        "p_real": 0.3 * is_true + 0.5 * rng.random(6),
        "lsu": rng.random(6).round(1),
        "mean_entropy": rng.random(6) - 0.2 * is_true,
        "mean_probability": rng.random(6),
        "outcome": np.where(is_true, "true_positive", rng.choice(["false_positive", "under_segmented"], 6)),
        "matched": is_true,
    }
    scores = {
        "dice": dice,
        "expected_dice": 0.8 * dice + 0.2 * rng.random(),
        **{name: rng.random() for name in ("pairwise_dice", "psu", "mean_entropy")},
        **dict.fromkeys(("volume_voxels", "volume_ml"), voxels.sum()),
        **dict.fromkeys(("reference_voxels", "reference_ml"), 20.0 + number),
    }
    return CaseScore(
        available=frozenset(
            {Need.MASKS, Need.PROBABILITIES, Need.MEMBERS, *(NEEDS[name] for name in NEEDS if name not in without)}
        ),
        scores={name: value for name, value in (scores | changes).items() if name not in without},
        voxels=VoxelScores(),
        members=None,
        fold_dice={},
        lesions={name: values for name, values in lesions.items() if name not in without},
        reference_lesions={"voxels": voxels, "volume_ml": voxels / 1000, "found": is_true},
        is_in_sample=is_in_sample,
    )


def cohort(special=(), **options):
    """The options apply to the `special` cases."""
    cases = {case: scan(int(case), **(options if case in special else {})) for case in CASES}
    return CohortScore("run", "lesion", cases, PATIENTS, ScoringOptions())


def lesion_auroc(cases, name, sign):
    lesions = [scan(int(case)).lesions for case in cases]
    is_false = np.concatenate([table["outcome"] != "true_positive" for table in lesions])
    return roc_auc_score(is_false, sign * np.concatenate([table[name] for table in lesions]))


def case_auroc(cases, name, sign):
    rows = [scan(int(case)).scores for case in cases]
    return by_pairs([sign * row[name] for row in rows], [-row["dice"] for row in rows])


def assert_scored_on(score, scale, cases):
    oracle, signs = {
        Scale.LESION: (lesion_auroc, {"p_real": -1, "lsu": 1, "mean_entropy": 1, "voxels": -1}),
        Scale.CASE: (
            case_auroc,
            {"expected_dice": -1, "pairwise_dice": -1, "psu": 1, "mean_entropy": 1, "volume_voxels": -1},
        ),
    }[scale]
    expected = {name: oracle(cases, name, sign) for name, sign in signs.items()}
    assert {name: score(f"auroc_{scale}_{name}").value for name in signs} == pytest.approx(expected)
    _, size = expected.popitem()
    for name, auroc in expected.items():
        assert score(f"auroc_{scale}_{name}_minus_size").value == pytest.approx(auroc - size)


def test_concordance_counts_pairs_and_is_the_auroc_for_two_grades():
    rng = np.random.default_rng(0)
    errors = rng.random(300).round(1)
    uncertainty = (errors + rng.random(300)).round(1)
    samples = [np.ones(300, bool), rng.random(300) < 0.3]
    expected = [by_pairs(uncertainty[kept], errors[kept]) for kept in samples]
    noisy = uncertainty + rng.normal(0, 1e-14, 300)
    assert concordance(noisy, errors, samples) == pytest.approx(expected)
    for high in (1, 0.5):
        two_grades = high * (errors > 0.6)
        assert concordance(uncertainty, two_grades, samples)[0] == pytest.approx(
            roc_auc_score(errors > 0.6, uncertainty)
        )
        assert np.isnan(concordance(uncertainty, two_grades, [errors > 0.6, errors > 2])).all()


@pytest.mark.parametrize(
    ("scale", "oracle", "estimate", "size"),
    [(Scale.LESION, lesion_auroc, "p_real", "voxels"), (Scale.CASE, case_auroc, "expected_dice", "volume_voxels")],
)
def test_the_gain_over_size_is_paired_and_leaves_out_whole_patients(scale, oracle, estimate, size):
    score = cohort()
    assert_scored_on(score, scale, CASES)
    others = [[case for case in CASES if PATIENTS[case] != patient] for patient in set(PATIENTS.values())]
    gains = np.array([oracle(cases, estimate, -1) - oracle(cases, size, -1) for cases in others])
    gain = score(f"auroc_{scale}_{estimate}_minus_size")
    assert gain.high - gain.value == pytest.approx(2.98 * np.sqrt(19 * gains.var()), rel=1e-3)
    answer = about_ranking(score, CALIBRATED, scale)
    assert (answer.verdict, answer.tone, answer.terms) == ("Yes, better than size", "good", [estimate])


@pytest.mark.parametrize(
    ("scale", "options", "sentence"),
    [
        (Scale.LESION, {"without": ["p_real"]}, "leaves out 30 lesions with no p_real"),
        (Scale.CASE, {"without": ["expected_dice"]}, "leaves out 5 cases with no expected Dice"),
        (Scale.CASE, {"expected_dice": np.nan}, "leaves out 5 cases with no expected Dice"),
        (Scale.CASE, {"psu": np.nan}, "leaves out 5 cases with no PSU"),
    ],
)
def test_an_item_that_lacks_one_measure_is_left_out_for_all(scale, options, sentence):
    score = cohort(CASES[:5], **options)
    assert_scored_on(score, scale, CASES[5:])
    assert sentence in about_ranking(score, CALIBRATED, scale).text
    assert score(f"auroc_{scale}_left_out").value / score(f"auroc_{scale}_compared").value == pytest.approx(5 / 35)

    pairs = {case: (scan(int(case)), score.cases[case]) for case in CASES}
    paired = Comparison(baseline="a", run="b", label="", pairs=pairs, patients=PATIENTS, options=ScoringOptions())
    differences = {each: paired(f"auroc_{each}_mean_entropy").value for each in (Scale.LESION, Scale.CASE)}
    assert np.isnan(differences.pop(scale)) and list(differences.values()) == [0]


def test_empty_masks_do_not_count():
    score = cohort(CASES[:5], volume_voxels=0, dice=0, mean_entropy=np.nan, expected_dice=0.9)
    assert_scored_on(score, Scale.CASE, CASES[5:])
    assert score("auroc_case_left_out").value == 0


def test_without_a_calibrations_estimates_the_members_are_judged():
    score = cohort(CASES, without=["p_real"], expected_dice=np.nan)
    assert [judge_ranking(score, scale).predictor for scale in (Scale.LESION, Scale.CASE)] == ["lsu", "pairwise_dice"]
    assert score("auroc_case_compared").value == 40
    assert "gives none of them an expected Dice" in about_ranking(score, CALIBRATED, Scale.CASE).text


def test_one_estimate_gives_no_verdict():
    answer = about_ranking(cohort(CASES[1:], expected_dice=np.nan), CALIBRATED, Scale.CASE)
    assert answer.verdict == "Cannot tell" and "leaves out 39 cases" in answer.text


@pytest.mark.parametrize("scale", [Scale.LESION, Scale.CASE])
def test_scores_on_fitted_cases_are_not_passed_off_as_held_out(scale):
    score = cohort(CASES[:3], is_in_sample=True)
    answer = about_ranking(score, CALIBRATED, scale)
    assert answer.verdict.endswith("on cases that it was fitted on") and not answer.tone
    assert "no held-out score" in answer.text and score("in_sample_cases").value == 3
