"""The ranking of a cohort, and the names of its errors."""

import fakes
import numpy as np
import pytest
from comparisons import evidence_of
from scipy import ndimage
from scipy.optimize import minimize

from nnunet_unc.auditing.evidence import Evidence, Lesions
from nnunet_unc.auditing.lesion_odds import lesion_odds
from nnunet_unc.auditing.repairs import Finding, Repair
from nnunet_unc.auditing.suspicion import Shortfall, judge
from nnunet_unc.auditing.table import caveats, rank, rows_to_show

SHAPE = (12, 40, 40)
SPACING = (3, 1, 1)


def truth(seed):
    """A liver of two parts and a tumour, whose sizes vary with the seed."""
    wider, longer = np.random.default_rng(seed).integers(3, size=2)
    labels = np.zeros(SHAPE, np.uint8)
    labels[2:8, 4 : 12 + longer, 4 : 11 + wider] = 1
    labels[3:9, 22:30, 5 : 12 + longer] = 1
    labels[2:7, 5 : 12 + wider, 20:26] = 2
    return labels


def case(seed, spoil=lambda labels: labels, *, masks=False):
    labels = truth(seed)
    probabilities = [ndimage.gaussian_filter(0.95 * (labels == value), (0, 0.6, 0.6)) for value in (1, 2)]
    return evidence_of(spoil(labels.copy()), labels, None if masks else probabilities, fakes.CLASSES, SPACING)


def paint(box, value):
    def spoil(labels):
        labels[box] = value
        return labels

    return spoil


def of_another_case(labels):
    other = np.zeros_like(labels)
    other[1:11, 15:18, 2:38] = 1
    other[1:11, 34:37, 2:38] = 2
    return other


def ranked(evidence):
    return rank(evidence, {name: name for name in evidence})


ERRORS = {
    "missing_lesion": paint(np.s_[:, 20:], 0),
    "spurious_lesion": paint(np.s_[4:10, 28:36, 28:36], 1),
    "missing_slice": paint(np.s_[4], 0),
    "shifted": lambda labels: np.roll(labels, 3, 2),
    "flipped": lambda labels: labels[:, :, ::-1],
    "swapped_labels": lambda labels: np.array([0, 2, 1])[labels],
    "other_case": of_another_case,
}


@pytest.fixture(scope="module", params=[False, True], ids=["probabilities", "masks"])
def cohort(request):
    return request.param, {f"good{seed}": case(seed, masks=request.param) for seed in range(14)}


@pytest.mark.parametrize("error", ERRORS)
def test_a_planted_error_comes_first_under_its_name(cohort, error):
    masks, good = cohort
    rows = ranked(good | {"wrong": case(99, ERRORS[error], masks=masks)})
    assert (rows[0].case, rows[0].finding) == ("wrong", error)
    assert {row.case for row in rows if row.is_suspect or row.finding or row.reason} == {"wrong"}


def test_an_unknown_error_is_suspect_but_gets_no_name(cohort):
    masks, good = cohort
    wide = case(99, lambda labels: ndimage.grey_dilation(labels, (1, 5, 5)), masks=masks)
    first = ranked(good | {"wide": wide})[0]
    assert (first.case, first.is_suspect, first.finding) == ("wide", True, None)


def test_the_order_of_the_cases_changes_nothing(cohort):
    evidence = cohort[1] | {"wrong": case(99, ERRORS["missing_lesion"], masks=cohort[0])}
    backwards = dict(reversed(evidence.items()))
    assert [row.cells for row in ranked(evidence)] == [row.cells for row in ranked(backwards)]


def test_the_page_gets_each_case_and_all_suspect_labels(cohort):
    shown = rows_to_show(ranked(cohort[1] | {"wrong": case(99, ERRORS["flipped"], masks=cohort[0])}))
    assert [len(rows) for rows in shown.values()] == [2] + [1] * 14


def test_one_case_is_enough_for_a_flip_and_gets_a_caveat():
    rows = ranked({"only": case(0, ERRORS["flipped"])})
    assert [row.finding for row in rows] == ["flipped", "flipped"]
    (notice,) = caveats(rows)
    assert "Fewer than 5 references have liver, tumour" in notice


def test_empty_references_that_are_too_common_to_be_suspect_get_a_caveat():
    evidence = {f"good{seed}": case(seed) for seed in range(5)}
    assert caveats(ranked(evidence)) == []
    rows = ranked(evidence | {f"empty{seed}": case(seed, np.zeros_like) for seed in range(4)})
    assert not any(row.is_suspect for row in rows)
    (notice,) = caveats(rows)
    assert notice.startswith("4 case(s) have a label with a Dice of 0") and "good" not in notice


