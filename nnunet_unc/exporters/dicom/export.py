"""The DICOM export of a result: from a folder of series to the SEG files of each case."""

import logging
from collections import defaultdict
from pathlib import Path

from nnunet_unc.exporters.dicom.matching import choose_by_pixels, choose_by_position, placements_of
from nnunet_unc.exporters.dicom.seg import SegWriter
from nnunet_unc.exporters.dicom.stacks import find_stacks
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.result import ResultFolder
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)


class DicomExporter:
    """Finds each case's series, and writes SEG files that refer to it.

    Args:
        images: the result, and its images as far as they are available.
        source: the folder that holds the series, at any depth.
        probability: whether the probabilities are written too.
        runner: gets the failure of each case that fits no series.

    Attributes:
        cases: the cases that fit a series by their position.
    """

    def __init__(self, images: ResultImages, source: Path, runner: CaseRunner, *, probability: bool) -> None:
        self._images = images
        self._result = images.result
        stacks = find_stacks(source)
        self._probability = probability
        self._placements = runner.run_here(
            lambda case: placements_of(self._result.grid(case), stacks), self._result.cases
        )
        self._cases_of_series = defaultdict(set)
        for case, placements in self._placements.items():
            for placement in placements:
                self._cases_of_series[placement.stack.series].add(case)
        self.cases = list(self._placements)

    def write(self, name: str, folder: Path) -> bool:
        """Write the files of one of `cases` into a folder, and return whether its pixels could be compared."""
        result = self._result
        placements = self._placements[name]
        case = result.case(name)
        image = self._images.first_channel(name, result.record(name), case.grid)
        if image is None:
            placement = choose_by_position(placements, self._cases_of_series[placements[0].stack.series] - {name})
        else:
            placement = choose_by_pixels(placements, image)
        logger.debug("%s refers to %s.", name, placement.stack)

        writer = SegWriter(case, placement)
        is_edited = isinstance(result, ResultFolder) and case.edited
        writer.write_mask(folder, corrected=is_edited or result.run.settings.reviewed)
        if self._probability:
            for label in result.probability_labels:
                writer.write_probability(folder, label, case.probability(label))
        return image is not None
