"""The plots of `report`, each of which shows the runs of one label."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.retention import IDEAL
from nnunet_unc.evaluation.verdicts import has_uncertainty
from nnunet_unc.evaluation.voxels import ALL, REGIONS
from nnunet_unc.metrics.detection import FALSE_LESION_RATES
from nnunet_unc.metrics.intervals import Estimate
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.table import MEASURES, SIZE_BASELINES, error_predictors
from nnunet_unc.report.figures import COLOURS, legend, short_names, wrapped

_WIDE = 10
_NARROW = 7
"""The widths in inches at which a figure's text is legible on the page."""
_MARKERS = "osD^v<>P"
_DASHES = ("-", (0, (4, 2)), (0, (1.2, 1.6)), (0, (6, 2, 1.2, 2)), (0, (2.5, 3.5)))
_GUIDE: dict[str, Any] = {"linestyle": "--", "color": "0.55", "linewidth": 1}
_SIZE: dict[str, Any] = {"color": "0.75", "linewidth": 4, "zorder": 1}
_IDEAL: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


def _line_style(number: int) -> dict[str, Any]:
    """Return the style of the nth curve. Each has other dashes, so that an equal curve shows through its gaps."""
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": _DASHES[number % len(_DASHES)], "linewidth": 1.6}


class RunPlots:
    """Draws the plots of one label. A run has the same colour, dashes and marker in all of them.

    Args:
        scores: the label's scores in each run.
    """

    def __init__(self, scores: Sequence[CohortScore]) -> None:
        self._scores = scores
        self._names = short_names([score.run for score in scores])

    def _style(self, score: CohortScore) -> dict[str, Any]:
        """Return a run's style. Lines and hollow markers shrink from run to run, so that equal curves nest."""
        number = self._scores.index(score)
        size = np.linspace(4.5, min(2 + 2.5 * len(self._scores), 10), len(self._scores))[::-1][number]
        marker = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": size, "markerfacecolor": "none"}
        return _line_style(number) | marker | {"linewidth": 0.6 + size / 4.5}

    def _legend(self, figure: Figure, scores: Sequence[CohortScore], **guides: Line2D) -> None:
        legend(figure, {self._names[score.run]: Line2D([], [], **self._style(score)) for score in scores} | guides)

    def _plot_with_band(self, axes: Axes, score: CohortScore, x: Any, estimates: Sequence[Estimate]) -> None:
        style = self._style(score)
        low = [estimate.low for estimate in estimates]
        high = [estimate.high for estimate in estimates]
        axes.fill_between(x, low, high, color=style["color"], alpha=0.14, linewidth=0)
        axes.plot(x, [estimate.value for estimate in estimates], **style)

    def calibration(self, binning: str) -> Figure:
        """Draw the reliability curves of each region, above the number of voxels in each bin."""
        scores = [score for score in self._scores if score.calibration]
        regions = list(dict.fromkeys(region for score in scores for region in score.calibration))
        panel_width = min(4, (_WIDE - 0.6) / len(regions))
        figure = Figure(figsize=(0.6 + panel_width * len(regions), 2 + panel_width), layout="constrained")
        axes = figure.subplots(2, len(regions), sharex=True, sharey="row", height_ratios=[3, 1])
        for (curves, bars), region in zip(axes.T, regions, strict=True):
            for number, score in enumerate(scores):
                if calibration := score.calibration.get(region):
                    filled = np.flatnonzero(calibration.histogram.counts)
                    shares = [calibration.shares[index] for index in filled]
                    self._plot_with_band(curves, score, calibration.histogram.predicted[filled], shares)
                    colour = self._style(score)["color"]
                    _bin_counts(bars, calibration.histogram, binning, slot=(number, len(scores)), colour=colour)
            curves.plot([0, 1], [0, 1], **_GUIDE)
            curves.set_title(wrapped(REGIONS[region], 1.2 * panel_width), fontsize="medium")
            curves.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
            bars.set(xlabel="Predicted probability")
        tallest = max(score.calibration[ALL].histogram.counts.max() for score in scores)
        axes[1, 0].set(ylim=(0.7, 3 * max(tallest, 10)), yscale="log", ylabel="Voxels in bin")
        axes[1, 0].yaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
        axes[0, 0].set_ylabel(wrapped(f"Share that is {scores[0].label} in the reference", 1.2 * panel_width))
        for axis in (axes[0, 0].xaxis, axes[0, 0].yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        self._legend(figure, scores, **{"perfect calibration": Line2D([], [], **_GUIDE)})
        return figure

    def bland_altman(self) -> Figure:
        """Draw each case's error in volume against its volume, with the bias and the limits of agreement."""
        figure = Figure(figsize=(_NARROW, 3.8), layout="constrained")
        axes = figure.subplots()
        unit = self._scores[0].unit
        scores = [score for score in self._scores if score.unit == unit]
        for score in scores:
            predicted, reference = score.volumes()
            style = self._style(score)
            points: dict[str, Any] = style | {"linestyle": "", "alpha": 0.7}
            axes.plot((predicted + reference) / 2, predicted - reference, **points)
            line = {"color": style["color"], "linestyle": style["linestyle"]}
            axes.axhline(score(f"volume_difference_{unit}").value, linewidth=1.6, **line)
            for end in ("low", "high"):
                axes.axhline(score(f"agreement_{end}_{unit}").value, linewidth=0.7, **line)
        axes.axhline(0, zorder=1, **_GUIDE)
        axes.set(xlabel=f"Mean of the two volumes ({unit})", ylabel=f"Predicted minus reference ({unit})")
        self._legend(figure, scores)
        return figure

    def froc(self) -> Figure:
        """Draw the FROC curves, with the interval at each of the usual numbers of false lesions a scan."""
        figure = Figure(figsize=(_NARROW, 3.6), layout="constrained")
        axes = figure.subplots()
        rates = np.array(FALSE_LESION_RATES)
        curves = {score: score.froc for score in self._scores if score.froc}
        most = max(2 * rates[-1], *(froc.curve.false_lesions_per_scan[-1] for froc in curves.values()))
        for score, froc in curves.items():
            style = self._style(score)
            sensitivities = froc.sensitivities.values()
            x = np.union1d(np.geomspace(rates[0] / 2, most, 200), rates)
            y = [froc.curve.sensitivity_at(rate) for rate in x]
            axes.plot(x, y, markevery=np.searchsorted(x, rates).tolist(), **style)
            low = [share.low for share in sensitivities]
            high = [share.high for share in sensitivities]
            axes.fill_between(rates, low, high, color=style["color"], alpha=0.14, linewidth=0)
        axes.set(xscale="log", xlabel="False lesions a scan", ylabel="Reference lesions with a partner", ylim=(0, 1.02))
        ticks = 2.0 ** np.arange(np.log2(rates[0]), np.log2(most) + 1e-9)
        axes.set_xticks(ticks, [f"{tick:g}" if tick >= 1 else f"1/{1 / tick:g}" for tick in ticks])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.minorticks_off()
        self._legend(figure, list(curves))
        return figure

    def retention(self) -> Figure:
        """Draw a row for each run and a column for each scale, with the retention curve of each predictor of errors."""
        scores = [score for score in self._scores if has_uncertainty(score)]
        scales = [scale for scale in Scale if any(score.retention[scale] for score in scores)]
        figure = Figure(figsize=(_WIDE, 3.3 * len(scores)), layout="constrained")
        for score, row in zip(scores, figure.subfigures(len(scores), squeeze=False).flat, strict=True):
            if len(self._scores) > 1:
                row.suptitle(wrapped(self._names[score.run], _WIDE - 1), fontweight="bold", fontsize="medium")
            panels = row.subplots(1, len(scales), sharey=True, squeeze=False)[0]
            for axes, scale in zip(panels, scales, strict=True):
                _retention_panel(axes, score, scale)
            panels[0].set_ylabel("Share of errors left")
        return figure

    def members(self) -> Figure:
        """Draw each score against the number of members."""
        scores = [score for score in self._scores if score.members]
        names = list(dict.fromkeys(name for score in scores for name in score.members[1]))
        ticks = sorted({count for score in scores for count in score.members})
        figure = Figure(figsize=(_WIDE, 3.2), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False).flat, names, strict=True):
            for score in scores:
                if name in score.members[1]:
                    estimates = [of_size[name] for of_size in score.members.values()]
                    self._plot_with_band(axes, score, list(score.members), estimates)
            measure = MEASURES[name]
            axes.set(xscale="log", xlabel="Members", title=f"{measure.title}\n({measure.direction} is better)")
            axes.set_xticks(ticks, [str(tick) for tick in ticks])
            axes.minorticks_off()
            if measure.style == "percent":
                axes.yaxis.set_major_formatter(PercentFormatter(1))
        self._legend(figure, scores)
        return figure


