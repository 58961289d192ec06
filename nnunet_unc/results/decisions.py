"""A reader's decisions from the review page, and the mask and the record that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest
from nnunet_unc.lesions.components import Components
from nnunet_unc.results.case import CaseResult, describe_mask
from nnunet_unc.results.case_review import CaseReview, Mark

KINDS = ("lesion", "candidate")
"""The two kinds of findings."""
CASE, MISSED = "case", "missed"
_CHANGES_MASK = {"lesion": "reject", "candidate": "accept"}
_WRONG_FOLDER = "Apply decisions to the folder that was reviewed."


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What one reader says about a finding, about a case as a whole, or about a point where a lesion was missed.

    Attributes:
        kind: "lesion", "candidate", "case" or "missed".
        check: the check code of what the reader saw, or "" if the table has none.
        where: the file and the line, for messages.
        label: the label, or "" for a case.
        number: a finding's number within the case and the label, from 1.
        voxel: a missed lesion's voxel (x, y, z), counted from 1.
        verdict: "accept" or "reject" for a finding, "checked" or "unusable" for a case, or "" for a mere note or point.
        disputed: whether another reader gave another verdict.
    """

    kind: str
    check: str
    where: str
    label: str = ""
    number: int = 0
    voxel: tuple[int, int, int] | None = None
    verdict: str = ""
    note: str = ""
    disputed: bool = False

    @property
    def subject(self) -> str:
        """What it is about, in words that tell it from all else in its case."""
        if self.kind == CASE:
            return "the whole case"
        if self.voxel:
            return f"missed {self.label} at voxel {' '.join(map(str, self.voxel))}"
        return f"{self.kind} {self.number} of {self.label}"

    @property
    def content(self) -> list[str]:
        """All that bears on a result, so that a rerun can tell whether the decisions have changed."""
        return [self.subject, self.verdict, self.note, self.check]


def check_code(case: str, label: str, kind: str, components: Components) -> str:
    """Hash these very voxels and their numbers, so that decisions cannot be applied to another result's lesions."""
    voxels = [components.sizes.tolist(), components.means(components.indices).round().tolist()]
    return _as_code([case, label, kind, components.shape, voxels])


def case_check_code(case: CaseResult) -> str:
    """Hash a case's mask, so that "checked" cannot be said of a mask that the reader never saw."""
    return _as_code([case.name, case.mask.shape, describe_mask(case.mask, case.grid).voxels])


def _as_code(content: object) -> str:
    return "v" + digest(content)[:10]  # the letter keeps it text in a spreadsheet


def apply_decisions(case: CaseResult, decisions: Sequence[Decision]) -> np.ndarray:
    """Return the case's label map (z, y, x) without the rejected lesions and with the accepted candidates.

    Raises:
        UserError: if a decision was made on another mask.
    """
    _check_marks_and_points(case, [decision for decision in decisions if decision.kind not in KINDS])
    labels, mask = case.labels, case.mask.flatten()
    decided_labels = {decision.label for decision in decisions if decision.kind in KINDS}
    assessments = {label: case.assessment(label) for label in labels.names if label in decided_labels}

    for label, assessment in assessments.items():
        voxels = _voxels_that_change(case.name, label, "lesion", assessment.lesions.components, decisions)
        voxels = voxels[labels.mask(mask[voxels], label)]
        before = mask[voxels]
        mask[voxels] = 0
        for other, value in zip(labels.names, labels.painted, strict=True):  # back to a region around it, if any
            if value not in labels.values[labels.index(label)]:
                mask[voxels[labels.mask(before, other)]] = value
    for label, assessment in assessments.items():
        voxels = _voxels_that_change(case.name, label, "candidate", assessment.candidates.components, decisions)
        mask[voxels[~labels.mask(mask[voxels], label)]] = labels.painted[labels.index(label)]
    return mask.reshape(case.mask.shape)


def _check_marks_and_points(case: CaseResult, decisions: Sequence[Decision]) -> None:
    if not decisions:
        return
    code = case_check_code(case)
    for decision in decisions:
        if decision.check not in ("", code):
            raise UserError(f"{decision.where} is about another mask of {case.name}. {_WRONG_FOLDER}")
        if decision.voxel and np.greater(decision.voxel[::-1], case.mask.shape).any():
            raise UserError(f"{decision.where}: that voxel lies outside {case.name}. Correct it.")


def _voxels_that_change(
    case: str, label: str, kind: str, components: Components, decisions: Sequence[Decision]
) -> np.ndarray:
    """Return the flat indices of the components that change the mask: rejected lesions, or accepted candidates."""
    changes_mask, code = np.zeros(len(components), bool), check_code(case, label, kind, components)
    for decision in decisions:
        if (decision.label, decision.kind) != (label, kind):
            continue
        if decision.check not in ("", code) or not 1 <= decision.number <= len(components):
            raise UserError(f"{decision.where}: this result has no such {kind} in {case}. {_WRONG_FOLDER}")
        if decision.verdict == _CHANGES_MASK[kind] and not decision.disputed:
            changes_mask[decision.number - 1] = True
    return components.select(changes_mask).indices


def summarise_review(decisions: Sequence[Decision], earlier: CaseReview | None) -> CaseReview | None:
    """Add the decisions on a case to its `earlier` review. Returns None if nobody has reviewed it.

    A new mark replaces an earlier one. Of two new ones, "unusable" counts.
    """
    if not decisions:
        return earlier
    earlier = earlier or CaseReview()
    verdicts = {decision.verdict for decision in decisions}
    mark: Mark = earlier.mark
    if "unusable" in verdicts:
        mark = "unusable"
    elif "checked" in verdicts:
        mark = "checked"
    notes = [each.note if each.kind == CASE else f"{each.subject}: {each.note}" for each in decisions if each.note]
    conflicts = [decision.subject for decision in decisions if decision.disputed]
    return CaseReview(
        mark=mark,
        missed=earlier.missed + len({decision.subject for decision in decisions if decision.kind == MISSED}),
        conflicts=tuple(dict.fromkeys([*earlier.conflicts, *conflicts])),
        notes=tuple(dict.fromkeys([*earlier.notes, *notes])),
    )
