"""What the figures of all pages share. They are drawn without pyplot, so that no screen is involved."""

import io
import itertools
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from nnunet_unc.io.tables import printable
from nnunet_unc.results.layout import file_name

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""The palette of Okabe and Ito, which readers with colour blindness can tell apart."""
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_SHORT_NAME = 30
"""Names of up to so many characters are never shortened."""
_LETTERS_PER_INCH = 11
_LEGEND_KEY_LETTERS = 8
_MAX_LEGEND_COLUMNS = 4


def figure_files(drawings: Mapping[str, Callable[[], Figure]], label: str) -> dict[str, bytes]:
    """Draw one label's figures, and return each as PNG and PDF by file name.

    Args:
        drawings: for the name of each figure, the function that draws it.
        label: the label that they are about, which becomes part of the file names.
    """
    return {
        _figure_name(name, label, ending): content
        for name, draw in drawings.items()
        for ending, content in _render(draw).items()
    }


def picture(files: Mapping[str, bytes], name: str, label: str) -> bytes | None:
    """Return the PNG of a figure among the `files` that `figure_files` made, or None if it was not drawn."""
    return files.get(_figure_name(name, label, "png"))


def _figure_name(name: str, label: str, ending: str) -> str:
    return f"{name}_{file_name(label)}.{ending}"


def _render(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """Draw a figure in our style, and return its files by ending."""
    files = {}
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = draw()
        for ending, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=ending, dpi=150, metadata=metadata)
            figure.set_layout_engine("none")  # the second format keeps the layout of the first
            files[ending] = buffer.getvalue()
    return files


def short_names(names: Collection[str]) -> dict[str, str]:
    """Shorten long names of runs, by leaving out the words that all of them begin with or end in.

    >>> short_names(["nnUNetTrainer__nnUNetPlans__3d_fullres", "nnUNetTrainer__ResEncPlans__3d_fullres"]).values()
    dict_values(['…nnUNetPlans…', '…ResEncPlans…'])
    """
    if len(names) < 2 or max(map(len, names)) <= _SHORT_NAME:
        return {name: name for name in names}
    words = [re.split(r"(?<=[_/])(?=[^_/])|(?<=[^_/])(?=[_/])", name) for name in names]
    spare = min(map(len, words)) - 1  # each name keeps a word
    leading = min(_shared_words(words), spare)
    trailing = min(_shared_words([name[::-1] for name in words]), spare - leading)
    before, after = ("…" if count else "" for count in (leading, trailing))
    return {
        name: before + "".join(parts[leading : len(parts) - trailing]) + after
        for name, parts in zip(names, words, strict=True)
    }


def _shared_words(names: Sequence[Sequence[str]]) -> int:
    """Count the words that all names begin with."""
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False))))


def wrapped(text: str, inches: float) -> str:
    """Break a user's text into lines that fit into so many inches of a figure, and make it safe to draw."""
    return textwrap.fill(printable(text), int(inches * _LETTERS_PER_INCH))


def legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    """Put a legend below a figure, in as many columns as fit. `entries` holds the artist of each name."""
    width = figure.get_figwidth()
    names = [wrapped(name, width - _LEGEND_KEY_LETTERS / _LETTERS_PER_INCH) for name in entries]
    longest = max((len(line) for name in names for line in name.splitlines()), default=0)
    columns = int(width * _LETTERS_PER_INCH / (longest + _LEGEND_KEY_LETTERS))
    drawn = figure.legend(
        entries.values(),
        [" "] * len(entries),
        frameon=False,
        loc="outside lower center",
        ncols=min(max(columns, 1), _MAX_LEGEND_COLUMNS),
        handlelength=3,
    )
    for text, name in zip(drawn.get_texts(), names, strict=True):
        text.set_text(name)  # set afterwards, since matplotlib drops names that start with an underscore
