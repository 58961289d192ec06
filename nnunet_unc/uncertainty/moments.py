"""The formulas of the mean, the variance, the entropy and the mutual information, for NumPy and for torch alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.uncertainty.workspace import Array, Workspace

_TINY = 1e-30
SHARE_FLOOR = 0.01
"""`between_fold_share` sums over the voxels whose mean probability exceeds this."""


def entropy(xp: Any, foreground: Array, *, regions: bool) -> Array:
    """Return the entropy in nats of foreground probabilities (labels, ...), using the array library `xp`.

    Exclusive labels and their background have one entropy together, of shape (1, ...). Regions have one each.
    """

    def p_log_p(p: Array) -> Array:
        terms = p.clip(_TINY, 1)
        xp.log(terms, out=terms)
        terms *= p
        return terms

    # Subtracting from 0 gives 0.0 for a certain voxel, where negating would give -0.0.
    if regions or len(foreground) == 1:
        return 0 - p_log_p(foreground) - p_log_p(1 - foreground)
    return (0 - p_log_p(foreground).sum(0) - p_log_p((1 - foreground.sum(0)).clip(0, 1)))[None]


def activate(xp: Any, logits: Array, *, regions: bool) -> Array:
    """Turn logits (heads, ...) into probabilities: by the softmax over the heads, or by the sigmoid for regions."""
    if regions:
        return 1 / (1 + xp.exp(-logits.clip(-88, 88)))
    probabilities = logits - xp.amax(logits, 0)
    xp.exp(probabilities, out=probabilities)
    probabilities /= probabilities.sum(0)
    return probabilities


def background_probability(foreground: Array) -> Array:
    """Return what exclusive classes (labels, ...) leave to the background.

    They are added in their order, so that every device, and `apply` from the stored maps, gets the same last bit.
    """
    return 1 - sum(foreground)


def argmax_labels(xp: Any, background: Array, foreground: Array, values: Array) -> Array:
    """Return the mask value of the most probable class. A tie goes to the lower one, as in nnU-Net.

    Args:
        xp: the array library.
        background: (...) the background's probability. Its mask value is 0.
        foreground: (labels, ...) the other classes' probabilities.
        values: their mask values as floats, ascending along the first axis, in a shape that broadcasts to that.

    Returns:
        The mask values (...), as floats.
    """
    # `argmax` along the first axis is many times slower in both libraries.
    highest = xp.amax(foreground, 0)
    penalties = xp.sign(highest - foreground)
    penalties *= 2**16
    penalties += values
    return xp.amin(penalties, 0) * xp.sign(highest - background).clip(0)


def recover_logits(xp: Any, probabilities: Array, *, regions: bool) -> Array:
    """Return logits (heads, ...) that `activate` turns into these probabilities, as far as float32 has kept them."""
    logits = xp.log(probabilities.clip(1e-44, 1))
    return logits - xp.log((1 - probabilities).clip(2**-25, 1)) if regions else logits


def welford_update(mean: Array, squares: Array, values: Array, count: int) -> None:
    """Add member number `count`, from 1, to the `mean` and the summed `squares` of the deviations, both in place."""
    deviation = values - mean
    mean += deviation / count
    deviation *= values - mean
    squares += deviation


def mutual_information(entropy_of_mean: Array, entropy_sum: Array, count: int) -> Array:
    """Return the entropy of the mean minus the mean of `count` members' entropies, which is never negative."""
    return (entropy_of_mean - entropy_sum / count).clip(0)


@dataclass(frozen=True)
class Moments:
    """An ensemble's float32 maps, as `ensemble_moments` returns them.

    Attributes:
        mean: the mean of the members' probabilities, with the shape of a member.
        variance: their variance, divided by their number, with the same shape.
        entropy: the entropy of the mean in nats. It lacks the axis of the classes, unless these are regions.
        mutual_information: that entropy minus the mean of the members' entropies, with the same shape.
    """

    mean: np.ndarray
    variance: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray


def ensemble_moments(members: Iterable[np.ndarray], *, regions: bool = False) -> Moments:
    """Compute the mean, the variance, the entropy and the mutual information of members' probabilities.

    Args:
        members: at least two arrays (classes, ...) with the background first, as nnU-Net saves them. They are read one
            at a time, so they may come from a generator.
        regions: every value is a probability of its own, and any shape will do, such as that of one lesion map.

    Returns:
        The four maps.

    Examples:
        >>> moments = ensemble_moments([np.array([0.2]), np.array([0.6])], regions=True)
        >>> print(moments.mean.round(3), moments.variance.round(3))
        [0.4] [0.04]
    """
    first_head = 0 if regions else 1
    count = 0
    shape: tuple[int, ...] = ()
    for count, member in enumerate(members, 1):
        values = np.asarray(member, np.float32)
        if count == 1:
            shape = values.shape
        _check_member(values, count - 1, shape, regions=regions)
        heads = values.reshape(1 if regions else len(values), -1)
        if count == 1:
            mean, squares = np.zeros((2, *heads.shape), np.float32)
            entropy_sum = np.zeros((1, heads.shape[1]), np.float32)
        for part in Workspace().slabs(heads.shape):
            welford_update(mean[:, part], squares[:, part], heads[:, part], count)
            entropy_sum[:, part] += entropy(np, heads[first_head:, part], regions=regions)
    if count < 2:
        raise UserError("Variance and mutual information need at least two members.")

    entropy_of_mean = entropy(np, mean[first_head:], regions=regions)
    entropy_shape = shape if regions else shape[1:]
    return Moments(
        mean=mean.reshape(shape),
        variance=(squares / count).reshape(shape),
        entropy=entropy_of_mean.reshape(entropy_shape),
        mutual_information=mutual_information(entropy_of_mean, entropy_sum, count).reshape(entropy_shape),
    )


def _check_member(values: np.ndarray, number: int, shape: tuple[int, ...], *, regions: bool) -> None:
    if values.shape != shape:
        raise UserError(f"Member {number} has shape {values.shape}, but the first has {shape}.")
    if not values.size or not 0 <= values.min() <= values.max() <= 1:
        raise UserError(f"Member {number} is empty or has values outside [0, 1]. Pass probabilities, not logits.")
    if not regions and (len(values) < 2 or np.abs(values.sum(axis=0) - 1).max() > 0.01):
        raise UserError(
            f"The classes of member {number} do not sum to 1. Put all classes, the background first, on the first "
            "axis, or pass regions=True."
        )
