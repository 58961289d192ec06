"""Which cases each fold was trained on. Our checkpoints record that; for a stock fold it is looked up."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import read_json
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.splits import Split, find_splits, read_splits
from nnunet_unc.models.checkpoints import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoldCases:
    """The cases that a fold is known to have been trained on and to have held out.

    Unless `complete`, the fold may have been trained on further cases.
    """

    training: frozenset[str]
    held_out: frozenset[str]
    complete: bool = True

    def was_trained_on(self, case: str) -> bool | None:
        """Return whether the fold was trained on the case of this name, or None if that is unknown."""
        if case in self.training:
            return True
        if self.complete or case in self.held_out:
            return False
        return None


def cases_of_folds(checkpoints: Iterable[Checkpoint], splits_file: Path | None) -> dict[Path, FoldCases]:
    """Return the cases of each fold folder that these checkpoints lie in.

    A fold whose checkpoints have no record takes them from `splits_file`, else from the splits_final.json of its
    dataset, else from the validation folders of its model. Only a fault in `splits_file` raises `UserError`.
    """
    cases = {}
    stock_folds: dict[Path, dict[Path, str]] = defaultdict(dict)
    for folder, checkpoint in {checkpoint.path.parent: checkpoint for checkpoint in checkpoints}.items():
        if record := checkpoint.record:
            cases[folder] = FoldCases(frozenset(record.training_cases), frozenset(record.validation_cases))
        else:
            stock_folds[folder.parent][folder] = checkpoint.fold
    for model, folds in stock_folds.items():
        cases |= _cases_of_stock_folds(model, folds, splits_file)
    return cases


def _cases_of_stock_folds(model: Path, folds: Mapping[Path, str], splits_file: Path | None) -> dict[Path, FoldCases]:
    """Look up the folds of one stock model. `folds` gives the fold that each folder was trained as, such as "0"."""
    dataset = Dataset.read(model)
    validated = {path.parent: _validated_cases(path, dataset.ending) for path in model.glob("fold_*/validation")}
    try:
        splits = read_splits(splits_file) if splits_file else find_splits(dataset) or []
        for folder, fold in folds.items():
            _require_agreement(splits, fold, validated.get(folder, frozenset()), folder)
    except UserError as error:
        if splits_file:
            raise
        logger.warning("The splits_final.json of the dataset is not used: %s", error)
        splits = []

    all_validated = frozenset().union(*validated.values())
    dataset_size = dataset.description.get("numTraining")
    every_case_validated = isinstance(dataset_size, int) and 0 < dataset_size <= len(all_validated)
    cases = {}
    for folder, fold in folds.items():
        if fold == "all" and splits:
            every_case = all_validated.union(*(split.training | split.validation for split in splits))
            cases[folder] = FoldCases(every_case, frozenset())
        elif split := _split_of(fold, splits):
            cases[folder] = FoldCases(split.training, split.validation)
        elif splits_file:
            raise UserError(f"{splits_file} has no split for fold_{fold}. It must list its train and val cases.")
        else:  # in a cross-validation, a fold is trained on what the other folds are validated on
            held_out = frozenset() if fold == "all" else validated.get(folder, frozenset())
            cases[folder] = FoldCases(all_validated - held_out, held_out, complete=every_case_validated)
    return cases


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
