"""Masks as runs, against the same masks as arrays."""

import numpy as np
import pytest
from scipy import ndimage

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions import labelling
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions, lesions_of, to_label_map
from nnunet_unc.lesions.runs import Runs
from nnunet_unc.uncertainty import findings


def masks(seed, count):
    rng = np.random.default_rng(seed)
    return rng.random((count, *rng.integers(1, 8, 3))) < rng.choice([0, 0.1, 0.25, 0.6, 1], (count, 1, 1, 1))


@pytest.mark.parametrize("cost", [0, 2**30], ids=["graph", "box"])
@pytest.mark.parametrize(("connectivity", "rank"), [(6, 1), (18, 2), (26, 3)])
def test_components_equal_scipy(connectivity, rank, cost, monkeypatch):
    monkeypatch.setattr(labelling, "_GRAPH_COST", cost)
    monkeypatch.setattr(labelling, "_RUN_COST", cost)
    monkeypatch.setattr("nnunet_unc.lesions.runs._PIECE", 50)
    for seed in range(60):
        (mask,) = masks(seed, 1)
        expected = ndimage.label(mask, ndimage.generate_binary_structure(3, rank))[0]
        components = Components.of_mask(mask, connectivity)
        np.testing.assert_array_equal(components.volume(), expected)
        np.testing.assert_array_equal(BoxedMap.of_components(components).dense(), expected)
        np.testing.assert_array_equal(BoxedMap.of_components(components).components().volume(), expected)
        np.testing.assert_array_equal(Components(mask.shape, np.flatnonzero(mask), expected[mask]).volume(), expected)
        np.testing.assert_array_equal(Components.of_numbers(expected).numbers, expected[mask])


def test_set_operations_and_sums():
    for seed in range(60):
        first, second = masks(seed, 2)
        pieces, whole = Runs.of_mask(first).split_lines(first.shape[2])[0], Runs.of_indices(np.flatnonzero(second))
        np.testing.assert_array_equal((pieces | whole).indices(), np.flatnonzero(first | second))
        np.testing.assert_array_equal((pieces - whole).indices(), np.flatnonzero(first & ~second))
        np.testing.assert_array_equal(pieces.ranks_in(pieces | whole).indices(), np.flatnonzero(first[first | second]))

        rng = np.random.default_rng(seed)
        box = tuple(slice(*sorted(rng.integers(size + 1, size=2))) for size in first.shape)
        boxed = BoxedMap(first.shape, box, rng.random(first.shape)[box], outside=-2)
        sums = [boxed.dense().ravel()[start:stop].sum() for start, stop in pieces.edges.reshape(-1, 2)]
        np.testing.assert_allclose(boxed.sum_runs(pieces), sums)
        np.testing.assert_array_equal(boxed.at(pieces.indices()), boxed.dense()[first])
        np.testing.assert_array_equal(
            boxed.runs_where(boxed.values > 0.5).indices(), np.flatnonzero(boxed.dense() > 0.5)
        )


def test_regions_are_drawn_over_each_other():
    labels = LabelScheme(("whole", "core", "rim"), ((1, 2, 3), (2, 3), (1,)), (1, 2, 3))
    for seed in range(30):
        regions = masks(seed, 3)
        shape, voxels = regions.shape[1:], [np.flatnonzero(region) for region in regions]
        expected = np.select(regions[::-1], [3, 2, 1])
        np.testing.assert_array_equal(to_label_map(voxels, shape, labels, LesionOptions()), expected)
        for name in labels.names:
            numbers = ndimage.label(labels.mask(expected, name), ndimage.generate_binary_structure(3, 2))[0]
            lesions = lesions_of(voxels.__getitem__, name, shape, labels, LesionOptions())
            np.testing.assert_array_equal(lesions.volume(), numbers)


def test_members_that_are_too_many_to_hold_are_read_again(monkeypatch):
    lesions, *members = (Components.of_mask(m, 6) for m in np.random.default_rng(0).random((5, 6, 7, 8)) < 0.2)
    grid = Grid(lesions.shape, np.eye(4), True, None)
    held = findings.assess(lesions, lambda: iter(members), grid, 6)
    monkeypatch.setattr(findings, "_MAX_HELD_RUNS", 100)
    read_again = findings.assess(lesions, lambda: iter(members), grid, 6)
    assert len(held.candidates.table) and read_again.candidates.table.equals(held.candidates.table)
    np.testing.assert_array_equal(read_again.member_dice, held.member_dice)
