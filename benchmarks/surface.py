"""NSD and HD95 on brains, beside DeepMind's `surface-distance`."""

import warnings
from collections.abc import Callable
from pathlib import Path

import cohorts
import numpy as np
import surface_distance
from measure import call, show

from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.surface import surface_scores

SPACING, TOLERANCE_MM = (1.0, 1.0, 1.0), 2.0
Scores = tuple[float, float]


def _ours(predicted: np.ndarray, reference: np.ndarray) -> Scores:
    scores = surface_scores(predicted, reference, SPACING, TOLERANCE_MM)
    return scores.nsd, scores.hd95_mm


def _peer(predicted: np.ndarray, reference: np.ndarray) -> Scores:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        distances = surface_distance.compute_surface_distances(reference, predicted, SPACING)
    nsd = surface_distance.compute_surface_dice_at_tolerance(distances, TOLERANCE_MM)
    return nsd, surface_distance.compute_robust_hausdorff(distances, 95)


def _prepare(
    score: Callable[[np.ndarray, np.ndarray], Scores], paths: list[Path], shift: int
) -> Callable[[], list[Scores]]:
    """Each prediction is its reference without every third lesion, moved by `shift` voxels."""
    pairs = []
    for path in paths:
        reference = cohorts.read_mask(path)
        lesions = Components.of_mask(reference, 18)
        kept = lesions.select(np.arange(len(lesions)) % 3 != 2)
        pairs.append((np.roll(kept.volume() > 0, shift, axis=2), reference))
    return lambda: [score(*pair) for pair in pairs]


def surfaces(data: Path) -> None:
    """Time both on every sixth real mask, for a near and a far prediction, and stop if their values differ."""
    for kind in ("ms", "stroke"):
        paths = sorted((data / "masks" / kind).glob("*.nii.gz"))[::6]
        for shift in (1, 5):
            ours, peer = (call(_prepare, score, paths, shift, repeats=2) for score in (_ours, _peer))
            np.testing.assert_allclose(ours.result, peer.result, rtol=1e-12)
            show(f"NSD and HD95, {len(paths)} {kind} masks, {shift} mm off", ours, "surface-distance", peer)
