"""The report's example rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.cohort_score import CohortScore
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.grid import alignment
from nnunet_unc.io.planes import Plane

logger = logging.getLogger(__name__)
_CASES, _RUNS = 4, 3


@dataclass(frozen=True)
class ExampleRow:
    """One slice of a case. `maps` holds each run's probability and uncertainty, under the column's title."""

    case: str
    plane: Plane
    image: np.ndarray | None
    reference: np.ndarray
    maps: Mapping[tuple[str, str], np.ndarray]


def image_files(study: Study, images: StrPath | None) -> dict[str, Path]:
    """Each case's first channel. A folder that the user names must be there; a recorded one may have moved."""
    for folder in [Path(images)] if images else [run.image_folder() for run in study.runs.values()]:
        try:
            if folder:
                return {case: files[min(files)] for case, files in study.first.dataset.images(folder)[0].items()}
        except (UserError, OSError):
            if images:
                raise
    logger.warning("The example rows have no images. Name their folder with --images.")
    return {}


def example_cases(scores: Sequence[CohortScore]) -> list[str]:
    """Evenly spaced in rank from the best Dice to the worst, so that they are not picked to please."""
    cases = [case for case in scores[0].cases if all(case in score.cases for score in scores)]
    dice = scores[0].case_table["dice"][cases]
    ranked = list(dice.dropna().sort_values(ascending=False, kind="stable").index) or cases
    return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(_CASES, len(ranked)))]


def example_row(study: Study, label: str, images: Mapping[str, Path], name: str) -> ExampleRow:
    cases = {run: study.runs[run].case(name) for run in study.runs_with(label)[:_RUNS]}
    first = next(iter(cases.values()))
    plane, scheme = Plane.sharpest(first.grid), first.labels
    truth, predicted = (
        plane.stack(scheme.mask(mask, label)) for mask in (study.reference(name, first.grid)[0], first.mask)
    )
    voxels = (truth | predicted).sum(axis=(1, 2))
    index = int(voxels.argmax()) if voxels.any() else len(voxels) // 2
    maps = {
        (run, kind): plane.stack(alignment(case.grid, first.grid).view(case.map(kind, label)))[index].copy()
        for run, case in cases.items()
        for kind in case.kinds_to_show(label)
    }
    image = None
    try:
        if name in images:
            image = plane.stack(study.first.dataset.reader.format.read_grey(images[name], first.grid))[index].copy()
    except UserError as error:
        logger.warning("The example of %s has no image: %s", name, error)
    return ExampleRow(name, plane, image, truth[index].copy(), maps)
