"""The report's formulas, against scikit-learn, statsmodels, simulation and values worked by hand."""

import itertools
import math

import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

from nnunet_unc import UserError, reliability
from nnunet_unc.calibration.scoring import ProbabilityScore, equal_count_starts
from nnunet_unc.metrics.detection import detection_scores
from nnunet_unc.metrics.intervals import Estimate
from nnunet_unc.metrics.overlap import dice, normalised_dice
from nnunet_unc.metrics.retention import Retention


def simulated(seed, size=4000, slope=0.6, shift=-0.3):
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1, 3, size)
    return expit(logits).astype(np.float32), rng.random(size) < expit(slope * logits + shift)


@given(st.integers(0, 999), st.integers(2, 20))
def test_equal_to_scikit_learn_and_statsmodels(seed, bins):
    p, y = simulated(seed)
    score = ProbabilityScore.of(p, y, bins)
    observed, predicted = calibration_curve(y, p.astype(float), n_bins=bins)
    np.testing.assert_allclose([score.bins.observed, score.bins.predicted], [observed, predicted], atol=1e-9)
    gaps, counts = np.abs(observed - predicted), np.histogram(p, bins, (0, 1))[0]
    intercept, slope = sm.Logit(y, sm.add_constant(logit(p.astype(float)))).fit(disp=0).params
    metrics = score.metrics(None)
    expected = [
        np.average(gaps, weights=counts),
        gaps.max(),
        gaps.mean(),
        brier_score_loss(y, p),
        log_loss(y, p.astype(float)),
    ]
    assert [metrics[name] for name in ("ece", "mce", "ace", "brier", "nll")] == pytest.approx(expected, abs=1e-6)
    assert [metrics["slope"], metrics["intercept"]] == pytest.approx([slope, intercept], abs=2e-3)


def test_equal_count_bins():
    p, y = simulated(0, 200_000)
    score = ProbabilityScore.of(p, y, 10)
    histogram = score.histogram(equal_count_starts(score.fine, 10))
    np.testing.assert_allclose(histogram.counts, 20_000, rtol=0.1)
    np.testing.assert_allclose(
        histogram.observed, calibration_curve(y, p, n_bins=10, strategy="quantile")[0], atol=0.01
    )
    p[:150_000] = 0
    tied = ProbabilityScore.of(p, y, 10)
    assert tied.histogram(equal_count_starts(tied.fine, 10)).counts[0] == 150_000


def test_one_belongs_to_the_last_bin_and_edges_to_the_upper():
    assert reliability(np.array([0.95, 1.0]), np.array([1, 0])).ece == pytest.approx(0.475)
    for dtype in (np.float32, np.float64):
        assert reliability((np.arange(10) / 10).astype(dtype), np.zeros(10)).counts.tolist() == [1] * 10


def test_counts_beyond_float32():
    p, y = np.zeros(2**25, np.float32), np.zeros(2**25, bool)
    p[:100_000], y[:50_000] = 0.9, True
    histogram = reliability(p, y)
    assert (histogram.ece, histogram.mce) == pytest.approx((0.001192, 0.4), abs=5e-7)


def test_certain_and_wrong_is_finite_and_nothing_is_nan():
    metrics = ProbabilityScore.of(np.float32([0, 1]), np.array([True, False]), 10).metrics(None)
    assert (metrics["nll"], metrics["brier"]) == pytest.approx((24 * math.log(2), 1))
    assert math.isnan(metrics["slope"])
    assert np.isnan(list(ProbabilityScore.of(np.float32([]), np.zeros(0, bool), 10).metrics(None).values())).all()


@pytest.mark.parametrize(("p", "y"), [([1.5], [1]), ([np.nan], [1]), ([0.5], [2]), ([0.5, 0.5], [1])])
def test_reliability_refuses(p, y):
    with pytest.raises(UserError):
        reliability(np.array(p), np.array(y))


def test_empty_masks_and_normalised_dice():
    assert math.isnan(dice(0, 0, 0)) and dice(5, 0, 0) == dice(0, 5, 0) == 0
    assert normalised_dice(12, 10, 8, 10_000) == pytest.approx(dice(12, 10, 8))
    assert normalised_dice(120, 100, 80, 10_000) == pytest.approx(160 / (160 + 40 * 999 / 99 + 20))
    assert list(detection_scores(1, 4, 1, 2).values()) == pytest.approx([0.25, 0.5, 1 / 3])
    assert [detection_scores(0, *counts)["lesion_f1"] for counts in ((3, 0, 0), (0, 0, 3))] == [0, 0]
    assert math.isnan(detection_scores(0, 0, 0, 0)["lesion_f1"])


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=5).filter(
        lambda rows: len({r[1] for r in rows}) == 2
    )
)
def test_tied_retention_is_the_mean_over_row_orders(rows):
    doubt, errors = np.array(rows, float).T
    areas = []
    for order in map(list, itertools.permutations(range(len(rows)))):
        left = errors[order][np.argsort(doubt[order], kind="stable")].cumsum() / errors.sum()
        areas.append(np.trapezoid([0, *left], dx=1 / len(rows)))
    curve, share = Retention.of(doubt, errors), errors.mean()
    assert curve.area == pytest.approx(np.mean(areas)) == pytest.approx(Retention.of(doubt[::-1], errors[::-1]).area)
    assert curve.area == pytest.approx(share / 2 + (1 - share) * (1 - roc_auc_score(errors, doubt)))
    assert curve.ideal().area == pytest.approx(share / 2)


def test_voxel_levels_barely_change_the_area():
    p, y = simulated(1, 50_000)
    doubt, wrong = p * (1 - p), (p > 0.5) != y
    assert Retention.of_voxels(doubt, wrong, 0.25).area == pytest.approx(Retention.of(doubt, wrong).area, abs=1e-4)


def test_the_interval_of_a_mean_is_the_t_interval():
    values = np.random.default_rng(0).random(12)
    estimate = Estimate(values.mean(), (values.sum() - values) / 11)
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(scipy.stats.ttest_1samp(values, 0).confidence_interval())
    )
    assert math.isnan(Estimate(values[:9].mean(), (values[:9].sum() - values[:9]) / 8).low)


@pytest.mark.parametrize("patients", [10, 30])
def test_intervals_cover_when_patients_differ(patients):
    """Each patient has a calibration and a lesion load of their own, so voxels are far from independent."""
    rng = np.random.default_rng(patients)
    population = [
        reliability(*simulated(seed, int(rng.lognormal(7.5, 0.5)), 0.5, rng.normal(-0.4, 0.5))) for seed in range(2000)
    ]
    truth, covered = sum(population[1:], population[0]), []
    for _ in range(400):
        sample = [population[index] for index in rng.integers(len(population), size=patients)]
        total = sum(sample[1:], sample[0])
        others = [total - part for part in sample]
        estimates = {
            m: Estimate(getattr(total, m), np.array([getattr(o, m) for o in others])) for m in ("ece", "ace", "mce")
        }
        covered.append([e.low <= getattr(truth, metric) <= e.high for metric, e in estimates.items()])
    assert np.mean(covered, axis=0).min() >= 0.9, np.mean(covered, axis=0)
