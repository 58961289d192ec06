"""A case's lesions as `report`, `review` and `apply` read them, from our folders and from stock ones."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.inference.cases import CaseMaps, StoredCase, assess_label, open_case
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.results import MAPS, Predictions, ResultFolder, record_table
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.lesions.uncertainty import Assessment, Findings


def lesion_options(folder: Predictions) -> LesionOptions:
    """Those that a folder's masks were made with."""
    if not isinstance(folder, ResultFolder):
        return LesionOptions()
    settings = folder.run["settings"]
    return LesionOptions(settings["threshold"], settings["connectivity"], settings["min_lesion_voxels"])


@dataclass(frozen=True)
class OpenCase:
    name: str
    folder: Predictions
    grid: Grid
    mask: np.ndarray
    maps: CaseMaps

    @classmethod
    def open(cls, folder: Predictions, case: str) -> "OpenCase":
        folder.require(case)
        grid = folder.grid(case)
        return cls(case, folder, grid, folder.segmentation(case, grid), open_case(folder, case, grid))

    def assessment(self, label: str) -> Assessment:
        """As stored. It is worked out anew for a stock folder, and if the mask was edited since."""
        maps = self.maps
        if isinstance(maps, StoredCase) and maps.has("lesions", label):
            lesions = Components.of_numbers(maps.map("lesions", label))
            if np.array_equal(lesions.indices, np.flatnonzero(maps.labels.mask(self.mask, label))):
                candidates = Components.of_numbers(maps.map("candidates", label))
                return Assessment(
                    Findings(lesions, record_table(maps.record, label, "lesions")),
                    Findings(candidates, record_table(maps.record, label, "candidates")),
                    record_table(maps.record, label, "cases").iloc[0].to_dict(),
                )
        found = assess_label(maps, self.mask, label, self.grid, lesion_options(self.folder))
        found.case["between_fold_share"] = maps.between_fold_share()[label]
        for kind in (kind for kind in MAPS if maps.has(kind, label)):
            found.measure(kind, maps.map(kind, label))
        return found
