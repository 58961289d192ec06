"""Keeping a fold's folder to one run's checkpoints, without deleting any that the run did not write."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import atomic, read_json
from nnunet_unc.io.nnunet.folders import FINAL, resolve_configuration
from nnunet_unc.models.checkpoints import load_checkpoint
from nnunet_unc.models.record import CASES_FILE, TrainingRecord, snapshots_in
from nnunet_unc.models.training_cases import FoldCases, read_cases, recorded_cases
from nnunet_unc.settings import KEY, TrainingSettings

_PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"
"""The glob of what `atomic` leaves behind when the process is killed."""


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """End the process with the message of a `UserError`, which nnUNetv2_train would bury under a traceback."""
    try:
        yield
    except UserError as error:
        raise SystemExit(f"nnunet-unc: {error}") from None


def save_checkpoint(content: Mapping[str, Any], path: Path) -> None:
    """Write a checkpoint that appears whole or not at all."""
    with atomic(path) as partial, partial.open("wb") as file:
        torch.save(content, file)


def keep_snapshots(fold: Path, epochs: Collection[int], run_id: str) -> Path | None:
    """Leave no file in a fold that would pass for the snapshot of another epoch than `epochs`.

    The run's own snapshots are deleted, and so is what it left half written when it was killed. Any other file with
    such a name is set aside.

    Returns:
        The subfolder that files were moved to, or None if there were none.
    """
    foreign = []
    for epoch, path in snapshots_in(fold).items():
        if epoch in epochs:
            continue
        if _is_snapshot_of(path, run_id, epoch):
            path.unlink()
        else:
            foreign.append(path)
    for path in fold.glob(_PARTIAL_FILES):
        path.unlink()
    return _set_aside(fold, foreign)


def _is_snapshot_of(path: Path, run_id: str, epoch: int) -> bool:
    """Return whether a run wrote this file as its snapshot of `epoch`. A copy of a full checkpoint is none."""
    try:
        content = load_checkpoint(path)
    except UserError:
        return False
    record = content.get(KEY, {})
    return (record.get("run_id"), record.get("weights_epoch")) == (run_id, epoch) and "optimizer_state" not in content


def set_aside_earlier_run(fold: Path) -> Path | None:
    """Move all checkpoints to a subfolder, so that they are neither mixed with new ones nor lost to a forgotten --c.

    The list of their cases goes with them.

    Returns:
        The subfolder, or None if the fold has no checkpoints.
    """
    # The final checkpoint goes first, so that the fold never looks finished with only some of its snapshots.
    checkpoints = sorted(fold.glob("checkpoint_*.pth"), key=lambda path: path.name != FINAL)
    return _set_aside(fold, [*checkpoints, *fold.glob(CASES_FILE)]) if checkpoints else None


def set_aside_unusable_cases(fold: Path, record: TrainingRecord) -> Path | None:
    """Move a list of cases that does not belong to this record to a subfolder, and return that subfolder, if any."""
    try:
        read_cases(fold, record)
    except UserError:
        return _set_aside(fold, [fold / CASES_FILE])
    return None


def cases_when_continued(fold: Path, record: TrainingRecord, split: FoldCases) -> FoldCases:
    """Return the cases of a run that goes on from the checkpoint with this record, and is now trained on `split`."""
    earlier = recorded_cases(fold, record)
    if earlier is None and record.matches_training(split.training):
        return split
    if earlier is None:
        return FoldCases(split.training, frozenset(), complete=False)
    training = earlier.training | split.training  # if the split was changed meanwhile, the network has seen both
    held_out = split.held_out - training if earlier.complete else frozenset()
    return FoldCases(training, held_out, earlier.complete)


def _set_aside(fold: Path, paths: Sequence[Path]) -> Path | None:
    if not paths:
        return None
    candidates = (fold / f"earlier_run_{number}" for number in itertools.count(1))
    subfolder = next(candidate for candidate in candidates if not candidate.exists())
    subfolder.mkdir()
    for path in paths:
        path.rename(subfolder / path.name)
    return subfolder


def require_same_settings(fold: Path, saved: TrainingSettings, wanted: TrainingSettings) -> None:
    """Refuse to continue a training with other settings than those that it began with."""
    changes = [f"{key}={old} (now {getattr(wanted, key)})" for key, old in saved if old != getattr(wanted, key)]
    if changes:
        raise UserError(
            f"{fold} was trained with {', '.join(changes)}. Restore that to continue, or start without --c."
        )


def compare_with_other_folds(fold: Path, name: str, configuration: Mapping[str, Any]) -> list[str]:
    """Compare a training that is about to start with the plans.json that the model's other folds have left.

    Each training writes that file anew, so another network is refused: the other folds could no longer be loaded.

    Args:
        fold: The folder of the new training.
        name: The name of its configuration.
        configuration: The configuration, with our settings applied.

    Returns:
        The names of the settings that differ, apart from the seed.
    """
    saved_plans = fold.parent / "plans.json"
    other_folds = [path.parent for path in fold.parent.glob("fold_*/checkpoint_*.pth") if path.parent != fold]
    if not other_folds or not saved_plans.is_file():
        return []
    saved = resolve_configuration(read_json(saved_plans), name, saved_plans)
    for key in ("patch_size", "architecture"):
        if key in saved and saved[key] != configuration[key]:
            raise UserError(
                f"{other_folds[0]} was trained with another {key}, and the folds share {saved_plans}. "
                "Give the new settings a configuration of their own with `nnunet-unc configure --name`."
            )
    return [key for key, value in saved.get(KEY, {}).items() if key != "seed" and configuration[KEY].get(key) != value]
