"""The verdicts of `report`, on simulated cohorts whose truth is known."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from scipy.special import expit, ndtr

from nnunet_unc import reliability
from nnunet_unc.calibration.scoring import ProbabilityScore
from nnunet_unc.evaluation.study import ScoringOptions
from nnunet_unc.evaluation.verdicts.bounds import BoundsVerdict, Coverage
from nnunet_unc.evaluation.verdicts.calibration import CalibrationVerdict, Evidence
from nnunet_unc.evaluation.verdicts.curve import Shape, describe_curve
from nnunet_unc.evaluation.verdicts.differences import Difference, Gain, Outcome, Reason
from nnunet_unc.evaluation.verdicts.ensemble import EnsembleBenefit, EnsembleVerdict
from nnunet_unc.evaluation.verdicts.ranking import RankingVerdict
from nnunet_unc.evaluation.verdicts.raters import RaterCorrelation, RaterVerdict
from nnunet_unc.evaluation.voxels import RegionCalibration
from nnunet_unc.metrics.intervals import Jackknife
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.report.scores.answers import about_bounds


def jackknife(patients):
    return Jackknife([str(patient) for patient in range(patients)])


def judged(voxels, binning="width"):
    """The verdict on a probability and a reference for each patient."""
    scores = [ProbabilityScore.of(np.asarray(p, float), np.asarray(truth, bool), 10) for p, truth in voxels]
    samples = ProbabilityScore.stack(scores).apply(jackknife(len(scores)).sums)
    return CalibrationVerdict.of(RegionCalibration(samples, ScoringOptions(binning=binning)), len(scores))


def simulated(rng, patients, distort=lambda logits: logits, *, shared=0.2, binning="width"):
    """Patients of very different sizes, whose voxels have a `shared` part of their noise. The true logits are known."""
    voxels = []
    for size in 5 + rng.lognormal(6, 1, patients).astype(int):
        logits = rng.normal(0, 3, size)
        noise = np.sqrt(shared) * rng.normal() + np.sqrt(1 - shared) * rng.normal(size=size)
        probability = expit(distort(logits))
        voxels.append((probability[probability >= 0.01], (ndtr(noise) < expit(logits))[probability >= 0.01]))
    return judged(voxels, binning)


def mean_difference(values, measure="dice"):
    """The verdict on each patient's paired difference."""
    samples, row = jackknife(len(values)), MEASURES[measure]
    baseline = np.linspace(0.4, 0.6, len(values))
    estimate = row.estimate(samples.means(baseline + values)) - row.estimate(samples.means(baseline))
    return Difference(measure, estimate, len(values))


def test_the_interval_of_a_difference_in_ece_does_not_depend_on_the_order_of_the_runs():
    def ece(outlier):
        truth = np.arange(100) < 50
        return judged([(np.full(100, 0.5 + 0.001 * n), truth) for n in range(11)] + [([outlier] * 900, [0] * 900)]).ece

    forwards, backwards = ece(0.95) - ece(0.15), ece(0.15) - ece(0.95)
    assert (forwards.low, forwards.high) == pytest.approx((-backwards.high, -backwards.low))


@pytest.mark.parametrize("patients", [6, 20])
def test_a_perfect_model_is_seldom_called_miscalibrated(patients):
    rng = np.random.default_rng(patients)
    assert Counter(simulated(rng, patients).evidence for _ in range(100))[Evidence.BEYOND_CHANCE] <= 8


@pytest.mark.parametrize("binning", ["width", "count"])
@pytest.mark.parametrize(
    ("distort", "kind"),
    [
        (lambda logits: 4 * logits, Shape.OVERCONFIDENT),
        (lambda logits: logits / 3, Shape.UNDERCONFIDENT),
        (lambda logits: logits + 2, Shape.TOO_HIGH),
        (lambda logits: logits - 2, Shape.TOO_LOW),
    ],
)
def test_a_miscalibration_is_found_and_named(distort, kind, binning):
    rng = np.random.default_rng(0)
    for _ in range(3):
        verdict = simulated(rng, 20, distort, shared=0.05, binning=binning)
        assert (verdict.evidence, verdict.curve.shape, verdict.is_slight) == (Evidence.BEYOND_CHANCE, kind, False)
        assert abs(verdict.curve.predicted - verdict.curve.observed) > 0.1


