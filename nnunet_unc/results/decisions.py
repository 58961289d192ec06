"""A reader's decisions from the review page, and the mask that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest
from nnunet_unc.io.tables import NameMatcher, read_table
from nnunet_unc.lesions.components import Components
from nnunet_unc.results.case import CaseResult

KINDS = ("lesion", "candidate")
_VERDICTS = {"accept": True, "accepted": True, "reject": False, "rejected": False}


def check_code(case: str, label: str, kind: str, components: Components) -> str:
    """Hash these very voxels and their numbers, so that decisions cannot be applied to another result's lesions."""
    voxels = [components.sizes.tolist(), components.means(components.indices).round().tolist()]
    return "v" + digest([case, label, kind, components.shape, voxels])[:10]  # the letter keeps it text in a spreadsheet


@dataclass(frozen=True)
class Decision:
    """A reader's verdict on one lesion or candidate.

    Attributes:
        kind: "lesion" or "candidate".
        number: its number within the case and the label, from 1.
        check: the `check_code` of the components that the reader saw, or "" if the table has none.
        where: the file and the line, for messages.
    """

    label: str
    kind: str
    number: int
    accepted: bool
    check: str
    where: str


def read_decisions(path: Path, cases: Sequence[str], labels: Sequence[str]) -> dict[str, list[Decision]]:
    """Read the table that the review page saves, and return the decisions by case. An empty decision is none."""
    case_named, label_named = NameMatcher(cases, "case"), NameMatcher(labels, "label")
    decisions: dict[tuple[str, str, str, int], Decision] = {}
    for where, row in read_table(path, ["case", "label", "kind", "number", "decision"]):
        if not (verdict := row["decision"].casefold()):
            continue
        kind, number = row["kind"].casefold(), row["number"].replace(",", ".").removesuffix(".00").removesuffix(".0")
        if verdict not in _VERDICTS:
            raise UserError(f"{where}: the decision {row['decision']!r} is neither accept nor reject. Correct it.")
        if kind not in KINDS or not (number.isdecimal() and len(number) < 10):
            raise UserError(f"{where}: {row['kind']!r} number {row['number']!r} is no lesion or candidate. Correct it.")
        label = label_named(row["label"], where)
        decision = Decision(label, kind, int(number), _VERDICTS[verdict], row.get("check", "").lower(), where)
        earlier = decisions.setdefault((case_named(row["case"], where), label, kind, decision.number), decision)
        if earlier.accepted != decision.accepted:
            raise UserError(f"{where} contradicts {earlier.where}. Keep one of them.")
    by_case: dict[str, list[Decision]] = {}
    for (case, *_), decision in sorted(decisions.items()):
        by_case.setdefault(case, []).append(decision)
    return by_case


def apply_decisions(case: CaseResult, decisions: Sequence[Decision]) -> np.ndarray:
    """Return the case's label map (z, y, x) without the rejected lesions and with the accepted candidates."""
    labels, mask = case.labels, case.mask.flatten()
    decided_labels = [label for label in labels.names if any(decision.label == label for decision in decisions)]
    assessments = {label: case.assessment(label) for label in decided_labels}

    for label, assessment in assessments.items():
        voxels = _voxels_with_verdict(case.name, label, "lesion", assessment.lesions.components, decisions)
        voxels = voxels[labels.mask(mask[voxels], label)]
        before = mask[voxels]
        mask[voxels] = 0
        for other, value in zip(labels.names, labels.painted, strict=True):  # back to a region around it, if any
            if value not in labels.values[labels.index(label)]:
                mask[voxels[labels.mask(before, other)]] = value
    for label, assessment in assessments.items():
        voxels = _voxels_with_verdict(case.name, label, "candidate", assessment.candidates.components, decisions)
        mask[voxels[~labels.mask(mask[voxels], label)]] = labels.painted[labels.index(label)]
    return mask.reshape(case.mask.shape)


def _voxels_with_verdict(
    case: str, label: str, kind: str, components: Components, decisions: Sequence[Decision]
) -> np.ndarray:
    """Return the flat indices of the components that change the mask: rejected lesions, or accepted candidates."""
    changes_mask, code = np.zeros(len(components), bool), check_code(case, label, kind, components)
    for decision in decisions:
        if (decision.label, decision.kind) != (label, kind):
            continue
        if decision.check not in ("", code) or not 1 <= decision.number <= len(components):
            raise UserError(
                f"{decision.where}: this result has no such {kind} in {case}. "
                "Apply decisions to the folder that was reviewed."
            )
        changes_mask[decision.number - 1] = decision.accepted if kind == "candidate" else not decision.accepted
    return components.select(changes_mask).indices
