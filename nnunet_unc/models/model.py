"""A model folder as nnU-Net understands it: its plans, and how they turn a scan into the network's input."""

import copy
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.image_checks.training_images import TrainingImages
from nnunet_unc.io.files import digest
from nnunet_unc.io.images.grid import Grid, Reorientation, check_size
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.folders import resolve_configuration
from nnunet_unc.io.nnunet.readers import Scan
from nnunet_unc.models import guard
from nnunet_unc.models.checkpoints import Checkpoint
from nnunet_unc.models.orientation import Orientation, find_training_orientation, reorient, thick_axis

logger = logging.getLogger(__name__)
RESTORE_PLANS = "Restore the plans that the model was trained with."
_PREPROCESSING_KEYS = ("preprocessor_name", "spacing", "normalization_schemes", "use_mask_for_norm", "resampling_fn")


@dataclass(frozen=True)
class Preprocessed:
    """A network's input, and where it lies in the scan.

    Attributes:
        data: The float32 channels (channels, z, y, x), reoriented, cropped, normalised and resampled.
        frame: The part of the file's grid that `data` covers, in the axis order of `data`.
        spacing: The spacing of `data` along z, y and x.
        frame_spacing: The spacing along the same axes before resampling.
    """

    data: torch.Tensor
    frame: Reorientation
    spacing: list[float]
    frame_spacing: list[float]


