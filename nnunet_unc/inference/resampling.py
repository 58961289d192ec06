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
from nnunet_unc.uncertainty.interpolation import Interpolation
from nnunet_unc.uncertainty.storage import Shelf, Workspace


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
    if source == target:
        yield from slabs
    elif interpolation := linear_interpolation(model, case):
        yield from _resample_linearly(slabs, interpolation, slab_rows)
    else:
        whole = torch.cat(list(slabs), 1)
        resampled = model.resample_logits(whole.cpu(), target, case.spacing, case.frame_spacing)
        yield from (slab.to(whole.device, torch.float32) for slab in torch.as_tensor(resampled).split(slab_rows, 1))


def linear_interpolation(model: Model, case: Preprocessed) -> Interpolation | None:
    """Return how a model's logits for a case are resampled, or None if its plans prescribe no linear method."""
    options = model.configuration["resampling_fn_probabilities_kwargs"]
    is_linear = (
        model.configuration["resampling_fn_probabilities"] == "resample_data_or_seg_to_shape"
        and (options.get("order"), options.get("is_seg", False)) == (1, False)
        and options.get("order_z", 0) in (0, 1)
    )
    if not is_linear:
        return None
    has_thick_axis, thick_axis = determine_do_sep_z_and_axis(
        options.get("force_separate_z", False),
        case.spacing,
        case.frame_spacing,
        options.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD),
    )
    nearest_axis = int(thick_axis) if has_thick_axis and options.get("order_z", 0) == 0 else None
    return Interpolation(tuple(case.data.shape[1:]), case.frame.shape, nearest_axis)


def _resample_linearly(slabs: Iterable[Tensor], interpolation: Interpolation, slab_rows: int) -> Iterator[Tensor]:
    """Interpolate every voxel of every head, and hold only the rows along z that are still needed."""
    source, target, nearest_axis = interpolation.source, interpolation.target, interpolation.nearest_axis
    low, high, weight = interpolation.neighbours(0)
    held: Tensor | None = None  # the source rows from `first_held` on
    first_held = rows_done = 0
    for slab in slabs:
        if nearest_axis in (1, 2):
            nearest, _, _ = interpolation.neighbours(nearest_axis)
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
    shelf, count = Shelf(workspace), 0
    for count, slab in enumerate(slabs, 1):
        shelf.put_on_host(count, workspace.to_host(slab))

    def channel(head: int) -> np.ndarray:
        parts = [shelf.read(number, slice(head, head + 1))[0] for number in range(1, count + 1)]
        return target.view(source.restore(np.concatenate(parts)))

    yield from workspace.regroup(map(channel, range(heads)), (heads, *target.shape))
