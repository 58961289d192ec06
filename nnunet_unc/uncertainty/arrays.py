"""Lesion and case uncertainty of plain arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions, remove_small_components
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.metrics.lesion_scores import MapValues
from nnunet_unc.uncertainty.findings import assess, map_columns
from nnunet_unc.uncertainty.moments import ensemble_moments


@dataclass(frozen=True)
class LesionUncertainty:
    """The lesions of an ensemble's mask, and how well its members agree on them.

    Attributes:
        lesions: the columns of lesions.csv, indexed by the numbers in `lesion_map`.
        candidates: the same for what only some members found, indexed by the numbers in `candidate_map`.
        case: the columns of cases.csv, by name.
        lesion_map: an image with the members' shape that holds each voxel's lesion number, and 0 elsewhere.
        candidate_map: the same for the candidates.
    """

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
    """Compute the lesion structural uncertainty (LSU) and the measures beside it, for one label.

    Args:
        members: each member's 2D or 3D probability map. They are read one at a time, several times over, so a memory
            map or any lazy sequence will do.
        threshold: a voxel belongs to a mask if its probability is above this.
        connectivity: the neighbours that join voxels into a lesion: 6, 18 or 26, and in 2D also 4 or 8.
        min_lesion_voxels: smaller components are dropped, from the ensemble's mask and from each member's.
        reference: a binary mask of the same shape, which adds the columns `iou_adj`, `iou_max` and `outcome`.
        affine: (4, 4) maps an index of the arrays to RAS millimetres, as nibabel's does for arrays from nibabel.
            Without it, volumes and positions stay empty.

    Returns:
        The tables and the numbered maps.

    Examples:
        >>> members = np.array([[[0.9, 0.9, 0.9, 0.9]], [[0.9, 0.9, 0.2, 0.2]]])
        >>> float(lesion_uncertainty(members).lesions.loc[1, "lsu"])  # 1 - (4/4 + 2/4) / 2
        0.25
    """
    options = LesionOptions(threshold, connectivity, min_lesion_voxels)
    if not hasattr(members, "__len__") or len(members) < 2:
        raise UserError("Lesion uncertainty needs a sequence of at least two members.")
    shape = np.shape(members[0])
    grid = _grid(shape, affine)
    # The mean can pass the threshold only where a member does.
    voxels = _voxels_of_any_member(members, shape, threshold)

    def member_probabilities() -> Iterator[np.ndarray]:
        return (np.asarray(members[number], np.float32).ravel()[voxels] for number in range(len(members)))

    def components(probabilities: np.ndarray) -> Components:
        return remove_small_components(voxels[probabilities > np.float32(threshold)], grid.shape, options)

    moments = ensemble_moments(member_probabilities(), regions=True)
    assessment = assess(
        components(moments.mean), lambda: map(components, member_probabilities()), grid, options.connectivity
    )
    maps = {
        "probability": moments.mean,
        "variance": moments.variance,
        "entropy": moments.entropy,
        "mutual_information": moments.mutual_information,
    }
    for findings in (assessment.lesions, assessment.candidates):
        positions = np.searchsorted(voxels, findings.components.indices)
        for kind, values in maps.items():
            for name, column in map_columns(kind, MapValues(findings.components, values[positions])).items():
                findings.table[name] = column

    lesions = assessment.lesions.table
    if reference is not None:
        if np.shape(reference) != shape:
            raise UserError(f"The reference has shape {np.shape(reference)}, but the members have {shape}.")
        truth = LabelScheme(("lesion",), ((1,),)).validated(np.asarray(reference), Path("The reference"))
        reference_lesions = Components.of_mask(truth.reshape(grid.shape) > 0, options.connectivity)
        lesions = lesions.join(match_lesions(assessment.lesions.components, reference_lesions).predicted)
    return LesionUncertainty(
        lesions=lesions.rename_axis("lesion"),
        candidates=assessment.candidates.table.rename_axis("candidate"),
        case=assessment.case,
        lesion_map=assessment.lesions.components.volume().reshape(shape),
        candidate_map=assessment.candidates.components.volume().reshape(shape),
    )


def _grid(shape: tuple[int, ...], affine: np.ndarray | None) -> Grid:
    """Return the geometry of the members, on which a 2D map is one slice."""
    if len(shape) not in (2, 3):
        raise UserError(f"Each member must be 2D or 3D, not {shape}.")
    if affine is None:
        return Grid((1, *shape)[-3:], np.eye(4), False, Path())
    if len(shape) != 3 or np.shape(affine) != (4, 4):
        raise UserError(f"An affine is 4 x 4 and for 3D members, not {np.shape(affine)} for {shape}.")
    return Grid(shape, np.asarray(affine), True, Path())


def _voxels_of_any_member(
    members: Sequence[np.ndarray] | np.ndarray, shape: tuple[int, ...], threshold: float
) -> np.ndarray:
    """Check the members, and return the flat indices at which any exceeds the threshold. There is at least one."""
    in_any = np.zeros(shape, bool)
    in_any.flat[0] = True
    for number in range(len(members)):
        member = np.asarray(members[number], np.float32)
        if member.shape != shape or not 0 <= member.min() <= member.max() <= 1:
            raise UserError(f"Member {number} must have the shape {shape} and probabilities in [0, 1].")
        in_any |= member > np.float32(threshold)
    return np.flatnonzero(in_any)
