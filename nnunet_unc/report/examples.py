"""The figure of example cases, as Figure 1 of Heylen et al. has them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from nnunet_unc.evaluation.examples import ExampleRow
from nnunet_unc.io.planes import grey_window
from nnunet_unc.report.colours import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS
from nnunet_unc.report.figures import short_names, wrapped
from nnunet_unc.report.formats import number

_WIDTH = 9
"""In inches. It does not grow with the columns, since the page would then shrink the text."""
_MAX_PANEL_WIDTH = 2.2
_FONT_SIZE = 10
_REFERENCE_COLOUR = np.array([0.9, 0.62, 0, 0.9])


def example_rows(rows: Sequence[ExampleRow]) -> Figure:
    """Draw a row for each case: the image, the reference, and each run's probability and uncertainty."""
    columns = list(dict.fromkeys(column for row in rows for column in row.maps))
    n_panels = 2 + len(columns)
    height, width = np.multiply(rows[0].reference.shape, rows[0].plane.pixel_size)
    panel_width = min(_WIDTH / n_panels, _MAX_PANEL_WIDTH)
    panel_height = panel_width * np.clip(height / width, 0.4, 1.6)
    titles = _column_titles(columns, panel_width)
    title_height = 0.2 * max(len(title.splitlines()) for title in titles)
    figure = Figure(
        figsize=(panel_width * n_panels + 0.1, (panel_height + 0.3) * len(rows) + title_height + 0.6),
        layout=ConstrainedLayoutEngine(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0),
    )
    ratios = [title_height, *[panel_height + 0.3] * len(rows), 0.5]
    header, *strips, footer = figure.subfigures(len(ratios), height_ratios=ratios)
    for axes, title in zip(header.subplots(1, n_panels), titles, strict=True):
        axes.text(0.5, 0, title, ha="center", va="bottom", fontsize=_FONT_SIZE, fontweight="bold", in_layout=False)
        axes.set_axis_off()

    tops = _colour_scale_tops(rows)
    images = {}
    for row, strip in zip(rows, strips, strict=True):
        caption = wrapped(f"{row.case}, Dice {number(row.dice)}", figure.get_figwidth())
        strip.suptitle(caption, x=0.005, ha="left", fontsize=_FONT_SIZE)
        images |= _draw_row(strip.subplots(1, n_panels), row, columns, tops)
    for axes, column in zip(footer.subplots(1, n_panels), [None, None, *columns], strict=True):
        axes.set_axis_off()
        if column and column[1] != "mask":
            bar_axes = axes.inset_axes((0.12, 0.7, 0.76, 0.25))
            bar_axes.set_in_layout(False)
            figure.colorbar(images[column], cax=bar_axes, orientation="horizontal", ticks=MaxNLocator(2))
    return figure


def _column_titles(columns: Sequence[tuple[str, str]], inches: float) -> list[str]:
    """Title all panels of a row. With several runs, each map is under the name of its run."""
    names = short_names(list(dict.fromkeys(run for run, _ in columns)))
    titles = ["Image", "Reference"]
    for run, kind in columns:
        lines = [wrapped(names[run], 0.85 * inches)] if len(names) > 1 else []
        titles.append("\n".join([*lines, kind.capitalize()]))
    return titles


def _colour_scale_tops(rows: Sequence[ExampleRow]) -> dict[str, float]:
    """Find the top of the colour scale for each kind of map, which all cases and runs share."""
    tops = {"probability": 1.0}
    for row in rows:
        for (_, kind), values in row.maps.items():
            tops[kind] = max(tops.get(kind, 1e-6), float(values.max()))
    return tops


def _draw_row(
    panels: Sequence[Axes], row: ExampleRow, columns: Sequence[tuple[str, str]], tops: Mapping[str, float]
) -> dict[tuple[str, str], Any]:
    """Draw one case, and return the picture in each of its `columns`, for the colour bars."""
    shown: dict[str, Any] = {"aspect": np.divide(*row.plane.pixel_size), "interpolation": "nearest"}
    on_image: dict[str, Any] = {"color": "white", "ha": "center", "transform": panels[0].transAxes}
    on_image["path_effects"] = [withStroke(linewidth=2, foreground="black")]
    image = np.zeros(row.reference.shape) if row.image is None else row.image

    def draw_image(panel: Axes, mask: np.ndarray | None = None) -> None:
        panel.imshow(image, cmap="gray", clim=grey_window(image), **shown)
        if mask is not None:
            panel.imshow(mask[..., None] * _REFERENCE_COLOUR, **shown)

    draw_image(panels[0])
    draw_image(panels[1], row.reference)
    if row.image is None:
        panels[0].text(0.5, 0.75, "no image", **on_image)
    for side, x in zip(row.plane.sides, (0.07, 0.93), strict=True):
        panels[0].text(x, 0.5, side, **on_image)
    pictures = {}
    for panel, column in zip(panels[2:], columns, strict=True):
        kind, values = column[1], row.maps.get(column)
        if kind == "mask":
            draw_image(panel, values)
        elif values is not None:
            colours = PROBABILITY_COLOURS if kind == "probability" else UNCERTAINTY_COLOURS
            pictures[column] = panel.imshow(values, cmap=colours, clim=(0, tops[kind]), **shown)
    for panel in panels:
        panel.set_axis_off()
    return pictures
