"""The slices of the report's example cases."""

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
_MAX_CASES, _MAX_RUNS = 4, 3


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


def image_files(study: Study, images: StrPath | None) -> dict[str, Path]:
    """Find the first channel of each case, in the folder `images` or else in one that a run was predicted from.

    A folder that the user names must be there. One that is only on record may have moved, and is then passed over.
    """
    if images:
        return _first_channels(study, Path(images))
    for folder in filter(None, (run.image_folder() for run in study.runs.values())):
        try:
            return _first_channels(study, folder)
        except (UserError, OSError):
            continue
    logger.warning("The example rows have no images. Name their folder with --images.")
    return {}


def _first_channels(study: Study, folder: Path) -> dict[str, Path]:
    return {case: files[min(files)] for case, files in study.first.dataset.images(folder)[0].items()}


def example_cases(scores: Sequence[CohortScore]) -> list[str]:
    """Choose cases evenly by rank, from the first run's best Dice to its worst, so that none is picked to please."""
    cases = [case for case in scores[0].cases if all(case in score.cases for score in scores)]
    dice = scores[0].case_table["dice"][cases]
    ranked = list(dice.dropna().sort_values(ascending=False, kind="stable").index) or cases
    return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(_MAX_CASES, len(ranked)))]


def example_row(study: Study, scores: Sequence[CohortScore], images: Mapping[str, Path], name: str) -> ExampleRow:
    """Read the slice of a case that has the most reference and predicted voxels.

    Args:
        scores: the label's scores in each run. Only the first few runs are shown.
        images: what `image_files` found.
        name: one of `example_cases`.
    """
    label = scores[0].label
    cases = {score.run: study.runs[score.run].case(name) for score in scores[:_MAX_RUNS]}
    first = cases[scores[0].run]
    plane = Plane.sharpest(first.grid)
    reference = first.labels.mask(study.reference(name, first.grid)[0], label)
    voxels = plane.stack(reference | first.labels.mask(first.mask, label)).sum(axis=(1, 2))
    index = int(voxels.argmax()) if voxels.any() else len(voxels) // 2

    def slice_of(volume: np.ndarray) -> np.ndarray:
        return plane.stack(volume)[index].copy()

    maps = {}
    for run, case in cases.items():
        volumes = {kind: case.map(kind, label) for kind in case.kinds_to_show(label)}
        for kind, volume in (volumes or {"mask": case.labels.mask(case.mask, label)}).items():
            maps[run, kind] = slice_of(alignment(case.grid, first.grid).view(volume))
    image = None
    if name in images:
        try:
            image = slice_of(study.first.dataset.reader.format.read_grey(images[name], first.grid))
        except UserError as error:
            logger.warning("The example of %s has no image: %s", name, error)
    return ExampleRow(name, scores[0].cases[name].scores["dice"], plane, image, slice_of(reference), maps)
