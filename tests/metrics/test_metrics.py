"""The report's formulas, against scikit-learn, statsmodels, simulation and values worked by hand."""

import itertools
import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

from nnunet_unc import UserError, reliability
from nnunet_unc.calibration.reliability import Reliability, chance_errors, perfect_case_mce
from nnunet_unc.calibration.scoring import (
    FINE_EDGES,
    ProbabilityScore,
    count_edges_below,
    equal_count_starts,
    logistic_fit,
)
from nnunet_unc.metrics import sign_flips
from nnunet_unc.metrics.agreement import dice, normalised_dice
from nnunet_unc.metrics.detection import detection_scores
from nnunet_unc.metrics.intervals import Estimate, Jackknife, MedianEstimate, quantile
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.uncertainty.fold_agreement import agreement_with_others, fold_dice, outlying_folds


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


def test_shares_and_medians_of_independent_cases_get_the_exact_intervals():
    jackknife, covered = Jackknife(range(20)), MEASURES["volume_coverage"]
    for successes in (0, 1, 13, 20):
        values = np.arange(20) < successes
        share = covered.estimate(jackknife.means(values), jackknife.sums(np.ones(20)))
        assert (share.low, share.high) == pytest.approx(tuple(scipy.stats.binomtest(successes, 20).proportion_ci()))
    values = np.append(np.arange(14.0), [math.inf] * 6)
    median = MedianEstimate.of(values, jackknife)
    assert (median.value, median.low, median.high) == (9.5, 5, math.inf)  # the 6th and the 15th of 20
    twice = MedianEstimate.of(values.repeat(2), Jackknife(np.arange(20).repeat(2)))
    assert (twice.low, twice.high) == (median.low, median.high)
    assert [quantile(np.array([1, 2, math.inf]), level) for level in (0.25, 0.5, 0.75)] == [1.5, 2, math.inf]


def test_a_bounded_mean_has_gaffkes_interval():
    rng = np.random.default_rng(0)
    values = rng.beta(8, 2, 15)
    weights = rng.dirichlet(np.ones(16), 50_000)
    expected = [np.quantile(weights @ np.append(values, end), level) for end, level in ((0, 0.025), (1, 0.975))]
    estimate = MEASURES["dice"].estimate(Jackknife(range(15)).means(values))
    assert [estimate.low, estimate.high] == pytest.approx(expected, abs=0.02)
    means = weights @ np.append(values, 0)
    a, b, *_ = scipy.stats.beta.fit(means, floc=0, fscale=1, method="MM")
    assert estimate.low == pytest.approx(scipy.stats.beta.ppf(0.025, a, b), abs=0.002)


def test_conservative_intervals_are_those_that_the_page_prints():
    values = np.random.default_rng(0).lognormal(0, 1, 15)
    samples = Jackknife(range(15)).means(values)
    steps = np.array([-1, 1]) * scipy.stats.sem(values)
    expected = {
        "volume_difference_ml": values.mean() + 4.47 * steps,
        "avd_ml": np.exp(np.log(values.mean()) + 4.47 * steps / values.mean()),
        "false_lesions_per_scan": np.exp(np.log(values.mean()) + 2.98 * steps / values.mean()),
        "volume_icc": [np.nan, np.nan],
    }
    for name, ends in expected.items():
        estimate = MEASURES[name].estimate(samples)
        np.testing.assert_allclose([estimate.low, estimate.high], ends, atol=0.01)


def permutation_p_value(statistic, patients):
    """SciPy's exact test, in which `statistic` gets a sign for each patient."""
    test = scipy.stats.permutation_test(
        [np.ones(patients)], statistic, permutation_type="samples", alternative="greater", n_resamples=np.inf
    )
    return test.pvalue


@pytest.mark.parametrize("shift", [0, 0.3, 2])
def test_the_test_of_the_ece_equals_scipys_permutation_test(shift):
    patients = [reliability(*simulated(seed, 50 * seed, 1, shift)) for seed in range(9)]  # the first has no voxel
    residuals = np.array([each.probability_sums - each.positives for each in patients[1:]])
    expected = permutation_p_value(lambda signs: np.abs(signs @ residuals).sum(), 8)
    chance = chance_errors(Reliability.stack(patients).apply(Jackknife(range(9)).sums))["ece"]
    assert chance.p_value == pytest.approx(expected)
    assert (sum(patients).ece > chance.high + 1e-12) == (expected <= 0.05)


def test_the_interval_of_a_difference_in_loss_holds_what_scipy_does_not_reject():
    rng = np.random.default_rng(0)
    voxels = rng.integers(10, 1000, 10)
    losses = voxels * rng.normal(0.1, 0.1, 10)
    low, high = sign_flips.ratio_interval(losses, voxels, 0.01)
    for value, is_inside in ((low - 1e-6, False), (low + 1e-6, True), (high - 1e-6, True), (high + 1e-6, False)):
        residuals = losses - value * voxels
        assert (permutation_p_value(lambda signs, r=residuals: abs(signs @ r), 10) > 0.01) == is_inside


@pytest.fixture(scope="module")
def coverage_study():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "studies/interval_coverage.py")))


