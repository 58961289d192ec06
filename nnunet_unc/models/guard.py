"""Checks on a plans file from elsewhere: nnU-Net imports and calls whatever it names."""

import importlib
import math
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nnunetv2.preprocessing.normalization.default_normalization_schemes import ImageNormalization
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from torch import nn

from nnunet_unc.errors import UserError

_TRUSTED = ("torch.nn", "dynamic_network_architectures")
MAX_PATCH_VOXELS = 2**27


def _within(module: str, packages: Collection[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def check_architecture(architecture: dict[str, Any], trust: Collection[str], path: Path) -> None:
    """Every name must be an nn.Module subclass in a trusted package. Nothing else is even imported."""
    trusted = (*_TRUSTED, *trust)
    arguments = architecture["arch_kwargs"]
    names = [architecture["network_class_name"], *(arguments[key] for key in architecture["_kw_requires_import"])]
    for name in (name for name in names if name is not None):
        module, _, attribute = str(name).rpartition(".")
        in_nnunet = _within(module, ["nnunetv2"]) and module in sys.modules  # the user's own, beside their trainer
        if not (_within(module, trusted) or in_nnunet) or "__main__" in module:
            raise UserError(
                f"{path} names {name}, but only nn.Module subclasses from {', '.join(trusted)} are built. "
                f"If it is a network class that you trust, pass --trust {module.partition('.')[0]}."
            )
        try:
            found = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError) as error:
            if name == architecture["network_class_name"] and _within(module, _TRUSTED[1:]):
                found = _find("dynamic_network_architectures.architectures", attribute)  # it moved; nnU-Net looks too
            else:
                raise UserError(f"{path} names {name}, which is not installed. Install it.") from error
        is_module = isinstance(found, type) and issubclass(found, nn.Module)
        if not is_module or not _within(found.__module__, [*trusted, "nnunetv2"]):
            raise UserError(f"{path} names {name}, but only nn.Module subclasses are built. Correct the plans.")


def _find(package: str, name: str) -> Any:
    return recursive_find_python_class(importlib.import_module(package).__path__[0], name, package)


def check_preprocessing(configuration: dict[str, Any], path: Path) -> None:
    """nnU-Net takes any attribute of its modules for these names, even one that they merely imported."""

    def require(name: str, package: str, fits: Any) -> None:
        found = _find(package, name)
        if not _within(getattr(found, "__module__", ""), [package]) or not fits(found):
            raise UserError(f"{path} names {name!r}, which {package} does not define for that use. Install it there.")

    require(configuration["preprocessor_name"], "nnunetv2.preprocessing", lambda found: hasattr(found, "run_case_npy"))
    for scheme in configuration["normalization_schemes"]:
        require(
            scheme,
            "nnunetv2.preprocessing.normalization",
            lambda found: isinstance(found, type) and issubclass(found, ImageNormalization),
        )
    for use in ("data", "seg", "probabilities"):
        require(configuration[f"resampling_fn_{use}"], "nnunetv2.preprocessing.resampling", callable)
    patch = configuration["patch_size"]
    if len(patch) not in (2, 3) or min(patch) < 1 or math.prod(patch) > MAX_PATCH_VOXELS:
        raise UserError(f"{path} has the patch size {patch}; the limit is {MAX_PATCH_VOXELS:,} voxels. Correct it.")
