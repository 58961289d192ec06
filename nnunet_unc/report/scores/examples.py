"""The report's example cases, as Figure 1 of Heylen et al. has them: their slices, and the figure."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patheffects import withStroke

from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.study import Reference, Study
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.images.grid import Grid, alignment
from nnunet_unc.io.images.planes import Plane, grey_window
from nnunet_unc.report.colours import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS
from nnunet_unc.report.figures import short_names, wrapped
from nnunet_unc.report.formats import number
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.images import ResultImages

logger = logging.getLogger(__name__)
_MAX_CASES = 4
_MAX_RUNS = 3


@dataclass(frozen=True)
class ExampleRow:
    """One slice of a case. All its arrays are (rows, columns).

    Attributes:
        case: the name of the case.
        dice: the Dice of the whole case in the first run.
        plane: the direction of the slice.
        image: the first channel, or None if it was not found.
        reference: the reference's mask of the label.
        maps: by run and kind, the probability and the uncertainty, or the "mask" of a run that has neither.
    """

    case: str
    dice: float
    plane: Plane
    image: np.ndarray | None
    reference: np.ndarray
    maps: Mapping[tuple[str, str], np.ndarray]


def find_images(study: Study, folder: StrPath | None) -> dict[str, ResultImages]:
    """Find each run's images, in `folder` or else where the run was predicted from."""
    images = {name: ResultImages.find(result, folder) for name, result in study.runs.items()}
    if not any(of_run.files for of_run in images.values()):
        logger.warning("The example rows have no images. Name their folder with --images.")
    return images


def example_cases(scores: Sequence[CohortScore]) -> list[str]:
    """Choose cases evenly by rank, from the first run's best Dice to its worst, so that none is picked to please."""
    cases = [case for case in scores[0].cases if all(case in score.cases for score in scores)]
    dice = scores[0].case_table["dice"][cases]
    ranked = list(dice.dropna().sort_values(ascending=False, kind="stable").index) or cases
    return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(_MAX_CASES, len(ranked)))]


def example_row(
    study: Study, scores: Sequence[CohortScore], images: Mapping[str, ResultImages], name: str
) -> ExampleRow:
    """Read the slice of a case that has the most reference and predicted voxels.

    Args:
        scores: the label's scores in each run. Only the first few runs are shown.
        images: what `find_images` found.
        name: one of `example_cases`.
    """
    label = scores[0].label
    cases = {score.run: study.runs[score.run].case(name) for score in scores[:_MAX_RUNS]}
    first = cases[scores[0].run]
    plane = Plane.sharpest(first.grid)
    reference = first.labels.mask(
        Reference.read(study.references[name], study.first.dataset, first.grid).label_map.values, label
    )
    voxels = plane.stack(reference | first.labels.mask(first.label_map.values, label)).sum(axis=(1, 2))
    index = int(voxels.argmax()) if voxels.any() else len(voxels) // 2

    def slice_of(volume: np.ndarray) -> np.ndarray:
        return plane.stack(volume)[index].copy()

    maps = {}
    for run, case in cases.items():
        volumes = {kind: case.map(kind, label) for kind in case.kinds_to_show(label)}
        for kind, volume in (volumes or {"mask": case.labels.mask(case.label_map.values, label)}).items():
            maps[run, kind] = slice_of(alignment(case.grid, first.grid).view(volume))
    image = _first_image(images, cases, first.grid)
    dice = scores[0].cases[name].scores["dice"]
    return ExampleRow(name, dice, plane, None if image is None else slice_of(image), slice_of(reference), maps)


def _first_image(images: Mapping[str, ResultImages], cases: Mapping[str, CaseResult], grid: Grid) -> np.ndarray | None:
    """Read the first channel on `grid`, from the first run that has the image. `cases` is the case in each run."""
    for run, case in cases.items():
        try:
            image = images[run].first_channel(case.name, case.record, grid)
        except UserError as error:
            logger.warning("The example of %s has no image: %s", case.name, error)
            return None
        if image is not None:
            return image
    return None


_WIDTH = 9
"""In inches. It does not grow with the columns, since the page would then shrink the text."""
_MAX_PANEL_WIDTH = 2.2
_FONT_SIZE = 10
_LINE_HEIGHT = 0.2
_CAPTION_HEIGHT = 0.3
_REFERENCE_COLOUR = np.array([0.9, 0.62, 0, 0.9])


def example_rows(rows: Sequence[ExampleRow]) -> Figure:
    """Draw a row for each case: the image, the reference, and each run's probability and uncertainty."""
    columns = list(dict.fromkeys(column for row in rows for column in row.maps))
    n_panels = 2 + len(columns)
    height, width = np.multiply(rows[0].reference.shape, rows[0].plane.pixel_size)
    panel_width = min(_WIDTH / n_panels, _MAX_PANEL_WIDTH)
    row_height = panel_width * np.clip(height / width, 0.4, 1.6) + _CAPTION_HEIGHT
    titles = _column_titles(columns, panel_width)
    title_lines = max(len(text.splitlines()) for _, text in titles)
    heights = [_LINE_HEIGHT * (title_lines + 0.5), *[row_height] * len(rows), 0.5]
    figure = Figure(
        figsize=(panel_width * n_panels, sum(heights) + 0.1),
        layout=ConstrainedLayoutEngine(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0),
    )
    header, *strips, footer = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    for middle, text in titles:
        header.text(middle / n_panels, 0, text, ha="center", va="bottom", fontsize=_FONT_SIZE, fontweight="bold")

    tops = _colour_scale_tops(rows)
    pictures: dict[tuple[str, str], AxesImage] = {}
    for row, strip in zip(rows, strips, strict=True):
        caption = wrapped(f"{row.case}, Dice {number(row.dice)}", figure.get_figwidth())
        strip.suptitle(caption, x=0.005, ha="left", fontsize=_FONT_SIZE)
        pictures |= _draw_row(strip.subplots(1, n_panels), row, columns, tops)
    for place, column in enumerate(columns, 2):
        if column in pictures:
            axes = footer.add_axes(((place + 0.18) / n_panels, 0.65, 0.64 / n_panels, 0.25))
            footer.colorbar(pictures[column], axes, orientation="horizontal", ticks=[0, tops[column[1]]], format="%.2g")
    return figure


def _column_titles(columns: Sequence[tuple[str, str]], panel_width: float) -> list[tuple[float, str]]:
    """List the titles, each with its middle in panels from the left. Several runs are named above their maps."""
    kinds = ["image", "reference", *(kind for _, kind in columns)]
    titles = [(place + 0.5, kind.capitalize()) for place, kind in enumerate(kinds)]
    names = short_names(list(dict.fromkeys(run for run, _ in columns)))
    if len(names) > 1:
        for run, name in names.items():
            middles = [place + 0.5 for place, column in enumerate(columns, 2) if column[0] == run]
            titles.append((float(np.mean(middles)), wrapped(name, 0.9 * panel_width * len(middles)) + "\n "))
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
) -> dict[tuple[str, str], AxesImage]:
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
        kind = column[1]
        values = row.maps.get(column)
        if kind == "mask":
            draw_image(panel, values)
        elif values is not None:
            colours = PROBABILITY_COLOURS if kind == "probability" else UNCERTAINTY_COLOURS
            pictures[column] = panel.imshow(values, cmap=colours, clim=(0, tops[kind]), **shown)
    for panel in panels:
        panel.set_axis_off()
    return pictures
