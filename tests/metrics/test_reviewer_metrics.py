"""One-to-one matching, FROC, agreement over scans and measures for several raters, against independent answers."""

import itertools
import math

import numpy as np
import pytest
from scipy import ndimage, stats
from sklearn.metrics import recall_score, roc_curve

from nnunet_unc.errors import UserError
from nnunet_unc.lesions.components import Components, Overlaps
from nnunet_unc.lesions.runs import Runs
from nnunet_unc.metrics.agreement import scan_detection_scores, volume_icc
from nnunet_unc.metrics.detection import froc_curve, match_one_to_one, matched_scores
from nnunet_unc.metrics.raters import dice_between, mean_pairwise_dice, rater_ncc, rater_scores

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def match(predicted, reference, **options):
    overlaps = Overlaps.between(Components.of_mask(predicted, 6), Components.of_mask(reference, 6))
    return match_one_to_one(overlaps, **options)


def scores_of(matching):
    return matched_scores(
        n_matched=matching.n_matched,
        n_predicted=len(matching.predicted_matched),
        n_reference=len(matching.reference_matched),
        n_scans=1,
    )


def line(text):
    return np.array([[[character == "#" for character in text]]])


def slow_matching(predicted, reference, min_iou):
    (first, n_first), (second, n_second) = ndimage.label(predicted), ndimage.label(reference)
    pairs = []
    for i, j in itertools.product(range(n_first), range(n_second)):
        a, b = first == i + 1, second == j + 1
        pairs.append(((a & b).sum() / (a | b).sum(), (a & b).sum(), i, j))
    partners = {}
    for iou, _, i, j in sorted(pairs, key=lambda pair: pair[:2], reverse=True):
        if iou >= min_iou and i not in partners and j not in partners.values():
            partners[i] = j
    return [i in partners for i in range(n_first)], [j in partners.values() for j in range(n_second)]


@pytest.mark.parametrize("min_iou", [0.05, 0.2, 0.5])
def test_matching_equals_a_search_of_all_pairs(min_iou):
    rng = np.random.default_rng(0)
    for _ in range(5):
        reference = rng.random((2, 9, 9)) < 0.3
        predicted = reference ^ (rng.random(reference.shape) < 0.15)
        matching = match(predicted, reference, min_iou=min_iou)
        flags = matching.predicted_matched.tolist(), matching.reference_matched.tolist()
        assert flags == slow_matching(predicted, reference, min_iou)


@pytest.mark.parametrize(("min_iou", "n_matched"), [(0.5, 0), (0.001, 1)])
def test_merged_and_split_lesions_are_errors(min_iou, n_matched):
    specks, blob = line("#." * 20), line("#" * 40)
    merged, split = match(blob, specks, min_iou=min_iou), match(specks, blob, min_iou=min_iou)
    assert scores_of(merged) == {"lesion_f1_matched": 2 * n_matched / 21, "false_lesions_per_scan": 1 - n_matched}
    assert scores_of(split) == {"lesion_f1_matched": 2 * n_matched / 21, "false_lesions_per_scan": 20 - n_matched}


def test_an_iou_of_one_half_matches_and_less_does_not():
    matching = match(line("##...##...."), line("####.#####."))
    assert matching.predicted_matched.tolist() == matching.reference_matched.tolist() == [True, False]


def test_matching_empty_masks():
    assert scores_of(match(line("#.#"), line("..."))) == {"lesion_f1_matched": 0, "false_lesions_per_scan": 2}
    assert scores_of(match(line("..."), line("#.#"))) == {"lesion_f1_matched": 0, "false_lesions_per_scan": 0}
    assert math.isnan(scores_of(match(line("..."), line("...")))["lesion_f1_matched"])


def test_froc_is_a_rescaled_roc_curve():
    rng = np.random.default_rng(0)
    confidence = rng.random(200).round(1)
    matched = rng.random(200) < confidence
    curve = froc_curve(confidence, matched, n_reference=150, n_scans=7)
    false_share, true_share, thresholds = roc_curve(matched, confidence, drop_intermediate=False)
    np.testing.assert_array_equal(curve.thresholds, thresholds)
    np.testing.assert_allclose(curve.sensitivity, true_share * matched.sum() / 150)
    np.testing.assert_allclose(curve.false_lesions_per_scan, false_share * (~matched).sum() / 7)


def test_froc_summary_by_hand():
    # The points are (0, 0), (0, 0.2), (0.5, 0.2), (0.5, 0.4) and, after three tied lesions, (1.5, 0.6).
    curve = froc_curve([9, 8, 7, 5, 5, 5], [1, 0, 1, 0, 1, 0], n_reference=5, n_scans=2)
    assert [curve.sensitivity_at(rate) for rate in (0, 0.25, 0.5, 1, 8)] == pytest.approx([0.2, 0.2, 0.4, 0.5, 0.6])
    assert curve.mean_sensitivity() == pytest.approx((0.2 + 0.2 + 0.4 + 0.5 + 3 * 0.6) / 7)


