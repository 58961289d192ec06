"""Members that an earlier result has stored, from which `apply` makes new masks and tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.inference.source import CaseInput, CaseOutput, MemberSource, SourceDescription
from nnunet_unc.io.files import digest
from nnunet_unc.parallel import Progress, Workers
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.decisions import Decision, apply_decisions, summarise_review
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.result import Result
from nnunet_unc.results.writer import ResultWriter


class ResultSource(MemberSource[CaseResult]):
    """The cases of a result, with new masks from their probabilities or with their own masks corrected.

    Args:
        decisions: a reader's decisions by case, or None if the masks are made anew.
        reviewed: whether the new masks hold any reader's decisions, from now or from before.
        other_inputs: the other files that the command reads.
        check_images: whether images that were never checked are checked now, as a calibration's bounds require.
    """

    def __init__(
        self,
        result: Result,
        decisions: Mapping[str, Sequence[Decision]] | None,
        *,
        reviewed: bool,
        other_inputs: Sequence[Path],
        check_images: bool,
    ) -> None:
        self._result, self._decisions = result, decisions
        self._images = ResultImages.find(result, None) if check_images else None
        self.description = SourceDescription(
            command="apply",
            dataset=result.dataset,
            cases=result.cases,
            members=result.run.members,
            ensemble=result.run.ensemble,
            settings=dict(result.run.settings) | {"reviewed": reviewed, "save_probabilities": False},
            inputs=[*result.input_folders, *other_inputs],
            images=result.image_folder(),
            source=result.folder,
        )

    def inspect(self, name: str) -> CaseInput:
        record, grid = self._result.record(name), self._result.grid(name)
        verdicts = None
        if self._decisions is not None:
            verdicts = [decision.content for decision in self._decisions.get(name, [])]
        context = digest([record.run, record.inputs.context, self._result.mask_checksums(name), verdicts])
        return CaseInput(name, grid, record.inputs.model_copy(update={"context": context}), record.provenance)

    def start(self, writer: ResultWriter, todo: Sequence[CaseInput], done: int, workers: Workers) -> None:
        """Nothing precedes the cases."""

    def read(self, case: CaseInput) -> CaseResult:
        return self._result.case(case.name)

    def compute(self, case: CaseInput, loaded: CaseResult, scratch: Path, progress: Progress) -> CaseOutput:
        is_calibrated = self._result.run.settings.calibration is not None
        scan = self._images.scan_record(case.name, loaded.record) if self._images else loaded.record.scan
        if self._decisions is not None:
            decisions = self._decisions.get(case.name, [])
            mask, review = apply_decisions(loaded, decisions), summarise_review(decisions, loaded.record.review)
            return CaseOutput(loaded, is_calibrated, mask, loaded.edited, scan=scan, review=review)
        if loaded.edited:
            raise UserError(
                f"{self._result.mask_path(case.name)} was edited by hand, and a new mask from the probabilities would "
                "undo that. Apply the options to a result without edits, such as `combine` makes of a stock folder, "
                "and edit the masks afterwards."
            )
        return CaseOutput(loaded, is_calibrated, scan=scan)
