"""The rule that accepts scans, on scores whose truth is known."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from nnunet_unc.calibration.case_model import CaseModel, ScanKey, ScoredCase, fit_case_model
from nnunet_unc.calibration.case_signals import CaseSignals
from nnunet_unc.triaging.acceptance import AcceptanceRule
from nnunet_unc.triaging.selection import Limit, threshold_tests

LIMIT = Limit(min_dice=0.7, risk=0.2, level=0.9)


def signals(confidence, voxels=100):
    highest = 1 if voxels else 1 - confidence
    return CaseSignals(
        confidence=confidence, max_probability=highest, pairwise_dice=None, voxels=voxels, lesions=1, doubt=1
    )


def scores_only(confidences, dice, patients=None, is_empty=False):
    """A model that has all that the thresholds need."""
    scans = range(len(dice))
    keys = map(ScanKey, scans, scans if patients is None else patients, np.broadcast_to(is_empty, len(dice)))
    return CaseModel.model_construct(scores=np.column_stack([confidences, dice]), keys=tuple(keys))


def fitted(confidences, dice, voxels=100):
    cases = zip(confidences, dice, np.broadcast_to(voxels, len(dice)), strict=True)
    return fit_case_model({(n, n): ScoredCase(str(n), signals(c, v), d) for n, (c, d, v) in enumerate(cases)}, 0.5, 0.9)


def simulate(rng, patients, kind):
    """The patient, the confidence and the Dice of each scan. A patient's scans are alike."""
    ease = rng.normal(size=patients)
    scans = {
        "one scan": np.ones(patients, int),
        "equal": np.full(patients, 4),
        "the hard patients have most": 1 + rng.poisson(np.exp(0.5 - 0.8 * ease)),
    }[kind]
    patient = np.repeat(np.arange(patients), scans)
    ease = ease[patient] + 0.2 * rng.normal(size=len(patient))
    return patient, expit(1 + ease), expit(1 + ease + 0.7 * rng.normal(size=patients)[patient])


@pytest.mark.parametrize("kind", ["one scan", "equal", "the hard patients have most"])
@pytest.mark.parametrize("patients", [30, 100])
def test_the_risk_holds_with_the_stated_probability(kind, patients):
    rng, exceeds, shares = np.random.default_rng(0), [], []
    _, new_confidences, new_dice = simulate(rng, 20_000, kind)
    for _ in range(120):
        patient, confidences, dice = simulate(rng, patients, kind)
        threshold = threshold_tests({"a": scores_only(confidences, dice, patient)}, LIMIT)[()].threshold(0.2)
        accepted = new_confidences >= threshold
        exceeds.append(accepted.any() and np.mean(new_dice[accepted] < 0.7) > 0.2)
        shares.append(accepted.mean())
    assert np.mean(exceeds) <= 0.12
    assert np.mean(shares) > (0.15 if patients == 100 else 0), "accepting nothing would hold any risk"


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12)), min_size=1, max_size=80), st.sampled_from([0.2, 0.4])
)
def test_the_threshold_is_that_of_exact_binomial_tests_in_sequence(known, risk):
    confidences, dice = np.transpose(known) / [[40], [1]]
    dice = dice.clip(max=1)
    fewest = math.log(0.1) / math.log(1 - risk)
    expected = math.inf
    for threshold in sorted(set(confidences), reverse=True):
        reached = dice[confidences >= threshold]
        if len(reached) < max(fewest, math.sqrt(fewest * len(dice))):
            continue
        if stats.binomtest(int(np.sum(reached < 0.7)), len(reached), risk, alternative="less").pvalue > 0.1:
            break
        expected = threshold
    assert threshold_tests({"a": scores_only(confidences, dice)}, LIMIT)[()].threshold(risk) == expected


def test_copies_of_a_patients_scan_add_no_evidence():
    _, confidences, dice = simulate(np.random.default_rng(0), 80, "one scan")
    once = threshold_tests({"a": scores_only(confidences, dice)}, LIMIT)[()]
    copies = scores_only(confidences.repeat(5), dice.repeat(5), np.arange(80).repeat(5))
    np.testing.assert_array_equal(threshold_tests({"a": copies}, LIMIT)[()].thresholds_by_risk, once.thresholds_by_risk)


@pytest.mark.parametrize("labels", [3, 13])
def test_the_risk_is_that_of_a_scan_over_all_its_labels(labels):
    """Each label is bad in 6% of the scans, which the confidence shows only roughly."""
    rng, limit, exceeds, shares = np.random.default_rng(0), Limit(0.7, 0.1, 0.9), [], []

    def draw(count):
        quality = rng.normal(size=(labels, count))
        return expit(quality + 0.3 * rng.normal(size=quality.shape)), np.where(quality < -1.555, 0.3, 0.9)

    new_confidences, new_dice = (values.min(axis=0) for values in draw(20_000))
    for _ in range(30):
        models = {str(label): scores_only(*scores) for label, scores in enumerate(zip(*draw(300), strict=True))}
        accepted = new_confidences >= threshold_tests(models, limit)[()].threshold(0.1)
        exceeds.append(accepted.any() and np.mean(new_dice[accepted] < 0.7) > 0.1)
        shares.append(accepted.mean())
    assert np.mean(exceeds) <= 0.12 and np.mean(shares) > (0.5 if labels == 3 else 0)


