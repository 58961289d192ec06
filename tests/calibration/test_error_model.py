"""The features and the regressions of the error model, against slow obvious code and simulations with known truth."""

from pathlib import Path

import fakes
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import expit, log_expit, logit

from nnunet_unc.calibration.case_model import ScoredCase, fit_case_model, fit_cross_validated_model
from nnunet_unc.calibration.case_signals import CaseSignals, ProbabilitySignals
from nnunet_unc.calibration.lesion_features import lesion_features
from nnunet_unc.calibration.lesion_model import LesionModel, cross_fitted_p_real, false_share_limits, fit_lesion_model
from nnunet_unc.calibration.logistic import fit_logistic
from nnunet_unc.errors import NotFittedError
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components
from nnunet_unc.triaging.selection import Limit, threshold_tests


def features_of(probability, spacing=(1, 1, 1), physical=True, threshold=0.5):
    grid = Grid(probability.shape, np.diag([*spacing, 1.0]), physical, Path("scan"))
    components = Components.of_mask(probability > threshold, 18)
    return components, lesion_features(components, BoxedMap.whole(probability).tightened(), grid)


@given(st.integers(0, 1000))
def test_features_equal_those_of_each_lesions_own_voxels(seed):
    probability, spacing = fakes.blobs(1, (6, 12, 11), seed)[0], np.array([3, 0.5, 0.8])
    components, features = features_of(probability, spacing, threshold=0.4)
    numbers, corners = components.volume(), np.indices((2, 2, 2)).reshape(3, -1).T * 2 - 1
    assert len(features) == numbers.max()
    for number, row in enumerate(features.itertuples(), 1):
        values = probability[numbers == number].astype(float)
        points = np.argwhere(numbers == number)[:, None] + corners / np.sqrt(12)  # these have a solid box's variance
        axes = np.linalg.svd((points - points.mean(axis=(0, 1))).reshape(-1, 3) * spacing)[1]
        assert row.log_elongation == pytest.approx(np.log(axes[0] / axes[2]))
        assert row.log_size == pytest.approx(np.log(len(values) * 0.0012))
        assert row.entropy == pytest.approx(stats.bernoulli.entropy(values.clip(0.5)).mean(), abs=1e-6)
        assert row.peak_log_odds == pytest.approx(logit(min(values.max(), 0.9999)))
        assert row.log_share == pytest.approx(np.log(len(values) / np.count_nonzero(numbers)))


def test_no_feature_depends_on_the_position_the_crop_or_the_axis_order():
    small, large = np.zeros((2, 6, 9), np.float32), np.zeros((30, 20, 25), np.float32)
    small[:, 1:3, 1:9] = large[11:13, 17:19, 3:11] = 0.8
    features = features_of(small, (2, 1, 1))[1]
    assert features.loc[0, "log_elongation"] == pytest.approx(np.log(8 / 2))
    pd.testing.assert_frame_equal(features_of(large, (2, 1, 1))[1], features)
    pd.testing.assert_frame_equal(features_of(large.T[::-1].copy(), (1, 1, 2))[1], features)
    picture = features_of(small[:1], physical=False)[1]
    assert picture.loc[0, ["log_elongation", "log_size"]].tolist() == pytest.approx(np.log([8 / 2, 16]))


@given(st.integers(0, 1000))
def test_values_in_runs(seed):
    image = np.where(fakes.noise((4, 7, 6), seed) > 1, fakes.noise((4, 7, 6), seed + 1), 0)
    for mask in (image != 0, fakes.noise((4, 7, 6), seed + 2) > 0):
        runs = Components.of_mask(mask, 6).runs
        np.testing.assert_array_equal(BoxedMap.whole(image).tightened().in_runs(runs), image[mask])


def test_the_fit_is_the_mode_of_the_posterior():
    rng = np.random.default_rng(0)
    features = pd.DataFrame({"a": rng.normal(5, 3, 30), "b": rng.normal(0, 0.1, 30), "unused": np.nan})
    dice = expit(features["a"] / 3 - 1 + 8 * features["b"] + rng.normal(size=30))
    standard = stats.zscore(features[["a", "b"]].to_numpy())

    def loss(weights):
        logits = weights[0] + standard @ weights[1:]
        likelihood = dice @ log_expit(logits) + (1 - dice) @ log_expit(-logits)
        return -likelihood - stats.norm.logpdf(weights[1:], scale=[2, 0.5]).sum()

    best = optimize.minimize(loss, np.zeros(3)).x
    model = fit_logistic(features, dice, {"a": 2, "b": 0.5})
    np.testing.assert_allclose(model(features), expit(best[0] + standard @ best[1:]), atol=1e-4)
    never = fit_logistic(features, np.zeros(30), {"a": 2})
    assert never({"a": features["a"].mean()}) == pytest.approx(0.5 / 31, abs=1e-4)


def simulate_lesions(rng, patients):
    """Eight lesions for each patient, who are alike. Only size and entropy matter."""
    table = pd.DataFrame(
        rng.normal(size=(8 * patients, 4)), columns=["log_size", "entropy", "log_elongation", "log_share"]
    )
    truth = expit(0.3 + 1.5 * table["log_size"] - table["entropy"] + 0.7 * rng.normal(size=patients).repeat(8))
    return table.assign(is_real=rng.random(len(table)) < truth, patient=np.arange(patients).repeat(8).astype(str))


