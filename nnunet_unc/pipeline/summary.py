"""What spans the cases of a result: its three tables, its timings, and what its user should be told."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nnunet_unc.io.tables import to_csv
from nnunet_unc.results.applicability import image_objections
from nnunet_unc.results.failed_members import MemberCheck
from nnunet_unc.results.records import CaseRecord, RunRecord, TableName, review_columns
from nnunet_unc.results.result import ResultFolder

_NUMBER_COLUMNS: dict[TableName, str | None] = {"lesions": "lesion", "candidates": "candidate", "cases": None}
"""For each table, the column that numbers its rows within a case and label."""
TABLE_FILES = [f"{name}.csv" for name in _NUMBER_COLUMNS]
_MAX_NAMED_CASES = 20
_CASES_AT_ONCE = 25


class RunSummary:
    """Gathers the records of a run's finished cases, some at a time, and keeps only what it needs of them."""

    def __init__(self, run: RunRecord) -> None:
        self._run = run
        self._members = MemberCheck(run)
        self._tables: dict[TableName, list[pd.DataFrame]] = {name: [] for name in _NUMBER_COLUMNS}
        self._timings: dict[str, dict[str, float]] = {}
        self._devices: set[str] = set()
        self._precisions: set[str] = set()
        self._networks: set[str] = set()
        self._objections: dict[str, list[str]] = {}
        self._unchecked = 0

    @classmethod
    def of(cls, result: ResultFolder) -> "RunSummary":
        """Gather all finished cases of a result."""
        summary = cls(result.run)
        for start in range(0, len(result.cases), _CASES_AT_ONCE):
            summary.add(dict(result.finished_records(result.cases[start : start + _CASES_AT_ONCE])))
        return summary

    def add(self, records: Mapping[str, CaseRecord]) -> None:
        """Take in the next cases, by name."""
        if not records:
            return
        for name, parts in self._tables.items():
            rows = _rows(records, name)
            if name == "cases" and self._run.settings.reviewed:
                rows = rows.join(pd.DataFrame([review_columns(records[case].review) for case in rows["case"]]))
            parts.append(rows)
        self._members.add(records.values())
        for case, record in records.items():
            self._timings[case] = record.seconds
            if record.device and record.precision:
                self._devices.add(record.device)
                self._precisions.add(record.precision)
            if record.network:
                self._networks.add(record.network)
            self._unchecked += record.scan is None
            if objections := image_objections(record.scan, self._run.settings.calibration):
                self._objections[case] = objections

    def table_files(self) -> dict[str, bytes]:
        """Return lesions.csv, candidates.csv and cases.csv by name. A column that only some cases have is in all."""
        return {
            f"{name}.csv": to_csv(pd.concat([part for part in parts if len(part)] or parts[:1]))
            for name, parts in self._tables.items()
            if parts
        }

    def run_fields(self) -> dict[str, Any]:
        """Return the fields of `RunRecord` that are known only at the end."""
        return {
            "timings": self._timings,
            "superseded": {case: inputs for case, inputs in self._run.superseded.items() if case not in self._timings},
            "device": " and ".join(sorted(self._devices)) or None,
            "precision": " and ".join(sorted(self._precisions)) or None,
            "network": " and ".join(sorted(self._networks)) or None,
        }

    def warnings(self) -> list[str]:
        """Name the images that are not what the model knows, and the members that disagree with the rest."""
        sentences = self._members.sentences()
        if self._objections:
            lines = [f"{case}: {' '.join(objections)}" for case, objections in self._objections.items()]
            if len(lines) > _MAX_NAMED_CASES:
                lines[_MAX_NAMED_CASES:] = ["`nnunet-unc triage` lists the others."]
            heading = f"{len(self._objections)} image(s) are not what the model knows, so check their results:"
            sentences.append("\n  ".join([heading, *lines]))
        calibration = self._run.settings.calibration
        if (
            self._unchecked
            and calibration
            and any(fit.bounds or fit.case_models for fit in calibration.labels.values())
        ):
            sentences.append(
                f"The images of {self._unchecked} case(s) are not available, so nothing checked that they are like "
                "those of the calibration, as its bounds require. `nnunet-unc triage --images` checks that."
            )
        return sentences


def _rows(records: Mapping[str, CaseRecord], name: TableName) -> pd.DataFrame:
    number_column = _NUMBER_COLUMNS[name]
    keys = ["case", "label", number_column] if number_column else ["case", "label"]
    columns = dict.fromkeys(keys)
    rows = []
    for case, record in records.items():
        for label, tables in record.tables.items():
            table = tables[name]
            columns |= dict.fromkeys(table)
            for number, values in enumerate(zip(*table.values(), strict=True), 1):
                row: dict[str, object] = {"case": case, "label": label, **dict(zip(table, values, strict=True))}
                if number_column:
                    row[number_column] = number
                rows.append(row)
    return pd.DataFrame(rows, columns=list(columns)).astype({name: float for name in columns if name not in keys})
