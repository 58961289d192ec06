"""Lesion and case uncertainty of plain arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions, remove_small_components
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.uncertainty.lesion_measures import assess
from nnunet_unc.uncertainty.moments import ensemble_moments


@dataclass(frozen=True)
class LesionUncertainty:
    """Tables with the columns of lesions.csv, indexed by the numbers that the two maps hold."""

    lesions: pd.DataFrame
    candidates: pd.DataFrame
    case: dict[str, float]
    lesion_map: np.ndarray
    candidate_map: np.ndarray


def lesion_uncertainty(
    members: Sequence[np.ndarray] | np.ndarray,
    *,
    threshold: float = 0.5,
    connectivity: int = 18,
    min_lesion_voxels: int = 1,
    reference: np.ndarray | None = None,
    affine: np.ndarray | None = None,
) -> LesionUncertainty:
    """LSU and the measures beside it, from each member's 2D or 3D probability map of one label.

    Members are read one at a time, several times over, so a memory map or any lazy sequence will do. `reference` adds
    `iou_adj`, `iou_max` and `outcome`. `affine` maps an index of the arrays to RAS millimetres (nibabel's, for arrays
    from nibabel); without it volumes and positions stay empty.

    >>> members = np.array([[[0.9, 0.9, 0.9, 0.9]], [[0.9, 0.9, 0.2, 0.2]]])
    >>> float(lesion_uncertainty(members).lesions.loc[1, "lsu"])  # 1 - (4/4 + 2/4) / 2
    0.25
    """
    options = LesionOptions(threshold, connectivity, min_lesion_voxels)
    if not hasattr(members, "__len__") or len(members) < 2:
        raise UserError("Lesion uncertainty needs a sequence of at least two members.")
    given = np.shape(members[0])
    if len(given) not in (2, 3) or (affine is not None and (len(given), np.shape(affine)) != (3, (4, 4))):
        raise UserError(f"Each member must be 2D or 3D, not {given}, and an affine is 4 x 4 and for 3D.")
    grid = Grid((1, *given)[-3:], np.eye(4) if affine is None else np.asarray(affine), affine is not None, Path())

    def flat_members() -> Iterator[np.ndarray]:
        return (np.asarray(members[number], np.float32).ravel() for number in range(len(members)))

    in_any = np.zeros(np.prod(given), bool)
    for number, member in enumerate(flat_members()):
        if np.shape(members[number]) != given or not 0 <= member.min() <= member.max() <= 1:
            raise UserError(f"Member {number} must have the shape {given} and probabilities in [0, 1].")
        in_any |= member > np.float32(threshold)
    in_any[0] = True  # never empty
    voxels = np.flatnonzero(in_any)  # the mean can pass the threshold only where a member does

    def components(probabilities: np.ndarray) -> Components:
        return remove_small_components(voxels[probabilities > np.float32(threshold)], grid.shape, options)

    moments = ensemble_moments((member[voxels] for member in flat_members()), regions=True)
    found = assess(
        components(moments.mean), lambda: (components(m[voxels]) for m in flat_members()), grid, options.connectivity
    )
    for findings in (found.lesions, found.candidates):
        positions = np.searchsorted(voxels, findings.components.indices)
        for kind, values in vars(moments).items():
            findings.table["mean_probability" if kind == "mean" else f"mean_{kind}"] = findings.components.means(
                values[positions]
            )
    lesions = found.lesions.table
    if reference is not None:
        if np.shape(reference) != given:
            raise UserError(f"The reference has shape {np.shape(reference)}, but the members have {given}.")
        truth = LabelScheme(("lesion",), ((1,),)).validated(np.asarray(reference), Path("The reference"))
        actual = Components.of_mask(truth.reshape(grid.shape) > 0, options.connectivity)
        lesions = lesions.join(match_lesions(found.lesions.components, actual).predicted)
    maps = (findings.components.volume().reshape(given) for findings in (found.lesions, found.candidates))
    return LesionUncertainty(
        lesions.rename_axis("lesion"), found.candidates.table.rename_axis("candidate"), found.case, *maps
    )
