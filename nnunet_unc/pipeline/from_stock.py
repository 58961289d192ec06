"""Members that are output folders of stock nnU-Net. This needs no network, and no torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nnunet_unc.errors import UserError, name_some
from nnunet_unc.io.files import digest, distinct_names
from nnunet_unc.io.images.grid import Grid, alignment
from nnunet_unc.pipeline.source import (
    MemberSource,
    PendingCase,
    warn_if_alone,
)
from nnunet_unc.results.identity import image_checksums
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import CaseInputs, CaseRecord, MemberRecord, Provenance
from nnunet_unc.results.stock import StockResult, combine_members
from nnunet_unc.runtime.parallel import Progress
from nnunet_unc.settings import Average

logger = logging.getLogger(__name__)


class StockSource(MemberSource[None]):
    """One member for each stock result. They must have the same cases and labels, and all or none probabilities.

    With `check_images`, images that were never checked are checked now, as a calibration's bounds require.

    Attributes:
        from_masks: whether the members are plain masks, which vote.
    """

    def __init__(self, members: Sequence[StockResult], average: Average, *, check_images: bool) -> None:
        self._members = members
        self._average = average
        first = members[0]
        self._images = ResultImages.find(first, None)
        self._check_images = check_images
        self._grids: dict[str, list[Grid]] = {}
        self._first_records: dict[str, CaseRecord] = {}
        self.from_masks = all(member.run.settings.from_masks for member in members)
        if self.from_masks and average != "probabilities":
            raise UserError("These folders hold only masks, which have no logits. Leave --average out.")
        cases = sorted({case for member in members for case in member.cases})
        for member in members:
            first.dataset.require_same_labels(member.dataset, first.folder, member.folder)
            self._require_cases(member, cases)
        self.command = "combine"
        self.dataset = first.dataset
        self.cases = cases
        self.members = [
            MemberRecord(name=name) for name in distinct_names([member.folder.absolute() for member in members])
        ]
        self.ensemble = digest([member.dataset.plans for member in members])
        self.settings = {
            "average": average,
            "out_of_fold": any(member.run.settings.out_of_fold for member in members),
            "from_masks": self.from_masks,
        }
        self.inputs = [folder for member in members for folder in member.input_folders]
        checkpoints = [member.checkpoints() for member in members]
        self.validated_checkpoints = (
            [each for of_member in checkpoints for each in of_member] if all(checkpoints) else []
        )
        self.images = first.image_folder()

    def _require_cases(self, member: StockResult, cases: Sequence[str]) -> None:
        if self.from_masks:
            missing = sorted(set(cases) - set(member.cases))
            what = "mask"
            flag = ""
        else:
            missing = [case for case in cases if not member.has_probabilities(case)]
            what = ".npz"
            flag = ", with --save_probabilities"
        if missing:
            raise UserError(
                f"{member.folder} lacks the {what} of {len(missing)} case(s): {name_some(missing)}. "
                f"Predict the same cases with every member{flag}."
            )

    def inspect(self, name: str) -> PendingCase:
        self._grids[name] = [member.grid(name) for member in self._members]
        records = [member.record(name) for member in self._members]
        scan = next((record.scan for record in records if record.scan), None)
        self._first_records[name] = records[0]
        inputs = CaseInputs(
            files=[checksum for record in records for checksum in record.inputs.files],
            members=list(range(len(records))),
            context=digest([record.inputs.context for record in records]),
        )
        provenance = Provenance.merge(record.provenance for record in records)
        folds = [record.fold for record in records if record.fold]
        fold = ",".join(folds) if len(folds) == len(records) else None
        record = CaseRecord(inputs=inputs, provenance=provenance, fold=fold, scan=scan)
        return PendingCase(name, self._grids[name][0], record)

    def check_together(self, cases: Sequence[PendingCase]) -> None:
        """The members must share each case's grid, up to the order of its axes."""
        for case in cases:
            for grid in self._grids.pop(case.name):
                alignment(grid, case.grid)

    def announce(self, todo: Sequence[PendingCase], done: int, *, on_cluster: bool) -> None:
        logger.info("%d member(s); %d case(s) to combine, %d done before.", len(self._members), len(todo), done)
        warn_if_alone(len(self._members))
        untied = [case.name for case in todo if not self._first_records[case.name].images]
        if later := [path for name in untied if (path := self._images.changed_since_prediction(name))]:
            logger.warning(
                "%d image(s) have changed since nnU-Net predicted their cases, so they may be other scans: %s. If "
                "so, put the predicted images back and combine into a new folder.",
                len(later),
                name_some(later),
            )
        if self.from_masks:
            logger.info(
                "These folders hold only masks, so the members vote, and there are lesion and case tables but no "
                "probability or uncertainty maps."
            )

    def read(self, case: PendingCase) -> None:
        """Nothing is read ahead: `compute` streams one member at a time."""

    def compute(
        self, case: PendingCase, loaded: None, scratch: Path, progress: Progress
    ) -> tuple[CaseMaps, CaseRecord]:
        prediction = combine_members(self._members, case.name, case.grid, self._average, scratch)
        first = self._first_records[case.name]
        scan = case.record.scan
        if scan is None and self._check_images:
            scan = self._images.scan_record(case.name, first)
        record = case.record.model_copy(update={"scan": scan, "images": first.images or self._checksums(case.name)})
        return CaseMaps.of(prediction, case.grid), record

    def _checksums(self, name: str) -> list[str]:
        """Stock nnU-Net records only the folder of its images, so a case is tied to those that lie there now."""
        if self._images.changed_since_prediction(name):
            return []
        try:
            return image_checksums(
                self._images.channel_files(name, self._first_records[name]), self.dataset.reader.format
            )
        except (UserError, OSError):  # `combine` itself needs no image
            return []
