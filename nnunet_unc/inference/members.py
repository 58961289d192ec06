"""The members of an ensemble: what one is, and which ones the options ask for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from nnunet_unc.errors import UserError
from nnunet_unc.inference.views import View, mirror_combinations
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
        checkpoint, record = self.checkpoint, self.checkpoint.record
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
    channels, other_channels = first.dataset.channels, other.dataset.channels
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
