"""Which cases each fold was trained on. Our trainers note that; for any other fold it is looked up."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Literal

from pydantic import BaseModel

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import read_json, write_json
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.splits import Split, find_splits, read_splits
from nnunet_unc.models.checkpoints import Checkpoint
from nnunet_unc.models.record import CASES_FILE, TrainingRecord

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoldCases:
    """The cases that a fold is known to have been trained on and to have held out.

    Unless `complete`, the fold may have been trained on further cases.
    """

    # nnU-Net prints every attribute of a trainer into debug.json, which it exports with the model.
    training: frozenset[str] = field(repr=False)
    held_out: frozenset[str] = field(repr=False)
    complete: bool = True

    def was_trained_on(self, case: str) -> bool | None:
        """Return whether the fold was trained on the case of this name, or None if that is unknown."""
        if case in self.training:
            return True
        if self.complete or case in self.held_out:
            return False
        return None


class _CasesFile(BaseModel):
    """The layout of `CASES_FILE`: a `FoldCases`, and the training run that it belongs to."""

    format: Literal[1]
    run_id: str
    training: list[str]
    held_out: list[str]
    complete: bool


def write_cases(fold: Path, run_id: str, cases: FoldCases) -> None:
    """Note the cases of a training run in its fold's folder."""
    content = _CasesFile(
        format=1,
        run_id=run_id,
        training=sorted(cases.training),
        held_out=sorted(cases.held_out),
        complete=cases.complete,
    )
    write_json(fold / CASES_FILE, content.model_dump())


def read_cases(fold: Path, record: TrainingRecord) -> FoldCases | None:
    """Read the cases that a fold's folder notes for the checkpoint with this record, or None if it has no such file.

    A file that is damaged, another run's, or older than the checkpoint raises `UserError`.
    """
    path = fold / CASES_FILE
    if not path.exists():
        return None
    remedy = "Restore the file that the training wrote, or delete it."
    with wrap_read_errors(path, remedy):
        content = _CasesFile.model_validate(read_json(path, remedy))
    if content.run_id != record.run_id:
        raise UserError(f"{path} is from another training run than the checkpoints beside it. {remedy}")
    # The training cases of a run only ever grow, so a later file also holds for an earlier checkpoint.
    if record.training:
        is_outdated = len(content.training) < record.training.count
    else:
        is_outdated = content.complete and not record.names_cases
    if is_outdated:
        raise UserError(f"{path} is from before the training was continued with other cases. {remedy}")
    return FoldCases(frozenset(content.training), frozenset(content.held_out), content.complete)


def named_cases(record: TrainingRecord) -> FoldCases:
    """Return the cases that a record of format 1 or 2 names."""
    training = frozenset(record.training_cases or ())
    return FoldCases(training, frozenset(record.validation_cases or ()) - training)


def recorded_cases(fold: Path, record: TrainingRecord) -> FoldCases | None:
    """Return the cases that our trainer noted, in the record itself or else in the fold's folder, or None."""
    if record.names_cases:
        return named_cases(record)
    try:
        return read_cases(fold, record)
    except UserError as error:
        logger.warning("The fold's list of training cases is not used: %s", error)
        return None


def cases_of_folds(checkpoints: Iterable[Checkpoint], splits_file: Path | None) -> dict[Path, FoldCases]:
    """Return the cases of each fold folder that these checkpoints lie in.

    A fold without `recorded_cases` takes them from `splits_file`, else from the splits_final.json of its dataset, else
    from the validation folders of its model. Only a fault in `splits_file` raises `UserError`.
    """
    by_epoch = sorted(checkpoints, key=lambda checkpoint: checkpoint.epoch or 0)
    latest = {checkpoint.path.parent: checkpoint for checkpoint in by_epoch}  # it has seen all that the others have
    cases = {}
    unrecorded: dict[Path, dict[Path, Checkpoint]] = defaultdict(dict)
    for folder, checkpoint in latest.items():
        if checkpoint.record and (recorded := recorded_cases(folder, checkpoint.record)):
            cases[folder] = recorded
        else:
            unrecorded[folder.parent][folder] = checkpoint
    for model, folds in unrecorded.items():
        cases |= _look_up_cases(model, folds, splits_file)
    return cases


