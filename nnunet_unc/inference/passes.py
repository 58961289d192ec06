"""A budget of forward passes, dealt over folds, then over checkpoints and dropout samples, then over views."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from nnunet_unc.inference.members import Member
from nnunet_unc.inference.views import View, balanced_mirrors

MIN_FAST_PASSES = 10


def count_passes(members: Sequence[Member]) -> int:
    """Return the number of forward passes that these members take for each tile."""
    return sum(len(member.view.mirrors) for member in members)


def fast_passes(members: Sequence[Member]) -> int:
    """Return the budget of `--fast` for the members of the full computation.

    All of them get the same number of passes: one, or as many as make `MIN_FAST_PASSES` together. It is never more
    than the full computation takes.
    """
    return min(len(members) * math.ceil(MIN_FAST_PASSES / len(members)), count_passes(members))


def deal_passes(members: Sequence[Member], passes: int) -> list[Member]:
    """Turn the members of the full computation into `passes` members of one forward pass each, in the same order.

    The mirrors go round from member to member, so that each is used equally often. A checkpoint or a sample gets
    variations only once it has had every mirror, and no variation is used twice.
    """
    folds = [list(fold) for _, fold in itertools.groupby(members, lambda member: member.fold_folder)]
    turns, variations = itertools.count(), itertools.count(1)
    dealt = []
    for fold, fold_passes in zip(folds, _shares(passes, len(folds)), strict=True):
        for member, member_passes in zip(fold, _shares_within_fold(fold_passes, fold), strict=True):
            mirrors = balanced_mirrors(max(member.view.mirrors, key=len))
            for number in range(member_passes):
                mirror = mirrors[next(turns) % len(mirrors)]
                variation = 0 if number < len(mirrors) else next(variations)
                dealt.append(dataclasses.replace(member, view=View((mirror,), variation), is_single_pass=True))
    return dealt


def _shares(total: int, parts: int) -> list[int]:
    """Split a number as evenly as possible. The larger shares are evenly spaced, and the last is one of them.

    >>> _shares(2, 6), _shares(7, 3)
    ([0, 0, 1, 0, 0, 1], [2, 2, 3])
    """
    return [total * (part + 1) // parts - total * part // parts for part in range(parts)]


def _shares_within_fold(passes: int, fold: Sequence[Member]) -> list[int]:
    """Split a fold's passes over its checkpoints, and those of each checkpoint over its dropout samples."""
    samples = [len(list(group)) for _, group in itertools.groupby(fold, lambda member: member.checkpoint)]
    by_checkpoint = zip(_shares(passes, len(samples)), samples, strict=True)
    return [share for checkpoint_passes, count in by_checkpoint for share in _shares(checkpoint_passes, count)]


def mirrors_as_members(members: Sequence[Member]) -> list[Member]:
    """Make a member of each mirror of each member. That takes no more passes, and gives one checkpoint a variance."""
    return [part for member in members for part in _mirrors_of(member)]


def _mirrors_of(member: Member) -> list[Member]:
    if len(member.view.mirrors) == 1:
        return [member]
    return [dataclasses.replace(member, view=View((mirror,)), is_single_pass=True) for mirror in member.view.mirrors]
