"""Which checkpoints of a model's folds an ensemble uses, and whether they belong together."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import listing, sha256
from nnunet_unc.io.nnunet.folders import FINAL
from nnunet_unc.models.checkpoints import Checkpoint
from nnunet_unc.models.record import snapshot_name, snapshots_in
from nnunet_unc.runtime.parallel import default_workers, prefetch_map

logger = logging.getLogger(__name__)


def find_checkpoints(folds: Sequence[Path], pattern: str | None) -> list[Checkpoint]:
    """Read the checkpoints of one model, fold by fold.

    Args:
        folds: The folders of the folds.
        pattern: A file name or glob. Without one, a fold gives its snapshots if it has any, else its final checkpoint.
    """
    by_fold = {fold: _default_checkpoints(fold) if pattern is None else _matching(fold, pattern) for fold in folds}
    _require_same_settings([checkpoints[0] for checkpoints in by_fold.values()])
    counts = {fold: len(checkpoints) for fold, checkpoints in by_fold.items()}
    fewest = min(counts, key=counts.__getitem__)
    most = max(counts, key=counts.__getitem__)
    if counts[fewest] < counts[most]:
        uneven = f"{fewest} has {counts[fewest]} member(s) and {most.name} has {counts[most]}"
        if pattern is None:
            raise UserError(f"{uneven}. Finish or retrain that fold, leave it out with -f, or name files with -chk.")
        logger.warning("%s, so the folds have unequal weight.", uneven)
    return [checkpoint for checkpoints in by_fold.values() for checkpoint in checkpoints]


def _read(paths: Sequence[Path]) -> list[Checkpoint]:
    checkpoints = []
    for path, checksum in prefetch_map(sha256, paths, default_workers()):
        with wrap_read_errors(path, "Check that it is a file that can be read."):
            checkpoints.append(Checkpoint.read(path, checksum()))
    return checkpoints


def _checkpoint_names(fold: Path) -> list[str]:
    return [path.name for path in listing(fold) if path.suffix == ".pth"]


def _matching(fold: Path, pattern: str) -> list[Checkpoint]:
    paths = [path for path in listing(fold) if path.is_file() and (path.name == pattern or path.match(pattern))]
    if not paths:
        names = ", ".join(_checkpoint_names(fold)) or "none"
        raise UserError(f"{fold} has no checkpoint {pattern}. Choose with -chk from: {names}.")
    checkpoints = _without_duplicates(_read(paths))
    _require_one_run(checkpoints)
    return checkpoints


def _default_checkpoints(fold: Path) -> list[Checkpoint]:
    if not (fold / FINAL).is_file():
        raise UserError(_why_no_final_checkpoint(fold))
    paths = snapshots_in(fold)
    *snapshots, final = _read([*paths.values(), fold / FINAL])
    if final.record:
        if final.record.snapshot_epochs and not paths:
            raise UserError(
                f"{fold} has none of its {len(final.record.snapshot_epochs)} snapshots. nnUNetv2_export_model_to_zip "
                f"leaves them out unless its -chk names them. Get them from the training, or pass -chk {FINAL}."
            )
        if missing := sorted(set(final.record.snapshot_epochs) - set(paths)):
            raise UserError(
                f"{fold} has {len(paths)} of its {len(final.record.snapshot_epochs)} snapshots; "
                f"{snapshot_name(missing[0])} is missing. Restore it, or name checkpoints with -chk."
            )
        _require_one_run([final, *snapshots])
    else:
        _require_one_run(snapshots)
    return snapshots or [final]


def _why_no_final_checkpoint(fold: Path) -> str:
    names = _checkpoint_names(fold)
    snapshots = snapshots_in(fold)
    if not names:
        return (
            f"{fold} holds no checkpoint (a .pth file). Train or download that fold again if it is unfinished, "
            "or leave it out with -f."
        )
    if snapshots or "checkpoint_latest.pth" in names:
        return (
            f"The training of {fold} is unfinished: it has {len(snapshots)} snapshot(s) and no {FINAL}. Continue it "
            f"with `nnUNetv2_train --c`, leave it out with -f, or choose with -chk from: {', '.join(names)}."
        )
    return (
        f"{fold} has no {FINAL}, only {', '.join(names)}. If that is how the model was published, pass "
        f"-chk {names[0]}. If it is your own training and unfinished, continue it with `nnUNetv2_train --c`."
    )


def _without_duplicates(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Keep one file for each set of weights: checkpoint_final.pth repeats those of the last snapshot."""
    kept: list[Checkpoint] = []
    for checkpoint in checkpoints:
        original = next((earlier for earlier in kept if _have_equal_weights(earlier, checkpoint)), None)
        if original:
            logger.warning("%s is left out: it has the weights of %s.", checkpoint.path, original.path.name)
        else:
            kept.append(checkpoint)
    return kept


def _have_equal_weights(first: Checkpoint, second: Checkpoint) -> bool:
    if (first.epoch, first.run_id) != (second.epoch, second.run_id):
        return False
    weights = first.weights()
    others = second.weights()
    return weights.keys() == others.keys() and all(weights[key].equal(others[key]) for key in weights)


def _require_one_run(checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        if checkpoint.run_id != checkpoints[0].run_id:
            raise UserError(
                f"{checkpoint.path} and {checkpoints[0].path.name} come from different training runs. "
                "Move one run's files out of the folder."
            )


def _require_same_settings(one_of_each_fold: Sequence[Checkpoint]) -> None:
    """Refuse folds whose configuration was changed between their trainings: they are not one method's folds."""
    for first, second in itertools.combinations(one_of_each_fold, 2):
        differences = [
            f"{key} is {second.training_settings[key]} against {value}"
            for key, value in first.training_settings.items()
            if second.training_settings.get(key, value) != value
        ]
        if differences:
            raise UserError(
                f"{second.path.parent} was trained with other settings than {first.path.parent.name}: "
                f"{'; '.join(differences)}. Retrain one of them, or choose folds that agree with -f. To mix them on "
                "purpose, give each a model folder of its own and name both with -m."
            )
