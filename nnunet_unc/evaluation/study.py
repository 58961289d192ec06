"""Runs, and all that they are scored against: the references, any raters' masks, the user's region and the options."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.calibration.scoring import equal_count_starts
from nnunet_unc.errors import UserError, name_some
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.images.grid import Box, Grid
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.results.identity import image_checksums
from nnunet_unc.results.opening import open_runs
from nnunet_unc.results.result import Result

MAX_BINS = 100
DEFAULT_TOLERANCE_MM = 1.0


@dataclass(frozen=True)
class ScoringOptions:
    """How runs are scored.

    Attributes:
        bins: the number of probability bins.
        binning: whether they have equal width, or equal counts of voxels.
        tolerance_mm: the distance within which NSD counts two surfaces as agreeing; in voxels for images without units.
    """

    bins: int = 10
    binning: Literal["width", "count"] = "width"
    tolerance_mm: float = DEFAULT_TOLERANCE_MM

    def __post_init__(self) -> None:
        if not 2 <= self.bins <= MAX_BINS or self.binning not in ("width", "count"):
            raise UserError(
                f"Use 2 to {MAX_BINS} bins of equal 'width' or 'count', not {self.bins} of equal {self.binning!r}."
            )
        if not 0 <= self.tolerance_mm < math.inf:
            raise UserError(f"The tolerance of NSD must be a distance of at least 0 mm, not {self.tolerance_mm}.")

    def bin_starts(self, fine: Reliability) -> np.ndarray | None:
        """Return the argument `starts` of `ProbabilityScore.histogram`, for a fine histogram."""
        return equal_count_starts(fine, self.bins) if self.binning == "count" else None


logger = logging.getLogger(__name__)
MAX_RUNS_IN_ALL_PAIRS = 5


@dataclass(frozen=True)
class Study:
    """Runs of one dataset, and the references that they are scored against.

    Attributes:
        runs: each run by its name.
        labels: the labels that any run has.
        cases: the sorted cases that any run has, and that have a reference.
        unreferenced: the runs' other cases.
        references: each reference's path by case, including those that no run has.
    """

    runs: Mapping[str, Result]
    labels: Sequence[str]
    cases: Sequence[str]
    unreferenced: Sequence[str]
    references: Mapping[str, Path]

    @classmethod
    def open(cls, folders: Sequence[StrPath], reference: Path) -> "Study":
        """Open the runs, as `open_runs` does, and find their references in the folder `reference`."""
        return cls.of(open_runs(folders, reference), reference)

    @classmethod
    def of(cls, runs: Mapping[str, Result], reference: Path) -> "Study":
        """Find the references of runs that are open already."""
        dataset = next(iter(runs.values())).dataset
        references = dataset.masks(reference)
        for run in runs.values():
            if references.keys().isdisjoint(run.cases):
                raise UserError(
                    f"No mask in {reference} (such as {next(iter(references))}) is named like a case of {run.folder} "
                    f"(such as {run.cases[0]}). Check --reference."
                )
        cases = {case for run in runs.values() for case in run.cases}
        if unreferenced := sorted(cases - references.keys()):
            shown = name_some(unreferenced)
            logger.warning("%d case(s) have no mask in %s and are left out: %s", len(unreferenced), reference, shown)
        labels = [label for label in dataset.labels.names if any(label in run.labels for run in runs.values())]
        return cls(runs, labels, sorted(cases & references.keys()), unreferenced, references)

    @property
    def first(self) -> Result:
        """The run that was named first."""
        return next(iter(self.runs.values()))

    def reference_checksums(self, case: str) -> list[str]:
        """Return the checksum of a case's reference, by which it is known whichever model has predicted it."""
        return image_checksums([self.references[case]], self.first.dataset.reader.format)

    def runs_with(self, label: str) -> list[str]:
        """Name the runs that have a label."""
        return [name for name, run in self.runs.items() if label in run.labels]

    def pairs(self, label: str) -> list[tuple[str, str]]:
        """List the baseline and the later run of each comparison: all pairs, or with many runs those of the first."""
        runs = self.runs_with(label)
        if len(runs) > MAX_RUNS_IN_ALL_PAIRS:
            return [(runs[0], run) for run in runs[1:]]
        return list(itertools.combinations(runs, 2))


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
    def read(cls, path: Path, dataset: Dataset, grid: Grid) -> "Reference":
        """Read a reference mask on `grid`, without a region or raters."""
        values = np.ascontiguousarray(dataset.read_mask(path, grid))
        annotated = VoxelSet(grid.shape)
        if dataset.labels.ignore is not None and not (is_annotated := values != dataset.labels.ignore).all():
            annotated = VoxelSet(grid.shape, is_annotated)
        return cls(LabelMap(values, dataset.labels), annotated, None, [], annotated)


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
        reference = Reference.read(self.study.references[case], dataset, grid)
        region = None
        if self.regions is not None:
            if case not in self.regions:
                folder = next(iter(self.regions.values())).parent
                raise UserError(f"{folder} has no mask for {case}. Add it, or leave --mask out.")
            region = reference.annotated.narrowed(
                np.ascontiguousarray(dataset.read_binary_mask(self.regions[case], grid))
            )
        raters = []
        rated = reference.annotated
        if len(self.rater_files(case)) >= MIN_RATERS:
            for path in self.rater_files(case):
                rater = Reference.read(path, dataset, grid)
                raters.append(rater.label_map)
                rated = rated.narrowed(rater.annotated.mask)
        return replace(reference, region=region, raters=raters, rated=rated)


def within(mask: np.ndarray, region: np.ndarray | None) -> np.ndarray:
    """Return the part of a mask that lies in a region. None stands for the whole image."""
    return mask if region is None else mask & region


def select(values: np.ndarray, region: np.ndarray | None) -> np.ndarray:
    """Return the values (voxels,) that lie in a boolean region of the same shape. None stands for all of them."""
    return values.ravel() if region is None else values[region]
