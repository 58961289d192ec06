"""Agreement of prediction and reference: Dice from voxel counts, and volume and detection over a cohort's scans."""

import math

import numpy as np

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


def volume_icc(predicted: np.ndarray, reference: np.ndarray) -> float:
    """Return the intraclass correlation of two sets of volumes: two-way, absolute agreement, single measure.

    This is ICC(2,1) of Shrout and Fleiss. Unlike Pearson's correlation, it falls if the volumes are biased.

    Args:
        predicted, reference: (scans,) volumes, in one unit.

    Returns:
        The ICC, which is 1 for equal volumes. It is NaN with fewer than two scans, or if nothing varies.
    """
    volumes = np.column_stack([predicted, reference]).astype(float)
    n_scans = len(volumes)
    if n_scans < 2 or np.ptp(volumes) == 0:
        return math.nan
    differences = volumes[:, 0] - volumes[:, 1]
    # These are the mean squares of a two-way analysis of variance with two columns.
    between_scans = 2 * volumes.mean(axis=1).var(ddof=1)
    between_methods = n_scans * differences.mean() ** 2 / 2
    residual = differences.var(ddof=1) / 2
    total = between_scans + residual + 2 * (between_methods - residual) / n_scans
    return float((between_scans - residual) / total) if total else math.nan


def scan_detection_scores(predicted: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Score the answer to "does this scan hold the label?", wherever in the scan the mask puts it.

    Args:
        predicted, reference: (scans,) the number of voxels in each scan's mask. A scan with any is positive.

    Returns:
        `scan_sensitivity`, the share of positive scans that are predicted positive, and `scan_specificity`, the share
        of negative scans that are predicted negative. Each is NaN if the reference has no such scans.
    """
    is_positive = np.asarray(reference) > 0
    is_correct = (np.asarray(predicted) > 0) == is_positive
    groups = {"scan_sensitivity": is_positive, "scan_specificity": ~is_positive}
    return {name: float(is_correct[scans].mean()) if scans.any() else math.nan for name, scans in groups.items()}
