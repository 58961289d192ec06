"""Dice coefficients from voxel counts."""

import math

REFERENCE_LOAD = 0.001
"""Normalised Dice is the Dice that a case would get if its reference filled this share of the image."""


def dice(predicted: float, reference: float, both: float) -> float:
    """Return the Dice of two masks, given the number of voxels in each and in both.

    As in nnU-Net, it is NaN if both masks are empty, and 0 if only one is.
    """
    return 2 * both / (predicted + reference) if predicted + reference else math.nan


def normalised_dice(predicted: int, reference: int, both: int, voxels: int) -> float:
    """Return the Dice with false positives rescaled to `REFERENCE_LOAD`, since plain Dice favours large lesions.

    The counts are those of `dice`, and `voxels` is the size of the image.
    """
    scale = reference / (voxels - reference) * (1 / REFERENCE_LOAD - 1) if 0 < reference < voxels else 1
    return dice(both + scale * (predicted - both), reference, both)