def _bin_counts(axes: Axes, histogram: Reliability, binning: str, *, slot: tuple[int, int], colour: str) -> None:
    """Draw one run's number of voxels in each bin. `slot` is the run's place, and the number of runs side by side."""
    place, n_runs = slot
    n_bins = len(histogram.counts)
    if binning == "width":
        centres = (np.arange(n_bins) + 0.5) / n_bins
        room = 0.86 / n_bins
    else:  # bins of equal count have no fixed edges, so a thin bar stands at each one's mean
        centres = np.nan_to_num(histogram.predicted)
        room = 0.012 * n_runs
    width = room / n_runs
    axes.bar(centres - room / 2 + place * width, histogram.counts, width, align="edge", color=colour)


def _retention_panel(axes: Axes, score: CohortScore, scale: Scale) -> None:
    """Draw one run's retention curves at one scale, above those of size, of the ideal order and of chance."""
    axes.set(title=f"{scale.capitalize()}s", xlabel=f"Share of {scale}s kept", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    curves = {name: curve for name, curve in score.retention[scale].items() if curve.defined}
    if not curves:
        axes.text(0.5, 0.5, "No errors to find" if score.retention[scale] else "No map of uncertainty", ha="center")
        return
    numbers = itertools.count()
    for measure in error_predictors(scale):
        style = _SIZE if measure.name == SIZE_BASELINES.get(scale) else _line_style(next(numbers))
        if measure.name in curves:
            axes.plot(*curves[measure.name].curve(), label=measure.title, **style)
    axes.plot(*curves[IDEAL].curve(), label="Ideal", **_IDEAL)
    axes.plot([0, 1], [0, 1], label="Random", **_GUIDE)
    axes.legend(frameon=False, loc="upper left", fontsize=8, handlelength=2.6, labelspacing=0.3)
