"""The check of `--fast`: on the most uncertain tiles, the anchor scheme against the full computation."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunet_unc.inference.anchors import Stretch, saving_sizes
from nnunet_unc.inference.sliding_window import SlidingWindowPredictor
from nnunet_unc.inference.tiles import Mirror
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.uncertainty.moments import SHARE_FLOOR, activate

MIN_DICE, MIN_CORRELATION, VARIANCE_TOLERANCE = 0.995, 0.99, 0.05
_TILES, _TILE_VOXELS = (2, 64), 2**18
_VALUES = 2**21  # of each member; more are sampled
_MIN_VOXELS = 100
_SPARE_VOXELS = 2  # in a small mask, a voxel that lies right on the threshold says nothing about Dice


def most_uncertain(tiles: Iterable[tuple[Tensor, Tensor]], patch: Sequence[int], labels: LabelScheme) -> Tensor:
    """From tiles and their logits, a few as one image (channels, z, y, x), which a step size of 1 cuts apart again."""

    def scored() -> Iterator[tuple[float, Tensor]]:
        for tile, logits in tiles:
            probabilities = activate(torch, logits, regions=labels.regions)
            yield float((probabilities * (1 - probabilities)).sum()), tile.to("cpu", copy=True)

    count = int(np.clip(_TILE_VOXELS // math.prod(patch), *_TILES))
    return torch.cat([tile for _, tile in heapq.nlargest(count, scored(), key=lambda pair: pair[0])], 1)


@dataclass(frozen=True)
class Agreement:
    """Variances are compared where the full mean exceeds 0.01."""

    voxels: int
    dice: float | None
    variance_correlation: float | None
    variance_ratio: float | None
    holds: bool

    @classmethod
    def of(cls, full: np.ndarray, fast: np.ndarray, labels: LabelScheme) -> "Agreement":
        """Each is the members' mean probability and mean squared probability, (2, labels, voxels)."""
        counted = full[0] > SHARE_FLOOR
        exact, short = ((each[1] - each[0] ** 2)[counted] for each in (full, fast))
        if counted.sum() < _MIN_VOXELS or not exact.std() * short.std() > 0:
            return cls(int(counted.sum()), None, None, None, False)
        masks = [labels.binarize(each[0], [0.5] * len(labels.names)) for each in (full, fast)]
        differing, total = int((masks[0] != masks[1]).sum()), int(sum(mask.sum() for mask in masks))
        correlation, ratio = float(np.corrcoef(exact, short)[0, 1]), float(short.sum() / exact.sum())
        holds = differing <= max((1 - MIN_DICE) * total, _SPARE_VOXELS) and correlation >= MIN_CORRELATION
        holds = holds and abs(ratio - 1) <= VARIANCE_TOLERANCE
        return cls(len(exact), 1 - differing / max(total, 1), correlation, ratio, holds)


def check(
    sweep: SlidingWindowPredictor, groups: Mapping[Stretch, Sequence[Mirror]], labels: LabelScheme
) -> tuple[dict[Stretch, int], dict[str, Any]]:
    """How many mirrors the members of each anchored group need, and the agreement with one mirror and with those.

    The limits are for the ensemble's maps. While they are missed, the group that is furthest off gets twice the
    mirrors, and in the end the full computation.
    """
    members = sum(map(len, groups))

    def moments(stretch: Stretch, size: int) -> np.ndarray:
        total: Any = 0
        for slabs in sweep.members(stretch, groups[stretch], size):
            logits = torch.cat([slab.flatten(1) for slab in slabs], 1)
            stride = next(
                n for n in itertools.count(-(-logits.numel() // _VALUES)) if math.gcd(n, logits.shape[1]) == 1
            )
            probabilities = activate(torch, logits[:, ::stride], regions=labels.regions)[labels.first_head :]
            values = probabilities.cpu().numpy().astype(float)
            total += np.array([values, values**2]) / members
        return total

    full: Any = 0
    exact, untried = {}, {}
    for stretch, mirrors in groups.items():
        full += (own := moments(stretch, len(mirrors)))
        if saving := saving_sizes(len(stretch), len(mirrors)):
            exact[stretch], untried[stretch] = own.astype(np.float32), iter(saving)
    sizes: dict[Stretch, int] = {}
    errors: dict[Stretch, np.ndarray] = {}

    def step_up(stretch: Stretch) -> None:
        if size := next(untried[stretch], None):
            sizes[stretch], errors[stretch] = size, (moments(stretch, size) - exact[stretch]).astype(np.float32)
        else:
            del sizes[stretch], errors[stretch]

    def distance(stretch: Stretch) -> float:
        """To first order, a group's error moves the mean by e0 and the variance by e1 - 2 mean e0."""
        mean, square = errors[stretch]
        return float(np.abs(mean).sum() + np.abs(square - 2 * full[0] * mean).sum())

    for stretch in untried:
        step_up(stretch)
    first = used = Agreement.of(full, full + sum(errors.values()), labels)
    if first.dice is None:  # nothing to judge by
        sizes.clear()
    while sizes and not used.holds:
        step_up(max(sizes, key=distance))
        used = Agreement.of(full, full + sum(errors.values()), labels)
    return sizes, {"one_mirror": asdict(first), "as_used": asdict(used) if sizes else None}
