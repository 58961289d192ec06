"""How training settings change the plans. This needs no torch, so that `configure` finds mistakes at once."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.settings import KEY, TrainingSettings

_MIN_FEATURE_MAP = 4  # as in nnU-Net's planner


def apply_settings(
    configuration: Mapping[str, Any], settings: TrainingSettings, labels: LabelScheme, source: object
) -> dict[str, Any]:
    """Work out how training settings change a configuration.

    Args:
        configuration: The configuration, with all that it inherits.
        settings: The settings.
        labels: The dataset's labels, which the class weights must match.
        source: Where the settings come from, for messages.

    Returns:
        The keys of the configuration to replace, with their new values.
    """
    if settings.class_weights and len(settings.class_weights) != labels.heads:
        outputs = ", ".join(["background", *labels.names][-labels.heads :])
        raise UserError(f"{source}: class_weights needs {labels.heads} values, one for each of: {outputs}.")
    changes: dict[str, Any] = {KEY: settings.model_dump(mode="json")}
    if settings.batch_size:
        changes["batch_size"] = settings.batch_size
    if not (settings.features or settings.patch_size or settings.norm):
        return changes
    arguments = configuration.get("architecture", {}).get("arch_kwargs", {})
    if not {"features_per_stage", "strides", "norm_op"} <= set(arguments):
        raise UserError(
            f"{source}: features, patch_size and norm need a U-Net in the current plans format. "
            "Run nnUNetv2_plan_experiment again."
        )
    changes["architecture"] = copy.deepcopy(configuration["architecture"])
    arguments = changes["architecture"]["arch_kwargs"]
    if settings.norm:
        arguments["norm_op"] = f"torch.nn.{settings.norm.capitalize()}Norm{len(configuration['patch_size'])}d"
    if settings.features or settings.patch_size:
        changes["patch_size"] = _replan_stages(arguments, configuration, settings, source)
    return changes


def _wanted_patch(configuration: Mapping[str, Any], settings: TrainingSettings) -> list[int]:
    if not isinstance(settings.patch_size, int):
        return list(settings.patch_size or configuration["patch_size"])
    spacing = np.array(configuration["spacing"])
    cube = settings.patch_size * spacing.min() / spacing  # the same length in millimetres along each axis
    return np.minimum(cube, configuration["median_image_size_in_voxels"]).round().clip(1).astype(int).tolist()


def _replan_stages(
    arguments: dict[str, Any], configuration: Mapping[str, Any], settings: TrainingSettings, source: object
) -> list[int]:
    """Set the stages in the network's `arguments` as nnU-Net's planner would, and return the patch that fits them."""
    patch = _wanted_patch(configuration, settings)
    if len(patch) != len(configuration["spacing"]):
        raise UserError(f"{source}: patch_size needs {len(configuration['spacing'])} values, or one.")
    _, strides, kernels, *_ = get_pool_and_conv_props(configuration["spacing"], patch, _MIN_FEATURE_MAP, math.inf)
    features = list(settings.features or arguments["features_per_stage"])[: len(strides)]
    stages = len(features)
    if stages < 2:
        raise UserError(f"{source}: patch_size {patch} is too small for a U-Net. Make it at least 8 voxels long.")
    multiples = np.prod(strides[:stages], axis=0).tolist()
    padded = [math.ceil(size / multiple) * multiple for size, multiple in zip(patch, multiples, strict=True)]
    if isinstance(settings.patch_size, tuple) and padded != patch:
        raise UserError(f"{source}: patch_size {patch} must be multiples of {multiples}, such as {padded}.")
    arguments.update(
        n_stages=stages,
        features_per_stage=features,
        strides=[list(stride) for stride in strides[:stages]],
        kernel_sizes=[*(list(kernel) for kernel in kernels[: stages - 1]), [3] * len(patch)],
    )
    lengths = {"n_conv_per_stage": stages, "n_blocks_per_stage": stages, "n_conv_per_stage_decoder": stages - 1}
    for key, length in lengths.items():
        planned = arguments.get(key)
        if isinstance(planned, list | tuple):  # further stages repeat the last planned one
            arguments[key] = [planned[min(stage, len(planned) - 1)] for stage in range(length)]
    return padded
