"""The figures of `explain`."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunet_unc.interpret.galleries import Tile
from nnunet_unc.interpret.glossary import describe
from nnunet_unc.report.figures import COLOURS, legend

_FAMILIES = ("texture", "quality", "shape", "location", "intensity", "surroundings", "patient")


def short_name(feature: str) -> str:
    return {"iou_adj": "adjusted IoU"}.get(feature, feature).replace("original_", "").replace("_", " ")


def coefficient_bars(panels: Mapping[str, pd.DataFrame], target: str) -> Figure:
    """As Figure 2 of Molchanova et al., with a panel for each title."""
    rows = [max(len(table), 1) for table in panels.values()]
    figure = Figure(figsize=(9, 0.6 + sum(0.7 + 0.2 * count for count in rows)), layout="constrained")
    entries: dict[str, Patch] = {}
    for axes, (title, table) in zip(
        figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=rows)[:, 0], panels.items(), strict=True
    ):
        families = [describe(name)[0] for name in table["feature"]]
        colours = [COLOURS[_FAMILIES.index(family)] for family in families]
        axes.barh(range(len(table)), table["mean"], xerr=table["se"].fillna(0), color=colours, ecolor="0.35")
        axes.set_yticks(range(len(table)), [short_name(name)[-60:] for name in table["feature"]])
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set(title=title, ylim=(len(table) - 0.4, -0.6))
        entries |= {family: Patch(color=colour) for family, colour in zip(families, colours, strict=True)}
    axes.set_xlabel(f"Change in {target} for one standard deviation of the feature")
    legend(figure, entries)
    return figure


def gallery(rows: Mapping[str, Sequence[Tile]], target: str) -> Figure:
    """As Figure 3 of Molchanova et al."""
    columns = max(map(len, rows.values()))
    figure = Figure(figsize=(1.4 * max(columns, 5), 2.1 * len(rows)), layout="constrained")
    for row, (feature, tiles) in zip(
        figure.subfigures(len(rows), squeeze=False, hspace=0.08)[:, 0], rows.items(), strict=True
    ):
        row.suptitle(f"{short_name(feature)}, from low to high", x=0.005, ha="left", weight="bold")
        panels = row.subplots(1, columns, squeeze=False)[0]
        for axes in panels:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, tile in zip(panels, tiles, strict=False):
            axes.imshow(tile.image, cmap="gray", clim=(0, 1), aspect=tile.aspect, interpolation="nearest")
            axes.add_collection(LineCollection(_outline(tile.mask), colors=COLOURS[4], linewidths=0.6), autolim=False)
            axes.set_xlabel(f"{tile.value:.3g}; {target} {tile.target:.2f}\n{tile.case[-16:]} #{tile.lesion}", size=7.5)
    return figure


def _outline(mask: np.ndarray) -> list[np.ndarray]:
    """The pixel edges between inside and outside, as segments in (x, y)."""
    segments = []
    for axis, along in ((0, np.array([1, 0])), (1, np.array([0, 1]))):
        corners = np.argwhere(np.diff(mask, axis=axis, prepend=False, append=False))[:, ::-1] - 0.5
        segments += [np.array([corner, corner + along]) for corner in corners]
    return segments


def structure_means(table: pd.DataFrame, target: str) -> Figure:
    """`table` is one label's rows of structures.csv."""
    order = list(table.groupby("structure")["mean"].mean().sort_values(ascending=False).index)
    runs, entries = dict(list(table.groupby("run", sort=False))), {}
    figure = Figure(figsize=(7, 1.2 + (0.18 + 0.07 * len(runs)) * len(order)), layout="constrained")
    axes = figure.subplots()
    for number, (run, rows) in enumerate(runs.items()):
        y = rows["structure"].map(order.index) + 0.6 * (number - (len(runs) - 1) / 2) / len(runs)
        colour = COLOURS[number % len(COLOURS)]
        axes.hlines(y, rows["low"], rows["high"], colour, linewidth=1)
        axes.scatter(rows["mean"], y, 8 + 90 * rows["lesions"] / table["lesions"].max(), colour)
        entries[run] = Patch(color=colour)
    axes.set_yticks(range(len(order)), [name.replace("_", " ")[-50:] for name in order])
    axes.set(xlabel=f"Mean {target}", ylim=(len(order) - 0.5, -0.5))
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    legend(figure, entries)
    return figure
