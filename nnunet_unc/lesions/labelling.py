"""Which runs of a mask are connected."""

import cc3d
import numpy as np

from nnunet_unc.lesions.runs import Runs

_NEIGHBOURING_LINES = {
    6: [(0, 1, 0), (1, 0, 0)],
    18: [(0, 1, 1), (1, 0, 1), (1, -1, 0), (1, 1, 0)],
    26: [(0, 1, 1), (1, 0, 1), (1, -1, 1), (1, 1, 1)],
}
"""For each connectivity, the later lines that a voxel touches: the step along z and y, and the reach along x."""
_GRAPH_COST, _RUN_COST = 2**17, 100
"""A graph takes about as long as searching so many voxels, and so many more for each of its runs."""


def number_runs(runs: Runs, shape: tuple[int, ...], connectivity: int) -> np.ndarray:
    """Number the connected components from 1, in the order of their first voxels.

    Args:
        runs: at least one run. Each lies within one line along x, and two runs of one line do not touch.
        shape: the mask's shape (z, y, x).
        connectivity: 6, 18 or 26 neighbours.

    Returns:
        The number of each run's component, as uint32 (runs,).
    """
    corners = np.array(np.unravel_index(runs.starts, shape))
    low = corners.min(axis=1)
    high = corners.max(axis=1) + 1
    high[2] = (corners[2] + runs.lengths).max()
    if (high - low).prod() < _GRAPH_COST + _RUN_COST * len(runs):
        labels = _label_box(corners - low[:, None], runs.lengths, tuple(high - low), connectivity)
    else:
        labels = _label_graph(runs, corners, shape, connectivity)
    _, firsts, positions = np.unique(labels, return_index=True, return_inverse=True)
    numbers = np.empty(len(firsts), np.uint32)
    numbers[np.argsort(firsts)] = np.arange(1, len(firsts) + 1)
    return numbers[positions]


def _label_box(corners: np.ndarray, lengths: np.ndarray, box: tuple[int, ...], connectivity: int) -> np.ndarray:
    """Search the runs' bounding box voxel by voxel, which is faster for a small lesion and for noise."""
    starts = np.ravel_multi_index(tuple(corners), box)
    mask = Runs.between(starts, starts + lengths).paint(np.ones(len(starts), np.uint8), int(np.prod(box)))
    # The mask is not boolean, since cc3d's method for those fails on some thin boxes with 26 neighbours.
    return cc3d.connected_components(mask.reshape(box), connectivity=connectivity).ravel()[starts]


def _label_graph(runs: Runs, corners: np.ndarray, shape: tuple[int, ...], connectivity: int) -> np.ndarray:
    """Join the runs that touch, which is faster for an organ and for lesions that lie far apart."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and small images never need it

    _, y, x = corners
    _, height, width = shape
    line_starts = runs.starts - x
    pairs = []
    for step_z, step_y, reach in _NEIGHBOURING_LINES[connectivity]:
        offset = (step_z * height + step_y) * width
        starts = np.maximum(runs.starts - reach, line_starts) + offset
        stops = np.minimum(runs.stops + reach, line_starts + width) + offset
        has_line = np.flatnonzero((y + step_y >= 0) & (y + step_y < height))
        earlier, later = runs.overlapping(starts[has_line], stops[has_line])
        pairs.append(np.array([has_line[earlier], later], np.int32))
    earlier, later = np.concatenate(pairs, axis=1)
    graph = coo_array((np.ones(len(earlier), bool), (earlier, later)), shape=(len(runs), len(runs)))
    return csgraph.connected_components(graph, directed=False)[1]
