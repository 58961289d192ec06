"""All that a case is scored against: its reference, any raters' masks, and the user's region."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.study import Study, read_reference
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme

MIN_RATERS = 2


@dataclass(frozen=True)
class LabelReference:
    """One label's reference, on one run's grid. All arrays are booleans (z, y, x).

    Attributes:
        mask: where the label is.
        annotated: the voxels that do not have the ignore label, or None if none has it.
        region: the annotated voxels of the user's mask, such as a brain, if there is one.
        raters: where each rater put the label, within `rated`. It is empty unless the case has several raters.
        rated: the voxels that the reference and all raters annotated, or None if that is all.
    """

    mask: np.ndarray
    annotated: np.ndarray | None
    region: np.ndarray | None
    raters: Sequence[np.ndarray]
    rated: np.ndarray | None


@dataclass(frozen=True)
class Reference:
    """The files of `LabelReference` as they were read: `label_map` and `raters` hold all labels."""

    labels: LabelScheme
    label_map: np.ndarray
    annotated: np.ndarray | None
    region: np.ndarray | None
    raters: Sequence[np.ndarray]
    rated: np.ndarray | None

    def of_label(self, label: str) -> LabelReference:
        """Return the masks of one label."""
        raters = [within(self.labels.mask(rater, label), self.rated) for rater in self.raters]
        return LabelReference(self.labels.mask(self.label_map, label), self.annotated, self.region, raters, self.rated)


@dataclass(frozen=True)
class ReferenceFiles:
    """Where each case's `Reference` is read from.

    Attributes:
        study: the runs and their references.
        regions: the user's masks by case, or None.
        raters: each rater's masks by case.
    """

    study: Study
    regions: Mapping[str, Path] | None
    raters: Sequence[Mapping[str, Path]]

    @classmethod
    def find(cls, study: Study, regions: Path | None, raters: Sequence[Path]) -> "ReferenceFiles":
        """List the masks in the folder of `--mask` and in those of `--raters`."""
        if raters and len({folder.resolve() for folder in raters}) < max(len(raters), MIN_RATERS):
            raise UserError(f"--raters takes at least {MIN_RATERS} folders, a different one for each rater.")
        dataset = study.first.dataset
        rater_masks = [dataset.masks(folder) for folder in raters]
        for folder, masks in zip(raters, rater_masks, strict=True):
            if masks.keys().isdisjoint(study.cases):
                raise UserError(f"No mask in {folder} is named like a case, such as {study.cases[0]}. Check --raters.")
        return cls(study, dataset.masks(regions) if regions else None, rater_masks)

    def rater_files(self, case: str) -> list[Path]:
        """List the masks of the raters who drew a case. A missing file is no empty mask: that rater is left out."""
        return [masks[case] for masks in self.raters if case in masks]

    def read(self, case: str, grid: Grid) -> Reference:
        """Read a case's files on `grid`."""
        dataset = self.study.first.dataset
        label_map, annotated = self.study.reference(case, grid)
        region = None
        if self.regions is not None:
            if case not in self.regions:
                folder = next(iter(self.regions.values())).parent
                raise UserError(f"{folder} has no mask for {case}. Add it, or leave --mask out.")
            region = within(dataset.read_binary_mask(self.regions[case], grid), annotated)
        raters, rated = [], annotated
        if len(self.rater_files(case)) >= MIN_RATERS:
            for path in self.rater_files(case):
                rater, rater_annotated = read_reference(dataset, path, grid)
                raters.append(rater)
                if rater_annotated is not None:
                    rated = within(rater_annotated, rated)
        return Reference(dataset.labels, label_map, annotated, region, raters, rated)


def within(mask: np.ndarray, region: np.ndarray | None) -> np.ndarray:
    """Return the part of a mask that lies in a region. None stands for the whole image."""
    return mask if region is None else mask & region


def indices_within(indices: np.ndarray, region: np.ndarray | None) -> np.ndarray:
    """Do `within` for a mask that is given as flat indices."""
    return indices if region is None else indices[region.ravel()[indices]]
