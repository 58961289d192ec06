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
    """In nats, from foreground probabilities (labels, ...): (1, ...) for exclusive labels, else one for each region."""

    def p_log_p(p: Array) -> Array:
        return p * xp.log(p.clip(_TINY, 1))

    if regions or len(foreground) == 1:
        return 0 - p_log_p(foreground) - p_log_p(1 - foreground)
    return (0 - p_log_p(foreground).sum(0) - p_log_p((1 - foreground.sum(0)).clip(0, 1)))[None]


def activate(xp: Any, logits: Array, *, regions: bool) -> Array:
    """Softmax over the first axis, or the sigmoid for regions."""
    if regions:
        return 1 / (1 + xp.exp(-logits.clip(-88, 88)))
    exponentials = xp.exp(logits - xp.amax(logits, 0))
    return exponentials / exponentials.sum(0)


def recover_logits(xp: Any, probabilities: Array, *, regions: bool) -> Array:
    """Logits that `activate` turns into these probabilities, as far as float32 has kept them."""
    logits = xp.log(probabilities.clip(1e-44, 1))
    return logits - xp.log((1 - probabilities).clip(2**-25, 1)) if regions else logits


class RunningMoments:
    """Welford's update of foreground probabilities (labels, z, y, x), a slab of z at a time.

    `groups` names each member's training run (its fold), with the members of a run next to each other, or is empty.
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
        self.shape, self.regions, self.groups = shape, regions, list(groups)
        self.count = 0
        self._workspace = workspace
        shapes = {"mean": shape, "squares": shape, "entropy": (shape[0] if regions else 1, *shape[1:])}
        if 1 < len(set(groups)) < len(groups):
            shapes |= {"earlier_mean": shape, "between_squares": shape}
        if logits:
            shapes["logits"] = (shape[0] + (not regions), *shape[1:])
        self._stores = dict(zip(shapes, workspace.allocate(list(shapes.values())), strict=True))

    def next_member(self) -> None:
        self.count += 1

    def add(self, rows: slice, foreground: Array, logits: Array | None = None) -> None:
        """Add one slab of the current member."""
        deviation = foreground - self._stores["mean"][:, rows]
        mean = self._increase("mean", rows, deviation / self.count)
        self._increase("squares", rows, deviation * (foreground - mean))
        self._increase("entropy", rows, entropy(self._workspace.xp, foreground, regions=self.regions))
        if "logits" in self._stores:
            self._increase("logits", rows, logits)
        if "between_squares" in self._stores and self.groups[self.count - 1] not in self.groups[self.count :]:
            # A group of b members that moves the mean of the a before it by d adds a (a + b) d^2 / b (Chan's formula).
            before = self.groups.index(self.groups[self.count - 1])
            shift = mean - self._stores["earlier_mean"][:, rows]
            self._increase("between_squares", rows, shift * shift * (before * self.count / (self.count - before)))
            self._stores["earlier_mean"][:, rows] = mean

    def _increase(self, name: str, rows: slice, amount: Array) -> Array:
        values = self._stores[name][:, rows]
        values += amount
        self._stores[name][:, rows] = values  # free for a view, and the write-back for a store elsewhere
        return values

    def finish(self) -> None:
        """Move to the host, which frees the device for the next case. The methods below then give NumPy arrays."""
        self._stores.pop("earlier_mean", None)
        self._stores = {name: self._workspace.to_host(store) for name, store in self._stores.items()}

    def mean(self, labels: slice, rows: slice) -> np.ndarray:
        return self._stores["mean"][labels, rows]

    def probability(self, labels: slice, rows: slice) -> np.ndarray:
        """The mean, or the activation of the mean logits if those were asked for."""
        if "logits" not in self._stores:
            return self.mean(labels, rows)
        if self.regions:
            return activate(np, self._stores["logits"][labels, rows] / self.count, regions=True)
        return activate(np, self._stores["logits"][:, rows] / self.count, regions=False)[1:][labels]

    def variance(self, labels: slice, rows: slice) -> np.ndarray:
        return self._stores["squares"][labels, rows] / self.count

    def entropy(self, labels: slice, rows: slice) -> np.ndarray:
        """Of the mean. `labels` matters only for regions."""
        return entropy(np, self.mean(labels if self.regions else slice(None), rows), regions=self.regions)

    def mutual_information(self, labels: slice, rows: slice) -> np.ndarray:
        mean_entropy = self._stores["entropy"][labels if self.regions else slice(None), rows] / self.count
        return np.maximum(self.entropy(labels, rows) - mean_entropy, 0)

    def between_fold_share(self) -> np.ndarray:
        """For each label, the part of the variance that lies between groups. NaN without two groups or any variance."""
        total, between = np.zeros((2, self.shape[0]))
        if len(set(self.groups)) > 1:
            for rows in Workspace().slabs(self.shape):
                counted = self.mean(slice(None), rows) > SHARE_FLOOR
                for sums, name in ((total, "squares"), (between, "between_squares")):
                    squares = self._stores.get(name, self._stores["squares"])[:, rows]
                    sums += [
                        values[where].sum(dtype=np.float64) for values, where in zip(squares, counted, strict=True)
                    ]
        return np.minimum(between / np.where(total > 0, total, np.nan), 1)


@dataclass(frozen=True)
class Moments:
    """Float32 maps over members. `mean` and `variance` have a member's shape; so have the other two for regions."""

    mean: np.ndarray
    variance: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray


