"""Members that an earlier result has stored, from which `apply` makes new masks and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest, sha256
from nnunet_unc.pipeline.source import MemberSource, PendingCase
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.corrections.decisions import Decision, apply_decisions, summarise_review
from nnunet_unc.results.corrections.slicer_edits import read_edit
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import CaseRecord
from nnunet_unc.results.result import Result
from nnunet_unc.runtime.parallel import Progress


class ResultSource(MemberSource[CaseResult]):
    """The cases of a result, with new masks from their probabilities or with their own masks corrected.

    Args:
        new_masks: whether the masks are made anew from the probabilities.
        decisions: a reader's decisions, by case.
        edits: the files of 3D Slicer that replace whole masks, by case.
        reviewed: whether the masks hold any reader's decisions, from now or from before.
        other_inputs: the other files that the command reads.
        check_images: whether images that were never checked are checked now, as a calibration's bounds require.
    """

    def __init__(
        self,
        result: Result,
        *,
        new_masks: bool,
        decisions: Mapping[str, Sequence[Decision]],
        edits: Mapping[str, Path],
        reviewed: bool,
        other_inputs: Sequence[Path],
        check_images: bool,
    ) -> None:
        self._result = result
        self._new_masks = new_masks
        self._decisions = decisions
        self._edits = edits
        self._images = ResultImages.find(result, None) if check_images else None
        self.command = "apply"
        self.dataset = result.dataset
        self.cases = result.cases
        self.members = result.run.members
        self.ensemble = result.run.ensemble
        self.settings = dict(result.run.settings) | {"reviewed": reviewed, "save_probabilities": False}
        self.inputs = [*result.input_folders, *other_inputs]
        self.validated_checkpoints = [] if result.run.knows_checkpoints else result.checkpoints()
        self.images = result.image_folder()
        self.earlier_result = result.folder

    def inspect(self, name: str) -> PendingCase:
        earlier = self._result.record(name)
        grid = self._result.grid(name)
        decided = None if self._new_masks else [decision.content for decision in self._decisions.get(name, [])]
        context = digest([earlier.run, earlier.inputs.context, self._result.mask_checksums(name), decided])
        if name in self._edits:
            context = digest([context, sha256(self._edits[name])])
        inputs = earlier.inputs.model_copy(update={"context": context})
        record = CaseRecord(
            inputs=inputs,
            images=earlier.images,
            provenance=earlier.provenance,
            fold=earlier.fold,
            device=earlier.device,
            precision=earlier.precision,
            network=earlier.network,
        )
        return PendingCase(name, grid, record)

    def read(self, case: PendingCase) -> CaseResult:
        return self._result.case(case.name)

    def compute(
        self, case: PendingCase, loaded: CaseResult, scratch: Path, progress: Progress
    ) -> tuple[CaseMaps, CaseRecord]:
        maps = replace(loaded.maps, scores=loaded.stored_scores, earlier_assessment=loaded.assessment)
        scan = self._images.scan_record(case.name, loaded.record) if self._images else loaded.record.scan
        if self._new_masks:
            self._require_unedited(loaded)
            return maps, case.record.model_copy(update={"scan": scan})
        decisions = self._decisions.get(case.name, [])
        edited = loaded.edited
        if case.name in self._edits:
            mask = read_edit(self._edits[case.name], loaded)
            edited = edited or not np.array_equal(mask, loaded.label_map.values)
        else:
            mask = apply_decisions(loaded, decisions)
        review = summarise_review(decisions, loaded.record.review)
        fields: dict[str, object] = {"scan": scan, "edited": edited, "review": review}
        if not maps.has_all_probabilities and not edited and np.array_equal(mask, loaded.label_map.values):
            fields["signals"] = {label: each for label, each in loaded.record.signals.items() if each.of_mean_logits}
        return replace(maps, mask=mask), case.record.model_copy(update=fields)

    def _require_unedited(self, case: CaseResult) -> None:
        if case.edited:
            raise UserError(
                f"{self._result.mask_path(case.name)} was edited by hand, and a new mask from the probabilities would "
                "undo that. Apply the options to a result without edits, such as `combine` makes of a stock folder, "
                "and edit the masks afterwards."
            )
