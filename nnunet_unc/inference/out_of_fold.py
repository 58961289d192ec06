"""Choosing, for each training case, the members that never saw it."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.inference.members import Member, mirrors_as_members
from nnunet_unc.models.record import CASES_FILE
from nnunet_unc.models.training_cases import cases_of_folds


class OutOfFold:
    """The members that may predict each training case. It refuses members whose training cases are unknown.

    Args:
        members: All members of the ensemble.
        splits_file: The splits_final.json of the folds that do not list their cases, or None to look for it.

    Attributes:
        members: Those members or, where each case would get a lone checkpoint, their mirrors.
    """

    def __init__(self, members: Sequence[Member], splits_file: Path | None) -> None:
        self.members = list(members)
        for member in members:
            if "all" in (member.checkpoint.fold, member.fold_folder.name.removeprefix("fold_")):
                raise UserError(
                    f"{member.fold_folder} was trained on every case, so none is out of its fold. Use numbered folds."
                )
            record = member.checkpoint.record
            if record and not record.names_cases and record.training is None:
                raise UserError(
                    f"{member.fold_folder} was continued with another split and without its {CASES_FILE}, so it is "
                    "unknown which cases it has not seen. Train it again without --c, or leave it out with -f."
                )
        self._folds = cases_of_folds((member.checkpoint for member in members), splits_file)
        for fold, cases in self._folds.items():
            if not cases.complete and not cases.held_out:
                raise UserError(
                    f"{fold} does not record its training cases. "
                    "Pass --splits with the dataset's splits_final.json from nnUNet_preprocessed."
                )
        if all(len(self._unseen_by(case)) <= 1 for cases in self._folds.values() for case in cases.held_out):
            self.members = mirrors_as_members(members)

    def _unseen_by(self, case: str) -> list[Member]:
        return [member for member in self.members if self._folds[member.fold_folder].was_trained_on(case) is False]

    def unseen_by(self, case: str) -> list[Member]:
        """Return the members that were not trained on the training case of this name."""
        if not any(case in cases.training or case in cases.held_out for cases in self._folds.values()):
            raise UserError(
                f"{case} is in no split, so it is unknown which members saw it. Give training cases their training "
                "names, and predict other cases without --out-of-fold."
            )
        unseen = self._unseen_by(case)
        if not unseen:
            raise UserError(f"Every member was trained on {case}. Add the fold that held it out.")
        return unseen
