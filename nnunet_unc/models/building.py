"""Building a model's untrained network: from its plans, or by the trainer that it was trained with."""

import inspect
import os
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import nnunetv2
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from torch import nn

from nnunet_unc.errors import UserError, cause_of, wrap_read_errors
from nnunet_unc.models import guard
from nnunet_unc.models.dropout import add_dropout
from nnunet_unc.models.model import RESTORE_PLANS, Model
from nnunet_unc.settings import TRAINERS

_OR_FROM_PLANS = "If the trainer uses the network that the plans describe, pass --network-from-plans instead."


def has_foreign_trainer(model: Model) -> bool:
    """Return whether the model's trainer is neither nnU-Net's default nor ours, and so may build any network."""
    return model.trainer != "nnUNetTrainer" and model.trainer not in TRAINERS


def build_network(model: Model, trust: Collection[str], *, from_plans: bool) -> nn.Module:
    """Build the network that a model's weights belong to, without deep supervision.

    Args:
        model: The model.
        trust: Further packages whose classes the plans may name.
        from_plans: Whether to pass over a foreign trainer. The known ones always are, since looking one up imports
            all of nnU-Net's trainers.
    """
    if has_foreign_trainer(model) and not from_plans:
        network = _build_by_trainer(model, trust)
    else:
        network = _build_from_plans(model, trust)
    if model.dropout:
        add_dropout(network, *model.dropout)
    return network


def _checked_arguments(model: Model, trust: Collection[str]) -> tuple[tuple[Any, ...], tuple[int, int]]:
    """Return the architecture as nnU-Net passes it on, and the numbers of input and output channels."""
    manager = model.configuration_manager
    with wrap_read_errors(model.plans_path, RESTORE_PLANS):
        guard.check_architecture(model.configuration["architecture"], trust, model.plans_path)
        inputs = determine_num_input_channels(model.plans_manager, manager, model.dataset.description)
    architecture = (
        manager.network_arch_class_name,
        manager.network_arch_init_kwargs,
        manager.network_arch_init_kwargs_req_import,
    )
    return architecture, (inputs, model.dataset.labels.heads)


def _build_from_plans(model: Model, trust: Collection[str]) -> nn.Module:
    architecture, channels = _checked_arguments(model, trust)
    try:
        return get_network_from_plans(*architecture, *channels, allow_init=False, deep_supervision=False)
    except Exception as error:
        raise UserError(
            f"Building the network {architecture[0]} of {model.folder} failed ({cause_of(error)}). "
            "Install the version of its package that the model was trained with."
        ) from error


def _build_by_trainer(model: Model, trust: Collection[str]) -> nn.Module:
    build: Callable[..., nn.Module] = _find_trainer(model).build_network_architecture
    parameters = inspect.signature(build).parameters
    if "dataset_json" in parameters:
        raise UserError(
            f"The trainer {model.trainer} of {model.folder} was written for an nnU-Net from before 2024: its "
            "build_network_architecture has an old signature, with dataset_json. Bring that method up to date. "
            f"{_OR_FROM_PLANS}"
        )
    package = build.__module__.partition(".")[0]
    if package != "nnunetv2":  # whoever installed the trainer trusts the classes beside it
        trust = [*trust, package]
    architecture, channels = _checked_arguments(model, trust)
    try:
        if "plans_manager" in parameters:
            return build(model.plans_manager, model.configuration_manager, *channels, enable_deep_supervision=False)
        return build(*architecture, *channels, enable_deep_supervision=False)
    except Exception as error:
        raise UserError(
            f"The trainer {model.trainer} failed to build the network of {model.folder} ({cause_of(error)}). "
            f"Install the versions that it was written for. {_OR_FROM_PLANS}"
        ) from error


def _find_trainer(model: Model) -> Any:
    """Look where nnU-Net looks. Its own function for this prints, and reports every failure alike."""
    stock_folder = str(Path(nnunetv2.__path__[0], "training", "nnUNetTrainer"))
    external = os.environ.get("nnUNet_extTrainer", "").split(os.pathsep)
    for folder in [stock_folder, *(path for path in external if path.strip() and Path(path).is_dir())]:
        is_stock = folder == stock_folder
        package = "nnunetv2.training.nnUNetTrainer" if is_stock else None
        try:
            trainer = recursive_find_python_class(
                folder, model.trainer, package, cleanup_imports_from_base_folder=not is_stock
            )
        except Exception as error:
            raise UserError(
                f"The search for the trainer {model.trainer} of {model.folder} stopped, because importing "
                f"{_failed_file(error, folder)} failed ({cause_of(error)}). Install what it needs, or correct it. "
                f"{_OR_FROM_PLANS}"
            ) from error
        if hasattr(trainer, "build_network_architecture"):
            return trainer
    raise UserError(
        f"{model.folder} was trained with {model.trainer!r}, which is not installed. Get that trainer from the "
        f"model's authors, and add its folder to the environment variable nnUNet_extTrainer. {_OR_FROM_PLANS}"
    )


def _failed_file(error: Exception, folder: str) -> str:
    """Name the module in `folder` whose import raised `error`."""
    if isinstance(error, SyntaxError) and error.filename:
        return error.filename
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    inside = [file for file in files if Path(file).is_relative_to(Path(folder).absolute())]
    return inside[-1] if inside else f"a module in {folder}"
