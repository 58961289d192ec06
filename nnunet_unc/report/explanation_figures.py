"""The figures of `explain`. Each run has a panel of its own under its name, so no legend holds a folder's name."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import StrMethodFormatter

from nnunet_unc.interpret.analysis import Analysis
from nnunet_unc.interpret.galleries import VOXELS, Exhibit
from nnunet_unc.interpret.glossary import short_name
from nnunet_unc.interpret.location.structures import structure_name
from nnunet_unc.io.tables import printable
from nnunet_unc.report.figures import COLOURS, legend

_FAMILIES = ("texture", "quality", "shape", "location", "intensity", "surroundings", "patient")
_LIKE_SIZE = "near copy of size"
_FAMILY_COLOURS = {**dict(zip(_FAMILIES, COLOURS, strict=False)), _LIKE_SIZE: "0.7"}
_WIDTH_INCHES = 8
_ROW_INCHES = 0.22
_LINE_INCHES = 0.18


def _tail(text: str, length: int) -> str:
    """Cut a long name at its start, since names differ most at their end."""
    text = printable(text)
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _panels(heights: Mapping[str, float]) -> tuple[Figure, list[Axes]]:
    """Stack panels of these heights in inches, which share their x axis. Several are titled with their keys."""
    titles = [textwrap.wrap(printable(name), 70) if len(heights) > 1 else [] for name in heights]
    inches = 0.9 + sum(heights.values()) + sum(0.1 + _LINE_INCHES * len(lines) for lines in titles)
    figure = Figure(figsize=(_WIDTH_INCHES, inches), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=list(heights.values()))[:, 0]
    for axes, lines in zip(panels, titles, strict=True):
        axes.set_title("\n".join(lines), loc="right", size="medium", weight="bold")  # names may reach past the axes
    return figure, list(panels)


def target_by_size(analyses: Sequence[Analysis], scale: str) -> Figure:
    """Plot each lesion's or case's target against its size, under the means of groups of similar size."""
    figure, panels = _panels({analysis.run: 2.2 for analysis in analyses})
    for axes, analysis in zip(panels, analyses, strict=True):
        points, means = analysis.by_size()
        axes.scatter(points["voxels"], points["target"], 9, COLOURS[0], alpha=0.35, linewidths=0, rasterized=True)
        axes.plot(means["voxels"], means["target"], color=COLOURS[1], marker="o", markersize=4)
        axes.set(xscale="log", ylabel=analysis.target_name)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter("")
    panels[-1].set_xlabel("Size of the lesion in voxels" if scale == "lesion" else "Voxels in all lesions of the case")
    return figure


def trend_bars(tables: Mapping[str, pd.DataFrame], target: str) -> Figure:
    """Draw each run's rows of trends.csv."""
    bars = {run: table.assign(value=table["coefficient"], error=0) for run, table in tables.items()}
    return _bars(bars, f"Change in {target} for one standard deviation of the feature, at the same size")


def coefficient_bars(tables: Mapping[str, pd.DataFrame], target: str) -> Figure:
    """Draw each run's `Analysis.leading_coefficients`, as Figure 2 of Molchanova et al. does."""
    bars = {
        run: table.assign(
            value=table["mean"],
            error=table["se"].fillna(0),
            family=table["family"].mask(table["is_near_copy_of_size"], _LIKE_SIZE),
        )
        for run, table in tables.items()
    }
    return _bars(bars, f"Change in {target} for one standard deviation of the feature")


def _bars(tables: Mapping[str, pd.DataFrame], x_label: str) -> Figure:
    """Each table has the columns `feature`, `family`, `value` and `error`."""
    figure, panels = _panels({run: _ROW_INCHES * (len(table) + 2) for run, table in tables.items()})
    for axes, table in zip(panels, tables.values(), strict=True):
        colours = [_FAMILY_COLOURS[family] for family in table["family"]]
        axes.barh(range(len(table)), table["value"], xerr=table["error"], color=colours, ecolor="0.35")
        axes.set_yticks(range(len(table)), [_tail(short_name(name), 52) for name in table["feature"]])
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set_ylim(len(table) - 0.4, -0.6)
        axes.locator_params(axis="x", nbins=6)
    panels[-1].set_xlabel(x_label, loc="right")
    shown = {family for table in tables.values() for family in table["family"]}
    legend(figure, {family: Patch(color=colour) for family, colour in _FAMILY_COLOURS.items() if family in shown})
    return figure


def gallery(rows: Mapping[str, Sequence[Exhibit]], target: str) -> Figure:
    """Draw a row of lesions for size and for each feature, as Figure 3 of Molchanova et al. does."""
    columns = max(map(len, rows.values()))
    short_target = _tail(target.removeprefix("mean "), 11)
    figure = Figure(figsize=(_WIDTH_INCHES, 2.3 * len(rows)), layout="constrained")
    subfigures = figure.subfigures(len(rows), squeeze=False, hspace=0.05)[:, 0]
    for subfigure, (feature, exhibits) in zip(subfigures, rows.items(), strict=True):
        title = "Size" if feature == VOXELS else f"At a similar size: {_tail(short_name(feature), 52)}"
        subfigure.suptitle(f"{title}, from low to high", x=0.005, ha="left", size="medium", weight="bold")
        panels = subfigure.subplots(1, max(columns, 5), squeeze=False)[0]
        for axes in panels:
            axes.set(xticks=[], yticks=[], frame_on=False, anchor="N")
        for axes, exhibit in zip(panels, exhibits, strict=False):
            crop = exhibit.crop
            axes.imshow(crop.image, cmap="gray", clim=(0, 1), aspect=crop.aspect, interpolation="nearest")
            axes.add_collection(LineCollection(_outline(crop.mask), colors=COLOURS[4], linewidths=0.7), autolim=False)
            value = f"{exhibit.value:,.0f} voxel(s)" if feature == VOXELS else f"value {exhibit.value:.3g}"
            axes.set_xlabel(
                f"{value}\n{short_target} {exhibit.target:.2g}\n{_tail(exhibit.case, 12)} #{exhibit.lesion}"
            )
    return figure


def _outline(mask: np.ndarray) -> list[np.ndarray]:
    """List the pixel edges between inside and outside, as segments in (x, y)."""
    segments = []
    for axis, along in ((0, np.array([1, 0])), (1, np.array([0, 1]))):
        corners = np.argwhere(np.diff(mask, axis=axis, prepend=False, append=False))[:, ::-1] - 0.5
        segments += [np.array([corner, corner + along]) for corner in corners]
    return segments


def structure_means(tables: Mapping[str, pd.DataFrame], target: str) -> Figure:
    """Draw each run's rows of structures.csv in the order given, each with its numbers of lesions and patients."""
    figure, panels = _panels({run: _ROW_INCHES * (len(table) + 1) for run, table in tables.items()})
    for axes, table in zip(panels, tables.values(), strict=True):
        positions = range(len(table))
        axes.hlines(positions, table["low"], table["high"], COLOURS[0], linewidth=1.2)
        axes.scatter(table["mean"], positions, 24, COLOURS[0])
        names = [
            f"{_tail(structure_name(row.structure), 32)} ({row.lesions} lesions of {row.patients} patients)"
            for row in table.itertuples()
        ]
        axes.set_yticks(positions, names)
        axes.set(ylim=(len(table) - 0.5, -0.5), axisbelow=True)
        axes.grid(axis="y", color="0.92")
    panels[-1].set_xlabel(f"Average {target}")
    return figure