def _look_up_cases(model: Path, folds: Mapping[Path, Checkpoint], splits_file: Path | None) -> dict[Path, FoldCases]:
    """Look up folds of one model in nnU-Net's own files. `folds` gives a checkpoint of each fold's folder."""
    dataset = Dataset.read(model)
    validated = {path.parent: _validated_cases(path, dataset.ending) for path in model.glob("fold_*/validation")}
    try:
        splits = read_splits(splits_file) if splits_file else find_splits(dataset, model) or []
        for folder, checkpoint in folds.items():
            _require_agreement(splits, checkpoint.fold, validated.get(folder, frozenset()), folder)
    except UserError as error:
        if splits_file:
            raise
        logger.warning("The splits_final.json of the dataset is not used: %s", error)
        splits = []

    all_validated = frozenset().union(*validated.values())
    dataset_size = dataset.description.get("numTraining")
    every_case_validated = isinstance(dataset_size, int) and 0 < dataset_size <= len(all_validated)
    cases = {}
    for folder, checkpoint in folds.items():
        from_splits = _cases_from_splits(checkpoint.fold, splits, all_validated)
        if splits_file and not from_splits:
            raise UserError(
                f"{splits_file} has no split for fold_{checkpoint.fold}. It must list its train and val cases."
            )
        if from_splits and checkpoint.record and not checkpoint.record.matches_training(from_splits.training):
            mismatch = (
                f"{checkpoint.path} was trained on other cases than {splits_file or 'splits_final.json'} lists for it. "
                f"Restore the fold's {CASES_FILE}, or pass --splits with those that the model was trained with."
            )
            if splits_file:
                raise UserError(mismatch)
            logger.warning("The splits_final.json of the dataset is not used: %s", mismatch)
            from_splits = None
        # In a cross-validation, a fold is trained on what the other folds are validated on.
        held_out = frozenset() if checkpoint.fold == "all" else validated.get(folder, frozenset())
        from_validation = FoldCases(all_validated - held_out, held_out, complete=every_case_validated)
        cases[folder] = from_splits or _as_far_as_confirmed(from_validation, checkpoint.record)
    return cases


def _cases_from_splits(fold: str, splits: Sequence[Split], all_validated: frozenset[str]) -> FoldCases | None:
    if fold == "all" and splits:
        return FoldCases(all_validated.union(*(split.training | split.validation for split in splits)), frozenset())
    split = _split_of(fold, splits)
    return FoldCases(split.training, split.validation) if split else None


def _as_far_as_confirmed(cases: FoldCases, record: TrainingRecord | None) -> FoldCases:
    """Call no case unseen if the checkpoint's record contradicts what the validation folders suggest."""
    if record is None:
        return cases
    is_confirmed = (
        record.matches_training(cases.training) if cases.complete else record.matches_held_out(cases.held_out)
    )
    return cases if is_confirmed else FoldCases(cases.training, frozenset(), complete=False)


def _split_of(fold: str, splits: Sequence[Split]) -> Split | None:
    return splits[int(fold)] if fold.isdecimal() and int(fold) < len(splits) else None


def _require_agreement(splits: Sequence[Split], fold: str, validated: frozenset[str], folder: Path) -> None:
    """Refuse splits that are another model's, or that have been changed since the training."""
    split = _split_of(fold, splits)
    if split and (unexpected := validated - split.validation):
        raise UserError(
            f"{folder} was validated on other cases than the splits list for it, such as {min(unexpected)}. "
            "Pass --splits with those that the model was trained with."
        )


def _validated_cases(folder: Path, ending: str) -> frozenset[str]:
    """Return the cases of a fold's validation folder. An exported model keeps only their summary.json."""
    names = [path.name for path in folder.glob(f"*{ending}") if not path.name.startswith("._")]
    summary = folder / "summary.json"
    if not names and summary.is_file():
        remedy = "The cases that it lists count as unknown."
        try:
            with wrap_read_errors(summary, remedy):
                rows = read_json(summary, remedy).get("metric_per_case", [])
                names = [PureWindowsPath(row["prediction_file"]).name for row in rows]  # it splits at / and at \
        except UserError as error:
            logger.warning("%s", error)
    return frozenset(name.removesuffix(ending) for name in names)