def ensemble_moments(members: Iterable[np.ndarray], *, regions: bool = False) -> Moments:
    """Moments of members' probabilities, which may come from a generator.

    Each member is (classes, ...) with the background first, as nnU-Net saves it. With `regions`, every value is a
    probability of its own and any shape will do, such as that of one lesion probability map.

    >>> moments = ensemble_moments([np.array([0.2]), np.array([0.6])], regions=True)
    >>> print(moments.mean.round(3), moments.variance.round(3))
    [0.4] [0.04]
    """
    running, shape = None, None
    for number, member in enumerate(members):
        values = np.asarray(member, np.float32)
        if values.shape != (shape := shape or values.shape):
            raise UserError(f"Member {number} has shape {values.shape}, but the first has {shape}.")
        if not values.size or not 0 <= values.min() <= values.max() <= 1:
            raise UserError(f"Member {number} is empty or has values outside [0, 1]. Pass probabilities, not logits.")
        if not regions and (len(values) < 2 or np.abs(values.sum(axis=0) - 1).max() > 0.01):
            raise UserError(
                f"The classes of member {number} do not sum to 1. Put all classes, the background first, on the first "
                "axis, or pass regions=True."
            )
        flat = values.reshape(1 if regions else len(values), -1)
        if running is None:
            # Result folders have no background map, so the background needs moments of its own here.
            running = RunningMoments(flat.shape if regions else flat[1:].shape, Workspace(), regions=regions)
            background = None if regions else RunningMoments(flat[:1].shape, Workspace(), regions=True)
        parts = [(running, flat)] if background is None else [(background, flat[:1]), (running, flat[1:])]
        for moments, part in parts:
            moments.next_member()
            for rows in Workspace().slabs(moments.shape):
                moments.add(rows, part[:, rows])
    if running is None or shape is None or running.count < 2:
        raise UserError("Variance and mutual information need at least two members.")
    whole, entropy_shape = (slice(None), slice(None)), shape if regions else shape[1:]
    return Moments(
        np.concatenate([moments.mean(*whole) for moments, _ in parts]).reshape(shape),
        np.concatenate([moments.variance(*whole) for moments, _ in parts]).reshape(shape),
        running.entropy(*whole).reshape(entropy_shape),
        running.mutual_information(*whole).reshape(entropy_shape),
    )
