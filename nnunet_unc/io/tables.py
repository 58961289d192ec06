"""Tables: those that we write, in which users' names stay text, and those that users' spreadsheets save."""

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

MAX_TABLE_BYTES = 10**8
_MAX_TITLE_ROWS = 20
_SEPARATORS = ",;\t|"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_MISSING = frozenset(
    (
        *("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?"),
        *("na", "n/a", "n.a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "none"),
        *("missing", "unknown", "(unknown)", "not available"),
    )
)
"""How people, BIDS, spreadsheets, R and pandas spell a missing value, after `normalize_name`."""


class MissingColumnsError(UserError):
    """A table has no header row with the columns that are needed."""


def printable(text: str) -> str:
    """Escape the bytes of a file name that were not UTF-8, as Python does on stderr, so that libraries can take it."""
    return text.encode("utf-8", "backslashreplace").decode()


def as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Any other cell stays as it is."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def to_csv(table: pd.DataFrame, *, header: bool = True) -> bytes:
    """Return a table as CSV in UTF-8, without its index.

    Numbers have their full precision, whole numbers have no point, NaN is an empty cell, and text stays text.
    """
    safe = table.assign(**{name: table[name].map(as_text) for name in table.select_dtypes(exclude="number")})
    names = [as_text(name) for name in table] if header else False
    text = safe.to_csv(
        index=False, header=names, lineterminator="\r\n", float_format=lambda x: repr(float(x)).removesuffix(".0")
    )
    return printable(text).encode()


def normalize_name(text: str) -> str:
    """Return one spelling for all that differ in case, spaces, a last full stop, or a number's padding with zeros."""
    text = unicodedata.normalize("NFKC", " ".join(printable(text).split())).casefold().lstrip("'").rstrip(".")
    number = re.fullmatch(r"0*([0-9]+)([.,]0+)?", text)
    return number[1] if number else text


def is_missing(cell: str) -> bool:
    """Tell whether a cell is empty or says that its value is missing, as NA and n/a do."""
    return normalize_name(cell) in _MISSING


def read_table(
    path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None
) -> Iterator[tuple[str, dict[str, str]]]:
    """Read a user's table. Title rows, empty rows and repeated headers are passed over.

    Args:
        path: An .xlsx workbook, or UTF-8 text with commas, semicolons, tabs or bars.
        required: The columns that it must have. The first row that has them is the header, and settles the separator
            or the sheet.
        aliases: The name to use for each of some other headings.

    Yields:
        For each row, its file and line for messages, and its cells by heading. Cells are stripped text. Headings are
        in lower case, with underscores between their words.

    Raises:
        MissingColumnsError: If no row has the `required` columns.
    """
    aliases = aliases or {}
    with wrap_read_errors(path, "Save it as 'CSV UTF-8' or as .xlsx."):
        header, rows = _find_header(path, required, aliases)
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{path} has two columns for {repeated[0]!r}. Keep one.")
        for line, cells in rows:
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line} has more cells than the header. Quote cells that hold a separator."
                )
            if any(cells) and _headings(cells, aliases) != header:
                named = itertools.zip_longest(header, cells, fillvalue="")
                yield f"{path}, line {line}", {name: cell for name, cell in named if name}


def _headings(cells: Sequence[str], aliases: Mapping[str, str]) -> list[str]:
    """Return the column names that a row would give as the header."""
    names = (re.sub(r"[\s_-]+", "_", cell.casefold()) for cell in cells)
    return [aliases.get(name, name) for name in names]


def _find_header(
    path: Path, required: Sequence[str], aliases: Mapping[str, str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Return the column names, and the rows below them with their line numbers."""
    for candidate in _candidate_tables(path):
        rows = enumerate((["" if cell is None else str(cell).strip() for cell in row] for row in candidate), 1)
        for _, cells in itertools.islice(rows, _MAX_TITLE_ROWS):
            header = _headings(cells, aliases)
            # A lone cell is a title, except in BIDS, whose participants.tsv needs no second column.
            is_wide_enough = len(header) > 1 or path.name == "participants.tsv"
            if is_wide_enough and set(required) <= set(header):
                return header, rows
    raise MissingColumnsError(
        f"{path} has no header row with {', '.join(required)} among its columns. Add or rename them."
    )


def check_table_size(path: Path) -> None:
    """Refuse a file that is larger than any table."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than {MAX_TABLE_BYTES // 10**6} MB. Check that it is the right file.")


def _candidate_tables(path: Path) -> Iterator[Iterable[Sequence[Any]]]:
    """Yield the rows of each sheet of a workbook, or those of a text file split at each separator in turn."""
    check_table_size(path)
    if path.suffix.lower() != ".xlsx":
        text = path.read_text(encoding="utf-8-sig")
        for separator in _SEPARATORS:
            yield csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        return
    import openpyxl

    content = io.BytesIO(path.read_bytes())
    if sum(entry.file_size for entry in zipfile.ZipFile(content).infolist()) > MAX_TABLE_BYTES:
        raise UserError(f"{path} decompresses to more than {MAX_TABLE_BYTES // 10**6} MB. Save the one sheet as CSV.")
    for sheet in openpyxl.load_workbook(content, data_only=True, read_only=True):
        yield sheet.iter_rows(values_only=True)


class NameMatcher:
    """Finds the name that a cell means, although spreadsheets turn 001 into 1 and people change the case of letters.

    Args:
        names: The names that cells may mean.
        what: What they are the names of, such as "case", for messages.
    """

    def __init__(self, names: Iterable[str], what: str) -> None:
        self._what = what
        self._by_exact_spelling = {as_text(name): name for name in names}
        self._by_normal_spelling: dict[str, list[str]] = {}
        for name in self._by_exact_spelling.values():
            self._by_normal_spelling.setdefault(normalize_name(name), []).append(name)

    def find(self, cell: str, where: str) -> str | None:
        """Return the name that `cell` means, or None. One that could mean several is refused, naming `where` it is."""
        if cell in self._by_exact_spelling:
            return self._by_exact_spelling[cell]
        matches = self._by_normal_spelling.get(normalize_name(cell), [])
        if len(matches) > 1:
            raise UserError(f"{where}: {cell!r} could be the {self._what} {' or '.join(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def __call__(self, cell: str, where: str) -> str:
        """Return the name that `cell` means, as `find` does, but refuse a cell that means none."""
        name = self.find(cell, where)
        if name is None:
            raise UserError(f"{where}: there is no {self._what} {cell!r}. Check the name, and the result folder.")
        return name