def test_froc_without_lesions_or_confidence():
    assert froc_curve([], [], n_reference=3, n_scans=2).mean_sensitivity() == 0
    assert math.isnan(froc_curve([0.5], [False], n_reference=0, n_scans=2).mean_sensitivity())
    with pytest.raises(UserError, match="finite confidence"):
        froc_curve([math.nan], [True], n_reference=1, n_scans=1)


def test_icc_by_hand():
    # The mean squares are 2 between scans, 1.5 between methods and 0 for the residual. Pearson's r would be 1.
    assert volume_icc([2, 3, 4], [1, 2, 3]) == pytest.approx(2 / (2 + 2 * 1.5 / 3))
    assert volume_icc([0, 3, 40], [0, 3, 40]) == 1


@pytest.mark.parametrize("n_scans", [3, 10, 200])
def test_icc_equals_the_ratio_of_variance_components(n_scans):
    rng = np.random.default_rng(n_scans)
    table = rng.lognormal(size=(n_scans, 1)) * rng.normal([1.3, 1], 0.2, (n_scans, 2))
    rows, columns = table.mean(axis=1, keepdims=True) - table.mean(), table.mean(axis=0) - table.mean()
    error = ((table - table.mean() - rows - columns) ** 2).sum() / (n_scans - 1)
    scan = (2 * (rows**2).sum() / (n_scans - 1) - error) / 2
    method = (n_scans * (columns**2).sum() - error) / n_scans
    assert volume_icc(*table.T) == pytest.approx(scan / (scan + method + error))


@pytest.mark.parametrize("volumes", [[], [1], [0, 0], [0.1] * 7, [1, math.nan, 3]])
def test_icc_is_nan_where_it_is_undefined(volumes):
    assert math.isnan(volume_icc(volumes, volumes))


def test_scan_detection_equals_scikit_learn():
    predicted, reference = np.random.default_rng(0).integers(0, 3, (2, 50))
    specificity, sensitivity = recall_score(reference > 0, predicted > 0, average=None)
    expected = {"scan_sensitivity": sensitivity, "scan_specificity": specificity}
    assert scan_detection_scores(predicted, reference) == pytest.approx(expected)
    assert math.isnan(scan_detection_scores([0, 4], [1, 2])["scan_specificity"])


def set_dice(first, second):
    first, second = set(first), set(second)
    return 2 * len(first & second) / (len(first) + len(second)) if first or second else 1


def random_masks(rng, count):
    return [np.flatnonzero(rng.random(300) < rng.choice([0, 0.1, 0.9])) for _ in range(count)]


def test_dice_matrix_equals_dice_of_sets():
    masks = random_masks(np.random.default_rng(0), 12)
    dice = dice_between([Runs.of_indices(mask) for mask in masks])
    np.testing.assert_allclose(dice, [[set_dice(a, b) for b in masks] for a in masks])
    assert mean_pairwise_dice(dice) == pytest.approx(np.mean([set_dice(*p) for p in itertools.combinations(masks, 2)]))


@pytest.mark.parametrize(("n_members", "n_raters"), [(1, 2), (5, 4), (60, 3)])
def test_rater_scores_equal_their_definitions(n_members, n_raters):
    def distance(first, second):
        return np.mean([1 - set_dice(a, b) for a in first for b in second])

    rng = np.random.default_rng(n_members)
    predicted, members, raters = np.arange(50, 400), random_masks(rng, n_members), random_masks(rng, n_raters)
    assert rater_scores(predicted=predicted, members=members, raters=raters) == pytest.approx(
        {
            "ged": 2 * distance(members, raters) - distance(raters, raters) - distance(members, members),
            "rater_dice": np.mean([set_dice(*pair) for pair in itertools.combinations(raters, 2)]),
            "model_rater_dice": 1 - distance([predicted], raters),
        }
    )


def test_rater_scores_of_empty_masks_and_of_one_rater():
    empty, lesion = np.arange(0), np.arange(5)
    scores = rater_scores(predicted=empty, members=[empty], raters=[empty, empty])
    assert scores == {"ged": 0, "rater_dice": 1, "model_rater_dice": 1}
    scores = rater_scores(predicted=empty, members=[empty], raters=[lesion])
    assert scores == pytest.approx({"ged": 2, "rater_dice": math.nan, "model_rater_dice": 0}, nan_ok=True)


def test_ncc_is_the_correlation_with_the_variance_of_the_raters():
    rng = np.random.default_rng(0)
    masks = rng.random((4, 3, 8, 9)) < 0.2
    uncertainty = np.asfortranarray(masks.var(axis=0) + rng.random((3, 8, 9)) / 4, np.float32)
    raters = [np.flatnonzero(mask) for mask in masks]
    expected = stats.pearsonr(masks.var(axis=0).ravel(), uncertainty.ravel()).statistic
    assert rater_ncc(raters, uncertainty) == pytest.approx(expected)
    assert math.isnan(rater_ncc(raters, np.full_like(uncertainty, 0.1)))
    assert math.isnan(rater_ncc([raters[0]] * 3, uncertainty))
