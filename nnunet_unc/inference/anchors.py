"""The anchor scheme of `--fast`: a member runs on few mirrors, and takes the others from its group's mean weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from nnunet_unc.inference.device import free_bytes
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.sliding_window import SlidingWindowPredictor
from nnunet_unc.inference.tiles import Mirror
from nnunet_unc.uncertainty.storage import Array

AnchorGroup = tuple[Member, ...]
"""Members from one unbroken part of one training run. The mean of their weights is their anchor."""


def _continues(before: Member, member: Member) -> bool:
    earlier, later = before.checkpoint, member.checkpoint
    if earlier == later:  # dropout samples
        return True
    if before.fold_folder != member.fold_folder or earlier.epoch is None or later.epoch is None:
        return False
    if later.record:
        cycle = later.record.settings.cycle_epochs
        return (earlier.epoch - 1) // cycle == (later.epoch - 1) // cycle
    return later.epoch == earlier.epoch + 1  # another trainer may have restarted in any gap


def anchor_groups(members: Sequence[Member]) -> list[AnchorGroup]:
    """Cut the members wherever the fold or the seed changes or the learning rate may have restarted."""
    groups: list[AnchorGroup] = []
    for member in members:
        if groups and _continues(groups[-1][-1], member):
            groups[-1] += (member,)
        else:
            groups.append((member,))
    return groups


def mirror_sets(mirrors: Sequence[Mirror], size: int) -> list[list[Mirror]]:
    """Split `mirror_combinations` into sets of `size`, which the members take in turn.

    A set of two or four flips each axis as often as not, so what a flip does to one member largely cancels within it.

    >>> mirror_sets([(), (0,), (1,), (0, 1)], 2)
    [[(), (0, 1)], [(0,), (1,)]]
    """
    if size == 4:
        return [[mirror for mirror in mirrors if len(mirror) % 2 == odd] for odd in (0, 1)]
    return [[mirrors[number], mirrors[-1 - number]][:size] for number in range(len(mirrors) // size)]


def _passes(group: AnchorGroup, size: int) -> int:
    """Count the forward passes for each tile if the anchor runs on all mirrors, and each member on `size`."""
    return len(group) * size + len(group[0].view)


def saving_sizes(group: AnchorGroup) -> list[int]:
    """Return the numbers of mirrors a member that take fewer passes than the full computation, the fewest first."""
    return [size for size in (1, 2, 4) if _passes(group, size) < len(group) * len(group[0].view)]


def _mean_weights(group: AnchorGroup) -> dict[str, Tensor]:
    """Average the state dicts, with batch norm's running statistics. The check finds out if that does not do."""
    first, *others = dict.fromkeys(member.checkpoint for member in group)
    total = {
        key: value.float().clone() if value.is_floating_point() else value for key, value in first.weights().items()
    }
    floats = [key for key, value in total.items() if value.is_floating_point()]
    for checkpoint in others:
        weights = checkpoint.weights()
        for key in floats:
            total[key] += weights[key]
    return total | {key: total[key].div_(1 + len(others)) for key in floats}


class AnchorScheme:
    """The logits of the anchored members on one image. A group's members must be asked for in their order.

    A member runs on a set m of mirrors, and its logits are the anchor's mean over all mirrors + member(m) - anchor(m).
    Blending is linear, so this is done on whole images.

    Args:
        members: All members that are run.
        sizes: For each anchored group, the number of mirrors that a member runs on.
    """

    def __init__(self, members: Sequence[Member], sizes: Mapping[AnchorGroup, int]) -> None:
        anchored = {group: sizes[group] for group in anchor_groups(members) if group in sizes}
        self._groups = {member: (group, size) for group, size in anchored.items() for member in group}
        self._anchor_logits: list[Array] = []
        self.passes_per_tile = sum(_passes(group, size) for group, size in anchored.items())
        self.passes_per_tile += sum(len(member.view) for member in members if member not in self)

    def __contains__(self, member: Member) -> bool:
        return member in self._groups

    def logits(self, window: SlidingWindowPredictor, member: Member) -> Iterator[Tensor]:
        """Yield an anchored member's logits, as `window.logits` does for any other."""
        group, size = self._groups[member]
        sets = mirror_sets(group[0].view, size)
        if member == group[0]:
            self._anchor_logits = _run_anchor(window, group, sets)
        anchor_mean, *anchor_on_set = self._anchor_logits
        turn = group.index(member) % len(sets)
        slabs = window.logits(replace(member, view=tuple(sets[turn])))
        for rows, slab in zip(window.workspace.slabs(window.logits_shape), slabs, strict=True):
            yield slab.sub_(anchor_on_set[turn][:, rows]).add_(anchor_mean[:, rows])
        if member == group[-1]:
            self._anchor_logits = []


def _run_anchor(window: SlidingWindowPredictor, group: AnchorGroup, sets: Sequence[Sequence[Mirror]]) -> list[Array]:
    """Return the anchor's logits: their mean over all mirrors, and then those for each set that a member takes."""
    workspace = replace(window.workspace, room=min(window.workspace.room, free_bytes(window.workspace.device) // 3))
    mean, *on_set = workspace.allocate([window.logits_shape] * (1 + min(len(sets), len(group))))
    key = " ".join(dict.fromkeys(member.weights_key for member in group))
    window.network.load_weights(key, lambda: _mean_weights(group), group[0], keep=window.memory.keep_weights)
    for turn, mirrors in enumerate(sets):
        for rows, slab in zip(workspace.slabs(window.logits_shape), window.blend(mirrors), strict=True):
            mean[:, rows] += slab / len(sets)
            if turn < len(on_set):
                on_set[turn][:, rows] = slab
    return [mean, *on_set]
