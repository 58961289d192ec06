"""The conformal bounds and `p_real`, on arrays whose truth is known."""

import logging
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from nnunet_unc.calibration import conformal, fitting, mask_fitting
from nnunet_unc.calibration.bounds import generous
from nnunet_unc.calibration.bounds.intervals import Limits, MaskSize, SizeError
from nnunet_unc.calibration.file import LabelCalibration
from nnunet_unc.calibration.recalibration import Recalibration
from nnunet_unc.errors import NotFittedError


def mask_summary(patient, voxels, true_voxels, lesions=1, true_lesions=1):
    size = SizeError(patient, MaskSize(voxels, lesions, 1 + voxels / 5), true_voxels, true_lesions)
    return mask_fitting.MaskSummary(patient, pd.DataFrame(), pd.DataFrame(), size, risk=None, scored=None)


def unchanged(tuning_patients=()):
    calibration = LabelCalibration(recalibration=Recalibration(), threshold=0.5)
    return fitting.LabelFit("lesion", calibration, frozenset(tuning_patients))


def test_those_who_set_the_threshold_give_no_score(caplog):
    cases = [mask_summary(str(n), 100 + n, 100 + n if n < 9 else 900) for n in range(12)]
    assert mask_fitting.fit_bounds(unchanged(["9", "10", "11"]), cases, 0.9).non_empty.volume_margins == (0, 0)
    assert mask_fitting.fit_bounds(unchanged("0123"), cases, 0.9) is None
    assert "need 9 patients with such a mask besides the 4 who set the threshold, not 8" in caplog.text


@given(st.integers(0, 500), st.integers(0, 9), st.floats(1, 300), st.integers(0, 900), st.integers(0, 20))
def test_an_interval_is_the_values_whose_score_is_within_the_limit(voxels, lesions, doubt, true_voxels, true_lesions):
    size = MaskSize(voxels, lesions, doubt)
    case = SizeError("", size, true_voxels, true_lesions)
    limits = Limits(volume_margins=(abs(case.volume_score),) * 2, lesions=case.lesion_score)
    for score, interval in (("volume_score", limits.volume_interval), ("lesion_score", limits.lesion_interval)):
        scores = np.abs([getattr(SizeError("", size, value, value), score) for value in range(4200)])
        within = np.flatnonzero(scores <= abs(getattr(case, score)) + 1e-9)
        assert interval(size) == (within[0], within[-1])


