"""The user's masks of --mask, such as a brain mask. Each is a case's region of interest (ROI)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io import slicer
from nnunet_unc.io.files import digest
from nnunet_unc.io.images.grid import alignment
from nnunet_unc.io.labels import ROI
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.pipeline.source import PendingCase
from nnunet_unc.results.identity import image_checksums
from nnunet_unc.results.maps import CaseMaps, LazyMap


@dataclass(frozen=True)
class RoiFolder:
    """A folder of masks that are named like the cases, and are not 0 where lesions may lie."""

    folder: Path
    dataset: Dataset
    files: Mapping[str, Path]

    @classmethod
    def find(cls, folder: Path, dataset: Dataset) -> "RoiFolder":
        """List its masks."""
        return cls(folder, dataset, dataset.masks(folder))

    def among_inputs(self, case: PendingCase) -> PendingCase:
        """Check a case's ROI by its header, and make it one of the inputs that a rerun compares."""
        if case.name not in self.files:
            raise UserError(f"{self.folder} has no mask {case.name}{self.dataset.ending}. Add it, or leave --mask out.")
        path = self.files[case.name]
        image_format = self.dataset.reader.format
        if not path.name.lower().endswith(slicer.ENDINGS):
            alignment(image_format.grid(path), case.grid)
        context = digest([case.record.inputs.context, image_checksums([path], image_format)])
        inputs = case.record.inputs.model_copy(update={"context": context})
        return replace(case, record=case.record.model_copy(update={"inputs": inputs}))

    def added_to(self, maps: CaseMaps, case: str) -> CaseMaps:
        """Return a case's maps with its ROI, which takes the place of any that they have."""
        inside = self.dataset.read_binary_mask(self.files[case], maps.grid)
        if not inside.any():
            raise UserError(f"{self.files[case]} is empty, so no lesion of {case} could stay. Make that mask again.")
        roi = BoxedMap.whole(inside.astype(np.uint8)).tightened()
        entry = LazyMap(lambda: roi)
        return replace(maps, table={**maps.table, **{(ROI, label): entry for label in maps.labels.names}})
