"""CSV files: ours, in which users' names stay text, and theirs, as spreadsheets save them."""

import csv
import io
import itertools
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from nnunet_unc.errors import UserError, wrap_read_errors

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


def normalize_name(text: str) -> str:
    """The same for spellings that differ in case, spaces, a last full stop, or what a spreadsheet does to a number."""
    text = unicodedata.normalize("NFKC", " ".join(text.split())).casefold().lstrip("'").rstrip(".")
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)([.,]0+)?", text)) else text


def _readings(path: Path) -> Iterator[Iterator[Sequence[Any]]]:
    """The file's rows, in each way that it might be meant: a workbook's sheets, or a text's separators."""
    if path.suffix.lower() != ".xlsx":
        text = path.read_text(encoding="utf-8-sig")
        yield from (csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True) for separator in ",;\t|")
        return
    import openpyxl

    content = io.BytesIO(path.read_bytes())
    if sum(entry.file_size for entry in zipfile.ZipFile(content).infolist()) > MAX_TABLE_BYTES:
        raise UserError(f"{path} unpacks to more than {MAX_TABLE_BYTES // 10**6} MB. Save the one sheet as CSV.")
    yield from (
        sheet.iter_rows(values_only=True) for sheet in openpyxl.load_workbook(content, data_only=True, read_only=True)
    )


def read_table(
    path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and its cells, as stripped text under lower-case headings.

    The header is the first row that has the `required` columns, which also settles the separator or the sheet.
    """

    def headings(cells: Sequence[str]) -> list[str]:
        names = (re.sub(r"[\s_-]+", "_", cell.casefold()) for cell in cells)
        return [(aliases or {}).get(name, name) for name in names]

    with wrap_read_errors(path, "Save it as 'CSV UTF-8' or as .xlsx."):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise UserError(f"{path} is larger than {MAX_TABLE_BYTES // 10**6} MB. Check that it is the right file.")
        for raw in _readings(path):
            rows = enumerate((["" if cell is None else str(cell).strip() for cell in row] for row in raw), 1)
            headers = (headings(cells) for _, cells in itertools.islice(rows, _TITLE_ROWS))
            if header := next((header for header in headers if set(required) <= set(header) and len(header) > 1), None):
                break
        else:
            raise UserError(
                f"{path} has no header row with {', '.join(required)} among its columns. Add or rename them."
            )
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{path} has two columns for {twice[0]!r}. Keep one.")
        for line, cells in rows:
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line} has more cells than the header. Quote cells that hold a separator."
                )
            if any(cells) and headings(cells) != header:
                named = itertools.zip_longest(header, cells, fillvalue="")
                yield f"{path}, line {line}", {name: cell for name, cell in named if name}


class NameMatcher:
    """Finds the name that a cell means, although spreadsheets turn 001 into 1 and people change the case of letters."""

    def __init__(self, names: Iterable[str], what: str) -> None:
        self._what = what
        self._names = {as_text(name): name for name in names}
        self._loose: dict[str, list[str]] = {}
        for name in self._names.values():
            self._loose.setdefault(normalize_name(name), []).append(name)

    def find(self, cell: str, where: str) -> str | None:
        matches = [self._names[cell]] if cell in self._names else self._loose.get(normalize_name(cell), [])
        if len(matches) > 1:
            raise UserError(f"{where}: {cell!r} could be the {self._what} {' or '.join(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def __call__(self, cell: str, where: str) -> str:
        if (name := self.find(cell, where)) is None:
            raise UserError(f"{where}: there is no {self._what} {cell!r}. Check the name, and the result folder.")
        return name
