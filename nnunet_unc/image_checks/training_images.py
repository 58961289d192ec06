"""What a model's plans and its dataset's fingerprint say about the images that it was trained on."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import read_json
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.folders import COPY_FROM_MODEL, resolve_configuration

_MIN_FINGERPRINT_CASES = 10
"""The range of fewer cases says too little about the next one."""
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ForegroundIntensities:
    """The intensities of one channel inside the training's labels, under the names that the plans give them."""

    min: float
    percentile_00_5: float
    median: float
    percentile_99_5: float
    max: float

    @classmethod
    def parse(cls, properties: Mapping[str, float]) -> "ForegroundIntensities | None":
        """Take a channel's entry of the plans. Return None if it lacks a value, or has NaN for want of foreground."""
        values = [float(properties.get(name, "nan")) for name in cls.__dataclass_fields__]
        return cls(*values) if np.isfinite(values).all() else None


@dataclass(frozen=True)
class TrainingChannel:
    """One input channel of a model.

    Attributes:
        name: Its name in dataset.json, such as "FLAIR".
        normalization: The name of its normalisation scheme, such as "CTNormalization", or None if the plans lack it.
        foreground: Its intensities inside the training's labels, or None if the plans lack them.
    """

    name: str = ""
    normalization: str | None = None
    foreground: ForegroundIntensities | None = None

    @property
    def is_ct(self) -> bool:
        """Whether the model normalises it as CT: clipped to a fixed window, and then scaled by fixed numbers."""
        return self.normalization == "CTNormalization"

    @property
    def keeps_scale(self) -> bool:
        """Whether the network's input changes when a number is added to the image, or the image is multiplied."""
        return self.normalization not in (None, "ZScoreNormalization", "RescaleTo01Normalization")


@dataclass(frozen=True, eq=False)
class TrainingGeometry:
    """The spacings and fields of view of the training images, in the network's axis order: the slices come first.

    Attributes:
        spacings: The size of a voxel, of shape (cases, 3).
        fields_of_view: The extent of an image after cropping to its non-zero voxels, of shape (cases, 3).
    """

    spacings: np.ndarray
    fields_of_view: np.ndarray

    @property
    def is_median(self) -> bool:
        """Whether the one row is the plans' median, for want of a fingerprint that lists each case."""
        return len(self.spacings) == 1

    @classmethod
    def parse(cls, plans: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> "TrainingGeometry | None":
        """Take each case from the fingerprint, or else the median from the plans. Return None if neither has it."""
        if "transpose_forward" in plans and "shapes_after_crop" in fingerprint:
            spacings = np.array(fingerprint.get("spacings", []), float)
            if len(spacings) >= _MIN_FINGERPRINT_CASES:
                axes = plans["transpose_forward"]
                return cls(spacings[:, axes], (spacings * fingerprint["shapes_after_crop"])[:, axes])
        spacing = plans.get("original_median_spacing_after_transp")
        shape = plans.get("original_median_shape_after_transp")
        if spacing is None or shape is None:
            return None
        spacings = np.array(spacing, float).reshape(1, 3)
        return cls(spacings, spacings * shape)


@dataclass(frozen=True)
class TrainingImages:
    """What is known about a model's training images. Whatever its files do not say is None.

    Attributes:
        channels: The input channels, in order.
        geometry: The spacings and fields of view.
        is_2d: Whether the network sees one slice at a time.
    """

    channels: tuple[TrainingChannel, ...] = ()
    geometry: TrainingGeometry | None = None
    is_2d: bool = False

    @classmethod
    def of(cls, dataset: Dataset, folder: Path, configuration: str) -> "TrainingImages":
        """Gather it from a model's dataset.json and, where it has them, its plans and dataset_fingerprint.json.

        Args:
            dataset: What `folder` says about the dataset.
            folder: The folder that holds fold_N.
            configuration: The name of the model's configuration in the plans, such as "3d_fullres".
        """
        plans = dataset.plans or {}
        plans_path = folder / "plans.json"
        settings = resolve_configuration(plans, configuration, plans_path) if "configurations" in plans else {}
        with wrap_read_errors(plans_path, COPY_FROM_MODEL):
            schemes = dict(enumerate(settings.get("normalization_schemes", ())))
            intensities = plans.get("foreground_intensity_properties_per_channel", {})
            channels = tuple(
                TrainingChannel(name, schemes.get(index), ForegroundIntensities.parse(intensities.get(str(index), {})))
                for index, name in enumerate(dataset.channels)
            )
            geometry = TrainingGeometry.parse(plans, {})
        if (fingerprint_path := folder / "dataset_fingerprint.json").exists():
            try:
                with wrap_read_errors(fingerprint_path, COPY_FROM_MODEL):
                    geometry = TrainingGeometry.parse(plans, read_json(fingerprint_path, COPY_FROM_MODEL))
            except UserError as error:  # a prediction does not need that file, so it must not stop one
                logger.warning("%s Until then, scans are compared with the plans alone.", error)
        return cls(channels, geometry, is_2d=len(settings.get("patch_size", ())) == 2)

    def channel(self, index: int) -> TrainingChannel:
        """Return a channel, or one about which nothing is known: a colour picture is one file but three channels."""
        return self.channels[index] if index < len(self.channels) else TrainingChannel()
