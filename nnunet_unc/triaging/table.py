"""The verdicts of `triage`, as other commands read them from its triage.csv."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.io.tables import NameMatcher, read_table

ACCEPT = "accept"
REVIEW = "review"
UNUSABLE = "unusable"
VERDICTS = (UNUSABLE, REVIEW, ACCEPT)
"""From the worst to the best."""
_READING_ORDER = (REVIEW, UNUSABLE, ACCEPT)


@dataclass(frozen=True)
class Verdict:
    """The verdict on one label of one case. `rank` is its place, from 0, in the order that a reader should follow."""

    verdict: str
    reasons: str
    rank: int


def scan_verdict(verdicts: Mapping[str, Verdict]) -> tuple[str, list[str]]:
    """Return the worst of a case's verdicts, which are by label, and the reasons of all of them."""
    labels_by_reason: dict[str, list[str]] = {}
    for label, verdict in verdicts.items():
        labels_by_reason.setdefault(verdict.reasons, []).append(label)
    reasons = [
        reason if len(labels) == len(verdicts) else f"{', '.join(labels)}: {reason}"
        for reason, labels in labels_by_reason.items()
        if reason
    ]
    return min((verdict.verdict for verdict in verdicts.values()), key=VERDICTS.index), reasons


def read_verdicts(path: Path, cases: Sequence[str], labels: Sequence[str]) -> dict[tuple[str, str], Verdict]:
    """Read a triage.csv, or the one in the folder `path`, and return the verdict on each of these cases and labels."""
    path = path / "triage.csv" if path.is_dir() else path
    case_named = NameMatcher(cases, "case")
    label_named = NameMatcher(labels, "label")
    rows: dict[tuple[str, str], tuple[str, str]] = {}
    for where, row in read_table(path, ["case", "label", "verdict"]):
        if (verdict := row["verdict"].casefold()) not in VERDICTS:
            raise UserError(f"{where}: the verdict {row['verdict']!r} is none of {', '.join(VERDICTS)}. Correct it.")
        key = case_named(row["case"], where), label_named(row["label"], where)
        if rows.setdefault(key, (verdict, row.get("reasons", "")))[0] != verdict:
            raise UserError(f"{where}: {key[0]} has another verdict in an earlier row. Keep one.")
    if missing := [case for case in cases for label in labels if (case, label) not in rows]:
        raise UserError(f"{path} has no verdict on {missing[0]}. Run `nnunet-unc triage` on this result again.")
    ordered = sorted(rows, key=lambda key: _READING_ORDER.index(rows[key][0]))
    return {key: Verdict(*rows[key], rank) for rank, key in enumerate(ordered)}
