"""The recalibration and the threshold, on arrays whose truth is known."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import log_loss

from nnunet_unc.calibration import fitting, recalibration, threshold_search
from nnunet_unc.calibration.paired_test import shows_gain
from nnunet_unc.calibration.recalibration import Histograms, Recalibration
from nnunet_unc.errors import UserError
from nnunet_unc.lesions.masks import LesionOptions

THRESHOLDS = np.array(threshold_search.THRESHOLDS)


def patients(truth_of, count=12, size=40_000):
    rng = np.random.default_rng(0)
    samples = ((z := rng.normal(-2, 4, size), rng.random(size) < truth_of(z)) for _ in range(count))
    return Histograms.stack([Histograms.of(expit(z).astype(np.float32), None, y) for z, y in samples])


def fit_on(voxels, method="auto"):
    """What `calibrate` fits on each patient's logits, reference, and number of further voxels that are 0."""
    cases = [
        fitting.ProbabilitySummary(f"p{number:02}", Histograms.of(expit(z).astype(np.float32), None, *rest), None)
        for number, (z, *rest) in enumerate(voxels)
    ]
    return fitting.fit_probabilities("lesion", cases, fitting.FitOptions(method)).calibration


def drawn(truth_of, sizes=(20_000,) * 6):
    rng = np.random.default_rng(0)
    return [(z := rng.normal(-2, 4, size), rng.random(size) < truth_of(z)) for size in sizes]


def bent(z):
    """Too confident among the candidates, and about right in the background."""
    return expit(np.interp(z, [-24.6, -4.6, 15.4], [-23, -3, 7]))


@pytest.mark.parametrize(
    ("truth_of", "method"),
    [
        (bent, "spline"),
        (lambda z: expit(z / 2.5), "temperature"),
        (lambda z: expit(0.7 * z - 1), "platt"),
        (lambda z: 0.6 * expit(2 * z), "isotonic"),
    ],
)
def test_the_true_miscalibration_is_recovered(truth_of, method):
    histograms = patients(truth_of)
    fitted, z = recalibration.fit_recalibration(method, histograms), np.linspace(-6, 6, 50)
    np.testing.assert_allclose(
        fitted(expit(z).astype(np.float32)), truth_of(z), atol=0.025 if method == "isotonic" else 0.003
    )
    if method == "temperature":
        assert 1 / fitted.slope == pytest.approx(2.5, rel=0.01)


def test_the_spline_is_the_weighted_logistic_regression_of_statsmodels():
    voxels = drawn(bent, (10_000, 20_000, 30_000)) + drawn(lambda z: bent(z + 2), (300_000,))
    z, truth = (np.concatenate(part) for part in zip(*voxels, strict=True))
    knot = logit(0.01)
    weights = np.concatenate([np.full(len(logits), (logits >= knot).sum() ** -0.5) for logits, _ in voxels])
    weights = np.where(z >= knot, weights / weights[z >= knot].mean(), 1)

    def design(logits):
        return np.c_[np.ones(len(logits)), logits, np.minimum(logits - knot, 0)]

    model = sm.GLM(truth.astype(float), design(z), sm.families.Binomial(), var_weights=weights).fit()
    grid = np.linspace(-12, 12, 25)
    np.testing.assert_allclose(
        fit_on(voxels, "spline").recalibration.logits(grid), design(grid) @ model.params, atol=0.05
    )


def test_the_default_is_the_spline_where_it_lowers_the_log_loss_of_unseen_patients():
    voxels = drawn(bent, (20_000,) * 5)
    fit = fit_on(voxels)
    assert fit.recalibration.method == "spline"
    z, truth = (np.concatenate(part) for part in zip(*voxels, strict=True))
    others = [fit_on(voxels[:left_out] + voxels[left_out + 1 :], "spline").recalibration for left_out in range(5)]
    unseen = np.concatenate([fitted(expit(logits)) for fitted, (logits, _) in zip(others, voxels, strict=True)])
    for method, probability in (("none", expit(z)), ("spline", unseen)):
        for name, region in (("nll", slice(None)), ("candidates_nll", z >= logit(0.01))):
            expected = log_loss(truth[region], probability[region])
            assert fit.cross_validation[f"{name}_{method}"] == pytest.approx(expected, rel=1e-3)

    one_odd_patient = drawn(expit, (20_000,) * 4) + drawn(lambda z: expit(z - 3), (20_000,))
    assert not fit_on(one_odd_patient).changes_probability