class Model:
    """One configuration of a model folder's plans, which all of its folds share.

    Args:
        folder: The folder with plans.json and dataset.json.
        checkpoint: Any of its checkpoints. It names the configuration and the trainer.

    Attributes:
        patch: The shape of a tile, with two or three axes.
        cascade: Whether the network also takes the mask of a previous stage.
        orientation: The orientation that scans are brought to, or None if they are used as they are stored.
        preprocessing_key: A hash that is equal for models that preprocess a scan alike, apart from its orientation.
        network_key: A hash that is equal for models whose weights fit into one network.
    """

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self.folder = folder
        self.plans_path = folder / "plans.json"
        self.dataset = Dataset.read(folder)
        self.trainer = checkpoint.trainer
        self.dropout = checkpoint.dropout
        self.orientation: Orientation | None = None
        self._first_checkpoint = checkpoint
        if self.dataset.plans is None:
            raise UserError(f"{self.plans_path} is missing. {RESTORE_PLANS}")
        with wrap_read_errors(self.plans_path, RESTORE_PLANS):
            resolve_configuration(self.dataset.plans, checkpoint.configuration, self.plans_path)  # for its messages
            self.plans_manager = PlansManager({"label_manager": "LabelManager", **copy.deepcopy(self.dataset.plans)})
            self.configuration_manager = manager = self.plans_manager.get_configuration(checkpoint.configuration)
            self.configuration: dict[str, Any] = manager.configuration
            guard.check_preprocessing(self.configuration, self.plans_path)
            self._preprocessor_class = manager.preprocessor_class
            self.resample_logits = manager.resampling_fn_probabilities
            self.patch = tuple(int(size) for size in manager.patch_size)
            self.cascade = manager.previous_stage_name is not None
            # Both keys enter the fingerprint that stored calibrations hold, so their content must stay as it is.
            self.preprocessing_key = digest(
                [
                    {key: value for key, value in self.configuration.items() if key.startswith(_PREPROCESSING_KEYS)},
                    [self.dataset.reader.name, self._transpose, self.cascade, repr(self.dataset.bias)],
                    self.plans_manager.foreground_intensity_properties_per_channel,
                ]
            )
            self.network_key = digest(
                [self.trainer, self.configuration["architecture"], self.patch, self.cascade, self.dropout]
            )

    @property
    def _transpose(self) -> list[int]:
        """For each axis of the network's input, the axis of the reader's array that it comes from."""
        return self.plans_manager.transpose_forward

    @property
    def input_key(self) -> tuple[str, Orientation | None]:
        """A value that is equal for models whose networks get the same input for every scan."""
        return self.preprocessing_key, self.orientation

    def require_fit(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint of this folder that is for another network than the first."""
        first = self._first_checkpoint
        if len({(each.trainer, each.configuration, each.dropout) for each in (first, checkpoint)}) > 1:
            raise UserError(
                f"{checkpoint.path} has another trainer, configuration or dropout than {first.path}. "
                "Give each model a folder of its own."
            )
        if not set(checkpoint.mirror_axes) <= set(range(len(self.patch))):
            raise UserError(
                f"{checkpoint.path} mirrors axes that the patches of {self.plans_path} lack. {RESTORE_PLANS}"
            )

    def training_orientation(self) -> Orientation | None:
        """Return the orientation of the training images, from the checkpoint's record or else from their headers."""
        record = self._first_checkpoint.record
        if record and record.orientation:
            return record.orientation
        return find_training_orientation(self.plans_manager.plans, self.dataset.ending, self.folder)

    @cached_property
    def training_images(self) -> TrainingImages:
        """What the model's files say about the images that it was trained on."""
        return TrainingImages.of(self.dataset, self.folder, self._first_checkpoint.configuration)

    def reorientation_of(self, grid: Grid) -> Reorientation | None:
        """Return how the scan on `grid` is brought to `orientation`, or None if it is used as it is stored."""
        reorientation = self.orientation.reorientation_of(grid) if self.orientation else None
        if reorientation and len(self.patch) == 2:
            slice_axis = self._transpose[0]
            if grid.shape[slice_axis] == 1 and reorientation.shape[slice_axis] > 1:
                return None  # the network would get a single slice as many lines of pixels
        return reorientation

    def preprocess(self, scan: Scan, previous_stage: np.ndarray | None) -> Preprocessed:
        """Bring a scan to the training orientation, and run nnU-Net's own preprocessing on it.

        Args:
            scan: The case as this model's reader gives it.
            previous_stage: The labels (z, y, x) on the file's grid, which only a cascade uses.
        """
        if len(scan.channels) != len(self.dataset.channels):
            raise UserError(
                f"{scan.grid.path} gives {len(scan.channels)} channel(s), but the model takes "
                f"{list(self.dataset.channels)}. Save it with those."
            )
        if reorientation := self.reorientation_of(scan.grid):
            logger.info("%s is brought to the axis order of the training images.", scan.grid.path.name)
            scan = reorient(scan, reorientation)
        frame_spacing = [float(scan.properties["spacing"][axis]) for axis in self._transpose]
        self._warn_of_other_slice_plane(scan.grid, frame_spacing)
        spacing = list(self.configuration_manager.spacing)
        if len(spacing) == 2:  # a 2D model keeps the distance between slices
            spacing.insert(0, frame_spacing[0])
        resampled = compute_new_shape(scan.frame.compose(self._transpose).shape, frame_spacing, spacing)
        check_size(tuple(resampled.tolist()), f"Resampled from spacing {frame_spacing} to {spacing}, {scan.grid.path}")

        mask = None
        if self.cascade and previous_stage is not None:
            mask = scan.frame.view(previous_stage)[None].astype(np.float32)
        data, mask, properties = self._preprocessor_class(verbose=False).run_case_npy(
            scan.channels,
            mask,
            dict(scan.properties),
            self.plans_manager,
            self.configuration_manager,
            self.dataset.description,
        )
        if self.cascade:
            labels = self.plans_manager.get_label_manager(self.dataset.description).foreground_labels
            data = np.vstack([data, convert_labelmap_to_one_hot(mask[0], labels, data.dtype)])
        crop = tuple((int(start), int(stop)) for start, stop in properties["bbox_used_for_cropping"])
        tensor = torch.from_numpy(np.ascontiguousarray(data, np.float32))
        return Preprocessed(tensor, scan.frame.compose(self._transpose, crop), spacing, frame_spacing)

    def _warn_of_other_slice_plane(self, grid: Grid, spacing: list[float]) -> None:
        """Warn if the network gets a scan's thick slices along another axis than those of its training images."""
        planned = self.plans_manager.plans.get("original_median_spacing_after_transp", self.configuration["spacing"])
        if len(planned) != 3:
            return
        axis = thick_axis(spacing)
        planned_axis = thick_axis(planned)
        if axis is None or planned_axis is None or axis == planned_axis:
            return
        if self.orientation and grid.physical:
            advice = "By its header it was acquired in another plane, so expect a worse result."
        else:
            advice = (
                "If it is only stored in another axis order, the result is wrong: store it as the training images "
                "are, which is done for you if they share one order and are in nnUNet_raw or nnUNet_preprocessed."
            )
        logger.warning(
            "%s has its thick slices along another axis than the training images: its spacing is %s where the plans "
            "have %s. %s",
            grid.path,
            " x ".join(f"{step:.3g}" for step in spacing),
            " x ".join(f"{step:.3g}" for step in planned),
            advice,
        )
