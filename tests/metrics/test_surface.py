"""NSD and HD95 against DeepMind's `surface-distance`, and against values worked out by hand."""

import math
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import surface_distance
from scipy import ndimage

from nnunet_unc.errors import UserError
from nnunet_unc.metrics.surface import SurfaceScores, surface_scores

SPACINGS = [(1, 1, 1), (7, 0.9, 0.9), (0.7, 2.9, 1.3), (0.25, 0.25, 0.75)]


def assert_equals_the_package(predicted, reference, spacing, tolerances):
    if len(predicted) == 1:
        distances = surface_distance.compute_surface_distances(reference[0], predicted[0], spacing[1:])
    else:
        distances = surface_distance.compute_surface_distances(reference, predicted, spacing)
    for tolerance in tolerances:
        scores = surface_scores(predicted, reference, spacing, tolerance)
        nsd = surface_distance.compute_surface_dice_at_tolerance(distances, tolerance)
        assert scores.nsd == pytest.approx(nsd, rel=1e-12)
        assert scores.hd95_mm == pytest.approx(surface_distance.compute_robust_hausdorff(distances, 95), rel=1e-12)


def blobs(rng, shape, share):
    field = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    return field > np.quantile(field, 1 - share)


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("shape", [(1, 40, 31), (2, 30, 33), (14, 19, 23), (12, 1, 25)])
def test_blobs_that_touch_the_border_score_as_in_the_package(shape, spacing):
    rng = np.random.default_rng(0)
    for share in (0.02, 0.2, 0.7):
        reference = blobs(rng, shape, share)
        near = np.roll(reference, 1, axis=2) | blobs(rng, shape, 0.01)
        for predicted in (near, blobs(rng, shape, 0.1)):
            assert_equals_the_package(predicted, reference, spacing, [0, *spacing, 2 * spacing[2], 4.321])


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 2, 2)])
def test_every_kind_of_element_has_the_area_that_the_package_gives_it(shape):
    size = math.prod(shape)
    for kind in range(1, 2**size):
        predicted = (kind >> np.arange(size) & 1).astype(bool).reshape(shape)
        assert_equals_the_package(predicted, np.ones(shape, bool), (0.7, 2.9, 1.3), [0])


def test_only_rounding_at_the_tolerance_itself_can_differ_from_the_package():
    # Six steps of 0.1 mm and two of 0.3 mm are equally near, but only the second rounds to no more than 0.6 mm.
    rng, spacing = np.random.default_rng(0), (0.1, 0.1, 0.3)
    predicted, reference = blobs(rng, (14, 19, 23), 0.1), blobs(rng, (14, 19, 23), 0.02)
    assert_equals_the_package(predicted, reference, spacing, [0.6 - 1e-12, 0.6 + 1e-12])


def test_two_voxels_by_hand():
    # Each has eight equal elements at its corners. Four lie 5 mm from the other voxel, and four lie 7.5 mm from it.
    predicted, reference = np.zeros((2, 4, 3, 3), bool)
    predicted[0, 1, 1] = reference[3, 1, 1] = True
    for tolerance, nsd in ((4.9, 0), (5, 0.5), (7.5, 1)):
        scores = surface_scores(predicted, reference, (2.5, 1, 1), tolerance)
        assert (scores.nsd, scores.hd95_mm) == pytest.approx((nsd, 7.5))


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 4, 4)])
def test_empty_and_full_masks(shape):
    empty, full = np.zeros(shape, bool), np.ones(shape, bool)
    assert surface_scores(full, full, (1, 1, 1), 0) == SurfaceScores(nsd=1, hd95_mm=0)
    assert surface_scores(empty, full, (1, 1, 1), 1) == SurfaceScores(nsd=0, hd95_mm=math.inf)
    assert surface_scores(full, empty, (1, 1, 1), 1) == SurfaceScores(nsd=0, hd95_mm=math.inf)
    scores = surface_scores(empty, empty, (1, 1, 1), 1)
    assert math.isnan(scores.nsd) and math.isnan(scores.hd95_mm)


def test_memory_order_type_and_threads_change_nothing():
    rng = np.random.default_rng(0)
    pairs = [[blobs(rng, (9, 20, 21), 0.1) for _ in range(2)] for _ in range(16)]
    expected = [surface_scores(*pair, (3, 1, 0.8), 2) for pair in pairs]
    recoded = [[np.asfortranarray(mask, np.uint8) * 255 for mask in pair] for pair in pairs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda pair: surface_scores(*pair, (3, 1, 0.8), 2), recoded)) == expected


@pytest.mark.parametrize(
    ("shape", "spacing", "tolerance", "message"),
    [
        ((2, 3, 4), (1, 1, 1), 1, "one shape"),
        ((2, 3, 3), (1, 1), 1, "spacing"),
        ((2, 3, 3), (1, 0, 1), 1, "spacing"),
        ((2, 3, 3), (1, math.nan, 1), 1, "spacing"),
        ((2, 3, 3), (1, 1, 1), -1, "tolerance"),
        ((2, 3, 3), (1, 1, 1), math.nan, "tolerance"),
    ],
)
def test_bad_input_is_refused(shape, spacing, tolerance, message):
    with pytest.raises(UserError, match=message):
        surface_scores(np.ones(shape, bool), np.ones((2, 3, 3), bool), spacing, tolerance)


def test_a_real_brain_scores_as_in_the_package(real_data):
    reference = np.asarray(nibabel.load(real_data / "masks/ms/lj01.nii.gz").dataobj) > 0
    assert_equals_the_package(ndimage.binary_erosion(np.roll(reference, 1, axis=0)), reference, (1, 1, 1), [1, 2, 5])
