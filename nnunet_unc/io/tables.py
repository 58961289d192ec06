"""CSV files: ours, in which users' names stay text, and theirs, as spreadsheets save them."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from nnunet_unc.errors import UserError, reading

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
MAX_TABLE_BYTES = 10**8
_TITLE_ROWS = 20


def as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe stands before it."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def to_csv(table: pd.DataFrame, *, header: bool = True) -> bytes:
    """UTF-8, numbers in full precision, whole numbers without a point, NaN as an empty cell."""
    safe = table.assign(**{name: table[name].map(as_text) for name in table.select_dtypes(exclude="number")})
    names = [as_text(name) for name in table] if header else False
    text = safe.to_csv(
        index=False, header=names, lineterminator="\r\n", float_format=lambda x: repr(float(x)).removesuffix(".0")
    )
    return text.encode("utf-8", "replace")


def _column(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def read_table(path: Path, required: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and its cells, as stripped text under lower-case headings.

    The header is the first row that has the `required` columns, which also settles the separator.
    """
    with reading(path, "Save it as 'CSV UTF-8'."):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise UserError(f"{path} is larger than {MAX_TABLE_BYTES // 10**6} MB. Check that it is the right file.")
        text = path.read_text(encoding="utf-8-sig")
        for separator in ",;\t|":
            rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            headers = ([_column(cell) for cell in row] for row in itertools.islice(rows, _TITLE_ROWS))
            if header := next((header for header in headers if set(required) <= set(header)), None):
                break
        else:
            raise UserError(f"{path} has no header row with the column(s) {', '.join(required)}. Add or rename them.")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{path} has the column {twice[0]!r} twice. Keep one.")
        for row in rows:
            cells, where = [cell.strip() for cell in row], f"{path}, line {rows.line_num}"
            if any(cells[len(header) :]):
                raise UserError(f"{where} has more cells than the header. Put quotes around cells with {separator!r}.")
            if any(cells) and [_column(cell) for cell in cells] != header:
                yield where, {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}


class NameMatcher:
    """Finds the name that a cell means, although spreadsheets turn 001 into 1 and people change the case of letters."""

    def __init__(self, names: Iterable[str], what: str) -> None:
        self._what = what
        self._names = {as_text(name): name for name in names}
        self._loose: dict[str, list[str]] = {}
        for name in self._names.values():
            self._loose.setdefault(self._loosened(name), []).append(name)

    @staticmethod
    def _loosened(text: str) -> str:
        text = unicodedata.normalize("NFC", " ".join(text.split())).casefold().lstrip("'")
        return number[1] if (number := re.fullmatch(r"0*([0-9]+)([.,]0+)?", text)) else text

    def find(self, cell: str, where: str) -> str | None:
        matches = [self._names[cell]] if cell in self._names else self._loose.get(self._loosened(cell), [])
        if len(matches) > 1:
            raise UserError(f"{where}: {cell!r} could be the {self._what} {' or '.join(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def __call__(self, cell: str, where: str) -> str:
        if (name := self.find(cell, where)) is None:
            raise UserError(f"{where}: there is no {self._what} {cell!r}. Check the name, and the result folder.")
        return name
