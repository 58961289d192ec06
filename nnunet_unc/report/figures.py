"""The report's figures, drawn without pyplot so that no screen and no global state is involved."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from nnunet_unc.calibration.scores import REGIONS, CohortScore
from nnunet_unc.report.planes import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS, Plane, grey_window

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_MARKERS = "osD^v<>P"
_REGION_TITLES = {"all": "All voxels", "candidates": "Candidates (probability ≥ 0.01)"}
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class ExampleRow:
    """One slice of a case. `maps` holds each run's probability and uncertainty, under the column's title."""

    case: str
    plane: Plane
    image: np.ndarray | None
    reference: np.ndarray
    maps: Mapping[tuple[str, str], np.ndarray]


def render(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """A figure's files by ending."""
    files = {}
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = draw()
        for ending, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
            figure.savefig(buffer := io.BytesIO(), format=ending, dpi=150, metadata=metadata)
            figure.set_layout_engine("none")  # laid out once is enough
            files[ending] = buffer.getvalue()
    return files


def calibration_curves(scores: Sequence[CohortScore]) -> Figure:
    """For each region, the runs' curves above their bin counts."""
    figure = Figure(figsize=(8.6, 5.8), layout="constrained")
    axes = figure.subplots(2, len(REGIONS), sharex=True, sharey="row", height_ratios=[3, 1])
    for (curves, bars), region in zip(axes.T, REGIONS, strict=True):
        (ideal,) = curves.plot([0, 1], [0, 1], "--", color="0.55", linewidth=1)
        lines = []
        for number, score in enumerate(scores):
            pooled, colour = score.pooled(region), _COLOURS[number % len(_COLOURS)]
            filled, bins = pooled.counts > 0, len(pooled.counts)
            marker = _MARKERS[number % len(_MARKERS)]
            lines += curves.plot(
                pooled.predicted[filled], pooled.observed[filled], marker=marker, color=colour, markersize=4.5
            )
            width = 0.86 / bins / len(scores)
            bars.bar((np.arange(bins) + 0.07) / bins + number * width, pooled.counts, width, align="edge", color=colour)
        curves.set(title=_REGION_TITLES[region], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        bars.set(xlabel="Predicted probability")
    tallest = max(score.pooled(REGIONS[0]).counts.max() for score in scores)
    axes[1, 0].set(ylim=(0.7, 3 * max(tallest, 10)), yscale="log", ylabel="Voxels in bin")
    axes[0, 0].set_ylabel(f"Share that is {scores[0].label} in the reference")
    axes[1, 0].yaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    legend = figure.legend(
        [*lines, ideal], [" "] * (len(scores) + 1), frameon=False, loc="outside lower center", ncols=3
    )
    for text, name in zip(legend.get_texts(), [*(score.run for score in scores), "perfect calibration"], strict=True):
        text.set_text(name)  # set afterwards, since matplotlib drops names that start with an underscore
    return figure


def example_rows(rows: Sequence[ExampleRow]) -> Figure:
    """Image, reference, probability and uncertainty, a row for each case, as in Figure 1 of Heylen et al."""
    columns = list(dict.fromkeys(column for row in rows for column in row.maps))
    height, width = np.multiply(rows[0].reference.shape, rows[0].plane.pixel_size)
    inches = 2.2 * np.clip(height / width, 0.4, 1.6)
    figure = Figure(figsize=(2.2 * (2 + len(columns)) + 0.3, inches * len(rows) + 1), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0)  # type: ignore[union-attr, call-arg]
    axes = figure.subplots(len(rows), 2 + len(columns), squeeze=False)
    tops = {"probability": 1.0, "entropy": float(np.log(2))}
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
