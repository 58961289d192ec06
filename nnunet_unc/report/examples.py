"""Rows of image, reference, probability and uncertainty."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from nnunet_unc.evaluation.examples import ExampleRow
from nnunet_unc.io.planes import grey_window
from nnunet_unc.report.colours import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS


def example_rows(rows: Sequence[ExampleRow]) -> Figure:
    """Image, reference, probability and uncertainty, a row for each case, as in Figure 1 of Heylen et al."""
    columns = list(dict.fromkeys(column for row in rows for column in row.maps))
    height, width = np.multiply(rows[0].reference.shape, rows[0].plane.pixel_size)
    inches = 2.2 * np.clip(height / width, 0.4, 1.6)
    figure = Figure(figsize=(2.2 * (2 + len(columns)) + 0.3, inches * len(rows) + 1), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0)  # type: ignore[union-attr, call-arg]
    axes = figure.subplots(len(rows), 2 + len(columns), squeeze=False)
    tops = {"probability": 1.0}
    for row in rows:
        for (_, kind), values in row.maps.items():
            tops[kind] = max(tops.get(kind, 1e-6), float(values.max()))
    drawn = {}
    for row, panels in zip(rows, axes, strict=True):
        shown = {"aspect": np.divide(*row.plane.pixel_size), "interpolation": "nearest"}
        image = np.zeros(row.reference.shape) if row.image is None else row.image
        for panel in panels[:2]:
            panel.imshow(image, cmap="gray", clim=grey_window(image), **shown)
        if row.image is None:
            panels[0].text(0.5, 0.5, "image not found", color="white", ha="center", transform=panels[0].transAxes)
        panels[1].imshow(row.reference[..., None] * np.array([0.9, 0.62, 0, 0.9]), **shown)
        for panel, column in zip(panels[2:], columns, strict=True):
            if column in row.maps:
                colours = PROBABILITY_COLOURS if column[1] == "probability" else UNCERTAINTY_COLOURS
                drawn[column] = panel.imshow(row.maps[column], cmap=colours, clim=(0, tops[column[1]]), **shown)
        for side, x in zip(row.plane.sides, (0.05, 0.95), strict=True):
            panels[0].text(x, 0.5, side, color="white", ha="center", transform=panels[0].transAxes)
        panels[0].set_ylabel(row.case if len(row.case) <= 28 else f"…{row.case[-27:]}")
        for panel in panels:
            panel.set(xticks=[], yticks=[], frame_on=False)
    several = len({run for run, _ in columns}) > 1
    titles = [f"{run[-28:]}\n{kind.capitalize()}" if several else kind.capitalize() for run, kind in columns]
    for panel, title in zip(axes[0], ["Image", "Reference", *titles], strict=True):
        panel.set_title(title)
    for panel, column in zip(axes[-1, 2:], columns, strict=True):
        figure.colorbar(drawn[column], cax=panel.inset_axes((0.1, -0.09, 0.8, 0.05)), orientation="horizontal")
    return figure
