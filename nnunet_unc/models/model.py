"""A model folder: its plans, its preprocessing and its untrained network. Most calls into nnU-Net are here."""

import contextlib
import copy
import inspect
import io
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot, determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import digest
from nnunet_unc.io.grid import Reorientation, check_size
from nnunet_unc.io.nnunet import Dataset, resolve_configuration
from nnunet_unc.io.readers import Scan
from nnunet_unc.models import guard
from nnunet_unc.models.checkpoints import Checkpoint
from nnunet_unc.models.dropout import add_dropout
from nnunet_unc.settings import TRAINERS

_REMEDY = "Restore the plans that the model was trained with."
_PREPROCESSING = ("preprocessor_name", "spacing", "normalization_schemes", "use_mask_for_norm", "resampling_fn")


@dataclass(frozen=True)
class Preprocessed:
    """A network's input. `frame` is the part of the file's grid that it covers, before resampling."""

    data: torch.Tensor
    frame: Reorientation
    spacing: list[float]
    frame_spacing: list[float]


def _dropout_of(checkpoint: Checkpoint) -> tuple[float, str] | None:
    """The rate and kind of dropout that one of our trainers added."""
    settings = checkpoint.record.settings if checkpoint.record else None
    return (settings.dropout, settings.dropout_kind) if settings and settings.dropout else None


class Model:
    def __init__(self, folder: Path, checkpoint: Checkpoint, trust: Collection[str]) -> None:
        self.folder, self.dataset = folder, Dataset.read(folder)
        self._plans_path, self._trainer, self._trust = folder / "plans.json", checkpoint.trainer, trust
        self._first, self.dropout = checkpoint, _dropout_of(checkpoint)
        if (plans := self.dataset.plans) is None:
            raise UserError(f"{self._plans_path} is missing. {_REMEDY}")
        with wrap_read_errors(self._plans_path, _REMEDY):
            resolve_configuration(plans, checkpoint.configuration, self._plans_path)
            self._plans = PlansManager({"label_manager": "LabelManager", **copy.deepcopy(plans)})
            self._manager = self._plans.get_configuration(checkpoint.configuration)
            self.configuration: dict[str, Any] = self._manager.configuration
            guard.check_preprocessing(self.configuration, self._plans_path)
            self._preprocessor = self._manager.preprocessor_class
            self.resample_logits = self._manager.resampling_fn_probabilities
            self.patch = tuple(int(size) for size in self._manager.patch_size)
            self.cascade = self._manager.previous_stage_name is not None
            self.preprocessing_key = digest(
                [
                    {key: value for key, value in self.configuration.items() if key.startswith(_PREPROCESSING)},
                    [self.dataset.reader.name, self._plans.transpose_forward, self.cascade, repr(self.dataset.bias)],
                    self._plans.foreground_intensity_properties_per_channel,
                ]
            )
            self.network_key = digest(
                [self._trainer, self.configuration["architecture"], self.patch, self.cascade, self.dropout]
            )

    def require_fit(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint of this folder that is for another network than the first."""
        kinds = {(each.trainer, each.configuration, _dropout_of(each)) for each in (self._first, checkpoint)}
        if len(kinds) > 1:
            raise UserError(
                f"{checkpoint.path} has another trainer, configuration or dropout than {self._first.path}. "
                "Give each model a folder of its own."
            )
        if not set(checkpoint.mirror_axes) <= set(range(len(self.patch))):
            raise UserError(f"{checkpoint.path} mirrors axes that the patches of {self._plans_path} lack. {_REMEDY}")

    def preprocess(self, scan: Scan, previous_stage: np.ndarray | None) -> Preprocessed:
        """nnU-Net's own preprocessing. `previous_stage` is a mask on the file's grid."""
        if len(scan.channels) != len(self.dataset.channels):
            raise UserError(
                f"{scan.grid.path} gives {len(scan.channels)} channel(s), but the model takes "
                f"{list(self.dataset.channels)}. Save it with those."
            )
        order = self._plans.transpose_forward
        frame_spacing = [float(scan.properties["spacing"][axis]) for axis in order]
        spacing = [*frame_spacing[: 3 - len(self._manager.spacing)], *self._manager.spacing]
        resampled = compute_new_shape(scan.frame.compose(order).shape, frame_spacing, spacing)
        check_size(tuple(resampled.tolist()), f"Resampled from spacing {frame_spacing} to {spacing}, {scan.grid.path}")
        mask = scan.frame.view(previous_stage)[None].astype(np.float32) if previous_stage is not None else None
        data, mask, properties = self._preprocessor(verbose=False).run_case_npy(
            scan.channels,
            mask if self.cascade else None,
            dict(scan.properties),
            self._plans,
            self._manager,
            self.dataset.description,
        )
        if self.cascade:
            labels = self._plans.get_label_manager(self.dataset.description).foreground_labels
            data = np.vstack([data, convert_labelmap_to_one_hot(mask[0], labels, data.dtype)])
        crop = tuple((int(start), int(stop)) for start, stop in properties["bbox_used_for_cropping"])
        tensor = torch.from_numpy(np.ascontiguousarray(data, np.float32))
        return Preprocessed(tensor, scan.frame.compose(order, crop), spacing, frame_spacing)

    def build_network(self) -> nn.Module:
        network = self._build_planned_network()
        if self.dropout:
            add_dropout(network, *self.dropout)
        return network

    def _build_planned_network(self) -> nn.Module:
        """As the trainer builds it. Finding a trainer imports all of nnU-Net's, so known ones are not looked up."""
        known = self._trainer == "nnUNetTrainer" or self._trainer in TRAINERS
        build = get_network_from_plans if known else self._find_trainer().build_network_architecture
        manager, heads = self._manager, self.dataset.labels.heads
        with wrap_read_errors(self._plans_path, _REMEDY):
            own_package = [] if build.__module__.startswith("nnunetv2.") else [build.__module__.partition(".")[0]]
            guard.check_architecture(self.configuration["architecture"], [*self._trust, *own_package], self._plans_path)
            channels = determine_num_input_channels(self._plans, manager, self.dataset.description)
            if "plans_manager" in inspect.signature(build).parameters:
                return build(self._plans, manager, channels, heads, enable_deep_supervision=False)
            architecture = (
                manager.network_arch_class_name,
                manager.network_arch_init_kwargs,
                manager.network_arch_init_kwargs_req_import,
            )
            options = {"allow_init": False, "deep_supervision": False} if known else {"enable_deep_supervision": False}
            return build(*architecture, channels, heads, **options)

    def _find_trainer(self) -> Any:
        from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return recursive_find_trainer_class_by_name(self._trainer)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UserError(
                f"{self.folder} was trained with {self._trainer!r}, which is not installed. Get that trainer from the "
                "model's authors, and add its folder to the environment variable nnUNet_extTrainer."
            ) from error