def test_healthy_scans_hide_neither_bad_masks_nor_misses():
    rng = np.random.default_rng(0)
    healthy = [(c, 1, 0) for c in rng.uniform(0.99, 1, 400)]
    missed = [(c, 0, 0) for c in rng.uniform(0.55, 0.9, 20)]
    found = [(c, d, 100) for c, d in zip(rng.uniform(0.9, 1, 80), np.tile([0.95, 0.95, 0.5], 27), strict=False)]
    rule = AcceptanceRule({"a": fitted(*zip(*healthy, *missed, *found, strict=True))}, LIMIT)
    assert rule.judge({"a": signals(0.995, 0)}).verdict == "accept"
    assert "The expected Dice is 0." in rule.judge({"a": signals(0.6, 0)}).reasons
    assert "with a non-empty mask, the calibration's 80 patients support no" in rule.judge({"a": signals(0.99)}).reasons


def test_a_mostly_good_model_has_no_failure_accepted():
    rng = np.random.default_rng(0)
    model = fitted(
        [*rng.uniform(0.93, 0.98, 96), 0.5, 0.6, 0.7, 0.8], [*rng.uniform(0.85, 0.95, 96), 0.2, 0.4, 0.5, 0.6]
    )
    rule = AcceptanceRule({"a": model}, Limit(0.7, 0.1, 0.9))
    assert rule.judge({"a": signals(0.95)}).verdict == "accept"
    failure, empty = rule.judge({"a": signals(0.51)}), rule.judge({"a": signals(0.98, 0)})
    assert (failure.verdict, empty.verdict) == ("review", "review") and math.isnan(failure.lowest_risk)
    assert empty.reasons == "The calibration has no scan with an empty mask."
    assert rule.judge({"a": signals(0.499)}).reasons.startswith(
        "The confidence is 0.499. A scan with a non-empty mask needs 0.500."
    )


def test_it_says_the_lowest_risk_and_the_patients_that_are_lacking():
    """With n good scans the bound is 1 - 0.1^(1/n): 0.206 for 10, and below 0.1 from 22 on."""

    def obstacle(dice):
        rule = AcceptanceRule({"a": fitted(np.linspace(0.8, 0.9, len(dice)), dice)}, Limit(0.7, 0.1, 0.9))
        judgement = rule.judge({"a": signals(0.95)})
        return judgement, rule.obstacles[()]

    judgement, few = obstacle([0.9] * 10)
    assert judgement.lowest_risk == 0.21 and "no risk below 0.21" in few.reason
    assert "about 12 more" in few.remedy and "--min-dice" not in few.remedy
    assert obstacle([0.9] * 21)[1] and obstacle([0.9] * 22)[0].verdict == "accept"
    assert "More patients are unlikely" in obstacle([0.9, 0.6] * 40)[1].remedy


def test_a_lower_dice_is_not_advised_for_empty_masks():
    rule = AcceptanceRule({"a": fitted(np.linspace(0.8, 0.9, 80), [1, 0] * 40, [0] * 80)}, Limit(0.7, 0.1, 0.9))
    rule.judge({"a": signals(0.95, 0)})
    (obstacle,) = rule.obstacles.values()
    assert "empty masks often miss" in obstacle.remedy and "--min-dice" not in obstacle.remedy


def test_an_earlier_format_assumes_the_worst_of_what_it_lacks():
    """Fifteen ill patients have four scans each, and sixty healthy ones have one."""
    lacking = {"keys": (), "patients": 75, "scans_per_patient": (15 * 4**2 + 60) / 120}
    model = fitted(np.linspace(0.8, 0.9, 120), [0.9, 1] * 60).model_copy(update=lacking)
    rule = AcceptanceRule({"a": model}, LIMIT)
    assert rule.tests[()].effective_scans[-1] == 15 and rule.judge({"a": signals(0.85)}).verdict == "accept"
    assert "earlier release" in rule.judge({"a": signals(1, 0)}).reasons


def test_the_estimate_is_unbiased_and_its_bound_covers():
    rng, covered, errors = np.random.default_rng(1), [], []
    for _ in range(30):
        _, confidences, dice = simulate(rng, 140, "one scan")
        model = fitted(confidences[:40], dice[:40])
        for confidence, truth in zip(confidences[40:], dice[40:], strict=True):
            covered.append(model.dice_low(signals(confidence)) <= truth)
            errors.append((model.expected_dice(signals(confidence)) - truth, dice[:40].mean() - truth))
    assert 0.88 <= np.mean(covered) <= 0.94
    ours, constant = np.array(errors).T
    assert abs(ours.mean()) < 0.01 and np.abs(ours).mean() < 0.7 * np.abs(constant).mean()


def test_a_bound_of_dice_that_says_nothing_is_left_out():
    _, confidences, dice = simulate(np.random.default_rng(0), 100, "one scan")
    assert math.isnan(fitted(confidences, dice).dice_low(signals(0.9, voxels=0)))
    for useless in (dice[::-1], np.where(np.arange(100) % 4, dice, 0)):
        assert math.isnan(fitted(confidences, useless).dice_low(signals(0.9)))
