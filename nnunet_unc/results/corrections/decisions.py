"""A reader's decisions: the decisions.csv that the review page saves, and the mask and the record that follow from it.

Format 1 has the columns case, label, kind, number, decision and check, and rows only on lesions and candidates. Format
2 says so in its column `format`. It adds notes, rows on a case as a whole, and points where a lesion was missed.
Format 3 has the same columns, and ties its check codes to the scan.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError, later_format
from nnunet_unc.io.files import digest
from nnunet_unc.io.tables import NameMatcher, as_text, read_table
from nnunet_unc.lesions.components import Components
from nnunet_unc.results.case import CaseResult, describe_mask
from nnunet_unc.results.identity import check_code, fits, warn_if_untied
from nnunet_unc.results.records import CaseRecord, CaseReview, Mark, MaskRecord

KINDS = ("lesion", "candidate")
"""The two kinds of findings."""
CASE = "case"
MISSED = "missed"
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


def findings_check_code(case: CaseResult, label: str, kind: str, components: Components) -> str:
    """Hash these very voxels and their numbers, so that decisions cannot be applied to another result's lesions."""
    voxels = [components.sizes.tolist(), components.means(components.indices).round().tolist()]
    return check_code(_as_code([case.name, label, kind, components.shape, voxels]), case.record)


def mask_check_code(name: str, record: CaseRecord, mask: MaskRecord) -> str:
    """Hash a case's mask, so that "checked" or "accept" cannot be said of a mask that nobody saw."""
    return check_code(_as_code([name, mask.shape, mask.voxels]), record)


def case_check_code(case: CaseResult) -> str:
    """Return the `mask_check_code` of a case's mask as it is now."""
    return mask_check_code(case.name, case.record, describe_mask(case.label_map.values, case.grid))


def _is_about(decision: Decision, code: str, case: CaseResult) -> bool:
    """Say whether a decision was made on what has this check code. One that the user typed may have no code."""
    return not decision.check or fits(
        decision.check, code, file=decision.where, mask_path=case.mask_path, remedy=_WRONG_FOLDER
    )


def _as_code(content: object) -> str:
    return "v" + digest(content)[:10]  # the letter keeps it text in a spreadsheet


def apply_decisions(case: CaseResult, decisions: Sequence[Decision]) -> np.ndarray:
    """Return the case's label map (z, y, x) without the rejected lesions and with the accepted candidates.

    Raises:
        UserError: if a decision was made on another mask.
    """
    _check_marks_and_points(case, [decision for decision in decisions if decision.kind not in KINDS])
    labels = case.labels
    decided_labels = {decision.label for decision in decisions if decision.kind in KINDS}
    assessments = {label: case.assessment(label) for label in labels.names if label in decided_labels}

    rejected = {
        label: _voxels_that_change(case, label, "lesion", assessment.lesions.components, decisions)
        for label, assessment in assessments.items()
    }
    mask = case.label_map.without(rejected).values.flatten()
    for label, assessment in assessments.items():
        voxels = _voxels_that_change(case, label, "candidate", assessment.candidates.components, decisions)
        mask[voxels[~labels.mask(mask[voxels], label)]] = labels.painted[labels.index(label)]
    return mask.reshape(case.grid.shape)


def _check_marks_and_points(case: CaseResult, decisions: Sequence[Decision]) -> None:
    if not decisions:
        return
    code = case_check_code(case)
    warn_if_untied([decision.check for decision in decisions], case, decisions[0].where)
    for decision in decisions:
        if not _is_about(decision, code, case):
            raise UserError(
                f"{decision.where} is about another mask of {case.name} than {case.mask_path}. {_WRONG_FOLDER}"
            )
        if decision.voxel and np.greater(decision.voxel[::-1], case.grid.shape).any():
            raise UserError(f"{decision.where}: that voxel lies outside {case.name}. Correct it.")


def _voxels_that_change(
    case: CaseResult, label: str, kind: str, components: Components, decisions: Sequence[Decision]
) -> np.ndarray:
    """Return the flat indices of the components that change the mask: rejected lesions, or accepted candidates."""
    changes_mask = np.zeros(len(components), bool)
    code = findings_check_code(case, label, kind, components)
    for decision in decisions:
        if (decision.label, decision.kind) != (label, kind):
            continue
        if not _is_about(decision, code, case) or not 1 <= decision.number <= len(components):
            raise UserError(f"{decision.where}: this result has no such {kind} in {case.mask_path}. {_WRONG_FOLDER}")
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


