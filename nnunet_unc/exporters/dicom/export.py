"""The DICOM export of a result: from a folder of series to the SEG files of each case."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from nnunet_unc.errors import UserError, name_some
from nnunet_unc.exporters.dicom.matching import choose_by_pixels, choose_by_position, compare_pixels, placements_of
from nnunet_unc.exporters.dicom.placement import Placement
from nnunet_unc.exporters.dicom.seg import SegWriter, probability_name
from nnunet_unc.exporters.dicom.sources import is_among, referred_instances
from nnunet_unc.exporters.dicom.stacks import find_stacks
from nnunet_unc.exporters.folder import FileGroup
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.results.case import CaseResult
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

    def export(self, name: str, folder: OutputFolder) -> tuple[list[Path], bool]:
        """Publish the files of one of `cases`. Returns their paths, and whether its pixels could be compared."""
        case = self._result.case(name)
        group = FileGroup("dicom-seg", name)
        names = [group.mask_name, *(probability_name(label, name) for label in case.labels.names)]
        earlier = [
            file for file in dict.fromkeys([*names, *folder.written(group.key)]) if (folder.path / file).is_file()
        ]
        instances = referred_instances(folder.path / earlier[0]) if earlier else set()

        self._images.check_not_replaced(name, case.record)
        image = self._images.first_channel(name, case.record, case.grid)
        if image is None:
            placement = self._choose_by_position(name)
            if instances and not is_among(placement, instances):
                raise UserError(
                    f"{folder.path / earlier[0]} refers to another series than {placement.stack}, which fits the case "
                    "only by its position. Give the converted images with --images, or move that file away."
                )
            return self._publish(case, placement, folder, keep_earlier=False), False

        mismatches = compare_pixels(self._placements[name], image)
        if refuted := _refuted(mismatches, instances):
            moved = folder.withdraw(group.key, formerly=earlier)
            withdrawal = (
                f"An earlier export of {name} refers to {refuted.stack}, which shows another image and may be another "
                f"patient's. Its files were moved to {name_some(moved)}. Withdraw them from any archive that has them."
            )
            logger.warning("%s", withdrawal)
        try:
            placement = choose_by_pixels(mismatches)
        except UserError as error:
            if refuted:
                raise UserError(f"{error} {withdrawal}") from error
            raise
        was_of_other_series = bool(instances) and not is_among(placement, instances)
        return self._publish(case, placement, folder, keep_earlier=was_of_other_series), True

    def _choose_by_position(self, name: str) -> Placement:
        placements = self._placements[name]
        return choose_by_position(placements, self._cases_of_series[placements[0].stack.series] - {name})

    def _publish(
        self, case: CaseResult, placement: Placement, folder: OutputFolder, *, keep_earlier: bool
    ) -> list[Path]:
        logger.debug("%s refers to %s.", case.name, placement.stack)
        result = self._result
        writer = SegWriter(case, placement)
        is_edited = isinstance(result, ResultFolder) and case.edited
        with folder.staging() as stage:
            writer.write_mask(stage, corrected=is_edited or result.run.settings.reviewed)
            if self._probability:
                for label in result.probability_labels:
                    writer.write_probability(stage, label, case.probability(label))
            return FileGroup("dicom-seg", case.name).publish(folder, stage, keep_earlier=keep_earlier)


def _refuted(mismatches: Mapping[Placement, float], instances: Collection[str]) -> Placement | None:
    """Return the placement in the images that a SEG refers to, if no stack of their series shows the case's image."""
    confirmed = {placement.stack.series for placement, mismatch in mismatches.items() if math.isfinite(mismatch)}
    for placement in sorted(mismatches, key=mismatches.__getitem__):  # the best is usually the one, so few are read
        if is_among(placement, instances):
            return None if placement.stack.series in confirmed else placement
    return None
