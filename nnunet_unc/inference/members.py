"""The members of an ensemble: what one is, which ones the options ask for, and how a budget of passes is dealt."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from nnunet_unc.errors import UserError
from nnunet_unc.inference.views import View, balanced_mirrors, mirror_combinations
from nnunet_unc.io.files import digest
from nnunet_unc.models.checkpoints import Checkpoint
from nnunet_unc.models.folders import ModelFolder
from nnunet_unc.models.folds import find_checkpoints
from nnunet_unc.models.model import Model
from nnunet_unc.settings import DEFAULT_SAMPLES, EnsembleOptions


@dataclass(frozen=True)
class Member:
    """One prediction that an ensemble averages: a checkpoint, a dropout sample and a view.

    Attributes:
        model: The model that the checkpoint belongs to.
        checkpoint: The source of the weights.
        sample: The number of its draw of the dropout masks, or None without dropout.
        view: The mirrors whose logits it averages, and the variation of the image that it sees.
        is_single_pass: Whether it is one forward pass that a member of the full computation was split into.
    """

    model: Model = field(compare=False, repr=False)
    checkpoint: Checkpoint
    sample: int | None
    view: View
    is_single_pass: bool = False

    @property
    def fold_folder(self) -> Path:
        """The folder of the training run that the member comes from."""
        return self.checkpoint.path.parent

    @property
    def weights_key(self) -> str:
        """A name that members share only if they have the same weights."""
        return self.checkpoint.sha256

    def weights(self) -> dict[str, Tensor]:
        """Read the network's state dict."""
        return self.checkpoint.weights()

    def describe(self) -> dict[str, Any]:
        """Return the member's entry in run.json. Its view is worth naming if that is not the mean of all mirrors."""
        checkpoint = self.checkpoint
        record = self.checkpoint.record
        training = {"run_id": record.run_id, "settings": record.settings.model_dump(mode="json")} if record else None
        return {
            "name": "/".join(checkpoint.path.parts[-3:]),
            "fold": self.fold_folder.name.removeprefix("fold_"),
            "epoch": checkpoint.epoch,
            "sample": self.sample,
            "view": str(self.view) if self.is_single_pass else None,
            "sha256": checkpoint.sha256,
            "trainer": checkpoint.trainer,
            "training": training,
        }


def list_members(folders: Sequence[ModelFolder], options: EnsembleOptions) -> list[Member]:
    """Read the checkpoints of each model, and return the members of the full computation, fold by fold."""
    members: list[Member] = []
    files: set[Path] = set()
    for folder in folders:
        checkpoints = find_checkpoints(folder.fold_folders(), options.checkpoint)
        model = Model(folder.path, checkpoints[0])
        if members:
            _require_compatible(members[0].model, model)
        for checkpoint in checkpoints:
            model.require_fit(checkpoint)
            if checkpoint.path.resolve() in files:
                raise UserError(f"{checkpoint.path} is given twice, which would double its weight. Give it once.")
            members += _members_of(model, checkpoint, options)
        files.update(checkpoint.path.resolve() for checkpoint in checkpoints)
    return members


def _members_of(model: Model, checkpoint: Checkpoint, options: EnsembleOptions) -> Iterator[Member]:
    """Yield one member for each dropout sample. Each averages over all mirrors."""
    sample_count = options.samples
    if sample_count is None and model.dropout:
        sample_count = DEFAULT_SAMPLES
    samples: Sequence[int | None] = range(sample_count) if sample_count else [None]
    view = View(tuple(mirror_combinations(checkpoint.mirror_axes if options.mirror else ())))
    for sample in samples:
        yield Member(model, checkpoint, sample, view)


def _require_compatible(first: Model, other: Model) -> None:
    first.dataset.require_same_labels(other.dataset, first.folder, other.folder)
    channels = first.dataset.channels
    other_channels = other.dataset.channels
    reordered = channels != other_channels and sorted(channels) == sorted(other_channels)
    if len(channels) != len(other_channels) or reordered:
        raise UserError(
            f"{other.folder} takes the channels {list(other_channels)}, but {first.folder} takes {list(channels)}. "
            "Predict with each on its own inputs, then use `nnunet-unc combine`."
        )


def fingerprint(members: Sequence[Member]) -> str:
    """Hash the members of the full computation, their grouping into folds and their plans, wherever the files lie.

    Stored calibrations hold this hash, so it must stay the same for the same members. Views and passes follow from
    the options, which a calibration's identity hashes beside it.
    """
    folds = list(dict.fromkeys(member.fold_folder for member in members))
    return digest(
        [
            (
                member.weights_key,
                member.sample,
                folds.index(member.fold_folder),
                member.model.preprocessing_key,
                member.model.network_key,
            )
            for member in members
        ]
    )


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
    turns = itertools.count()
    variations = itertools.count(1)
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