@pytest.mark.parametrize("patients", [10, 50])
def test_the_false_share_holds_on_average(patients):
    rng = np.random.default_rng(0)
    new, shares, kept = simulate_lesions(rng, 2000), [], []
    for _ in range(25):
        model, _ = fit_lesion_model(simulate_lesions(rng, patients), pd.DataFrame())
        if model.threshold(0.2) is None:  # the commands refuse such a share
            continue
        stays = model.lesions(new) >= model.threshold(0.2)
        shares.append(1 - new["is_real"][stays].mean())
        kept.append(stays[new["is_real"]].mean())
    assert np.mean(shares) < 0.21 and np.mean(kept) > 0.5 and len(kept) > 20


def test_limits_by_hand():
    """From the top, the estimates (false + 1) / (kept + 1) are 1/2, 1/3, 1/4, 2/5, 2/6, 4/8."""
    limits = false_share_limits(np.array([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.4]), np.array([1, 1, 1, 0, 1, 0, 0], bool))
    assert limits == ((0.25, 0.7), (0.34, 0.5), (0.5, 0))
    model = LesionModel(lesions={"coefficients": {"entropy": -1}, "intercept": 0}, limits=limits)
    assert [model.threshold(share) for share in (0.2, 0.25, 0.339, 0.4, 0.9)] == [None, 0.7, 0.7, 0.5, 0]
    with pytest.raises(ValueError, match="coefficients must be of"):
        LesionModel(lesions={"coefficients": {"x": 1}, "intercept": 0})


def test_no_lesion_is_scored_by_a_fit_to_its_own_patient():
    lesions = simulate_lesions(np.random.default_rng(0), 10)
    is_real, patients = lesions["is_real"].to_numpy(), lesions["patient"].tolist()
    is_first = (lesions["patient"] == "0").to_numpy()
    before, after = (cross_fitted_p_real(lesions, real, patients) for real in (is_real, is_real ^ is_first))
    assert (before == after).tolist() == is_first.tolist()
    with pytest.raises(NotFittedError, match="in several patients"):
        cross_fitted_p_real(lesions, is_real, is_real.astype(str))


def test_held_out_lesions_set_the_limits_and_fit_nothing():
    rng = np.random.default_rng(0)
    training, held_out = simulate_lesions(rng, 10), simulate_lesions(rng, 10)
    alone, both = (
        fit_lesion_model(training, pd.DataFrame(), each)[0] for each in (None, held_out.assign(is_real=True))
    )
    assert alone.lesions == both.lesions and alone.threshold(0.2) > 0 and both.limits == ((0.02, 0),)


def simulate_cases(rng, count):
    """The Dice falls with the elongation too, which the confidence does not show."""
    confidence, elongation = rng.normal(size=(2, count))
    dice = expit(1 + confidence - elongation + 0.8 * rng.normal(size=count))
    cases = {}
    for number in range(count):
        seen = {"confidence": expit(confidence[number]), "max_probability": 1}
        sizes = {"pairwise_dice": None, "voxels": 100, "lesions": 1, "doubt": 1, "log_elongation": elongation[number]}
        signals = CaseSignals(**seen, **sizes, of_mean_logits=ProbabilitySignals(**seen))
        cases[number, number] = ScoredCase(str(number), signals, dice[number])
    return cases


def test_the_risk_holds_with_cross_fitted_scores_and_more_is_accepted():
    rng, limit = np.random.default_rng(0), Limit(0.5, 0.2, 0.9)
    new = list(simulate_cases(rng, 3000).values())
    features = pd.DataFrame([case.signals.features(of_mean_logits=False) for case in new])
    is_bad = np.array([case.dice < 0.5 for case in new])
    exceeded, gains = [], []
    for _ in range(30):
        cases = simulate_cases(rng, 50)
        model, by_confidence = fit_cross_validated_model(cases, 0.5, 0.9), fit_case_model(cases, 0.5, 0.9)
        threshold, plain = (threshold_tests({"a": each}, limit)[()].threshold(0.2) for each in (model, by_confidence))
        accepted = model.regression.non_empty(features) >= threshold
        exceeded.append(accepted.any() and is_bad[accepted].mean() > 0.2)
        gains.append(accepted.mean() - np.mean(expit(features["confidence_log_odds"]) >= plain))
    assert np.mean(exceeded) <= 0.1 and np.mean(gains) > 0.15
    assert model.margin is None


def test_held_out_cases_give_the_scores_and_fit_nothing():
    rng = np.random.default_rng(0)
    training, held_out = simulate_cases(rng, 20), simulate_cases(rng, 12)
    both = fit_case_model(held_out, 0.5, 0.9, list(training.values()))
    assert both.regression == fit_cross_validated_model(training, 0.5, 0.9).regression
    assert both.scores == tuple(sorted((both.score(case.signals), case.dice) for case in held_out.values()))
    assert both.margin == fit_case_model(held_out, 0.5, 0.9).margin
