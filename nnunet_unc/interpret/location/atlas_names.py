"""The names of an atlas' label values, from the files in which neuroimaging tools keep them."""

import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import listing
from nnunet_unc.io.tables import check_table_size, read_table

_ENDINGS = (".tsv", ".csv", ".xlsx", ".xml", ".txt", ".label", ".ctab", ".lut")
_INDEX_ALIASES = dict.fromkeys(("id", "value", "number", "label_id"), "index")
_NAME_COLUMNS = ("name", "label_name", "label", "region", "structure")
"""The first of these that a table has holds the names. Beside `label`, `structure` is a coarser grouping."""
_SIDE_COLUMNS = ("hemisphere", "hemi", "side", "laterality")
_SIDES = {
    **dict.fromkeys(("l", "lh", "left"), "L"),
    **dict.fromkeys(("r", "rh", "right"), "R"),
    **dict.fromkeys(("n/a", "na", "-"), ""),
}
_COLOUR = r"(?:\s+[0-9]+){3}"
_COLOUR_TABLE_LINES = {
    "ITK-SNAP's label description file": re.compile(rf'(?P<index>[0-9]+){_COLOUR}(?:\s+[0-9.]+){{3}}\s+"(?P<name>.*)"'),
    "FreeSurfer's colour table": re.compile(rf"(?P<index>[0-9]+)\s+(?P<name>\S+(?: \S+)*?){_COLOUR}(?:\s.*)?"),
}
_MAX_LINE = 1000
_Entry = tuple[str, int, str]
"""Where in a file it stands, a label value, and its name."""


def names_beside(atlas: Path) -> Path | None:
    """Find the file of names that belongs to a label image: one of the same name, or else a BIDS dseg.tsv."""
    stem = re.sub(r"(\.nii)?\.\w+$", "", atlas.name, flags=re.IGNORECASE)
    for ending in _ENDINGS:
        if atlas.with_name(stem + ending).is_file():
            return atlas.with_name(stem + ending)
    # In BIDS, a table applies to every image whose name has all the parts of the table's name.
    parts = set(stem.split("_"))
    tables = [path for path in listing(atlas.parent) if path.name.endswith("dseg.tsv")]
    applicable = [path for path in tables if set(path.stem.split("_")) <= parts]
    return max(applicable, key=lambda path: path.stem.count("_"), default=None)


def read_names(path: Path) -> dict[int, str]:
    """Read the name of each label value.

    Args:
        path: a table with the columns `index` and `name`, such as a BIDS dseg.tsv; the XML of an FSL atlas;
            FreeSurfer's colour table; or ITK-SNAP's label description file.

    Returns:
        The names by label value. Where a table's sides share a name, it ends in the side, as in "insula_L".
    """
    with wrap_read_errors(path, "Save it as 'CSV UTF-8', or pass the atlas' own file of names."):
        check_table_size(path)
        if path.suffix.lower() == ".xml":
            entries = _fsl_entries(path)
        elif path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
            entries = _table_entries(path)
        else:
            entries = _colour_table_entries(path) or _table_entries(path)
    names: dict[int, str] = {}
    for where, index, name in entries:
        if names.setdefault(index, name) != name:
            raise UserError(f"{where}: the index {index} has an earlier row with another name. Keep one.")
    return names


def _fsl_entries(path: Path) -> list[_Entry]:
    root = ElementTree.parse(path).getroot()
    # A probabilistic atlas counts its volumes from 0, and its label image counts them from 1.
    offset = 1 if root.findtext("header/type", "").strip().lower().startswith("prob") else 0
    labels = root.iter("label")
    return [(str(path), int(label.attrib["index"]) + offset, (label.text or "").strip()) for label in labels]


def _colour_table_entries(path: Path) -> list[_Entry]:
    """Read a file of FreeSurfer or ITK-SNAP. Returns nothing if its first line of data is in neither format."""
    numbered = enumerate(map(str.strip, path.read_text(encoding="utf-8-sig").splitlines()), 1)
    lines = {number: line[:_MAX_LINE] for number, line in numbered if line and not line.startswith("#")}
    first_line = next(iter(lines.values()), "")
    kind = next((kind for kind, pattern in _COLOUR_TABLE_LINES.items() if pattern.fullmatch(first_line)), None)
    if kind is None:
        return []
    entries = []
    for number, line in lines.items():
        match = _COLOUR_TABLE_LINES[kind].fullmatch(line)
        if not match:
            raise UserError(f"{path}, line {number} is not a line of {kind}, as the first one is. Correct it.")
        entries.append((f"{path}, line {number}", int(match["index"]), match["name"].strip()))
    return entries


def _table_entries(path: Path) -> list[_Entry]:
    rows = []
    for where, row in read_table(path, ["index"], _INDEX_ALIASES):
        index = re.fullmatch(r"([0-9]{1,9})([.,]0+)?", row["index"])
        if not index:
            raise UserError(f"{where}: the index {row['index']!r} is no whole number. Correct it.")
        name = next((row[column] for column in _NAME_COLUMNS if column in row), None)
        if name is None:
            raise UserError(f"{path} has no column `name` beside its column `index`. Add or rename it.")
        side = next((row[column] for column in _SIDE_COLUMNS if column in row), "")
        rows.append((where, int(index[1]), name, _SIDES.get(side.casefold(), side)))

    sides_of = Counter(name for name, _ in {(name, side) for _, _, name, side in rows})
    entries = []
    for where, value, name, side in rows:
        needs_side = name and side and sides_of[name] > 1
        entries.append((where, value, f"{name}_{side}" if needs_side else name))
    return entries
