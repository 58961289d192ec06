"""A case that has been read and preprocessed for each model of an ensemble."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from nnunet_unc.errors import UserError
from nnunet_unc.inference.resampling import linear_interpolation, reorder_axes, resample
from nnunet_unc.io.bias import BiasCorrection
from nnunet_unc.io.grid import Grid, Reorientation, check_size
from nnunet_unc.io.readers import Scan
from nnunet_unc.models.model import Model, Preprocessed
from nnunet_unc.results.scan_record import ScanRecord
from nnunet_unc.uncertainty.blocks import is_small
from nnunet_unc.uncertainty.interpolation import CoarseSlabs
from nnunet_unc.uncertainty.storage import Workspace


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
        source, heads = self.inputs[model.input_key], model.dataset.labels.heads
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
