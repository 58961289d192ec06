"""Dice and volumes of one label in one case."""

import math

import numpy as np

REFERENCE_LOAD = 0.001
"""Normalised Dice is the Dice that a case would get if its reference filled this share of the image."""


def dice(predicted: float, reference: float, both: float) -> float:
    """From voxel counts. As in nnU-Net, NaN if both masks are empty, and 0 if only one is."""
    return 2 * both / (predicted + reference) if predicted + reference else math.nan


def normalised_dice(predicted: int, reference: int, both: int, voxels: int) -> float:
    """False positives are rescaled to `REFERENCE_LOAD`, since plain Dice favours cases with large lesions."""
    scale = reference / (voxels - reference) * (1 / REFERENCE_LOAD - 1) if 0 < reference < voxels else 1
    return dice(both + scale * (predicted - both), reference, both)


def overlap_scores(mask: np.ndarray, truth: np.ndarray, voxels: int, voxel_ml: float) -> dict[str, float]:
    """`voxels` is the number that were annotated."""
    predicted, reference, both = (int(np.count_nonzero(each)) for each in (mask, truth, mask & truth))
    return {
        "dice": dice(predicted, reference, both),
        "normalised_dice": normalised_dice(predicted, reference, both, voxels),
        "volume_ml": predicted * voxel_ml,
        "reference_ml": reference * voxel_ml,
        "avd_ml": abs(predicted - reference) * voxel_ml,
        "volume_voxels": predicted,
        "reference_voxels": reference,
        "avd_voxels": abs(predicted - reference),
    }
