"""A finished case as the later commands read it, from our folders and from stock ones."""

from dataclasses import dataclass, field

import numpy as np

from nnunet_unc.calibration.fitted import Calibration
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.io.grid import Grid
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.results.folder import Predictions, record_table
from nnunet_unc.results.maps import CaseMaps, StoredCase, assess_label, open_case
from nnunet_unc.uncertainty.lesion_measures import Assessment, Findings
from nnunet_unc.uncertainty.prediction import MAPS


def stored_calibration(folder: Predictions) -> Calibration | None:
    content = folder.run["settings"].get("calibration")
    return Calibration.parse(content, folder.folder / "run.json") if content else None


def stored_cut(folder: Predictions) -> Thresholds:
    """How a folder's masks were made."""
    settings = folder.run["settings"]
    options = LesionOptions(settings["threshold"], settings["connectivity"], settings["min_lesion_voxels"])
    return Thresholds.of(options, folder.dataset.labels, stored_calibration(folder))


@dataclass(frozen=True)
class CaseResult:
    name: str
    folder: Predictions
    grid: Grid
    mask: np.ndarray
    maps: CaseMaps
    cut: Thresholds
    _latest: dict[str, tuple[str | None, np.ndarray]] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Predictions, case: str) -> "CaseResult":
        folder.require(case)
        grid = folder.grid(case)
        return cls(
            case, folder, grid, folder.segmentation(case, grid), open_case(folder, case, grid), stored_cut(folder)
        )

    def map(self, kind: str, label: str) -> np.ndarray:
        """The latest map of each kind is kept, so that working through the labels reads each file once."""
        owner = self.maps.labels.owner(kind, label)
        if kind not in self._latest or self._latest[kind][0] != owner:
            self._latest[kind] = owner, self.maps.map(kind, label)
        return self._latest[kind][1]

    def kinds_to_show(self, label: str) -> list[str]:
        """The probability, and the variance or else the entropy."""
        return ["probability", *[kind for kind in ("variance", "entropy") if self.maps.has(kind, label)][:1]]

    def member_runs(self) -> list[str]:
        """The training run of each of the case's members."""
        members = [self.folder.run["members"][number] for number in self.folder.require(self.name)["inputs"]["members"]]
        return [member["name"].rpartition("/")[0] if "fold" in member else member["name"] for member in members]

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
        found = assess_label(maps, self.mask, label, self.grid, self.cut)
        found.case.update(maps.case_scores()[label])
        for kind in (kind for kind in MAPS if maps.has(kind, label)):
            found.measure(kind, self.map(kind, label))
        return found