def test_a_gap_that_no_voxel_of_the_mask_fills_claims_no_gain():
    probability = np.zeros((5, 6, 6))
    probability[:, 2:4, 2:4] = 0.9
    probability[2] /= 3
    (row,) = ranked({"gap": evidence_of(probability > 0.5, probability > 0.5, [probability])})
    assert row.reason == "Filling slice 3 along z may be right: the mean probability there is 0.30."


def test_a_label_that_is_nowhere_is_not_suspect():
    empty = np.zeros(SHAPE)
    rows = ranked({name: evidence_of(empty, empty, [empty]) for name in "ab"})
    assert [(row.suspicion, row.evidence.dice, row.finding) for row in rows] == [(0, 1, None)] * 2


def lesions(*sizes_and_shared):
    return Lesions(*np.array(sizes_and_shared, float).reshape(-1, 2).T)


def made_up(drawn, predicted, soft_dice=0.8, repairs=(), gap=0):
    return Evidence(soft_dice, 0.9, {repair.finding: repair for repair in repairs}, gap, drawn, predicted, None)


def test_the_shortfall_by_hand():
    one = lesions((10, 10))
    cohort = [made_up(one, one, dice) for dice in (0.9, 0.85, 0.8, 0.7, 0.1)] + [made_up(lesions(), one, 0)] * 9
    shortfall = Shortfall.of(cohort)  # 0, 0.05, 0.1, 0.2 and 0.8, whose distances from 0.1 have the median 0.1
    assert (shortfall.median, shortfall.margin) == pytest.approx((0.1, 0.05 + 3 * 1.4826 * 0.1), abs=1e-5)
    assert Shortfall.of(cohort[1:]).excess(cohort[4], 0.1) == 0


def test_the_suspicion_by_hand():
    repairs = [Repair(Finding.SHIFTED, 0.95, ""), Repair(Finding.FLIPPED, 1.0, "")]
    (judged,) = judge([made_up(lesions(), lesions(), 0.8, repairs, gap=0.25)], ["a"])
    assert judged.suspicion == pytest.approx(6)  # 3, 4 and 5 units, and 27 + 64 + 125 = 216


def odds_by_size(sizes, matched):
    """A logistic regression with scikit-learn's default penalty, by plain minimisation."""
    x = np.log([*sizes, 1, max(sizes)])
    sign = np.where([*matched, False, True], 1, -1)
    slope, intercept = minimize(lambda w: w[0] ** 2 / 2 + np.logaddexp(0, -sign * (w[0] * x + w[1])).sum(), [0, 0]).x
    return lambda size: np.exp(slope * np.log(size) + intercept)


def test_the_odds_of_lesions_by_hand():
    cohort = [
        made_up(lesions((60, 40)), lesions((50, 40), (20, 0))),
        made_up(lesions((30, 25), (10, 0)), lesions((28, 25))),
        made_up(lesions(), lesions((4, 0))),
    ]
    real = odds_by_size([50, 20, 28, 4], [True, False, True, False])
    found = odds_by_size([60, 30, 10], [True, True, False])
    missing, spurious = lesion_odds(cohort, ["a", "b", "c"])
    assert missing == pytest.approx([20 / 80 * real(20), 0, real(4)], rel=0.01)
    assert spurious == pytest.approx([1 / real(50), 0.75 / real(28) + 0.25 * found(10), 0], rel=0.01)


def test_the_probability_tells_a_forgotten_lesion_from_a_false_one_of_its_size():
    def one_lesion(seed, height, is_drawn):
        mask = np.zeros((3, 12, 12), bool)
        mask[1, 3:8, 3:8] = True
        noise = np.random.default_rng(seed).uniform(-0.04, 0.04)
        return evidence_of(mask & is_drawn, mask, [mask * (height + noise)])

    evidence = {f"real{seed}": one_lesion(seed, 0.95, True) for seed in range(40)}
    evidence |= {f"false{seed}": one_lesion(seed, 0.6, False) for seed in range(40)}
    rows = ranked(evidence | {"forgotten": one_lesion(0, 0.95, False), "imagined": one_lesion(0, 0.6, True)})
    named = {row.case: row.finding for row in rows if row.is_suspect}
    assert named == {"forgotten": "missing_lesion", "imagined": "spurious_lesion"}
