"""The check of `--fast`: on the most uncertain tiles, the anchor scheme against the full computation."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunet_unc.inference.anchors import AnchorGroup, AnchorScheme, anchor_groups, saving_sizes
from nnunet_unc.inference.engine import Engine
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.memory import MemoryPlan
from nnunet_unc.inference.prepared_case import PreparedCase
from nnunet_unc.inference.sliding_window import SlidingWindowPredictor
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.uncertainty.moments import SHARE_FLOOR, activate

Check = dict[str, Any]
"""What the check found for one network, as run.json holds it. Members are given by their numbers in the ensemble."""
MIN_DICE, MIN_CORRELATION, VARIANCE_TOLERANCE = 0.995, 0.99, 0.05
_TILES, _TILE_VOXELS = (2, 64), 2**18
_VALUES = 2**21  # of each member; more are sampled
_MIN_VOXELS = 100
_SPARE_VOXELS = 2  # in a small mask, a voxel that lies right on the threshold says nothing about Dice


def check_members(
    engine: Engine, cases: Sequence[PreparedCase], members: Sequence[Member], all_members: Sequence[Member]
) -> list[Check]:
    """Check each series of `members` that share their network and their input, unless it has nothing to save."""
    numbers = {member: number for number, member in enumerate(all_members)}

    def check_series(groups: list[AnchorGroup], scout: Member, memory: MemoryPlan) -> Check:
        model, labels = scout.model, scout.model.dataset.labels
        window = functools.partial(
            SlidingWindowPredictor,
            engine.networks[model.network_key],
            step_size=1,
            workspace=memory.workspace(engine.device, None),
            memory=memory,
        )
        tiles = (tile for case in cases for tile in window(case.image(model)).tiles(scout))
        mosaic = most_uncertain(tiles, model.patch, labels)
        sizes, agreement = check(window(mosaic), groups, labels)
        return {
            "anchored": [[numbers[member] for member in group] for group in groups if group in sizes],
            "mirrors": [sizes[group] for group in groups if group in sizes],
            "in_full": [[numbers[member] for member in group] for group in groups if group not in sizes],
            "tiles": mosaic[0].numel() // math.prod(model.patch),
            **agreement,
        }

    checks = []
    for _, series in itertools.groupby(members, lambda member: (member.model.input_key, member.model.network_key)):
        groups = anchor_groups(list(series))
        if saving := [group for group in groups if saving_sizes(group)]:
            checks.append(engine.retry_on_oom(functools.partial(check_series, groups, saving[-1][-1])))
    return checks


def are_conclusive(checks: Sequence[Check]) -> bool:
    """Return whether each check had enough uncertain voxels to judge by."""
    return all(check["one_mirror"]["dice"] is not None for check in checks)


def anchored_groups(checks: Sequence[Check], all_members: Sequence[Member]) -> dict[AnchorGroup, int]:
    """Return the groups that the checks allow to be anchored, each with the number of mirrors for a member."""
    return {
        tuple(all_members[number] for number in numbers): size
        for check in checks
        for numbers, size in zip(check["anchored"], check["mirrors"], strict=True)
    }


def most_uncertain(tiles: Iterable[tuple[Tensor, Tensor]], patch: Sequence[int], labels: LabelScheme) -> Tensor:
    """Stack the most uncertain tiles into one image (channels, z, y, x), which a step size of 1 cuts apart again."""

    def scored() -> Iterator[tuple[float, Tensor]]:
        for tile, logits in tiles:
            probabilities = activate(torch, logits, regions=labels.regions)
            yield float((probabilities * (1 - probabilities)).sum()), tile.to("cpu", copy=True)

    count = int(np.clip(_TILE_VOXELS // math.prod(patch), *_TILES))
    return torch.cat([tile for _, tile in heapq.nlargest(count, scored(), key=lambda pair: pair[0])], 1)


@dataclass(frozen=True)
class Agreement:
    """How well the scheme matches the full computation. Variances are compared where the mean exceeds 0.01."""

    voxels: int
    dice: float | None
    variance_correlation: float | None
    variance_ratio: float | None
    holds: bool

    @classmethod
    def of(cls, full: np.ndarray, fast: np.ndarray, labels: LabelScheme) -> "Agreement":
        """Compare two arrays (2, labels, voxels) of the members' mean probability and mean squared probability."""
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
    window: SlidingWindowPredictor, groups: Sequence[AnchorGroup], labels: LabelScheme
) -> tuple[dict[AnchorGroup, int], dict[str, Any]]:
    """Return the mirrors that a member of each anchored group needs, and the agreement with one and with those.

    The limits are for the ensemble's maps. While they are missed, the group that is furthest off gets twice the
    mirrors, and in the end the full computation.
    """
    members = sum(map(len, groups))

    def moments(group: AnchorGroup, size: int | None) -> np.ndarray:
        total: Any = 0
        anchors = AnchorScheme(group, {group: size} if size else {})
        for member in group:
            slabs = anchors.logits(window, member) if member in anchors else window.logits(member)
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
    for group in groups:
        group_moments = moments(group, None)
        full += group_moments
        if saving := saving_sizes(group):
            exact[group], untried[group] = group_moments.astype(np.float32), iter(saving)
    sizes: dict[AnchorGroup, int] = {}
    errors: dict[AnchorGroup, np.ndarray] = {}

    def step_up(group: AnchorGroup) -> None:
        if size := next(untried[group], None):
            sizes[group], errors[group] = size, (moments(group, size) - exact[group]).astype(np.float32)
        else:
            del sizes[group], errors[group]

    def distance(group: AnchorGroup) -> float:
        """To first order, a group's error moves the mean by e0 and the variance by e1 - 2 mean e0."""
        mean, square = errors[group]
        return float(np.abs(mean).sum() + np.abs(square - 2 * full[0] * mean).sum())

    for group in untried:
        step_up(group)
    first = used = Agreement.of(full, full + sum(errors.values()), labels)
    if first.dice is None:  # nothing to judge by
        sizes.clear()
    while sizes and not used.holds:
        step_up(max(sizes, key=distance))
        used = Agreement.of(full, full + sum(errors.values()), labels)
    return sizes, {"one_mirror": asdict(first), "as_used": asdict(used) if sizes else None}
