"""The verdicts of `triage`, as other commands read them from its triage.csv."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.io.tables import NameMatcher, read_table
from nnunet_unc.results.corrections.decisions import case_check_code, mask_check_code
from nnunet_unc.results.identity import fits
from nnunet_unc.results.result import Result
from nnunet_unc.runtime.parallel import default_workers, run_all

ACCEPT = "accept"
REVIEW = "review"
UNUSABLE = "unusable"
VERDICTS = (UNUSABLE, REVIEW, ACCEPT)
"""From the worst to the best."""
_AGAIN = "Run `nnunet-unc triage` on this result again."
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


def read_verdicts(path: Path, result: Result) -> dict[tuple[str, str], Verdict]:
    """Read a triage.csv, or the one in the folder `path`, and return the verdict on each case and label of `result`.

    Raises:
        UserError: if a verdict is missing, or was given to another scan or another mask.
    """
    path = path / "triage.csv" if path.is_dir() else path
    case_named = NameMatcher(result.cases, "case")
    label_named = NameMatcher(result.probability_labels, "label")
    rows: dict[tuple[str, str], tuple[str, str]] = {}
    checks: dict[tuple[str, str], str] = {}
    for where, row in read_table(path, ["case", "label", "verdict"]):
        if (verdict := row["verdict"].casefold()) not in VERDICTS:
            raise UserError(f"{where}: the verdict {row['verdict']!r} is none of {', '.join(VERDICTS)}. Correct it.")
        key = case_named(row["case"], where), label_named(row["label"], where)
        if rows.setdefault(key, (verdict, row.get("reasons", "")))[0] != verdict:
            raise UserError(f"{where}: {key[0]} has another verdict in an earlier row. Keep one.")
        if row.get("check") or verdict == UNUSABLE:
            checks.setdefault((key[0], row.get("check", "").lower()), where)
        elif verdict == ACCEPT:
            raise UserError(f"{where} accepts {key[0]}, but has no `check` that says which scan that was. {_AGAIN}")
    if missing := [case for case in result.cases for label in result.probability_labels if (case, label) not in rows]:
        raise UserError(f"{path} has no verdict on {missing[0]}. {_AGAIN}")
    run_all(lambda key: _require_fit(result, *key, checks[key]), checks, default_workers())
    ordered = sorted(rows, key=lambda key: _READING_ORDER.index(rows[key][0]))
    return {key: Verdict(*rows[key], rank) for rank, key in enumerate(ordered)}


def with_check_codes(table: pd.DataFrame, result: Result) -> pd.DataFrame:
    """Fill in the column `check` for the cases that failed, as far as their records and masks can be read."""
    checks = [check or _check_code(result, case) for case, check in zip(table["case"], table["check"], strict=True)]
    return table.assign(check=checks)


def _check_code(result: Result, case: str) -> str:
    """Return the check code of a case's mask as it is now, or "" if it cannot be read."""
    try:
        record = result.record(case)
        if record.mask and result.has_written_mask(case, record):
            return mask_check_code(case, record, record.mask)
        return case_check_code(result.case_for_mask(case))
    except (UserError, OSError):
        return ""


def _require_fit(result: Result, case: str, saved: str, where: str) -> None:
    if not (code := _check_code(result, case)):  # the case cannot be shown, so its verdict is not used
        return
    if not saved:
        raise UserError(f"{where} calls {case} unusable, but has no `check` that says which scan that was. {_AGAIN}")
    if not fits(saved, code, file=where, mask_path=result.mask_path(case), remedy=_AGAIN):
        raise UserError(f"{where} is the verdict on another mask than {result.mask_path(case)} is now. {_AGAIN}")
