"""The report's figures, drawn without pyplot so that no screen and no global state is involved."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from nnunet_unc.evaluation.case_voxels import REGIONS
from nnunet_unc.evaluation.cohort_score import CohortScore
from nnunet_unc.metrics.intervals import Estimate
from nnunet_unc.results.layout import file_name

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_MARKERS = "osD^v<>P"
_GUIDE: dict[str, Any] = {"linestyle": "--", "color": "0.55", "linewidth": 1}
_MEASURES = ["entropy", "lsu", "variance", "mutual_information", "probability", "voxels", "p_real"]
_SAME_COLOUR = {"psu": "lsu", "pairwise_dice": "variance", "volume_voxels": "voxels"}
MEASURE_NAMES = {
    **{kind: kind.replace("_", " ") for name in _MEASURES for kind in (name, f"mean_{name}")},
    **{
        "lsu": "LSU",
        "psu": "PSU",
        "pairwise_dice": "pairwise Dice",
        "voxels": "small size",
        "volume_voxels": "small size",
        "ideal": "ideal",
    },
}
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def figure_files(drawings: Mapping[str, Callable[[], Figure]], label: str) -> dict[str, bytes]:
    """One label's figures as PNG and PDF, by file name."""
    rendered = {name: _render(draw) for name, draw in drawings.items()}
    return {_file(name, label, ending): data for name, own in rendered.items() for ending, data in own.items()}


def picture(files: Mapping[str, bytes], name: str, label: str) -> bytes | None:
    """The PNG of one of `figure_files`, if it was drawn."""
    return files.get(_file(name, label, "png"))


def _file(name: str, label: str, ending: str) -> str:
    return f"{name}_{file_name(label)}.{ending}"


def _render(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """A figure's files by ending."""
    files = {}
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = draw()
        for ending, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
            figure.savefig(buffer := io.BytesIO(), format=ending, dpi=150, metadata=metadata)
            figure.set_layout_engine("none")  # laid out once is enough
            files[ending] = buffer.getvalue()
    return files


def _look(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": _MARKERS[number % len(_MARKERS)], "markersize": 4.5}


def legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    drawn = figure.legend(entries.values(), [" "] * len(entries), frameon=False, loc="outside lower center", ncols=4)
    for text, name in zip(drawn.get_texts(), entries, strict=True):
        text.set_text(name)  # set afterwards, since matplotlib drops names that start with an underscore


def _with_band(axes: Axes, x: Any, estimates: Sequence[Estimate], number: int) -> Any:
    low, high = [estimate.low for estimate in estimates], [estimate.high for estimate in estimates]
    axes.fill_between(x, low, high, color=_look(number)["color"], alpha=0.18, linewidth=0)
    return axes.plot(x, [estimate.value for estimate in estimates], **_look(number))[0]


def calibration_curves(scores: Sequence[CohortScore], binning: str) -> Figure:
    """For each region, the runs' curves above their bin counts."""
    regions = list(scores[0].calibration)
    figure = Figure(figsize=(0.6 + 3.7 * len(regions), 5.6), layout="constrained")
    axes = figure.subplots(2, len(regions), sharex=True, sharey="row", height_ratios=[3, 1])
    entries = {}
    for (curves, bars), region in zip(axes.T, regions, strict=True):
        for number, score in enumerate(scores):
            histogram = score.calibration[region].histogram
            filled = np.flatnonzero(histogram.counts)
            shares = [score.calibration[region].shares[index] for index in filled]
            entries[score.run] = _with_band(curves, histogram.predicted[filled], shares, number)
            colour, bins = _look(number)["color"], len(histogram.counts)
            if binning == "width":
                width = 0.86 / bins / len(scores)
                bars.bar(
                    (np.arange(bins) + 0.07) / bins + number * width,
                    histogram.counts,
                    width,
                    align="edge",
                    color=colour,
                )
            else:
                bars.vlines(histogram.predicted[filled], 0, histogram.counts[filled], colour, linewidth=3)
        (entries["perfect calibration"],) = curves.plot([0, 1], [0, 1], **_GUIDE)
        curves.set(title=REGIONS[region], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        bars.set(xlabel="Predicted probability")
    tallest = max(score.calibration["all"].histogram.counts.max() for score in scores)
    axes[1, 0].set(ylim=(0.7, 3 * max(tallest, 10)), yscale="log", ylabel="Voxels in bin")
    axes[1, 0].yaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    axes[0, 0].set_ylabel(f"Share that is {scores[0].label} in the reference")
    legend(figure, entries)
    return figure


def bland_altman(scores: Sequence[CohortScore]) -> Figure:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, unit, entries = figure.subplots(), scores[0].unit, {}
    for number, score in enumerate(scores):
        (predicted, reference), look = score.volumes(), _look(number)
        (entries[score.run],) = axes.plot(
            (predicted + reference) / 2, predicted - reference, linestyle="", alpha=0.7, **look
        )
        axes.axhline(score(f"volume_difference_{unit}").value, color=look["color"], linewidth=1.2)
        for limit in (score(f"agreement_{end}_{unit}").value for end in ("low", "high")):
            axes.axhline(limit, color=look["color"], linewidth=1, linestyle=":")
    axes.axhline(0, **_GUIDE)
    axes.set(xlabel=f"Mean of the two volumes ({unit})", ylabel=f"Predicted minus reference ({unit})")
    legend(figure, entries)
    return figure


def retention_curves(scores: Sequence[CohortScore]) -> Figure:
    """A row for each run, a column for each scale."""
    figure = Figure(figsize=(10, 0.3 + 3.2 * len(scores)), layout="constrained")
    for score, row in zip(scores, figure.subplots(len(scores), 3, sharey=True, squeeze=False), strict=True):
        for axes, (scale, curves) in zip(row, score.retention.items(), strict=True):
            for measure, curve in curves.items():
                if curve.defined:
                    known = _SAME_COLOUR.get(measure, measure.removeprefix("mean_"))
                    look = (
                        {"color": "black", "linestyle": ":"}
                        if measure == "ideal"
                        else {"color": COLOURS[_MEASURES.index(known)]}
                    )
                    axes.plot(*curve.curve(), label=MEASURE_NAMES[measure], linewidth=1.3, **look)
            axes.plot([0, 1], [0, 1], label="random", **_GUIDE)
            axes.legend(frameon=False, loc="upper left", fontsize=7.5)
            axes.set(
                title=f"{score.run[-30:]}: {scale}s" if len(scores) > 1 else f"{scale.capitalize()}s",
                xlabel=f"Share of {scale}s kept",
            )
        row[0].set_ylabel("Share of errors left")
    return figure


def ensemble_size(scores: Sequence[CohortScore]) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    entries, ticks = {}, sorted({count for score in scores for count in score.members})
    for axes, (metric, title) in zip(
        figure.subplots(1, 3), {"dice": "Dice", "ace": "ACE", "mce": "MCE"}.items(), strict=True
    ):
        for number, score in enumerate(scores):
            if counts := [n for n, estimates in score.members.items() if metric in estimates]:
                entries[score.run] = _with_band(axes, counts, [score.members[n][metric] for n in counts], number)
        axes.set(xscale="log", xlabel="Members", title=title)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.minorticks_off()
    legend(figure, entries)
    return figure
