"""The --cases table: each scan's patient and subgroups."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.io.tables import NameMatcher, normalize_name, read_table

logger = logging.getLogger(__name__)
MAX_SUBGROUPS = 12
_ALIASES = {
    **dict.fromkeys(("case_id", "caseid", "scan", "scan_id"), "case"),
    **dict.fromkeys(("patient_id", "patientid", "subject", "subject_id", "participant", "participant_id"), "patient"),
}
_FILE_SUFFIX = re.compile(r"(_[0-9]{4})?\.(nii\.gz|nii|nrrd|mha|gipl|tiff?|png|bmp)$", re.IGNORECASE)
UNKNOWN = "(unknown)"


@dataclass(frozen=True)
class Cohort:
    patients: Mapping[str, str]
    """Each case's patient."""
    columns: Mapping[str, Mapping[str, str]]
    """For each other column, each case's cell."""
    named: bool
    """False if each case is merely taken for a patient of its own."""

    @classmethod
    def read(cls, path: Path | None, cases: Sequence[str]) -> "Cohort":
        """Rows of other cases are passed over. Spellings that differ only in case, spaces or leading zeros agree."""
        if path is None:
            return cls({case: case for case in cases}, {}, False)
        named, rows = NameMatcher(cases, "case"), dict[str, dict[str, str]]()
        for where, row in read_table(path, ["case"], _ALIASES):
            cell = row.pop("case")
            if (case := named.find(cell, where) or named.find(_FILE_SUFFIX.sub("", cell), where)) is None:
                continue
            if row.get("patient") == "":
                raise UserError(f"{where}: {case} has no patient. Fill it in.")
            if [*map(normalize_name, rows.setdefault(case, row).values())] != [*map(normalize_name, row.values())]:
                raise UserError(f"{where}: {case} has an earlier row that says otherwise. Keep one.")
        if missing := [case for case in cases if case not in rows]:
            raise UserError(f"{path} has no row for {len(missing)} case(s): {', '.join(missing[:10])}. Add them.")
        columns = {name: _one_spelling({case: rows[case][name] for case in cases}) for name in rows[cases[0]]}
        patients = columns.pop("patient", None)
        if patients is None:
            logger.warning("%s has no column `patient`, so each case counts as a patient of its own.", path)
        return cls(patients or {case: case for case in cases}, columns, patients is not None)

    def subgroups(self) -> dict[str, Mapping[str, str]]:
        """The columns that have a few values."""
        most = min(MAX_SUBGROUPS, max(len(self.patients) - 1, 2))
        subgroups = {name: values for name, values in self.columns.items() if 1 < len(set(values.values())) <= most}
        if unused := [name for name in self.columns if name not in subgroups]:
            logger.info("No subgroups come from %s, which do not have 2 to %d values.", ", ".join(unused), most)
        return subgroups


def _one_spelling(cells: Mapping[str, str]) -> dict[str, str]:
    spellings: dict[str, str] = {}
    return {case: spellings.setdefault(normalize_name(cell), cell or UNKNOWN) for case, cell in cells.items()}