@pytest.mark.parametrize("missed", [0, 40])
def test_the_spline_does_not_lift_the_background_of_a_large_image(missed):
    """The candidates need a slope of 0.3, which would give each patient's background 3,000 voxels of lesion."""
    rng = np.random.default_rng(0)
    voxels = []
    for _ in range(4):
        near = rng.uniform(-4.5, 8, 3000)
        far = np.r_[rng.uniform(-9, -5, 1000), rng.normal(-13, 1, 300_000)]
        truth = np.r_[rng.random(len(near)) < expit(0.3 * near - 0.7), np.arange(len(far)) < missed]
        voxels.append((np.r_[near, far], truth, 10**8))
    fitted = fit_on(voxels).recalibration
    assert fitted.method == "spline"
    assert fitted(expit(far)).sum() < missed + 30
    assert fitted(np.float32([0]))[0] == 0


def test_a_model_without_background_or_with_a_falling_curve():
    only_candidates = [(z[z > -4], truth[z > -4]) for z, truth in drawn(lambda z: expit(z / 2))]
    np.testing.assert_allclose(fit_on(only_candidates).recalibration.logits(np.array([-10, 4])), [-7.7, 2], atol=0.05)
    for truth_of in (lambda z: expit(-z), lambda z: 0 * z, lambda z: expit(np.abs(z + 4.6) - 3)):
        assert not fit_on(drawn(truth_of)).changes_probability
        with pytest.raises(UserError, match="no increasing spline"):
            fit_on(drawn(truth_of), "spline")


@given(st.sampled_from(["temperature", "platt", "isotonic", "spline"]), st.integers(20, 3000))
def test_a_recalibration_keeps_the_order_and_maps_back(method, size):
    fitted = recalibration.fit_recalibration(method, patients(lambda z: expit(z / 2), 1, size))
    p = np.linspace(0.02, 0.98, 97, dtype=np.float32)
    assert (np.diff(fitted.logits(logit(p.astype(float)))) > 0).all()
    np.testing.assert_allclose(fitted.inverse().logits(fitted.logits(logit(p.astype(float)))), logit(p), atol=1e-5)
    assert fitted(np.float32([0, 1]))[0] == 0 and np.isfinite(fitted(np.float32([0, 1]))).all()


def test_the_log_loss_of_a_histogram_is_that_of_its_voxels():
    rng, fit = np.random.default_rng(0), Recalibration(method="platt", slope=0.6, intercept=-0.4)
    raw, source = expit(rng.normal(-3, 3, (2, 20_000))).astype(np.float32)
    truth = rng.random(len(raw)) < source
    histograms, candidates = Histograms.of(raw, source, truth), raw >= 0.01
    for fine, voxels in ((histograms.source.all, slice(None)), (histograms.source.candidates, candidates)):
        expected = log_loss(truth[voxels], fit(source[voxels]), normalize=False)
        assert recalibration.log_loss_sums(fit, fine) == pytest.approx(expected, rel=1e-3)


@given(st.integers(3, 30), st.floats(-0.5, 1.5), st.integers(0, 99))
def test_the_paired_test_of_a_mean_is_the_paired_t_test(count, gain, seed):
    before, noise = np.random.default_rng(seed).normal(size=(2, count))
    after, ones = before + gain + noise, np.ones(count)
    expected = stats.ttest_rel(after, before, alternative="greater").pvalue < (0.0005 if count < 10 else 0.025)
    assert shows_gain(lambda sums: sums[0] / sums[1], np.c_[before, ones], np.c_[after, ones]) == expected


