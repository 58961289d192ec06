"""The decisions.csv that the review page saves, and how the files of several readers are merged.

Format 1 has the columns case, label, kind, number, decision and check, and rows only on lesions and candidates. Format
2 says so in its column `format`. It adds notes, rows on a case as a whole, and points where a lesion was missed.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_unc.errors import UserError, later_format
from nnunet_unc.io.tables import NameMatcher, as_text, read_table
from nnunet_unc.results.decisions import CASE, KINDS, MISSED, Decision

logger = logging.getLogger(__name__)
FORMAT = 2
_FINDING_VERDICTS = {"accept": "accept", "accepted": "accept", "reject": "reject", "rejected": "reject"}
_CASE_VERDICTS = {"checked": "checked", "unusable": "unusable"}


def read_decisions(paths: Sequence[Path], cases: Sequence[str], labels: Sequence[str]) -> dict[str, list[Decision]]:
    """Read the files of one or more readers, and return all their decisions by case.

    Where two files contradict each other, both decisions are marked as `disputed`, and a warning names them.

    Raises:
        UserError: if a row cannot be understood, or a file contradicts itself.
    """
    case_named, label_named = NameMatcher(cases, "case"), NameMatcher(labels, "label")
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
    verdict, number = _verdict(row, _FINDING_VERDICTS, "accept nor reject", where), _whole_number(row["number"])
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