@pytest.mark.parametrize(
    ("observed", "shape", "example"),
    [
        ([3, 10, 15, 20, 30], Shape.TOO_HIGH, 0.9),  # its slope is far below 1, as is that of the next
        ([60, 70, 80, 85, 92], Shape.TOO_LOW, 0.1),
        ([11, 10, 20, 30, 60], Shape.TOO_HIGH, 0.7),  # nobody sees the first bin's gap
        ([17, 10, 15, 20, 30], Shape.OVERCONFIDENT, 0.9),
        ([35, 40, 50, 60, 70], Shape.OVERCONFIDENT, 0.1),
        ([1, 10, 50, 85, 99], Shape.UNDERCONFIDENT, 0.3),
        ([30, 10, 75, 50, 99], Shape.IRREGULAR, 0.5),
    ],
)
def test_the_verdict_describes_the_curve_that_is_drawn(observed, shape, example):
    probability = np.repeat([0.1, 0.3, 0.5, 0.7, 0.9], 100)
    truth = np.concatenate([np.arange(100) < count for count in observed])
    curve = describe_curve(reliability(probability, truth))
    assert (curve.shape, curve.predicted) == (shape, pytest.approx(example))


def test_only_enough_patients_clear_a_model():
    rng = np.random.default_rng(1)
    cleared = simulated(rng, 60, shared=0.05)
    assert cleared.evidence == Evidence.NONE_FOUND
    assert simulated(rng, 8).reason == Reason.WITHIN_CHANCE
    few = simulated(rng, 5, lambda logits: 4 * logits)
    assert (few.evidence, few.reason) == (Evidence.INCONCLUSIVE, Reason.FEW_PATIENTS)
    assert judged([([0.9, 0.9], [0, 1])] * 2 + [([], [])] * 10).reason == Reason.FEW_INFORMATIVE
    assert replace(cleared, reference_outside=0.9).evidence == Evidence.INCONCLUSIVE


def test_the_example_passes_over_a_nearly_empty_bin():
    patient = ([0.95] * 100 + [0.75], [1] * 60 + [0] * 41)
    verdict = judged([patient] * 4)
    assert (verdict.curve.shape, verdict.curve.voxels, verdict.curve.observed) == (Shape.TOO_HIGH, 400, 0.6)


def test_equally_good_runs_are_seldom_told_apart():
    rng = np.random.default_rng(0)
    outcomes = Counter(mean_difference(rng.normal(0, 0.05, 12)).outcome for _ in range(200))
    assert outcomes[Outcome.CANNOT_TELL] >= 190


def test_the_better_side_comes_from_the_table_of_measures():
    gains = np.random.default_rng(0).normal(0.1, 0.01, 60)
    assert [mean_difference(gains, name).outcome for name in ("dice", "nll", "intercept")] == [
        Outcome.BETTER,
        Outcome.WORSE,
        Outcome.DIFFERENT,
    ]
    assert [mean_difference(-gains, name).outcome for name in ("dice", "nll")] == [Outcome.WORSE, Outcome.BETTER]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.zeros(12), Reason.IDENTICAL),
        (np.zeros(3), Reason.IDENTICAL),
        (np.linspace(0.1, 0.2, 4), Reason.FEW_PATIENTS),
        (np.append(np.linspace(0.1, 0.2, 4), np.full(20, np.nan)), Reason.FEW_INFORMATIVE),
        (np.full(12, np.nan), Reason.UNDEFINED),
        (np.linspace(-0.1, 0.11, 12), Reason.WITHIN_CHANCE),
    ],
)
def test_the_true_reason_is_given(values, reason):
    estimate = MEASURES["model_minus_rater_dice"].estimate(jackknife(len(values)).means(values))
    difference = Difference("dice", estimate, len(values))
    assert (difference.outcome, difference.reason) == (Outcome.CANNOT_TELL, reason)


def test_masks_and_probabilities_are_weighed_together():
    noise = np.random.default_rng(0).normal(0, 0.002, 60)
    same, higher = noise - noise.mean(), noise + 0.1

    def outcome(dice, log_loss):
        return Gain(mean_difference(dice), mean_difference(log_loss, "nll")).outcome

    assert [outcome(same, same), outcome(higher, same)] == [Outcome.CANNOT_TELL, Outcome.BETTER]
    assert [outcome(same, higher), outcome(higher, higher)] == [Outcome.WORSE, Outcome.DIFFERENT]

    def is_negligible(dice, brier_gain):
        return EnsembleVerdict(mean_difference(dice), None, 5, brier_gain).is_negligible

    assert is_negligible(same, 0.005) and not is_negligible(same, np.nan)
    assert not is_negligible(same, 0.1) and not is_negligible(50 * same, 0.005)


