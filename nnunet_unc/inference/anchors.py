"""Which members may share an anchor, its weights, and the mirrors that each member then runs on."""

from collections.abc import Sequence

from torch import Tensor

from nnunet_unc.inference.members import Member
from nnunet_unc.inference.tiles import Mirror

Stretch = tuple[Member, ...]
"""Members from one unbroken stretch of one training run."""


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


def stretches(members: Sequence[Member]) -> list[Stretch]:
    """The members in order, cut wherever the fold or the seed changes or the learning rate may have restarted."""
    found: list[Stretch] = []
    for member in members:
        if found and _continues(found[-1][-1], member):
            found[-1] += (member,)
        else:
            found.append((member,))
    return found


def mirror_sets(mirrors: Sequence[Mirror], size: int) -> list[list[Mirror]]:
    """`mirror_combinations` in sets of `size`, which the members take in turn.

    A set of two or four flips each axis as often as not, so what a flip does to one member largely cancels within it.

    >>> mirror_sets([(), (0,), (1,), (0, 1)], 2)
    [[(), (0, 1)], [(0,), (1,)]]
    """
    if size == len(mirrors):
        return [list(mirrors)]
    if size == 4:
        return [[mirror for mirror in mirrors if len(mirror) % 2 == odd] for odd in (0, 1)]
    return [[mirrors[number], mirrors[-1 - number]][:size] for number in range(len(mirrors) // size)]


def passes(members: int, mirrors: int, size: int) -> int:
    """Forward passes for each tile, if each member runs on `size` mirrors. On all of them it needs no anchor."""
    return members * size + (mirrors if size < mirrors else 0)


def saving_sizes(members: int, mirrors: int) -> list[int]:
    """The numbers of mirrors for each member that take fewer passes than the full computation, the fewest first."""
    return [size for size in (1, 2, 4) if passes(members, mirrors, size) < members * mirrors]


def mean_weights(stretch: Stretch) -> dict[str, Tensor]:
    """Batch norm's running statistics are averaged too; the check finds out if that does not do."""
    first, *others = dict.fromkeys(member.checkpoint for member in stretch)
    total = {
        key: value.float().clone() if value.is_floating_point() else value for key, value in first.weights().items()
    }
    floats = [key for key, value in total.items() if value.is_floating_point()]
    for checkpoint in others:
        weights = checkpoint.weights()
        for key in floats:
            total[key] += weights[key]
    return total | {key: total[key].div_(1 + len(others)) for key in floats}
