"""From probabilities to each label's lesions, by one rule for the ensemble and for its members."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components, Voxels, as_runs
from nnunet_unc.lesions.runs import Runs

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
        max_false_share: the least likely lesions become candidates, until at most this share of the rest is expected
            to be false. It needs a calibration.
    """

    threshold: float | None = None
    connectivity: int = 18
    min_lesion_voxels: int = 1
    max_false_share: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "connectivity", _PLANAR.get(self.connectivity, self.connectivity))
        if self.connectivity not in (6, 18, 26):
            raise UserError(f"The connectivity must be 6, 18 or 26 (4 or 8 in 2D), not {self.connectivity}.")
        if self.min_lesion_voxels < 1:
            raise UserError(f"The smallest lesion must have at least 1 voxel, not {self.min_lesion_voxels}.")
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise UserError(f"The threshold must lie between 0 and 1, not {self.threshold}.")
        if self.max_false_share is not None and not 0 < self.max_false_share < 1:
            raise UserError(f"--max-false-share is a share between 0 and 1, such as 0.2, not {self.max_false_share}.")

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
        return replace(self, threshold=step / STEPS)


def remove_small_components(voxels: Voxels, shape: tuple[int, ...], options: LesionOptions) -> Components:
    """Return the components of some voxels of an image of this shape, without those that are too small."""
    components = Components.find(voxels, shape, options.connectivity)
    return components.select(components.sizes >= options.min_lesion_voxels)


def _visible_runs(
    voxels: Sequence[Voxels], shape: tuple[int, ...], labels: LabelScheme, options: LesionOptions
) -> list[Runs]:
    """Return where each label shows in the label map.

    Small components are removed first. As in nnU-Net, later regions are drawn over earlier ones.
    """
    visible = [as_runs(label_voxels) for label_voxels in voxels]
    if options.min_lesion_voxels > 1:
        visible = [remove_small_components(runs, shape, options).runs for runs in visible]
    if labels.regions:
        covered = Runs.empty()
        for index in reversed(range(len(visible))):
            visible[index], covered = visible[index] - covered, visible[index] | covered
    return visible


def to_label_map(
    voxels: Sequence[Voxels], shape: tuple[int, ...], labels: LabelScheme, options: LesionOptions
) -> np.ndarray:
    """Build the (z, y, x) label map from each label's voxels, which overlap only if the labels are regions."""
    visible = _visible_runs(voxels, shape, labels, options)
    values = np.array(labels.painted, labels.dtype).repeat([len(runs) for runs in visible])
    edges = np.concatenate([runs.edges for runs in visible]).reshape(-1, 2)
    order = np.argsort(edges[:, 0], kind="stable")
    return Runs(edges[order].ravel()).paint(values[order], math.prod(shape)).reshape(shape)


def lesions_of(
    voxels_of: Callable[[int], Voxels],
    label: str,
    shape: tuple[int, ...],
    labels: LabelScheme,
    options: LesionOptions,
) -> Components:
    """Return the lesions that one label has in the label map that `to_label_map` would build.

    `voxels_of` gives the voxels for a label's index. Only overlapping regions need those of other labels.
    """
    if not labels.regions:
        return remove_small_components(voxels_of(labels.index(label)), shape, options)
    visible = _visible_runs([voxels_of(index) for index in range(len(labels.names))], shape, labels, options)
    region = Runs.empty()
    for value, runs in zip(labels.painted, visible, strict=True):
        if value in labels.values[labels.index(label)]:
            region |= runs
    return Components.find(region, shape, options.connectivity)
