"""Finding the folds or members of a result that disagree with the rest, from its cases' records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from nnunet_unc.results.records import CaseRecord, MemberRecord, RunRecord
from nnunet_unc.uncertainty.fold_agreement import (
    MIN_FOLDS,
    OutlyingFold,
    fold_dice,
    has_majority_lesion,
    outlying_folds,
)


def comparison_groups(members: Sequence[MemberRecord]) -> list[str]:
    """Name the group in which each member is compared: its fold or, where there are too few folds, its checkpoint."""
    folds = [member.fold_id for member in members]
    return folds if len(set(folds)) >= MIN_FOLDS else [member.name for member in members]


def group_dice(member_dice: np.ndarray | None, members: Sequence[MemberRecord]) -> list[float]:
    """Summarise the Dice between a case's members (members, members) for its record.

    Returns:
        The mean Dice between every two `comparison_groups`, as the upper triangle row by row. It is empty if there are
        too few groups to tell which one disagrees.
    """
    groups = comparison_groups(members)
    if member_dice is None or len(set(groups)) < MIN_FOLDS:
        return []
    return fold_dice(member_dice, groups)[np.triu_indices(len(set(groups)), 1)].round(4).tolist()


class MemberCheck:
    """Gathers the cases of a run, and then names the groups of members that disagree with the rest."""

    def __init__(self, run: RunRecord) -> None:
        self._run = run
        self._triangles: dict[tuple[tuple[int, ...], str], list[list[float]]] = defaultdict(list)

    def add(self, records: Iterable[CaseRecord]) -> None:
        """Take in some cases. Those that other members predicted, as out of fold, are judged apart."""
        for record in records:
            for label, triangle in record.group_dice.items():
                if triangle and has_majority_lesion(record.votes(label), len(record.inputs.members)):
                    self._triangles[tuple(record.inputs.members), label].append(triangle)

    def sentences(self) -> list[str]:
        """Name each such group once, for the label in which it disagrees most, and say how to leave it out."""
        outliers: list[tuple[str, OutlyingFold]] = []
        for (numbers, label), triangles in self._triangles.items():
            names = list(dict.fromkeys(comparison_groups([self._run.members[number] for number in numbers])))
            rows, columns = np.triu_indices(len(names), 1)
            dice = np.ones((len(triangles), len(names), len(names)))
            dice[:, rows, columns] = dice[:, columns, rows] = triangles
            outliers += [(label, outlier) for outlier in outlying_folds(dice, names)]
        sentences: dict[str, str] = {}
        failed = [outlier.name for _, outlier in outliers]
        for label, outlier in sorted(outliers, key=lambda pair: pair[1].agreement - pair[1].others):
            sentences.setdefault(outlier.name, f"For {label}, {outlier} {how_to_leave_out(self._run, failed)}")
        return list(sentences.values())


def how_to_leave_out(run: RunRecord, failed: Sequence[str]) -> str:
    """Say with which flag a run is made without the folds, checkpoints or stock folders of these names."""
    if not run.knows_checkpoints:
        return "To leave it out, take it off the list after `combine -i`."
    if any(member.name in failed for member in run.members):
        return "To leave it out, choose the other checkpoints with `predict -chk`."
    if len({member.fold_id.partition("/")[0] for member in run.members}) > 1:
        return "To leave it out, name the other models with `predict -m`, or the other folds with `-f`."
    others = dict.fromkeys(str(member.fold) for member in run.members if member.fold_id not in failed)
    return f"To leave it out, predict with `-f {' '.join(others)}`."
