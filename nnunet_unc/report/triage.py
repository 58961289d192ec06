"""The page and the table of `triage`, with a thumbnail of each scan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import ndimage

from nnunet_unc.io.files import PLACEHOLDER
from nnunet_unc.io.images.planes import Plane, grey_window, outlined_png
from nnunet_unc.io.tables import to_csv
from nnunet_unc.report.figures import COLOURS, figure_files, legend, picture
from nnunet_unc.report.pages import render_page
from nnunet_unc.results.images import ResultImages
from nnunet_unc.triaging.obstacles import describe_stratum
from nnunet_unc.triaging.rules import Triage
from nnunet_unc.triaging.selection import RISKS
from nnunet_unc.triaging.table import VERDICTS


@dataclass(frozen=True)
class Slice:
    """The slice of a case that holds most of its mask, or the middle one.

    Attributes:
        image: (rows, columns) grey values from 0 to 1, which are 0 if the image is not available.
        mask: (rows, columns) whether a pixel has any label.
        pixel_size: its height and its width.
    """

    image: np.ndarray
    mask: np.ndarray
    pixel_size: tuple[float, float]

    @classmethod
    def read(cls, images: ResultImages, name: str) -> "Slice":
        """Cut it from the case `name` of the result that `images` belongs to."""
        result = images.result
        grid = result.grid(name)
        plane = Plane.sharpest(grid)
        masks = plane.stack(result.dataset.read_mask(result.mask_path(name), grid) > 0)
        index = int(masks.sum(axis=(1, 2)).argmax()) if masks.any() else len(masks) // 2
        grey = np.zeros(masks.shape[1:], np.float32)
        if (image := images.first_channel(name, result.record(name), grid)) is not None:
            low, high = grey_window(image)
            grey = ((plane.stack(image)[index].astype(np.float32) - low) / (high - low)).clip(0, 1)
        return cls(grey, masks[index].copy(), plane.pixel_size)


_THUMBNAIL_PIXELS = 112
_MAX_LABELS_OF_A_SCAN = 4


def thumbnail(cut: Slice) -> bytes:
    """Draw a slice with the outline of its mask as a PNG, in its true proportions."""
    extent = np.multiply(cut.image.shape, cut.pixel_size)
    height, width = (extent / extent.max() * _THUMBNAIL_PIXELS).round().clip(1).astype(int).tolist()
    grey = _resize(cut.image, height, width, PIL.Image.Resampling.BILINEAR)
    # Any share of a pixel counts, so that a lesion of one voxel is not lost when the slice shrinks.
    inside = _resize(cut.mask, height, width, PIL.Image.Resampling.BOX) > 0
    return outlined_png(grey, ndimage.binary_dilation(inside) & ~inside)


def _resize(values: np.ndarray, height: int, width: int, method: PIL.Image.Resampling) -> np.ndarray:
    return np.asarray(PIL.Image.fromarray(values.astype(np.float32)).resize((width, height), method))


def acceptance_curve(triage: Triage) -> Figure:
    """Draw the share of scans that would be accepted against the risk."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    entries = {}
    risks = np.union1d(RISKS[max(0.5, 2 * triage.limit.risk) >= RISKS], [0, triage.limit.risk])
    (entries["accepted"],) = axes.plot(risks, triage.share_accepted(risks), color=COLOURS[0], drawstyle="steps-post")
    entries["your risk"] = axes.axvline(triage.limit.risk, color="0.4", linestyle="--", linewidth=1)
    axes.set(
        xlabel=f"Risk: the share of accepted scans that may have a Dice below {triage.limit.min_dice:g}",
        ylabel="Share of scans accepted",
        xlim=(0, risks[-1]),
        ylim=(-0.02, 1.02),
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure, entries)
    return figure


def triage_files(triage: Triage, thumbnails: Mapping[str, bytes], **content: Any) -> dict[str, bytes]:
    """Return triage.html, triage.csv and the figure, by file name. `content` goes to the template as it is."""
    table = triage.table
    verdicts = triage.scan_verdicts
    files = {"triage.csv": to_csv(table)}
    if table["lowest_risk"].notna().any():
        files |= figure_files({"acceptance": partial(acceptance_curve, triage)}, "curve")

    rows_by_scan: dict[str, list[dict[str, Any]]] = {name: [] for name in verdicts}
    for row in table.to_dict("records"):
        rows_by_scan[row["case"]].append(row)
    fits = triage.calibration.labels.values() if triage.calibration else ()
    files["triage.html"] = render_page(
        "triage.html",
        triage=triage,
        scans={verdict: [name for name in verdicts if verdicts[name] == verdict] for verdict in VERDICTS},
        rows=rows_by_scan,
        max_rows=_MAX_LABELS_OF_A_SCAN,
        strata=_strata(triage),
        has_repeated_scans=any(model.scans_per_patient > 1 for fit in fits for model in fit.case_models),
        unit="ml" if "volume_ml" in table else "voxels",
        thumbnails=thumbnails,
        picture=partial(picture, files),
        number=_format,
        placeholder=PLACEHOLDER,
        today=date.today().isoformat(),
        **content,
    )
    return files


def _strata(triage: Triage) -> list[tuple[str, int, float]]:
    """List the strata that have a threshold: their masks in words, their calibration patients, and that threshold."""
    rows = [
        (describe_stratum(stratum, triage.labels), tests.patients, tests.threshold(triage.limit.risk))
        for stratum, tests in triage.tests.items()
    ]
    return [row for row in rows if math.isfinite(row[-1])]


def _format(value: float, digits: int) -> str:
    """Show a number with so many decimals, or with two significant digits if that would show a volume as 0."""
    if math.isnan(value):
        return ""
    return f"{value:.2g}" if digits == 1 and 0 < value < 1 else f"{value:,.{digits}f}"
