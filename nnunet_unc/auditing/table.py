"""The rows of audit.csv: every label of every reference, the most suspect first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from nnunet_unc.auditing.evidence import Evidence
from nnunet_unc.auditing.repairs import Finding, Repair
from nnunet_unc.auditing.suspicion import MIN_CASES, SUSPECT, judge
from nnunet_unc.errors import name_some


@dataclass(frozen=True)
class Row:
    """One label of one reference. `finding` is None if no error is named, and `rank` counts from 1."""

    case: str
    label: str
    suspicion: float
    finding: Finding | None
    evidence: Evidence
    rank: int = 0

    @property
    def is_suspect(self) -> bool:
        """Whether the disagreement is more than ordinary."""
        return self.suspicion >= SUSPECT

    @property
    def repair(self) -> Repair | None:
        """The repair that the finding rests on, if it rests on one."""
        if self.finding is None or (self.finding == Finding.SPURIOUS_LESION and not self.evidence.gain(self.finding)):
            return None
        return self.evidence.repairs.get(self.finding)

    @property
    def reason(self) -> str:
        """Why the label is suspect, in words. It is empty if it is not."""
        if self.repair and self.finding == Finding.MISSING_SLICE and self.evidence.gain(self.finding) < 0.01:
            probability = self.evidence.gap_probability
            return f"{self.repair.action} may be right: the mean probability there is {probability:.2f}."
        if self.repair:
            before = self.evidence.soft_dice
            return f"{self.repair.action} takes the soft Dice from {before:.2f} to {self.repair.soft_dice:.2f}."
        if self.finding == Finding.OTHER_CASE:
            return "Much of the reference and much of the prediction lie apart, and no repair mends that."
        if self.finding == Finding.SPURIOUS_LESION and self.evidence.drawn.is_matched.any():
            return "The model predicts it too, but most predicted lesions like it are in no reference."
        if self.finding == Finding.SPURIOUS_LESION:
            return "The model predicts none of it."
        return "The reference fits unusually badly, and no kind of error explains that." if self.is_suspect else ""

    @property
    def cells(self) -> dict[str, str | float]:
        """Its cells of audit.csv, by column."""
        return {
            "case": self.case,
            "label": self.label,
            "suspicion": self.suspicion,
            "finding": self.finding.value if self.finding else "",
            "reason": self.reason,
            "dice": self.evidence.dice,
            "reference_voxels": self.evidence.drawn.voxels,
            "predicted_voxels": self.evidence.predicted.voxels,
        }


def rank(evidence: Mapping[str, Mapping[str, Evidence]], patients: Mapping[str, str]) -> list[Row]:
    """Judge the evidence, given by case and label. Of equally suspect rows, that with the lower Dice comes first."""
    cases = sorted(evidence)
    rows = []
    for label in evidence[cases[0]]:
        cohort = [evidence[case][label] for case in cases]
        judgements = judge(cohort, [patients[case] for case in cases])
        for case, of_case, judgement in zip(cases, cohort, judgements, strict=True):
            rows.append(Row(case, label, judgement.suspicion, judgement.finding, of_case))
    rows.sort(key=lambda row: (-row.suspicion, row.evidence.dice, row.case))
    return [replace(row, rank=number) for number, row in enumerate(rows, 1)]


def to_table(rows: Sequence[Row]) -> pd.DataFrame:
    """Return the content of audit.csv."""
    return pd.DataFrame(row.cells for row in rows)


def rows_to_show(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Return by case, the most suspect first, the case's most suspect row and any others that are suspect."""
    by_case: dict[str, list[Row]] = {}
    for row in rows:
        if row.is_suspect or row.case not in by_case:
            by_case.setdefault(row.case, []).append(row)
    return by_case


def caveats(rows: Sequence[Row]) -> list[str]:
    """Say what makes this ranking weaker than it could be."""
    drawn_in = dict.fromkeys(sorted({row.label for row in rows}), 0)
    for row in rows:
        drawn_in[row.label] += row.evidence.drawn.voxels > 0
    notices = []
    if disjoint := list(dict.fromkeys(row.case for row in rows if not row.is_suspect and row.evidence.dice == 0)):
        notices.append(
            f"{len(disjoint)} case(s) have a label with a Dice of 0 that is not suspect: {name_some(disjoint)}. An "
            "error hardly stands out if many cases share it, if the cases are few, or if the lesion is small."
        )
    if rare := [label for label, count in drawn_in.items() if count < MIN_CASES]:
        notices.append(
            f"Fewer than {MIN_CASES} references have {name_some(rare)}, so the usual agreement is unknown. Errors that "
            "no repair mends, such as another case's label, may rank low."
        )
    if plain := sorted({row.label for row in rows if row.evidence.features is None}):
        notices.append(
            f"There are no probabilities of {name_some(plain)}, so the masks were used. `nnUNetv2_train --val --npz` "
            "and `nnunet-unc predict --out-of-fold` give probabilities."
        )
    return notices