def test_the_conformal_limits_by_hand():
    scores = list(range(1, 20))
    assert conformal.conformal_quantile(scores, scores, 0.9) == 18
    pairs = [(score - 1) // 2 for score in range(1, 21)]  # c is 2, so the ranks are of 22
    assert [conformal.conformal_quantile(range(1, 21), pairs, level) for level in (0.8, 0.9, 0.95)] == [18, 20, None]
    signed = np.arange(-4, 35)
    assert conformal.conformal_range(signed, range(39), 0.9) == (-3, 33)
    assert conformal.conformal_range(signed[:19], range(19), 0.9) == (-4, 14)
    assert conformal.conformal_range(signed[:18], range(18), 0.9) == (-13, 13)
    assert conformal.conformal_range(signed[:8], range(8), 0.9) is None


@pytest.mark.parametrize("patients", [20, 50, 169])
def test_the_level_holds_for_scans_when_patients_with_many_are_harder(patients):
    rng, covered = np.random.default_rng(0), []

    def draw(count):
        scans = np.where(rng.random(count) < 0.15, 6, 1)
        patient = np.repeat(np.arange(count), scans)
        return patient, (0.9 * rng.normal(size=count) + 1.5 * (scans > 1))[patient] + 0.45 * rng.normal(
            size=len(patient)
        )

    _, new = draw(20_000)
    for _ in range(300):
        patient, scores = draw(patients)
        if (limit := conformal.conformal_quantile(scores, patient, 0.9)) is not None:
            low, high = conformal.conformal_range(scores, patient, 0.9)
            covered.append([np.mean(new <= limit), np.mean((low <= new) & (new <= high))])
    assert len(covered) > 200 and (np.mean(covered, axis=0) > 0.885).all()


@pytest.mark.parametrize("most_scans", [1, 4])
def test_intervals_cover_empty_and_non_empty_masks_separately(most_scans, caplog):
    """Two patients in three are healthy, and a patient's scans err alike."""
    caplog.set_level(logging.ERROR)
    rng, covered = np.random.default_rng(0), []

    def scans(patient):
        lean, is_ill = rng.normal(0, 0.2), rng.random() < 1 / 3
        for _ in range(rng.integers(1, most_scans + 1)):
            voxels, lesions = (int(20 + rng.lognormal(5, 1)), rng.integers(1, 30)) if is_ill else (0, 0)
            true_voxels = int(voxels * np.exp(lean + rng.normal(0, 0.1))) if is_ill else int(rng.lognormal(3, 1))
            yield mask_summary(patient, voxels, true_voxels, lesions, rng.poisson(lesions + 0.1))

    for _ in range(100):
        bounds = mask_fitting.fit_bounds(unchanged(), [scan for n in range(75) for scan in scans(str(n))], 0.8)
        for size in (scan.size for _ in range(40) for scan in scans("new")):
            low, high, fewest, most = bounds.interval_columns(size.predicted, 1).values()
            is_ill = size.predicted.voxels > 0
            covered.append((is_ill, low <= size.true_voxels <= high, fewest <= size.true_lesions <= most))
    shares = pd.DataFrame(covered, columns=["ill", "volume", "lesions"]).groupby("ill").mean()
    assert shares["volume"].between(0.78, 0.88).all() and (shares["lesions"] > 0.78).all()


@pytest.mark.parametrize("patients", [12, 30])
def test_a_missed_lesion_does_not_pull_the_lower_end_to_zero(patients):
    cases = [mask_summary(str(n), 1000 + 300 * n, 1100 + 300 * n) for n in range(patients)]
    cases[0] = mask_summary("0", 1000, 3000)
    low, high = mask_fitting.fit_bounds(unchanged(), cases, 0.9).non_empty.volume_interval(MaskSize(1000, 1, 201))
    assert 0 < low <= 1000 and high == 3000


def test_an_interval_that_a_constant_would_match_is_left_out(caplog):
    caplog.set_level(logging.INFO)
    cases = [mask_summary(str(n), 100 * n, 100 * n + 9, lesions=1 + n % 3, true_lesions=1) for n in range(1, 21)]
    limits = mask_fitting.fit_bounds(unchanged(), cases, 0.9).non_empty
    assert limits.volume_margins and limits.lesions is None and "a constant estimates it as well" in caplog.text


def test_empty_masks_have_a_generous_threshold_of_their_own():
    """Where the mask is empty, the reference has a far lower probability."""

    def case(number, highest):
        probability = np.r_[np.linspace(highest / 2, highest, 50), np.zeros(500)].astype(np.float32)
        summary = mask_summary(str(number), np.sum(probability > 0.5), 50)
        return replace(summary, risk=generous.RiskCurve.of(probability, probability > 0))

    cases = [case(number, 0.9 if number < 200 else 0.02) for number in range(220)]
    bounds = mask_fitting.fit_bounds(unchanged(), cases, 0.9)
    assert bounds.generous_threshold > 0.4 and 0.005 < bounds.empty_generous_threshold < 0.011
    assert mask_fitting.fit_bounds(unchanged(), cases[:205], 0.9).empty_generous_threshold is None


def risk_pool(count, missed_share=0.0):
    """Cases with a large, sure background, and a share of reference voxels that hides in it."""
    rng, pool = np.random.default_rng(0), []
    for _ in range(count):
        z = np.r_[rng.normal(rng.normal(0, 1), 3, 200), np.full(4000, -20)]
        truth = rng.random(len(z)) < expit(0.6 * z + rng.normal(0, 0.7))
        truth[200 : 200 + round(missed_share * truth.sum() / (1 - missed_share))] = True
        pool.append((expit(z).astype(np.float32), truth))
    return pool, [generous.RiskCurve.of(*case) for case in pool]


def test_the_generous_mask_controls_the_missed_share():
    (pool, curves), rng, missed = risk_pool(200), np.random.default_rng(0), []
    for _ in range(60):
        order = rng.permutation(len(pool))
        threshold = generous.fit_generous_threshold([curves[i] for i in order[:19]], list(order[:19]), 0.8)
        step = np.searchsorted(generous.THRESHOLDS, np.float32(threshold))
        for number in order[19:60]:
            probability, truth = pool[number]
            missed.append(1 - generous.generous_mask(probability, threshold)[truth].mean())
            assert missed[-1] == pytest.approx(curves[number].missed[step])
    assert 0.13 < np.mean(missed) <= 0.2


def test_a_generous_mask_of_the_whole_image_is_refused_with_the_patients_that_it_needs():
    curves = risk_pool(30, missed_share=0.05)[1]
    with pytest.raises(NotFittedError, match="patients like these, and there are 9") as refusal:
        generous.fit_generous_threshold(curves[:9], list(range(9)), 0.9)
    needed = int(re.search(r"about (\d+)", str(refusal.value))[1])
    assert needed in (18, 19, 20)  # 0.9 / (0.1 - 0.05)
    assert generous.fit_generous_threshold(curves[: needed + 2], list(range(needed + 2)), 0.9) > expit(-20)
    with pytest.raises(NotFittedError, match="More patients would not change that"):
        generous.fit_generous_threshold(risk_pool(30, missed_share=0.2)[1], list(range(30)), 0.9)
