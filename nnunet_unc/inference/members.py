"""Which checkpoints of a model folder are the ensemble's members."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.inference.training_cases import cases_of_folds
from nnunet_unc.io.files import listing, sha256
from nnunet_unc.models.checkpoints import Checkpoint
from nnunet_unc.parallel import default_workers, prefetch_map
from nnunet_unc.settings import FINAL, snapshot_name, snapshots_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    checkpoint: Checkpoint
    sample: int | None = None
    """Which draw of the dropout masks, if any."""

    @property
    def fold_folder(self) -> Path:
        """One training run."""
        return self.checkpoint.path.parent

    @property
    def name(self) -> str:
        return "/".join(self.checkpoint.path.parts[-3:])

    def was_trained_on(self, case: str) -> bool:
        """As far as the checkpoint says; stock ones do not."""
        return bool(self.checkpoint.record and case in self.checkpoint.record.training_cases)

    def describe(self) -> dict[str, Any]:
        checkpoint, record = self.checkpoint, self.checkpoint.record
        return {
            "name": self.name,
            "fold": self.fold_folder.name.removeprefix("fold_"),
            "epoch": checkpoint.epoch,
            "sample": self.sample,
            "sha256": checkpoint.sha256,
            "trainer": checkpoint.trainer,
            "training": record and {"run_id": record.run_id, "settings": record.settings.model_dump(mode="json")},
        }


def find_checkpoints(model: Path, folds: Sequence[int | str] | None, pattern: str | None) -> list[Checkpoint]:
    """Each fold's snapshots if it has any, else its final checkpoint; or the files that match `pattern`."""
    by_fold = {fold: _fold_checkpoints(fold, pattern) for fold in _fold_folders(model, folds)}
    fewest, most = (extreme(by_fold, key=lambda fold: len(by_fold[fold])) for extreme in (min, max))
    if len(by_fold[fewest]) < len(by_fold[most]):
        uneven = f"{fewest} has {len(by_fold[fewest])} member(s) and {most.name} has {len(by_fold[most])}"
        if pattern is None:
            raise UserError(f"{uneven}. Finish or retrain that fold, leave it out with -f, or name files with -chk.")
        logger.warning("%s, so the folds have unequal weight.", uneven)
    return [checkpoint for checkpoints in by_fold.values() for checkpoint in checkpoints]


def _fold_folders(model: Path, folds: Sequence[int | str] | None) -> list[Path]:
    present = [match[1] for path in listing(model) if (match := re.fullmatch(r"fold_([0-9]+|all)", path.name))]
    if folds is None:
        folds = [fold for fold in present if fold != "all"] or present
        if 1 < len(folds) < 5:
            logger.warning("%s has only the folds %s.", model, ", ".join(map(str, folds)))
    names = sorted({str(fold) for fold in folds}, key=lambda name: (len(name), name))
    if not present or not names:
        raise UserError(f"{model} has no fold_N folder to use. Train the model, or check the path.")
    if missing := [name for name in names if name not in present]:
        raise UserError(f"{model} has no fold_{missing[0]}. Train it, or choose with -f from: {' '.join(present)}.")
    return [model / f"fold_{name}" for name in names]


def _read(paths: Sequence[Path]) -> list[Checkpoint]:
    checkpoints = []
    for path, checksum in prefetch_map(sha256, paths, default_workers()):
        with wrap_read_errors(path, "Check its permissions."):
            checkpoints.append(Checkpoint.read(path, checksum()))
    return checkpoints


def _fold_checkpoints(fold: Path, pattern: str | None) -> list[Checkpoint]:
    if pattern is not None:
        paths = [path for path in listing(fold) if path.is_file() and (path.name == pattern or path.match(pattern))]
        if not paths:
            names = ", ".join(path.name for path in listing(fold) if path.suffix == ".pth") or "none"
            raise UserError(f"{fold} has no checkpoint {pattern}. Choose with -chk from: {names}.")
        checkpoints = _one_per_epoch(_read(paths))
    elif not (fold / FINAL).is_file():
        raise UserError(
            f"The training of {fold} is unfinished: it has {len(snapshots_in(fold))} snapshot(s) and no {FINAL}. "
            "Continue it with `nnUNetv2_train --c`, leave it out with -f, or name checkpoints with -chk."
        )
    else:
        snapshots = snapshots_in(fold)
        *checkpoints, final = _read([*snapshots.values(), fold / FINAL])
        if final.record:
            if missing := sorted(set(final.record.snapshot_epochs) - set(snapshots)):
                raise UserError(
                    f"{fold} has {len(snapshots)} of its {len(final.record.snapshot_epochs)} snapshots; "
                    f"{snapshot_name(missing[0])} is missing. Restore it, or name checkpoints with -chk."
                )
            _require_one_run([final, *checkpoints])
        checkpoints = checkpoints or [final]
    _require_one_run(checkpoints)
    return checkpoints


def _one_per_epoch(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """checkpoint_final.pth has the weights of the last snapshot, and they must not count twice."""
    kept: dict[object, Checkpoint] = {}
    for checkpoint in checkpoints:
        twin = kept.setdefault((checkpoint.epoch, _run_id(checkpoint)), checkpoint)
        if twin is checkpoint:
            continue
        mine, theirs = checkpoint.weights(), twin.weights()
        if mine.keys() == theirs.keys() and all(mine[key].equal(theirs[key]) for key in mine):
            logger.warning("%s is left out: it has the weights of %s.", checkpoint.path, twin.path.name)
        else:
            kept[checkpoint.path] = checkpoint
    return list(kept.values())


def _run_id(checkpoint: Checkpoint) -> str | None:
    return checkpoint.record.run_id if checkpoint.record else None


def _require_one_run(checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        if _run_id(checkpoint) != _run_id(checkpoints[0]):
            raise UserError(
                f"{checkpoint.path} and {checkpoints[0].path.name} come from different training runs. "
                "Move one run's files out of the folder."
            )


class Splits:
    """The members that never saw each training case, for out-of-fold prediction."""

    def __init__(self, members: Sequence[Member], splits_file: Path | None) -> None:
        self._members = members
        for member in members:
            if member.fold_folder.name == "fold_all":
                raise UserError(
                    f"{member.fold_folder} was trained on every case, so none is out of its fold. Use numbered folds."
                )
        self._folds = cases_of_folds((member.checkpoint for member in members), splits_file)
        for fold, cases in self._folds.items():
            if not cases.complete and not cases.held_out:
                raise UserError(
                    f"{fold} does not record its training cases. "
                    "Pass --splits with the dataset's splits_final.json from nnUNet_preprocessed."
                )

    def unseen_by(self, case: str) -> list[Member]:
        """Return the members that were not trained on the training case of this name."""
        if not any(case in cases.training or case in cases.held_out for cases in self._folds.values()):
            raise UserError(
                f"{case} is in no split, so it is unknown which members saw it. Give training cases their training "
                "names, and predict other cases without --out-of-fold."
            )
        unseen = [member for member in self._members if self._folds[member.fold_folder].was_trained_on(case) is False]
        if not unseen:
            raise UserError(f"Every member was trained on {case}. Add the fold that held it out.")
        return unseen
