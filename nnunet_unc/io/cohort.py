"""The --cases table, which gives the patient, the subgroups and the covariates of each case."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import UserError, name_some
from nnunet_unc.io.images.medical import Itk
from nnunet_unc.io.images.pictures import Picture
from nnunet_unc.io.tables import MissingColumnsError, NameMatcher, is_missing, normalize_name, read_table

logger = logging.getLogger(__name__)
MAX_SUBGROUPS = 12
UNKNOWN = "(unknown)"
"""What `Cohort.columns` holds for a missing value, however the table spelt it."""
_ALIASES = {
    **dict.fromkeys(("case_id", "caseid", "scan", "scan_id"), "case"),
    **dict.fromkeys(("patient_id", "patientid", "subject", "subject_id", "participant", "participant_id"), "patient"),
}
_ENDINGS = "|".join(map(re.escape, (*Itk().mask_endings, *Picture.endings)))
_FILE_SUFFIX = re.compile(rf"(_[0-9]{{4}})?({_ENDINGS})$", re.IGNORECASE)

_Row = dict[str, str]
"""The cells of a row by heading."""


@dataclass(frozen=True)
class Cohort:
    """What is known of the cases besides their images.

    Attributes:
        patients: The patient of each case.
        columns: For each other column, the cell of each case. A missing value is `UNKNOWN`.
        named: Whether the table names the patients. If not, each case is taken for a patient of its own.
    """

    patients: Mapping[str, str]
    columns: Mapping[str, Mapping[str, str]]
    named: bool

    @classmethod
    def read(cls, path: Path | None, cases: Sequence[str]) -> "Cohort":
        """Read the rows of some cases. Spellings that differ only in case, spaces or leading zeros are one value.

        Args:
            path: A table with a column `case`, a BIDS table with `participant_id` and maybe `session_id`, or None.
            cases: The cases that must have a row. Rows of other cases are passed over.
        """
        if path is None:
            return cls({case: case for case in cases}, {}, named=False)
        rows: dict[str, _Row] = {}
        for where, case, row in _rows_of_cases(path, cases):
            if "patient" in row and is_missing(row["patient"]) and row["patient"] != case:
                raise UserError(f"{where}: {case} has no patient. Fill it in.")
            earlier = rows.setdefault(case, row)
            if any(_meaning(earlier[name]) != _meaning(cell) for name, cell in row.items()):
                raise UserError(f"{where}: {case} has an earlier row that says otherwise. Keep one.")
        if absent := [case for case in cases if case not in rows]:
            raise UserError(f"{path} has no row for {len(absent)} case(s): {name_some(absent)}. Add them.")

        cells = {name: {case: rows[case][name] for case in cases} for name in rows[cases[0]]}
        patients = cells.pop("patient", None)
        columns = {name: _one_spelling(_mark_missing(column, name, path)) for name, column in cells.items()}
        if patients is None:
            logger.warning("%s has no column `patient`, so each case counts as a patient of its own.", path)
            return cls({case: case for case in cases}, columns, named=False)
        return cls(_one_spelling(patients), columns, named=True)

    def subgroups(self) -> dict[str, Mapping[str, str]]:
        """Return, for each column that has a few values, the value of each case.

        A case whose value is missing is in no subgroup of that column, and is left out of it.
        """
        subgroups: dict[str, Mapping[str, str]] = {}
        for name, cells in self.columns.items():
            known = {case: cell for case, cell in cells.items() if cell != UNKNOWN}
            limit = min(MAX_SUBGROUPS, max(len(known) - 1, 2))  # a value for each case makes no groups
            if 2 <= len(set(known.values())) <= limit:
                subgroups[name] = known
        if unused := [name for name in self.columns if name not in subgroups]:
            logger.info(
                "No subgroups come from %s, which do not form 2 to %d groups.", ", ".join(unused), MAX_SUBGROUPS
            )
        return subgroups


def _rows_of_cases(path: Path, cases: Sequence[str]) -> list[tuple[str, str, _Row]]:
    """List the place in the file, the case and the other cells of each row that belongs to one of `cases`."""
    try:
        return list(_rows_by_case_name(path, cases))
    except MissingColumnsError:
        try:
            return list(_rows_by_participant(path, cases))
        except MissingColumnsError:
            pass
        raise


def _rows_by_case_name(path: Path, cases: Sequence[str]) -> Iterator[tuple[str, str, _Row]]:
    """Match the rows of a table whose column `case` holds the names of cases, or those of their files."""
    matcher = NameMatcher(cases, "case")
    for where, row in read_table(path, ["case"], _ALIASES):
        cell = row.pop("case")
        case = matcher.find(cell, where) or matcher.find(_FILE_SUFFIX.sub("", cell), where)
        if case is not None:
            yield where, case, row


def _rows_by_participant(path: Path, cases: Sequence[str]) -> Iterator[tuple[str, str, _Row]]:
    """Match the rows of a BIDS table, each of which holds for all scans of a participant or of one of their sessions.

    The row of `sub-01` belongs to the cases `sub-01`, `sub-01_ses-2` and `sub-01_ses-2_FLAIR`, but not to `sub-010`.
    """
    cases_by_participant: dict[str, list[str]] = {}
    for case in cases:
        cases_by_participant.setdefault(_entity(case, "sub") or case.removeprefix("sub-"), []).append(case)
    matcher = NameMatcher(cases_by_participant, "participant")
    for where, row in read_table(path, ["participant_id"]):
        cell = row.pop("participant_id")
        participant = matcher.find(cell.removeprefix("sub-"), where)
        if participant is None:
            continue
        session = row.get("session_id", "").removeprefix("ses-")
        for case in cases_by_participant[participant]:
            case_session = _entity(case, "ses")
            if case_session is None or is_missing(session) or normalize_name(case_session) == normalize_name(session):
                yield where, case, {"patient": cell, **row}


def _entity(name: str, key: str) -> str | None:
    """Return the label of an entity in a BIDS name, such as "2" for the key "ses" in `sub-01_ses-2_FLAIR`."""
    match = re.search(rf"(?:^|_){key}-([^_]+)", name)
    return match[1] if match else None


def _meaning(cell: str) -> str:
    """Return text that is equal for two cells exactly if they mean the same."""
    return UNKNOWN if is_missing(cell) else normalize_name(cell)


def _mark_missing(cells: Mapping[str, str], column: str, path: Path) -> dict[str, str]:
    """Replace each missing value by `UNKNOWN`, and say which words were taken for missing."""
    missing = [cell for cell in cells.values() if is_missing(cell)]
    if any(missing):
        words = ", ".join(sorted(set(missing) - {""}))
        logger.info("%s: %d case(s) have no %s, since %s means a missing value.", path, len(missing), column, words)
    return {case: UNKNOWN if is_missing(cell) else cell for case, cell in cells.items()}


def _one_spelling(cells: Mapping[str, str]) -> dict[str, str]:
    """Spell each value in the way in which it first appears."""
    spellings: dict[str, str] = {}
    return {case: spellings.setdefault(normalize_name(cell), cell) for case, cell in cells.items()}
