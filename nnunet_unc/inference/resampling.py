"""Bringing logits back to the scan's spacing. nnU-Net's default method is done slab by slab, on their device."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from torch import Tensor
from torch.nn import functional

from nnunet_unc.errors import UserError
from nnunet_unc.io.grid import Reorientation
from nnunet_unc.models.model import Model, Preprocessed
from nnunet_unc.uncertainty.storage import Workspace


def resample(slabs: Iterable[Tensor], model: Model, case: Preprocessed, slab_rows: int) -> Iterator[Tensor]:
    """Resample logits as the model's plans prescribe.

    Args:
        slabs: Consecutive slabs (heads, z, y, x) that fill `case.data`.
        model: The model that gave them.
        case: Its input.
        slab_rows: The greatest thickness of a resampled slab.

    Yields:
        Consecutive slabs (heads, z, y, x) that fill `case.frame`.
    """
    source, target = tuple(case.data.shape[1:]), case.frame.shape
    options = model.configuration["resampling_fn_probabilities_kwargs"]
    is_linear = (
        model.configuration["resampling_fn_probabilities"] == "resample_data_or_seg_to_shape"
        and (options.get("order"), options.get("is_seg", False)) == (1, False)
        and options.get("order_z", 0) in (0, 1)
    )
    if source == target:
        yield from slabs
    elif is_linear:
        has_thick_axis, thick_axis = determine_do_sep_z_and_axis(
            options.get("force_separate_z", False),
            case.spacing,
            case.frame_spacing,
            options.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD),
        )
        nearest_axis = thick_axis if has_thick_axis and options.get("order_z", 0) == 0 else None
        yield from _resample_linearly(slabs, source, target, nearest_axis, slab_rows)
    else:
        whole = torch.cat(list(slabs), 1)
        resampled = model.resample_logits(whole.cpu(), target, case.spacing, case.frame_spacing)
        yield from (slab.to(whole.device, torch.float32) for slab in torch.as_tensor(resampled).split(slab_rows, 1))


def _neighbours(source: int, target: int, *, nearest: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each target voxel of an axis, the two source voxels around its centre and the second's weight."""
    centres = (source / target * (np.arange(target) + 0.5) - 0.5).clip(0, source - 1)
    if nearest:
        centres = np.floor(centres + 0.5)
    low = np.floor(centres)
    return low.astype(int), np.ceil(centres).astype(int), (centres - low).astype(np.float32)


def _resample_linearly(
    slabs: Iterable[Tensor], source: tuple[int, ...], target: tuple[int, ...], nearest_axis: int | None, slab_rows: int
) -> Iterator[Tensor]:
    """Interpolate from the shape `source` to `target`, and hold only the rows along z that are still needed.

    Along `nearest_axis`, if any, each voxel takes its nearest neighbour, as nnU-Net does across thick slices.
    """
    low, high, weight = _neighbours(source[0], target[0], nearest=nearest_axis == 0)
    held: Tensor | None = None  # the source rows from `first_held` on
    first_held = rows_done = 0
    for slab in slabs:
        if nearest_axis in (1, 2):
            nearest, _, _ = _neighbours(source[nearest_axis], target[nearest_axis], nearest=True)
            slab = slab.index_select(nearest_axis + 1, torch.as_tensor(nearest, device=slab.device))
        held = slab if held is None else torch.cat([held, slab], 1)
        rows_ready = int(np.searchsorted(high, first_held + held.shape[1]))
        for start in range(rows_done, rows_ready, slab_rows):
            rows = slice(start, min(start + slab_rows, rows_ready))
            below, above, share = (torch.as_tensor(values[rows], device=held.device) for values in (low, high, weight))
            planes = held.index_select(1, below - first_held)
            if weight[rows].any():
                planes.lerp_(held.index_select(1, above - first_held), share[:, None, None])
            if planes.shape[2:] != target[1:]:
                planes = functional.interpolate(planes, target[1:], mode="bilinear")
            yield planes
        rows_done = rows_ready
        first_needed = int(low[rows_done]) if rows_done < target[0] else source[0]
        unneeded = min(first_needed - first_held, held.shape[1])
        held, first_held = held[:, unneeded:], first_held + unneeded


def reorder_axes(
    slabs: Iterable[Tensor], source: Reorientation, target: Reorientation, heads: int, workspace: Workspace
) -> Iterator[Tensor]:
    """Turn consecutive slabs (heads, z, y, x) on `source` into slabs on `target`, the same box in another order."""
    if source.extent != target.extent:
        raise UserError("The models crop the image differently. Predict with each, then use `nnunet-unc combine`.")
    (store,) = Workspace(workspace.scratch).allocate([(heads, *source.shape)])
    start = 0
    for slab in slabs:
        stop = start + slab.shape[1]
        store[:, start:stop] = workspace.to_host(slab)
        start = stop
    channels = (target.view(source.restore(store[head : head + 1, :][0])) for head in range(heads))
    yield from workspace.regroup(channels, (heads, *target.shape))
