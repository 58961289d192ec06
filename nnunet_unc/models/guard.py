"""Checks on a plans file from elsewhere: nnU-Net imports and calls whatever it names."""

import importlib
import math
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from nnunetv2.preprocessing.normalization.default_normalization_schemes import ImageNormalization
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from torch import nn

from nnunet_unc.errors import UserError, cause_of

_NETWORKS = "dynamic_network_architectures"
MAX_PATCH_VOXELS = 2**27


def check_architecture(architecture: Mapping[str, Any], trust: Collection[str], path: Path) -> None:
    """Require each class that an architecture names to be an nn.Module from a trusted package.

    Nothing from another package is even imported.

    Args:
        architecture: The value of "architecture" in a configuration.
        trust: The packages that are trusted besides torch.nn and nnU-Net's networks.
        path: The plans file, for messages.
    """
    trusted = ("torch.nn", _NETWORKS, *trust)
    network_name = architecture["network_class_name"]
    layer_names = [architecture["arch_kwargs"][key] for key in architecture["_kw_requires_import"]]
    for name in [network_name, *layer_names]:
        if name is None:
            continue
        module, _, attribute = str(name).rpartition(".")
        beside_trainer = _is_within(module, ["nnunetv2"]) and module in sys.modules
        if not (_is_within(module, trusted) or beside_trainer) or "__main__" in module:
            raise UserError(
                f"{path} names {name}, but only nn.Module subclasses from {', '.join(trusted)} are built. "
                f"If it is a network class that you trust, pass --trust {module.partition('.')[0]}."
            )
        try:
            named_class = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            named_class = None
            if name == network_name and _is_within(module, [_NETWORKS]):  # it may have moved; nnU-Net looks too
                named_class = _find(f"{_NETWORKS}.architectures", attribute)
            if named_class is None:
                raise UserError(
                    f"The plans of {path.parent} name {name}, which cannot be imported ({cause_of(error)}). "
                    "Install it, and what it needs."
                ) from error
        if not _is_subclass(named_class, nn.Module) or not _is_within(named_class.__module__, [*trusted, "nnunetv2"]):
            raise UserError(f"{path} names {name}, but only nn.Module subclasses are built. Correct the plans.")


def check_preprocessing(configuration: Mapping[str, Any], path: Path) -> None:
    """Require the preprocessor, normalisation and resampling of a configuration to be nnU-Net's, and a sane patch.

    nnU-Net itself takes any attribute of its modules for these names, even one that they merely imported.
    """

    def require(name: str, package: str, is_suitable: Callable[[Any], bool]) -> None:
        definition = _find(package, name)
        if not _is_within(getattr(definition, "__module__", ""), [package]) or not is_suitable(definition):
            raise UserError(f"{path} names {name!r}, which {package} does not define for that use. Install it there.")

    require(configuration["preprocessor_name"], "nnunetv2.preprocessing", lambda cls: hasattr(cls, "run_case_npy"))
    for scheme in configuration["normalization_schemes"]:
        require(scheme, "nnunetv2.preprocessing.normalization", lambda cls: _is_subclass(cls, ImageNormalization))
    for use in ("data", "seg", "probabilities"):
        require(configuration[f"resampling_fn_{use}"], "nnunetv2.preprocessing.resampling", callable)
    patch = configuration["patch_size"]
    if len(patch) not in (2, 3) or min(patch) < 1 or math.prod(patch) > MAX_PATCH_VOXELS:
        raise UserError(f"{path} has the patch size {patch}; the limit is {MAX_PATCH_VOXELS:,} voxels. Correct it.")


def _is_within(module: str, packages: Collection[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _is_subclass(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _find(package: str, name: str) -> Any:
    return recursive_find_python_class(importlib.import_module(package).__path__[0], name, package)
