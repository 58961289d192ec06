"""Between the scan's grid and each network's: preprocessing a case, and resampling its logits back slab by slab."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from torch import Tensor
from torch.nn import functional

from nnunet_unc.errors import UserError
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.io.images.bias import BiasCorrection
from nnunet_unc.io.images.grid import Grid, Reorientation, check_size
from nnunet_unc.io.nnunet.readers import Scan
from nnunet_unc.models.model import Model, Preprocessed
from nnunet_unc.uncertainty.blocks.grid import CoarseSlabs, Interpolation, is_small
from nnunet_unc.uncertainty.workspace import SpillStore, Workspace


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
    source = tuple(case.data.shape[1:])
    target = case.frame.shape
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
    source = interpolation.source
    target = interpolation.target
    nearest_axis = interpolation.nearest_axis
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
        held = held[:, unneeded:]
        first_held = first_held + unneeded


def reorder_axes(
    slabs: Iterable[Tensor], source: Reorientation, target: Reorientation, heads: int, workspace: Workspace
) -> Iterator[Tensor]:
    """Turn consecutive slabs (heads, z, y, x) on `source` into slabs on `target`, the same box in another order."""
    if source.extent != target.extent:
        raise UserError("The models crop the image differently. Predict with each, then use `nnunet-unc combine`.")
    store = SpillStore(workspace)
    count = 0
    for count, slab in enumerate(slabs, 1):
        store.put_on_host(count, workspace.to_host(slab))

    def channel(head: int) -> np.ndarray:
        parts = [store.read(number, slice(head, head + 1))[0] for number in range(1, count + 1)]
        return target.view(source.restore(np.concatenate(parts)))

    yield from workspace.regroup(map(channel, range(heads)), (heads, *target.shape))


@dataclass(frozen=True)
class PreparedCase:
    """A case, preprocessed once for each kind of preprocessing among the models.

    Attributes:
        inputs: The networks' inputs by `Model.input_key`.
        scan: The case as the first model's reader gives it from the files as they are stored, without the voxels.
        scan_record: How its image compares with that model's training images, if that was asked for.
    """

    inputs: dict[Hashable, Preprocessed]
    scan: Scan
    scan_record: ScanRecord | None

    @classmethod
    def of(
        cls,
        models: Iterable[Model],
        read: Callable[[Model], Scan],
        previous_stage: np.ndarray | None,
        *,
        check: bool = False,
    ) -> "PreparedCase":
        """Preprocess the scan that `read` gives for each model. `previous_stage` is a mask on the file's grid.

        With `check`, the first model's scan is also compared with its training images.
        """
        inputs: dict[Hashable, Preprocessed] = {}
        headers: list[Scan] = []
        scan_record = None
        for model in models:
            if model.input_key not in inputs:
                scan = read(model)
                inputs[model.input_key] = model.preprocess(scan, previous_stage)
                if check and not headers:
                    scan_record = ScanRecord.of(scan, model.training_images)
                headers.append(replace(scan, channels=np.empty(0)))
        return cls(inputs, headers[0], scan_record)

    @property
    def frame(self) -> Reorientation:
        """The box and the axis order in which members are averaged. They are those of the first model."""
        return next(iter(self.inputs.values())).frame

    def image(self, model: Model) -> Tensor:
        """Return the input (channels, z, y, x) of a model's network."""
        return self.inputs[model.input_key].data

    def resample(self, logits: Iterable[Tensor], model: Model, workspace: Workspace) -> Iterable[Tensor] | CoarseSlabs:
        """Bring consecutive slabs (heads, z, y, x) of a model's logits onto `frame`, for `Prediction.add_member`.

        A large scan that is finer than the only network's grid is left to the prediction, which interpolates each class
        only where it matters.
        """
        source = self.inputs[model.input_key]
        heads = model.dataset.labels.heads
        is_finer = math.prod(source.data.shape[1:]) < math.prod(self.frame.shape)
        if len(self.inputs) == 1 and is_finer and not is_small(heads, self.frame.shape):
            interpolation = linear_interpolation(model, source)
            if interpolation:
                return CoarseSlabs(logits, interpolation)
        slabs = resample(logits, model, source, workspace.rows_per_slab((heads, *source.frame.shape)))
        if source.frame == self.frame:
            return slabs
        return reorder_axes(slabs, source.frame, self.frame, heads, workspace)


def array_grid(image: np.ndarray, spacing: Sequence[float]) -> Grid:
    """Check an image (channels, z, y, x) in memory and its spacing, and return a grid without a position."""
    if image.ndim != 4 or len(spacing) != 3 or not all(0 < step < np.inf for step in spacing):
        raise UserError(
            f"The image must be (channels, z, y, x) with three positive spacings, not {image.shape} with "
            f"{tuple(spacing)}. A 2D image is (channels, 1, y, x)."
        )
    check_size(image.shape[1:], "The image")
    if not np.isfinite(image).all():
        raise UserError("The image holds NaN or infinite values. Replace them, usually by 0.")
    return Grid(image.shape[1:], np.eye(4), physical=False, path=Path("the image"))


def array_scan(image: np.ndarray, spacing: Sequence[float], grid: Grid, bias: BiasCorrection | None) -> Scan:
    """Wrap an image in memory as a reader would give it, with its bias field corrected if `bias` says how."""
    if bias:
        channels = [
            bias.apply(channel, np.array(spacing), grid.path) if number in bias.channels else channel
            for number, channel in enumerate(image)
        ]
        image = np.stack(channels)
    return Scan(image, {"spacing": list(spacing)}, grid, Reorientation(grid.shape))