def test_a_narrow_interval_around_0_shows_that_size_does_as_well():
    noise = np.random.default_rng(0).normal(0, 0.002, 60)
    same = noise - noise.mean()
    narrow, wide = (RankingVerdict("lsu", "voxels", mean_difference(scale * same)) for scale in (1, 50))
    assert narrow.is_no_better and not wide.is_no_better


def bounds_verdict(*counts, unbounded=0):
    """The verdict on promises of 90%, each given as the numbers of covered and of all scans."""
    shares = {}
    for name, (covered, scans) in zip(("volume_coverage", "lesion_count_coverage"), counts, strict=False):
        samples = jackknife(scans)
        shares[name] = MEASURES[name].estimate(samples.means(np.arange(scans) < covered), samples.sums(np.ones(scans)))
    n_bounded = max((scans for _, scans in counts), default=0)
    return BoundsVerdict(0.9, shares, n_bounded + unbounded, unbounded, {})


@pytest.mark.parametrize("scans", [10, 20, 50])
def test_bounds_are_seldom_misjudged(scans):
    tones = np.array([about_bounds(bounds_verdict((covered, scans))).tone for covered in range(scans + 1)])
    assert scipy.stats.binom.pmf(np.flatnonzero(tones == "bad"), scans, 0.9).sum() <= 0.025
    assert scipy.stats.binom.pmf(np.flatnonzero(tones == "good"), scans, 0.8).sum() <= 0.025


def test_scans_without_bounds_are_counted():
    some = about_bounds(bounds_verdict((40, 40), unbounded=7))
    assert some.verdict == "Yes, for the 40 of 47 scans that had any" and "7 had no bound" in some.text
    none = about_bounds(bounds_verdict(unbounded=7))
    assert (none.verdict, none.tone) == ("Cannot tell", "") and "Of 7 scans, 7 had no bound" in none.text


NOISE = np.tile([-0.002, 0.002], 30)


@pytest.mark.parametrize(
    ("dice", "brier", "brier_gain", "benefit"),
    [
        (NOISE + 0.1, NOISE, 0, EnsembleBenefit.BETTER),
        (NOISE - 0.1, NOISE, 0, EnsembleBenefit.WORSE),
        (NOISE + 0.1, NOISE + 0.1, -0.2, EnsembleBenefit.MIXED),
        (NOISE + 0.005, NOISE - 0.005, 0.01, EnsembleBenefit.NEGLIGIBLE),
        (NOISE, 50 * NOISE, 0.1, EnsembleBenefit.NONE_FOR_MASKS),
        (50 * NOISE, NOISE, 0, EnsembleBenefit.CANNOT_TELL),
    ],
)
def test_the_benefit_of_an_ensemble(dice, brier, brier_gain, benefit):
    assert EnsembleVerdict(mean_difference(dice), mean_difference(brier, "brier"), 5, brier_gain).benefit == benefit


def test_a_negligible_gain_in_dice_alone_is_not_worth_an_ensemble():
    calibrated = EnsembleVerdict(mean_difference(NOISE + 0.005), None, 5, np.nan)
    assert (calibrated.masks.outcome, calibrated.benefit) == (Outcome.BETTER, EnsembleBenefit.NONE_FOR_MASKS)


@pytest.mark.parametrize(
    ("ncc", "beyond_outline", "correlation"),
    [
        (0.3, 0.1, RaterCorrelation.ABOVE_OUTLINE),
        (0.3, -0.1, RaterCorrelation.BELOW_OUTLINE),
        (0.3, 0, RaterCorrelation.POSITIVE),
        (-0.3, 0.1, RaterCorrelation.NEGATIVE),
        (0, 0.1, RaterCorrelation.CANNOT_TELL),
    ],
)
def test_the_outline_counts_only_for_a_positive_correlation(ncc, beyond_outline, correlation):
    differences = [mean_difference(NOISE + shift, "ncc") for shift in (ncc, beyond_outline, 0)]
    assert RaterVerdict(*differences).correlation == correlation


@pytest.mark.parametrize(
    ("counts", "coverage"),
    [
        ([(92, 100), (40, 40)], Coverage.HELD),
        ([(85, 100), (100, 100)], Coverage.INCONCLUSIVE),
        ([(89, 100), (40, 40)], Coverage.NEARLY_HELD),
        ([(7, 10)], Coverage.INCONCLUSIVE),
        ([(10, 10)], Coverage.INCONCLUSIVE),
        ([(4, 4), (40, 40)], Coverage.INCONCLUSIVE),
        ([(5, 10)], Coverage.BROKEN),
        ([(4, 4), (10, 40)], Coverage.BROKEN),
    ],
)
def test_the_promises_are_judged_together(counts, coverage):
    assert bounds_verdict(*counts).coverage == coverage
