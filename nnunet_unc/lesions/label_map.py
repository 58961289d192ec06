"""A mask with all its labels, from which each label is taken within its own box."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnunet_unc.io.images.grid import Box, enclosing_box
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.runs import Runs


@dataclass(frozen=True)
class LabelMap:
    """An image of label values. One pass finds where they all lie, so a label then costs only its own voxels.

    Attributes:
        values: the label value of each voxel (z, y, x).
        labels: the dataset's labels.
    """

    values: np.ndarray
    labels: LabelScheme

    @cached_property
    def _runs(self) -> tuple[Runs, np.ndarray]:
        return Runs.of_values(self.values)

    @cached_property
    def _flat(self) -> np.ndarray:
        return self.values.ravel()

    def box(self, label: str) -> Box:
        """Return the smallest box that holds a label."""
        runs, _ = self.runs(label).split_lines(self.values.shape[-1])
        if not len(runs):
            return enclosing_box([])
        ends = np.unravel_index(np.concatenate([runs.starts, runs.stops - 1]), self.values.shape)
        return tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in ends)

    def mask(self, label: str, box: Box) -> np.ndarray:
        """Return where a label is within `box`, as booleans (z, y, x)."""
        return self.labels.mask(self.values[box], label)

    def has_at(self, label: str, indices: np.ndarray) -> np.ndarray:
        """Say for each of these flat indices whether its voxel has a label."""
        return self.labels.mask(self._flat[indices], label)

    def runs(self, label: str) -> Runs:
        """Return a label's voxels."""
        runs, values = self._runs
        return runs.select(self.labels.mask(values, label)).joined()

    def components(self, label: str, connectivity: int) -> Components:
        """Return a label's connected components, joining 6, 18 or 26 neighbours."""
        return Components.find(self.runs(label), self.values.shape, connectivity)

    def without(self, voxels_by_label: Mapping[str, np.ndarray]) -> "LabelMap":
        """Take each label from the voxels at some flat indices. They go back to a region around it, if there is one."""
        if not any(len(voxels) for voxels in voxels_by_label.values()):
            return self
        labels = self.labels
        mask = self.values.flatten()
        for label, chosen in voxels_by_label.items():
            voxels = chosen[labels.mask(mask[chosen], label)]
            before = mask[voxels]
            mask[voxels] = 0
            for other, value in zip(labels.names, labels.painted, strict=True):
                if value not in labels.values[labels.index(label)]:
                    mask[voxels[labels.mask(before, other)]] = value
        return LabelMap(mask.reshape(self.values.shape), labels)
