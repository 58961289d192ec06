"""Which cases each fold was trained on. Our checkpoints record that; for a stock fold it is looked up."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import read_json
from nnunet_unc.io.nnunet import Dataset
from nnunet_unc.io.splits import Split, find_splits, read_splits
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
    dataset, else from the validation folders of its model.
    """
    given_splits = read_splits(splits_file) if splits_file else None
    stock_models: dict[Path, _StockModel] = {}
    cases = {}
    for fold, checkpoint in {checkpoint.path.parent: checkpoint for checkpoint in checkpoints}.items():
        if record := checkpoint.record:
            cases[fold] = FoldCases(frozenset(record.training_cases), frozenset(record.validation_cases))
            continue
        if fold.parent not in stock_models:
            stock_models[fold.parent] = _StockModel(fold.parent, given_splits, splits_file)
        cases[fold] = stock_models[fold.parent].cases_of(checkpoint.fold)
    return cases


class _StockModel:
    """What the splits and the validation folders say about the folds of one stock model."""

    def __init__(self, folder: Path, given_splits: Sequence[Split] | None, splits_file: Path | None) -> None:
        self._dataset = Dataset.read(folder)
        self._splits_file = splits_file
        self._validated = {
            path.parent.name.removeprefix("fold_"): _validated_cases(path, self._dataset.ending)
            for path in sorted(folder.glob("fold_*/validation"))
        }
        self._splits = (given_splits if splits_file else find_splits(self._dataset)) or []
        if fold := self._contradicting_fold():
            cause = f"{folder / f'fold_{fold}'} was validated on other cases than"
            if splits_file:
                raise UserError(f"{cause} {splits_file} lists. Pass the splits that the model was trained with.")
            logger.warning("%s the splits_final.json of its dataset lists, so that file is not used.", cause)
            self._splits = []

    def _contradicting_fold(self) -> str | None:
        """Return a fold that shows the splits to be another model's, or to have been changed since the training."""
        for number, split in enumerate(self._splits):
            if not self._validated.get(str(number), frozenset()) <= split.validation:
                return str(number)
        return None

    def cases_of(self, fold: str) -> FoldCases:
        """Return the cases of the fold with this number, or of the fold "all"."""
        if fold == "all" and self._splits:
            every_case = frozenset().union(*(split.training | split.validation for split in self._splits))
            return FoldCases(every_case | self._validated.get(fold, frozenset()), frozenset())
        if fold.isdecimal() and int(fold) < len(self._splits):
            split = self._splits[int(fold)]
            return FoldCases(split.training, split.validation)
        if self._splits_file:
            raise UserError(f"{self._splits_file} has no split for fold_{fold}. It must list its train and val cases.")
        # In a cross-validation, a fold is trained on what the other folds are validated on.
        every_case = frozenset().union(*self._validated.values())
        held_out = frozenset() if fold == "all" else self._validated.get(fold, frozenset())
        dataset_size = self._dataset.description.get("numTraining")
        complete = isinstance(dataset_size, int) and 0 < dataset_size <= len(every_case)
        return FoldCases(every_case - held_out, held_out, complete)


def _validated_cases(folder: Path, ending: str) -> frozenset[str]:
    """Return the cases of a fold's validation folder. An exported model keeps only their summary.json."""
    names = [path.name for path in folder.glob(f"*{ending}") if not path.name.startswith("._")]
    summary = folder / "summary.json"
    if not names and summary.is_file():
        remedy = "Restore it, or move it away."
        with wrap_read_errors(summary, remedy):
            rows = read_json(summary, remedy).get("metric_per_case", [])
            names = [PureWindowsPath(row["prediction_file"]).name for row in rows]  # it splits at / and at \
    return frozenset(name.removesuffix(ending) for name in names)
