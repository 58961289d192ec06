"""Mean, variance, entropy and mutual information over members, in memory that does not grow with the members."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.uncertainty.storage import Array, Workspace

_TINY = 1e-30
SHARE_FLOOR = 0.01
"""`between_fold_share` sums over the voxels whose mean probability exceeds this."""


def entropy(xp: Any, foreground: Array, *, regions: bool) -> Array:
    """Return the entropy in nats of foreground probabilities (labels, ...), using the array library `xp`.

    Exclusive labels and their background have one entropy together, of shape (1, ...). Regions have one each.
    """

    def p_log_p(p: Array) -> Array:
        return p * xp.log(p.clip(_TINY, 1))

    # Subtracting from 0 gives 0.0 for a certain voxel, where negating would give -0.0.
    if regions or len(foreground) == 1:
        return 0 - p_log_p(foreground) - p_log_p(1 - foreground)
    return (0 - p_log_p(foreground).sum(0) - p_log_p((1 - foreground.sum(0)).clip(0, 1)))[None]


def activate(xp: Any, logits: Array, *, regions: bool) -> Array:
    """Turn logits (heads, ...) into probabilities: by the softmax over the heads, or by the sigmoid for regions."""
    if regions:
        return 1 / (1 + xp.exp(-logits.clip(-88, 88)))
    exponentials = xp.exp(logits - xp.amax(logits, 0))
    return exponentials / exponentials.sum(0)


def recover_logits(xp: Any, probabilities: Array, *, regions: bool) -> Array:
    """Return logits (heads, ...) that `activate` turns into these probabilities, as far as float32 has kept them."""
    logits = xp.log(probabilities.clip(1e-44, 1))
    return logits - xp.log((1 - probabilities).clip(2**-25, 1)) if regions else logits


class RunningMoments:
    """The moments of members' foreground probabilities, by Welford's update, one slab of one member at a time.

    Call `next_member` and then `add` for each of its slabs. After `finish`, the maps can be read: each method takes a
    slice of the labels and a slice of the rows along z, and returns a float32 array (labels, rows, y, x).

    Args:
        shape: (labels, z, y, x).
        workspace: where the moments live.
        regions: whether each label has a probability of its own. Otherwise the labels exclude each other.
        groups: the trained fold of each member, with the members of a fold next to each other, or empty if unknown.
        logits: whether the mean of the logits is kept too.

    Attributes:
        count: the number of members so far.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        workspace: Workspace,
        *,
        regions: bool,
        groups: Sequence[Hashable] = (),
        logits: bool = False,
    ) -> None:
        self.shape, self.regions, self.groups, self.has_logits = shape, regions, list(groups), logits
        self.count = 0
        self._workspace = workspace
        shapes = {"mean": shape, "squares": shape, "entropy": (shape[0] if regions else 1, *shape[1:])}
        if 1 < len(set(groups)) < len(groups):
            shapes |= {"earlier_mean": shape, "between_squares": shape}
        if logits:
            shapes["logits"] = shape
        self._stores = dict(zip(shapes, workspace.allocate(list(shapes.values())), strict=True))

    def next_member(self) -> None:
        """Begin a new member."""
        self.count += 1

    def add(self, rows: slice, foreground: Array, logits: Array | None = None) -> None:
        """Add one slab of the current member: its probabilities (labels, rows, y, x), and its logits (heads, ...)."""
        deviation = foreground - self._stores["mean"][:, rows]
        mean = self._increase("mean", rows, deviation / self.count)
        self._increase("squares", rows, deviation * (foreground - mean))
        self._increase("entropy", rows, entropy(self._workspace.xp, foreground, regions=self.regions))
        if self.has_logits and logits is not None:
            self._increase("logits", rows, logits if self.regions else logits[1:] - logits[:1])
        if "between_squares" in self._stores and self._is_last_of_group():
            # A group of b members that moves the mean of the a before it by d adds a (a + b) d^2 / b (Chan's formula).
            before = self.groups.index(self.groups[self.count - 1])
            shift = mean - self._stores["earlier_mean"][:, rows]
            self._increase("between_squares", rows, shift * shift * (before * self.count / (self.count - before)))
            self._stores["earlier_mean"][:, rows] = mean

    def _is_last_of_group(self) -> bool:
        return self.groups[self.count - 1] not in self.groups[self.count :]

    def _increase(self, name: str, rows: slice, amount: Array) -> Array:
        values = self._stores[name][:, rows]
        values += amount
        self._stores[name][:, rows] = values  # free for a view, and the write-back for a store elsewhere
        return values

    def finish(self) -> None:
        """Move the moments to the host, which frees the device for the next case."""
        self._stores.pop("earlier_mean", None)
        self._stores = {name: self._workspace.to_host(store) for name, store in self._stores.items()}

    def mean(self, labels: slice, rows: slice) -> np.ndarray:
        """Return the mean of the members' probabilities."""
        return self._stores["mean"][labels, rows]

    def mean_logit(self, labels: slice, rows: slice) -> np.ndarray:
        """Return the mean of the members' logits. For exclusive labels, that of the background is subtracted."""
        return self._stores["logits"][labels, rows] / self.count

    def activated_mean_logit(self, labels: slice, rows: slice) -> np.ndarray:
        """Return the probability that the mean logits give, which is how stock nnU-Net averages its folds."""
        if self.regions:
            return activate(np, self.mean_logit(labels, rows), regions=True)
        foreground = self.mean_logit(slice(None), rows)
        heads = np.concatenate([np.zeros_like(foreground[:1]), foreground])
        return activate(np, heads, regions=False)[1:][labels]

    def variance(self, labels: slice, rows: slice) -> np.ndarray:
        """Return the variance of the members' probabilities, divided by their number."""
        return self._stores["squares"][labels, rows] / self.count

    def entropy(self, labels: slice, rows: slice) -> np.ndarray:
        """Return the entropy of the mean probability, in nats. Exclusive labels share one, whatever `labels` says."""
        return entropy(np, self.mean(labels if self.regions else slice(None), rows), regions=self.regions)

    def mutual_information(self, labels: slice, rows: slice) -> np.ndarray:
        """Return the entropy of the mean minus the mean of the members' entropies, with the shape of `entropy`."""
        mean_entropy = self._stores["entropy"][labels if self.regions else slice(None), rows] / self.count
        return np.maximum(self.entropy(labels, rows) - mean_entropy, 0)

    def between_fold_share(self) -> np.ndarray:
        """Return each label's share of the variance that lies between groups; NaN without two groups or a variance."""
        if len(set(self.groups)) < 2:
            return np.full(self.shape[0], np.nan)
        total = self._sum_where_likely("squares")
        # Where each group has one member, all of the variance lies between groups.
        between = self._sum_where_likely("between_squares") if "between_squares" in self._stores else total
        return np.minimum(between / np.where(total > 0, total, np.nan), 1)

    def _sum_where_likely(self, name: str) -> np.ndarray:
        """Sum a store, for each label, over the voxels whose mean probability exceeds `SHARE_FLOOR`."""
        sums = np.zeros(self.shape[0])
        for rows in Workspace().slabs(self.shape):
            likely = self.mean(slice(None), rows) > SHARE_FLOOR
            for label, values in enumerate(self._stores[name][:, rows]):
                sums[label] += values[likely[label]].sum(dtype=np.float64)
        return sums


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

    >>> moments = ensemble_moments([np.array([0.2]), np.array([0.6])], regions=True)
    >>> print(moments.mean.round(3), moments.variance.round(3))
    [0.4] [0.04]
    """
    # `RunningMoments` holds only the foreground, so a background gets one of its own, first in this list.
    running: list[RunningMoments] = []
    shape: tuple[int, ...] = ()
    for number, member in enumerate(members):
        values = np.asarray(member, np.float32)
        if number == 0:
            shape = values.shape
        _check_member(values, number, shape, regions=regions)
        parts = [values.reshape(1, -1)] if regions else np.split(values.reshape(len(values), -1), [1])
        if number == 0:
            running = [RunningMoments(part.shape, Workspace(), regions=regions) for part in parts]
        for moments, part in zip(running, parts, strict=True):
            moments.next_member()
            for rows in Workspace().slabs(moments.shape):
                moments.add(rows, part[:, rows])
    if not running or running[0].count < 2:
        raise UserError("Variance and mutual information need at least two members.")

    foreground, everything = running[-1], (slice(None), slice(None))
    entropy_shape = shape if regions else shape[1:]
    return Moments(
        mean=np.concatenate([moments.mean(*everything) for moments in running]).reshape(shape),
        variance=np.concatenate([moments.variance(*everything) for moments in running]).reshape(shape),
        entropy=foreground.entropy(*everything).reshape(entropy_shape),
        mutual_information=foreground.mutual_information(*everything).reshape(entropy_shape),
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
