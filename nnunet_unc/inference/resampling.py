"""Logits back to the input's spacing. nnU-Net's default resampling is done slab by slab, on the logits' device."""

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
    """Consecutive slabs on the network's grid, as consecutive slabs on `case.frame`."""
    source, target = tuple(case.data.shape[1:]), case.frame.shape
    options = model.configuration["resampling_fn_probabilities_kwargs"]
    default = (
        model.configuration["resampling_fn_probabilities"] == "resample_data_or_seg_to_shape"
        and (options.get("order"), options.get("is_seg", False)) == (1, False)
        and options.get("order_z", 0) in (0, 1)
    )
    if source == target:
        yield from slabs
    elif default:
        separate, axis = determine_do_sep_z_and_axis(
            options.get("force_separate_z", False),
            case.spacing,
            case.frame_spacing,
            options.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD),
        )
        nearest = axis if separate and options.get("order_z", 0) == 0 else None
        yield from _linear(slabs, source, target, nearest, slab_rows)
    else:
        whole = torch.cat(list(slabs), 1)
        resampled = model.resample_logits(whole.cpu(), target, case.spacing, case.frame_spacing)
        yield from (slab.to(whole.device, torch.float32) for slab in torch.as_tensor(resampled).split(slab_rows, 1))


def _taps(source: int, target: int, *, nearest: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each target voxel, the two source voxels around its centre, and the weight of the second."""
    centres = (source / target * (np.arange(target) + 0.5) - 0.5).clip(0, source - 1)
    if nearest:
        centres = np.floor(centres + 0.5)
    low = np.floor(centres)
    return low.astype(int), np.ceil(centres).astype(int), (centres - low).astype(np.float32)


def _linear(
    slabs: Iterable[Tensor], source: tuple[int, ...], target: tuple[int, ...], nearest: int | None, slab_rows: int
) -> Iterator[Tensor]:
    low, high, weight = _taps(source[0], target[0], nearest=nearest == 0)
    held, first, done = None, 0, 0  # the source rows from `first` on; the target rows given out
    for slab in slabs:
        if nearest in (1, 2):
            picked = _taps(source[nearest], target[nearest], nearest=True)[0]
            slab = slab.index_select(nearest + 1, torch.as_tensor(picked, device=slab.device))
        held = slab if held is None else torch.cat([held, slab], 1)
        ready = int(np.searchsorted(high, first + held.shape[1]))
        for start in range(done, ready, slab_rows):
            rows = slice(start, min(start + slab_rows, ready))
            below, above, share = (torch.as_tensor(taps[rows], device=held.device) for taps in (low, high, weight))
            planes = held.index_select(1, below - first)
            if weight[rows].any():
                planes.lerp_(held.index_select(1, above - first), share[:, None, None])
            yield (
                planes
                if planes.shape[2:] == target[1:]
                else functional.interpolate(planes, target[1:], mode="bilinear")
            )
        done = ready
        spent = held.shape[1] if done == target[0] else min(int(low[done]) - first, held.shape[1])
        held, first = held[:, spent:], first + spent


def reframe(
    slabs: Iterator[Tensor], source: Reorientation, target: Reorientation, heads: int, workspace: Workspace
) -> Iterator[Tensor]:
    """Slabs of a model that orders the axes differently from the first model."""
    if source.extent != target.extent:
        raise UserError("The models crop the image differently. Predict with each, then use `nnunet-unc combine`.")
    (store,) = Workspace(workspace.scratch).allocate([(heads, *source.shape)])
    start = 0
    for slab in slabs:
        store[:, start : (start := start + slab.shape[1])] = workspace.to_host(slab)
    channels = (target.view(source.restore(store[head : head + 1, :][0])) for head in range(heads))
    yield from workspace.regroup(channels, (heads, *target.shape))
