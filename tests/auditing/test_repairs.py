"""Each repair's soft Dice against that of the repaired array itself."""

import itertools

import fakes
import numpy as np
import pytest
from comparisons import evidence_of
from scipy import ndimage

from nnunet_unc.auditing.repairs import Finding

SHAPE = (5, 9, 8)
NEIGHBOURS = ndimage.generate_binary_structure(3, 2)


def soft_dice(label, probability, voxels=None):
    total = probability.sum() + (label.sum() if voxels is None else voxels)
    return 2 * probability[label > 0].sum() / total if total else 1


def lesions_apart(mask, other):
    numbers, count = ndimage.label(mask, NEIGHBOURS)
    return [numbers == number for number in range(1, count + 1) if not other[numbers == number].any()]


def random_case(seed):
    probability = 1 / (1 + np.exp(5 - 4 * fakes.noise(SHAPE, seed, 0.8).astype(float)))
    return fakes.noise(SHAPE, 100 + seed, 0.8) > 1.5, probability


@pytest.mark.parametrize("seed", range(6))
def test_repairs_equal_a_search_through_all_repaired_arrays(seed):
    reference, raw = random_case(seed)
    predicted = raw > 0.5
    (found,) = evidence_of(reference, predicted, [raw]).values()
    p = np.where(raw >= 0.01, raw, 0)
    padded = np.pad(reference, 10)
    shifts = (
        padded[10 - z : 15 - z, 10 - y : 19 - y, 10 - x : 18 - x]
        for z, y, x in itertools.product(*(range(1 - size, size) for size in SHAPE))
    )
    scores = {
        Finding.SHIFTED: [soft_dice(moved, p, reference.sum()) for moved in shifts],
        Finding.FLIPPED: [soft_dice(np.flip(reference, axis), p) for axis in range(3)],
        Finding.MISSING_LESION: [soft_dice(reference | each, p) for each in lesions_apart(predicted, reference)],
        Finding.SPURIOUS_LESION: [soft_dice(reference & ~each, p) for each in lesions_apart(reference, predicted)],
    }
    for finding, of_kind in scores.items():
        assert found.repairs[finding].soft_dice == pytest.approx(max(of_kind), abs=1e-6), finding
    assert found.soft_dice == pytest.approx(soft_dice(reference, p), abs=1e-6)
    assert found.dice == pytest.approx(soft_dice(reference, predicted))
    assert found.expected_soft_dice == pytest.approx((p**2).sum() / p.sum(), abs=1e-6)


@pytest.mark.parametrize("labels", [{"background": 0, "a": 1, "b": 2, "c": 3}, fakes.REGIONS], ids=["class", "region"])
def test_swaps_equal_those_of_the_relabelled_array(labels):
    rng = np.random.default_rng(0)
    reference = rng.integers(4, size=SHAPE)
    probabilities = rng.uniform(0.02, 0.33, (3, *SHAPE))
    found = evidence_of(reference, np.zeros(SHAPE), probabilities, labels)
    for (name, values), p in zip(list(labels.items())[1:], probabilities, strict=True):
        drawn = np.isin(reference, values)
        swapped = [np.isin(np.array([0, *order])[reference], values) for order in [(2, 1, 3), (3, 2, 1), (1, 3, 2)]]
        scores = [soft_dice(label, p) for label in swapped if (label != drawn).any()]
        repair = found[name].repairs.get(Finding.SWAPPED_LABELS)
        assert (repair and repair.soft_dice) == (pytest.approx(max(scores), abs=1e-6) if scores else None)


def test_a_shift_of_a_large_label_is_found_from_a_sample_and_scored_exactly():
    predicted = np.zeros((24, 40, 40), bool)
    predicted[4:20, 8:30, 10:28] = True
    (found,) = evidence_of(np.roll(predicted, (1, -4, 7), (0, 1, 2)), predicted).values()
    repair = found.repairs[Finding.SHIFTED]
    assert repair.soft_dice == 1
    assert "(-7, 4, -1) voxels along (x, y, z)" in repair.action


def test_thick_slices_are_shifted_by_as_many_millimetres():
    predicted = np.zeros((12, 6, 6), bool)
    predicted[2, 2:4, 2:4] = True
    found = [evidence_of(np.roll(predicted, steps, 0), predicted, spacing=(5, 1, 1))["lesion"] for steps in (2, 3)]
    assert [each.gain(Finding.SHIFTED) for each in found] == [1, 0]


def column(*drawn_slices):
    """A reference of 2 x 2 voxels in some slices, and a probability of 0.8 in that column of all 8 slices."""
    probability = np.zeros((8, 6, 6))
    probability[:, 2:4, 2:4] = 0.8
    reference = np.zeros((8, 6, 6))
    reference[list(drawn_slices), 2:4, 2:4] = 1
    return reference, probability > 0.5, [probability]


def test_a_gap_by_hand():
    (found,) = evidence_of(*column(0, 1, 2, 5, 6, 7)).values()
    repair = found.repairs[Finding.MISSING_SLICE]
    assert found.gap_probability == pytest.approx(0.8)
    assert found.soft_dice == pytest.approx(2 * 24 * 0.8 / (25.6 + 24))
    assert repair.soft_dice == pytest.approx(2 * 25.6 / (25.6 + 32))
    assert repair.action == "Filling slices 4 to 5 along z"


@pytest.mark.parametrize(
    ("slices", "spacing"),
    [((0, 1, 6, 7), (1, 1, 1)), ((2, 3, 4), (1, 1, 1)), ((0, 2), (1, 1, 4))],
    ids=["too wide", "at the ends", "across a fine axis"],
)
def test_what_is_no_gap(slices, spacing):
    assert evidence_of(*column(*slices), spacing=spacing)["lesion"].gap_probability == 0


def test_a_picture_has_no_slices_to_miss():
    reference, predicted, _ = column(0, 2)
    assert evidence_of(reference[None, :, 2], predicted[None, :, 2])["lesion"].gap_probability == 0
