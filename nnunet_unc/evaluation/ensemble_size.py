"""How Dice and calibration move with the number of members, estimated from members/.

Probabilities there are known to 0.005 and count as 0 below 0.05, which leaves the upper bins nearly as they are.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from nnunet_unc.calibration.reliability import Reliability, reliability
from nnunet_unc.lesions.masks import STEPS
from nnunet_unc.metrics.overlap import dice
from nnunet_unc.uncertainty.sparse_members import MemberReader

_SIZES = (1, 2, 3, 5, 10, 20, 30, 50, 100)
_REPEATS = 5
Subset = tuple[int, int]
"""A number of members, and which of the disjoint subsets of that size."""


def _subsets(runs: Sequence[Hashable]) -> dict[Subset, list[int]]:
    """Small ensembles take each run's last member first, since members of different runs differ most."""
    order = sorted(range(len(runs)), key=lambda member: (runs[member + 1 :].count(runs[member]), member))
    sizes = [*(size for size in _SIZES if size < len(runs)), len(runs)]
    return {
        (size, n): order[n * size : (n + 1) * size] for size in sizes for n in range(min(len(runs) // size, _REPEATS))
    }


def score_subsets(
    stored: MemberReader,
    runs: Sequence[Hashable],
    label: int,
    truth: np.ndarray,
    annotated: np.ndarray | None,
    threshold: float,
) -> tuple[dict[Subset, float], dict[Subset, Reliability]]:
    """Each subset's Dice and its ten-bin histogram over all voxels. `runs` names each member's training run."""
    seen = truth.flatten()
    for member in range(len(runs)):
        seen[stored.read(member, label).indices] = True
    voxels = np.flatnonzero(seen)
    subsets = _subsets(runs)
    half_steps = {subset: np.zeros(len(voxels), np.uint32) for subset in subsets}
    for member in range(len(runs)):
        sparse = stored.read(member, label)
        positions = np.searchsorted(voxels, sparse.indices)
        for subset in (subset for subset, members in subsets.items() if member in members):
            half_steps[subset][positions] += 2 * sparse.steps.astype(np.uint32) + 1  # the middle of its step
    counted = slice(None) if annotated is None else annotated.ravel()[voxels]
    reference = truth.ravel()[voxels][counted]
    elsewhere = (truth.size if annotated is None else np.count_nonzero(annotated)) - len(reference)
    scores, histograms = {}, {}
    for subset, total in half_steps.items():
        probability = total[counted] / (2 * STEPS * subset[0])
        mask = probability > threshold
        scores[subset] = dice(mask.sum(), reference.sum(), (mask & reference).sum())
        histograms[subset] = reliability(probability, reference)
        histograms[subset].counts[0] += elsewhere
    return scores, histograms