def test_every_interval_covers_with_ten_patients(coverage_study):
    """This is a quick part of the study. So few cohorts can only show a coverage that is clearly below 92%."""
    rng, tables = np.random.default_rng(0), []
    for scenario in coverage_study.SCENARIOS.values():
        tables.append(coverage_study.coverage(coverage_study.simulated_population(scenario, 150, rng), 10, 15, rng))
    rows = pd.concat(tables).eval("covered = printed * coverage")
    totals = rows.groupby(["kind", "measure"])[["covered", "printed"]].sum()
    assert {("paired", "mce"), ("value", "avd_ml"), ("value", "dice_median")} <= set(totals.index)
    assert scipy.stats.binom.cdf(totals["covered"].round(), totals["printed"], 0.92).min() > 0.02
    assert totals["covered"].sum() > 0.96 * totals["printed"].sum()


def test_skewed_means_are_covered():
    jackknife, volumes = Jackknife(range(10)), np.random.default_rng(0).lognormal(0, 1.2, (1000, 10))
    estimates = [MEASURES["avd_ml"].estimate(jackknife.means(cohort)) for cohort in volumes]
    truth = math.exp(1.2**2 / 2)
    assert np.mean([abs(each.value - truth) <= each.margin for each in estimates]) < 0.85, "the plain t interval"
    assert np.mean([each.low <= truth <= each.high for each in estimates]) > 0.92


def test_the_tests_allow_for_dependent_voxels(coverage_study):
    rng = np.random.default_rng(0)
    population = coverage_study.simulated_population(coverage_study.SCENARIOS["calibrated, many lesions"], 200, rng)
    rates = coverage_study.decisions(population, 20, 150, rng)
    assert rates["calibrated: MCE"] > 0.05
    assert rates["calibrated: mce_perfect"] == pytest.approx(rates["calibrated: MCE"], rel=0.2)
    assert max(rates["calibrated: beyond chance"], rates["equal loss: told apart"]) <= 0.1
    assert rates["ECE of 11%: beyond chance"] > 0.5


def test_the_mce_of_a_perfect_case():
    rng = np.random.default_rng(0)
    p = rng.random(300)
    histograms = [reliability(p, rng.random(300) < p) for _ in range(300)]
    assert perfect_case_mce(histograms[0]) == pytest.approx(np.mean([each.mce for each in histograms]), rel=0.07)


def test_histograms_add_up_only_with_equal_bins():
    p, y = simulated(0)
    total = sum(reliability(p[start::3], y[start::3]) for start in range(3))
    assert total.counts.tolist() == reliability(p, y).counts.tolist()
    assert total.ece == pytest.approx(reliability(p, y).ece)
    for bins in (1, 5):
        with pytest.raises(UserError, match=f"{bins} and 10 bins"):
            total + reliability(p, y, bins=bins)


def test_fine_bins_equal_searchsorted():
    anywhere = (2 ** np.random.default_rng(0).uniform(-30, -1, 10_000)).astype(np.float32)
    beside_edges = [np.nextafter(FINE_EDGES, 0), FINE_EDGES, np.nextafter(FINE_EDGES, 1)]
    values = np.concatenate([anywhere, *beside_edges, np.float32([0, -0.0, 1e-45, 0.5])])
    np.testing.assert_array_equal(count_edges_below(values), np.searchsorted(FINE_EDGES, values, side="right"))


@pytest.mark.parametrize(("slope", "shift"), [(0.02, -9), (8, 3), (-1, 0)])
def test_far_logistic_fits_equal_statsmodels(slope, shift):
    p, y = simulated(0, 200_000, slope, shift)
    fine = ProbabilityScore.of(p, y, 10).fine
    filled = fine.apply(lambda values: values[fine.counts > 0])
    x, outcomes = logit(filled.predicted), np.c_[filled.positives, filled.counts - filled.positives]
    for columns in ([x, np.ones_like(x)], [x]):
        expected = sm.GLM(outcomes, np.column_stack(columns), sm.families.Binomial()).fit().params
        assert logistic_fit(fine, intercept=len(columns) == 2)[: len(columns)] == pytest.approx(expected, abs=1e-4)


def test_only_folds_far_from_the_rest_are_outliers():
    rng, folds = np.random.default_rng(0), list("abcde")

    def named(quality):
        scores = np.array(quality) * rng.uniform(0.9, 1, (8, 5))
        dice = np.where(np.eye(5, dtype=bool), 1, scores[:, :, None] * scores[:, None])
        return [fold.name for fold in outlying_folds(np.concatenate([dice, np.ones((50, 5, 5))]), folds)]

    assert named([0.9, 0.85, 0.9, 0.95, 0.9]) == named([0.5] * 5) == []
    assert named([0.9, 0.9, 0.5, 0.9, 0.9]) == ["c"]
    assert named([0.9, 0.2, 0.9, 0, 0.9]) == ["d", "b"]
    between = fold_dice(np.array([[1, 0.9, 0.2], [0.9, 1, 0.4], [0.2, 0.4, 1]]), ["x", "x", "w"])
    assert agreement_with_others(between) == pytest.approx([0.3, 0.3])