logger = logging.getLogger(__name__)
FORMAT = 3
_FINDING_VERDICTS = {"accept": "accept", "accepted": "accept", "reject": "reject", "rejected": "reject"}
_CASE_VERDICTS = {"checked": "checked", "unusable": "unusable"}


def read_decisions(paths: Sequence[Path], cases: Sequence[str], labels: Sequence[str]) -> dict[str, list[Decision]]:
    """Read the files of one or more readers, and return all their decisions by case.

    Where two files contradict each other, both decisions are marked as `disputed`, and a warning names them.

    Raises:
        UserError: if a row cannot be understood, or a file contradicts itself.
    """
    case_named = NameMatcher(cases, "case")
    label_named = NameMatcher(labels, "label")
    by_subject: dict[tuple[str, str], list[Decision]] = {}
    for path in paths:
        for case, decision in _read_file(path, case_named, label_named):
            by_subject.setdefault((case, decision.subject), []).append(decision)

    by_case: dict[str, list[Decision]] = {}
    conflicts = []
    for (case, subject), decisions in sorted(by_subject.items()):
        decided = [decision for decision in decisions if decision.verdict]
        disputed = len({decision.verdict for decision in decided}) > 1
        if disputed:
            conflicts.append(f"{case}, {subject}: " + "; ".join(f"{each.verdict} in {each.where}" for each in decided))
        by_case.setdefault(case, []).extend(replace(decision, disputed=disputed) for decision in decisions)
    if conflicts:
        logger.warning(
            "The readers disagree %d time(s). These findings stay as the model had them, and a case that one reader "
            "found unusable counts as unusable. To settle them, load the files into the review page.\n  %s",
            len(conflicts),
            "\n  ".join(conflicts),
        )
    return by_case


def _read_file(path: Path, case_named: NameMatcher, label_named: NameMatcher) -> list[tuple[str, Decision]]:
    """Return the rows of one file that say anything, each with its case."""
    rows = []
    first_verdicts: dict[tuple[str, str], Decision] = {}
    for where, row in read_table(path, ["case", "label", "kind", "number", "decision"]):
        if row["kind"] and row.get("format") and _whole_number(row["format"]) not in range(1, FORMAT + 1):
            raise later_format(where, row["format"], FORMAT)
        if not (row["decision"] or _note(row) or row["kind"].casefold() == MISSED):
            continue
        decision = _parse(row, where, label_named)
        case = case_named(row["case"], where)
        if decision.verdict:
            earlier = first_verdicts.setdefault((case, decision.subject), decision)
            if earlier.verdict != decision.verdict:
                raise UserError(f"{where} contradicts {earlier.where}. Keep one of them.")
        rows.append((case, decision))
    return rows


def _parse(row: Mapping[str, str], where: str, label_named: NameMatcher) -> Decision:
    kind = row["kind"].casefold()
    decision = Decision(kind=kind, check=row.get("check", "").lower(), where=where, note=_note(row))
    if kind == CASE:
        return replace(decision, verdict=_verdict(row, _CASE_VERDICTS, "checked nor unusable", where))
    if kind == MISSED:
        i, j, k = (_whole_number(row.get(column, "")) for column in "ijk")
        if not (i and j and k):
            raise UserError(f"{where}: a missed lesion needs its voxel in the columns i, j and k, from 1. Correct it.")
        return replace(decision, label=label_named(row["label"], where), voxel=(i, j, k))
    verdict = _verdict(row, _FINDING_VERDICTS, "accept nor reject", where)
    number = _whole_number(row["number"])
    if kind not in KINDS or number is None:
        raise UserError(f"{where}: {row['kind']!r} number {row['number']!r} is no lesion or candidate. Correct it.")
    return replace(decision, label=label_named(row["label"], where), number=number, verdict=verdict)


def _verdict(row: Mapping[str, str], spellings: Mapping[str, str], choices: str, where: str) -> str:
    if not row["decision"]:
        return ""
    if row["decision"].casefold() not in spellings:
        raise UserError(f"{where}: the decision {row['decision']!r} is neither {choices}. Correct it.")
    return spellings[row["decision"].casefold()]


def _note(row: Mapping[str, str]) -> str:
    """Return a row's note without the apostrophe that keeps it text. In format 1, such a column is the user's own."""
    note = row.get("note", "") if "format" in row else ""
    return note[1:] if as_text(note[1:]) == note else note


def _whole_number(cell: str) -> int | None:
    """Read 12, or the 12.0 and 12,00 that spreadsheets make of it. "1.000" is ambiguous, and gives None."""
    match = re.fullmatch(r"(\d{1,9})([.,]00?)?", cell)
    return int(match[1]) if match else None
