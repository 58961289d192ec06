"""An earlier result whose masks were edited in 3D Slicer, from which `apply` makes new tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.inference.result_source import ResultSource
from nnunet_unc.inference.source import CaseInput, CaseOutput
from nnunet_unc.io.files import digest, sha256
from nnunet_unc.parallel import Progress
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.result import Result
from nnunet_unc.results.slicer_edits import find_edits, read_edit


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
