"""audit.html and audit.csv. `AuditData` in templates/audit/page.d.ts describes the JSON that the page reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np

from nnunet_unc.auditing.comparison import Comparison
from nnunet_unc.auditing.table import Row, to_table
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import without_parents
from nnunet_unc.io.images.grid import Grid, to_canonical
from nnunet_unc.io.tables import printable, to_csv
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.report.colours import PROBABILITY_COLOURS
from nnunet_unc.report.pages import render_page
from nnunet_unc.report.review.case import describe_geometry, write_channel
from nnunet_unc.report.review.pictures import PictureWriter
from nnunet_unc.results.images import ResultImages

PAGE = "audit.html"
TABLE = "audit.csv"
Content = dict[str, Any]
"""The JSON data of one case."""


def draw_case(images: ResultImages, pictures: Path, comparison: Comparison, rows: Sequence[Row]) -> Content:
    """Write the volumes for some rows of one case into the folder `pictures`, and return what the page reads of it.

    Without its image, the masks are shown on black, and `problem` says why.
    """
    name = rows[0].case
    grid = comparison.grid
    writer = PictureWriter(pictures, name, to_canonical(grid))
    problem = ""
    try:
        channels = _channels(images, name, grid, writer)
    except UserError as error:
        problem = without_parents(str(error), [*images.result.input_folders, *filter(None, [images.folder])])
        channels = [{"number": 0, "name": "no image", "planes": [writer.image(np.zeros((1, 1, 1), np.uint8))]}]
    reference = comparison.reference.label_map
    return {
        "name": printable(name),
        "problem": printable(problem),
        "geometry": describe_geometry(grid),
        "channels": channels,
        "mask": writer.numbers(BoxedMap.whole(reference.values)) if len(reference.labels.names) > 1 else None,
        "labels": [_label(comparison, row, writer) for row in rows],
    }


def _channels(images: ResultImages, name: str, grid: Grid, writer: PictureWriter) -> list[dict[str, Any]]:
    files = images.of_case(name, images.result.record(name))
    if not files:
        raise UserError(f"The image of {name} was not found. Name its folder with --images.")
    return [write_channel(images.result, grid, number, path, writer) for number, path in sorted(files.items())]


def _label(comparison: Comparison, row: Row, writer: PictureWriter) -> dict[str, Any]:
    def mask(boxed: BoxedMap) -> dict[str, Any]:
        return writer.numbers(replace(boxed, values=boxed.values.view(np.uint8)))

    labels = comparison.reference.label_map.labels
    probability = comparison.raw_probability(row.label)
    return {
        **row.cells,
        "rank": row.rank,
        "name": row.label,
        "values": labels.values[labels.index(row.label)],
        "numbers": mask(comparison.disagreement(row.label, row.repair.box if row.repair else None)),
        "outlined": [
            {"outline": "reference", **mask(comparison.drawn(row.label))},
            {"outline": "prediction", **mask(comparison.predicted_mask(row.label))},
        ],
        "maps": [] if probability is None else [{"kind": "probability", **writer.map(probability, 1)}],
    }


def audit_files(
    rows: Sequence[Row], shown: Mapping[str, Content], *, title: str, notices: Sequence[str]
) -> dict[str, bytes]:
    """Return audit.html and audit.csv by name.

    Args:
        rows: the whole ranking.
        shown: what `draw_case` gave for the cases that the page shows.
        notices: lines for the top of the page.
    """
    colours = mpl.colormaps[PROBABILITY_COLOURS](np.arange(256), bytes=True)[:, :3].tolist()
    data = {"channel": 0, "colours": {"probability": colours}, "cases": list(shown.values())}
    page = render_page(
        "audit/page.html",
        title=title,
        notices=notices,
        cases=len({row.case for row in rows}),
        suspect=len({row.case for row in rows if row.is_suspect}),
        shown=len(shown),
        # Within a script element, only "<" could end the element or open a comment.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    return {TABLE: to_csv(to_table(rows)), PAGE: page}
