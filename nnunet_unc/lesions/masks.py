"""From probabilities to each label's lesions, by one rule for the ensemble and for its members."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.members import FIRST_STEP, STEPS
from nnunet_unc.lesions.components import Components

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
    def cut(self) -> float:
        return 0.5 if self.threshold is None else self.threshold

    def for_results(self, labels: LabelScheme) -> "LesionOptions":
        """Check the threshold against the labels and the steps of members/, and spell out its default."""
        if labels.several_classes:
            if self.threshold is not None:
                raise UserError(
                    f"A threshold does not apply to the exclusive classes {', '.join(labels.names)}: the most probable "
                    "one wins. Leave --threshold out."
                )
            return self
        step = min(max(round(self.cut * STEPS), FIRST_STEP), STEPS - 1)
        if not math.isclose(step / STEPS, self.cut, abs_tol=1e-7):
            raise UserError(
                f"Members are stored in steps of {1 / STEPS} from {FIRST_STEP / STEPS}, so a threshold of {self.cut} "
                f"cannot be applied exactly. Use {step / STEPS}."
            )
        return LesionOptions(step / STEPS, self.connectivity, self.min_lesion_voxels)


def cut_slabs(slabs: Iterable[np.ndarray], labels: LabelScheme, thresholds: Sequence[float]) -> list[np.ndarray]:
    """For each label, the flat indices that it claims in consecutive slabs (labels, z, y, x) of probabilities."""
    parts, offset = [], 0
    for slab in slabs:
        parts.append([np.flatnonzero(claimed) + offset for claimed in labels.claims(slab, thresholds)])
        offset += slab[0].size
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]


def sizeable(indices: np.ndarray, shape: tuple[int, ...], options: LesionOptions) -> Components:
    components = Components.find(indices, shape, options.connectivity)
    return components.select(components.sizes >= options.min_lesion_voxels)


def paint(
    claims: Sequence[np.ndarray], shape: tuple[int, ...], labels: LabelScheme, options: LesionOptions
) -> np.ndarray:
    """The mask: each label's voxels without its small components, later regions over earlier ones."""
    mask = np.zeros(math.prod(shape), labels.dtype)
    for value, indices in zip(labels.painted, claims, strict=True):
        mask[sizeable(indices, shape, options).indices if options.min_lesion_voxels > 1 else indices] = value
    return mask.reshape(shape)


def lesions_of(
    claimed: Callable[[int], np.ndarray],
    label: str,
    shape: tuple[int, ...],
    labels: LabelScheme,
    options: LesionOptions,
) -> Components:
    """A label's lesions in the mask that `paint` would make. Exclusive labels need no other label's voxels for that."""
    if not labels.regions:
        return sizeable(claimed(labels.index(label)), shape, options)
    mask = paint([claimed(index) for index in range(len(labels.names))], shape, labels, options)
    return Components.of_mask(labels.mask(mask, label), options.connectivity)