def dice_counts(dice):
    """From each patient's Dice at each threshold, with NaN where both masks are empty."""
    return np.stack([np.nan_to_num(dice), np.isfinite(dice)], axis=-1)


def peaked(count):
    return dice_counts(0.8 - (THRESHOLDS - 0.3) ** 2 + np.random.default_rng(0).normal(0, 1e-3, (count, 19)))


def test_a_threshold_moves_only_on_a_clear_gain():
    assert threshold_search.choose_threshold(peaked(10), "dice")[0] == 0.3
    lucky = 0.7 - np.abs(THRESHOLDS - 0.5) / 100 + np.zeros((10, 1))
    lucky[0, 3] = 1
    assert threshold_search.choose_threshold(dice_counts(lucky), "dice")[0] == 0.5
    unclear = 0.7 + np.outer(np.tile([0.3, -0.2], 10), THRESHOLDS - 0.5)
    threshold, scores = threshold_search.choose_threshold(dice_counts(unclear), "dice")
    assert threshold == 0.5 and scores["dice_tuned"] > scores["dice_default"]


def test_cases_that_turn_empty_do_not_pay_for_worse_lesions():
    healthy = np.where(THRESHOLDS > 0.8, np.nan, 0) + np.zeros((15, 1))
    for slope, expected in ((-0.2, 0.5), (0, 0.85)):
        ill = 0.7 + slope * np.abs(THRESHOLDS - 0.5) + np.zeros((15, 1))
        assert threshold_search.choose_threshold(dice_counts(np.r_[healthy, ill]), "dice")[0] == expected


def test_threshold_counts_leave_out_two_empty_masks():
    probability, truth = np.float32([[[0.62, 0.32, 0.02]]]), np.array([[[True, True, False]]])
    counts = threshold_search.threshold_counts(probability, truth, None, LesionOptions(), "dice")
    np.testing.assert_allclose(counts[[5, 6, 12]], [[1, 1], [2 / 3, 1], [0, 1]])
    counts = threshold_search.threshold_counts(probability, truth & False, None, LesionOptions(), "dice")
    np.testing.assert_array_equal(counts[[11, 12]], [[0, 1], [0, 0]])


@pytest.mark.parametrize(
    ("count", "options", "threshold", "tuning"),
    [
        (30, {}, 0.3, 15),
        (12, {}, 0.3, 3),
        (11, {}, 0.3, 11),
        (11, {"level": 0.9}, 0.5, 0),
        (30, {"with_bounds": False}, 0.3, 30),
        (30, {"with_bounds": False, "out_of_fold": True}, 0.5, 0),
    ],
)
def test_who_sets_the_threshold(count, options, threshold, tuning):
    histograms = patients(expit, 1, 100).apply(lambda values: values[0])
    cases = [fitting.ProbabilitySummary(f"p{n:02}", histograms, counts) for n, counts in enumerate(peaked(count))]
    fit = fitting.fit_probabilities("lesion", cases, fitting.FitOptions(**options))
    assert (fit.calibration.threshold, len(fit.tuning_patients)) == (threshold, tuning)


@pytest.mark.parametrize(("name", "out_of_fold"), [("perfect", False), ("overconfident", True)])
def test_the_default_gains_or_costs_little(name, out_of_fold, monkeypatch):
    """The quick part of the study."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "studies")
    study = importlib.import_module("calibration_simulation")
    rows = study.simulate(study.MODELS[name], out_of_fold=out_of_fold, sizes=(3, 10), repeats=8, pool=60, voxels=2000)
    means = rows.groupby("patients").mean()
    assert (means["log loss"] <= 1.01 * means["log loss before"]).all()
    assert (means["MCE"] <= means["MCE before"] + 4).all() and (means["Dice"] >= means["Dice before"] - 1e-3).all()
    assert (means.loc[10, "log loss"] < 0.95 * means.loc[10, "log loss before"]) == (name == "overconfident")
