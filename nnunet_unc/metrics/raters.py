"""Agreement among several masks of one scan: an ensemble's members, and the raters who each drew a reference.

A mask is given as runs, or as the ascending flat indices of its voxels. Two empty masks have a Dice of 1 here.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnunet_unc.lesions.runs import Runs

_WORD_BITS = 64


def pack_mask(mask: Runs, support: Runs) -> np.ndarray:
    """Store a mask as one bit for each voxel of `support`, so that many large masks fit in memory.

    Args:
        mask: the mask.
        support: the union of all masks that are to be compared.

    Returns:
        The bits, in 64-bit words.
    """
    bits = mask.ranks_in(support).paint(np.ones(len(mask), bool), _WORD_BITS * math.ceil(support.voxels / _WORD_BITS))
    return np.packbits(bits).view(np.uint64)


def dice_matrix(packed_masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the Dice of every two masks, as (masks, masks). They come from `pack_mask`, with one support."""
    words = np.array(packed_masks)
    shared = np.zeros((len(words), len(words)), np.int64)
    for row, mask in enumerate(words):
        shared[row, row:] = shared[row:, row] = np.bitwise_count(mask & words[row:]).sum(axis=1)
    total = np.add.outer(shared.diagonal(), shared.diagonal())
    return np.divide(2 * shared, total, out=np.ones(shared.shape), where=total > 0)


def dice_between(masks: Sequence[Runs]) -> np.ndarray:
    """Return the `dice_matrix` of masks that are few enough to be held together."""
    support = Runs.union(masks)
    return dice_matrix([pack_mask(mask, support) for mask in masks])


def mean_pairwise_dice(dice: np.ndarray) -> float:
    """Average a `dice_matrix` over the pairs of different masks. With one mask, the result is NaN."""
    if len(dice) < 2:
        return math.nan
    return float(dice[np.triu_indices(len(dice), k=1)].mean())


def rater_scores(
    *, predicted: np.ndarray, members: Sequence[np.ndarray], raters: Sequence[np.ndarray]
) -> dict[str, float]:
    """Compare a model with the raters of one scan, and the raters with each other.

    Args:
        predicted: the model's mask.
        members: the mask of each member. For a model that has none, pass its one mask.
        raters: the mask of each rater; at least one.

    Returns:
        `ged`, the generalised energy distance 2 E d(member, rater) - E d(rater, rater') - E d(member, member'), where
        d = 1 - Dice, each mask is also paired with itself, and no root is taken; `rater_dice`, the mean Dice between
        two raters (NaN with one); and `model_rater_dice`, the mean Dice between the model's mask and a rater.
    """
    dice = dice_between([Runs.of_indices(mask) for mask in (predicted, *members, *raters)])
    member = slice(1, 1 + len(members))
    rater = slice(1 + len(members), None)
    distance = 1 - dice
    ged = 2 * distance[member, rater].mean() - distance[rater, rater].mean() - distance[member, member].mean()
    return {
        "ged": float(ged),
        "rater_dice": mean_pairwise_dice(dice[rater, rater]),
        "model_rater_dice": float(dice[0, rater].mean()),
    }


def outline_band(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return an uncertainty map from a mask (z, y, x) alone: b (1 - b), where b is the mask blurred by a Gaussian.

    Its standard deviation is the smallest of the voxel's sizes `spacing` (z, y, x). The NCC has to beat this map.
    """
    from scipy.ndimage import gaussian_filter  # slow to import, and only `report` needs it

    blurred = gaussian_filter(mask.astype(np.float32), spacing.min() / spacing)
    return blurred * (1 - blurred)


def rater_ncc(raters: Sequence[np.ndarray], uncertainty: np.ndarray) -> float:
    """Return the normalised cross-correlation (NCC) between the raters' variance and a map of predicted uncertainty.

    Args:
        raters: the mask of each rater, as indices into the flattened map.
        uncertainty: a map such as the members' variance. All its voxels count, including the background.

    Returns:
        Pearson's correlation over voxels, or NaN if either map is constant, as it is when the raters agree everywhere.
    """
    votes = np.zeros(uncertainty.size, np.float32)
    for mask in raters:
        votes[mask] += 1
    disagreement = votes * (len(raters) - votes)  # This is the variance times a constant, in exact whole numbers.
    if np.ptp(disagreement) == 0 or np.ptp(uncertainty) == 0:
        return math.nan
    return float(np.corrcoef(disagreement, uncertainty.ravel())[0, 1])
