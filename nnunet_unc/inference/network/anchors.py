"""Which members may share an anchor, and its weights."""

from collections.abc import Sequence

from torch import Tensor

from nnunet_unc.inference.network.members import Member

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


def passes(members: int, mirrors: int, *, anchored: bool) -> int:
    """Forward passes for each tile."""
    return members + mirrors if anchored else members * mirrors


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
