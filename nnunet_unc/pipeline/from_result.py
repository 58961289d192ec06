"""Members that an earlier result has stored, from which `apply` makes new masks and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest, sha256
from nnunet_unc.pipeline.folder_writer import ResultWriter
from nnunet_unc.pipeline.source import CaseInput, CaseOutput, MemberSource, SourceDescription
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.decisions import Decision, apply_decisions, summarise_review
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.result import Result
from nnunet_unc.results.slicer_edits import find_edits, read_edit
from nnunet_unc.runtime.parallel import Progress, Workers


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
        self._result = result
        self._decisions = decisions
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
        record = self._result.record(name)
        grid = self._result.grid(name)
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
            mask = apply_decisions(loaded, decisions)
            review = summarise_review(decisions, loaded.record.review)
            return CaseOutput(loaded, is_calibrated, mask, loaded.edited, scan=scan, review=review)
        if loaded.edited:
            raise UserError(
                f"{self._result.mask_path(case.name)} was edited by hand, and a new mask from the probabilities would "
                "undo that. Apply the options to a result without edits, such as `combine` makes of a stock folder, "
                "and edit the masks afterwards."
            )
        return CaseOutput(loaded, is_calibrated, scan=scan)


class EditedSource(ResultSource):
    """The cases of a result, with the masks in `folder` in place of their own. A case without a file there stays."""

    def __init__(self, result: Result, folder: Path) -> None:
        self._edits = find_edits(folder, result.cases)
        super().__init__(result, {}, reviewed=result.run.settings.reviewed, other_inputs=[folder], check_images=False)

    def inspect(self, name: str) -> CaseInput:
        case = super().inspect(name)
        if name not in self._edits:
            return case
        context = digest([case.inputs.context, sha256(self._edits[name])])
        return replace(case, inputs=case.inputs.model_copy(update={"context": context}))

    def compute(self, case: CaseInput, loaded: CaseResult, scratch: Path, progress: Progress) -> CaseOutput:
        output = super().compute(case, loaded, scratch, progress)
        if case.name not in self._edits:
            return output
        mask = read_edit(self._edits[case.name], loaded)
        return replace(output, mask=mask, edited=loaded.edited or not np.array_equal(mask, loaded.mask))
