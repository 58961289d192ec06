"""All that a case is scored against: its reference, any raters' masks, and the user's region."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.study import Study, read_reference
from nnunet_unc.io.boxes import Box
from nnunet_unc.io.grid import Grid
from nnunet_unc.lesions.label_map import LabelMap

MIN_RATERS = 2


@dataclass(frozen=True)
class VoxelSet:
    """Some voxels of an image, such as those that were annotated.

    Attributes:
        shape: that of the image.
        mask: booleans (z, y, x), or None for the whole image.
    """

    shape: tuple[int, ...]
    mask: np.ndarray | None = None

    @cached_property
    def size(self) -> int:
        """The number of its voxels."""
        return math.prod(self.shape) if self.mask is None else int(np.count_nonzero(self.mask))

    def within(self, box: Box) -> np.ndarray | None:
        """Return its booleans within a box, or None if it is the whole image."""
        return None if self.mask is None else self.mask[box]

    def keep(self, indices: np.ndarray) -> np.ndarray:
        """Return those of these flat indices that lie in it."""
        return indices if self.mask is None else indices[self.mask.ravel()[indices]]

    def narrowed(self, mask: np.ndarray | None) -> "VoxelSet":
        """Return the part of it that lies in a boolean mask (z, y, x). None stands for the whole image."""
        return self if mask is None else VoxelSet(self.shape, within(mask, self.mask))


@dataclass(frozen=True)
class Reference:
    """One case's reference, on one run's grid.

    Attributes:
        label_map: where each label is.
        annotated: the voxels that do not have the ignore label.
        region: the annotated voxels of the user's mask, such as a brain, if there is one.
        raters: each rater's mask. It is empty unless the case has several raters.
        rated: the voxels that the reference and all raters annotated.
    """

    label_map: LabelMap
    annotated: VoxelSet
    region: VoxelSet | None
    raters: Sequence[LabelMap]
    rated: VoxelSet

    @classmethod
    def of_study(cls, study: Study, case: str, grid: Grid) -> "Reference":
        """Read the reference mask of one of a study's cases, without a region or raters."""
        values, annotated = study.reference(case, grid)
        region = VoxelSet(grid.shape, annotated)
        return cls(LabelMap(values, study.first.dataset.labels), region, None, [], region)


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
        reference = Reference.of_study(self.study, case, grid)
        region = None
        if self.regions is not None:
            if case not in self.regions:
                folder = next(iter(self.regions.values())).parent
                raise UserError(f"{folder} has no mask for {case}. Add it, or leave --mask out.")
            region = reference.annotated.narrowed(
                np.ascontiguousarray(dataset.read_binary_mask(self.regions[case], grid))
            )
        raters, rated = [], reference.annotated
        if len(self.rater_files(case)) >= MIN_RATERS:
            for path in self.rater_files(case):
                values, annotated = read_reference(dataset, path, grid)
                raters.append(LabelMap(values, dataset.labels))
                rated = rated.narrowed(annotated)
        return replace(reference, region=region, raters=raters, rated=rated)


def within(mask: np.ndarray, region: np.ndarray | None) -> np.ndarray:
    """Return the part of a mask that lies in a region. None stands for the whole image."""
    return mask if region is None else mask & region


def select(values: np.ndarray, region: np.ndarray | None) -> np.ndarray:
    """Return the values (voxels,) that lie in a boolean region of the same shape. None stands for all of them."""
    return values.ravel() if region is None else values[region]
