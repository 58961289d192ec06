"""A result folder's lesions.csv, candidates.csv and cases.csv, which gather the rows of the cases' records."""

from collections.abc import Mapping

import pandas as pd

from nnunet_unc.io.tables import to_csv
from nnunet_unc.results.records import CaseRecord, TableName

NUMBER_COLUMNS: dict[TableName, str | None] = {"lesions": "lesion", "candidates": "candidate", "cases": None}
"""For each table, the column that numbers its rows within a case and label."""
TABLE_FILES = [f"{name}.csv" for name in NUMBER_COLUMNS]


def table_rows(records: Mapping[str, CaseRecord], name: TableName, *, header: bool) -> bytes:
    """Format the rows that these cases have in a table as CSV, with or without the header."""
    number_column = NUMBER_COLUMNS[name]
    columns = dict.fromkeys(["case", "label", number_column] if number_column else ["case", "label"])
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
    return to_csv(pd.DataFrame(rows, columns=list(columns)), header=header)
