"""From probabilities to each label's lesions, by one rule for the ensemble and for its members."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components

STEPS = 200
"""A result stores each member's probabilities in so many steps, so only a multiple of 1 / STEPS is a threshold."""
FIRST_STEP = 10
"""The lowest step that is stored."""
_PLANAR = {4: 6, 8: 18}


@dataclass(frozen=True)
class LesionOptions:
    """How lesions are cut from probabilities.

    Args:
        threshold: a voxel counts if its probability is above this. With several exclusive classes the most probable
            class wins, and it must be None; otherwise None is 0.5.
        connectivity: 6, 18 or 26 neighbours. In a 2D image 6 means 4 neighbours, and the other two mean 8.
        min_lesion_voxels: smaller components are dropped, from the mask and from each member's.
    """

    threshold: float | None = None
    connectivity: int = 18
    min_lesion_voxels: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "connectivity", _PLANAR.get(self.connectivity, self.connectivity))
        if self.connectivity not in (6, 18, 26):
            raise UserError(f"The connectivity must be 6, 18 or 26 (4 or 8 in 2D), not {self.connectivity}.")
        if self.min_lesion_voxels < 1:
            raise UserError(f"The smallest lesion must have at least 1 voxel, not {self.min_lesion_voxels}.")
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise UserError(f"The threshold must lie between 0 and 1, not {self.threshold}.")

    @property
    def threshold_or_default(self) -> float:
        """The threshold, which is 0.5 unless one was chosen."""
        return 0.5 if self.threshold is None else self.threshold

    def for_results(self, labels: LabelScheme) -> "LesionOptions":
        """Return these options with the default threshold filled in, or refuse one that a result cannot apply."""
        if labels.several_classes:
            if self.threshold is not None:
                raise UserError(
                    f"A threshold does not apply to the exclusive classes {', '.join(labels.names)}: the most probable "
                    "one wins. Leave --threshold out."
                )
            return self
        step = min(max(round(self.threshold_or_default * STEPS), FIRST_STEP), STEPS - 1)
        if not math.isclose(step / STEPS, self.threshold_or_default, abs_tol=1e-7):
            raise UserError(
                f"Members are stored in steps of {1 / STEPS} from {FIRST_STEP / STEPS}, so a threshold of "
                f"{self.threshold} cannot be applied exactly. Use {step / STEPS}."
            )
        return LesionOptions(step / STEPS, self.connectivity, self.min_lesion_voxels)


def binarize_slabs(slabs: Iterable[np.ndarray], labels: LabelScheme, thresholds: Sequence[float]) -> list[np.ndarray]:
    """Apply the thresholds, or the argmax, to a probability map that arrives in pieces.

    Args:
        slabs: consecutive pieces (labels, z, y, x) of the foreground probabilities, which together fill the image.
        thresholds: one for each label. Several exclusive classes do not use them.

    Returns:
        For each label, the ascending flat indices of its voxels.
    """
    parts, offset = [], 0
    for slab in slabs:
        parts.append([np.flatnonzero(mask) + offset for mask in labels.binarize(slab, thresholds)])
        offset += slab[0].size
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]


def remove_small_components(indices: np.ndarray, shape: tuple[int, ...], options: LesionOptions) -> Components:
    """Return the components of the voxels with these ascending flat indices, without those that are too small."""
    components = Components.find(indices, shape, options.connectivity)
    return components.select(components.sizes >= options.min_lesion_voxels)


def to_label_map(
    voxels: Sequence[np.ndarray], shape: tuple[int, ...], labels: LabelScheme, options: LesionOptions
) -> np.ndarray:
    """Build the (z, y, x) label map from each label's flat voxel indices.

    Small components are removed first. As in nnU-Net, later regions are drawn over earlier ones.
    """
    label_map = np.zeros(math.prod(shape), labels.dtype)
    for value, indices in zip(labels.painted, voxels, strict=True):
        if options.min_lesion_voxels > 1:
            indices = remove_small_components(indices, shape, options).indices
        label_map[indices] = value
    return label_map.reshape(shape)


def lesions_of(
    voxels_of: Callable[[int], np.ndarray],
    label: str,
    shape: tuple[int, ...],
    labels: LabelScheme,
    options: LesionOptions,
) -> Components:
    """Return the lesions that one label has in the label map that `to_label_map` would build.

    `voxels_of` gives the flat voxel indices for a label's index. Only overlapping regions need those of other labels.
    """
    if not labels.regions:
        return remove_small_components(voxels_of(labels.index(label)), shape, options)
    label_map = to_label_map([voxels_of(index) for index in range(len(labels.names))], shape, labels, options)
    return Components.of_mask(labels.mask(label_map, label), options.connectivity)
