"""CSV files in which users' names stay text."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe stands before it."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def to_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> bytes:
    """UTF-8, numbers in full precision, NaN and None as empty cells."""
    table = pd.DataFrame([[_as_text(row[column]) for column in columns] for row in rows], columns=columns, dtype=object)
    return table.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_MINIMAL).encode("utf-8", "replace")
