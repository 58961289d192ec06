"""How nnU-Net names the folders of datasets, models and folds, and how its plans inherit."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import listing, read_json

FINAL = "checkpoint_final.pth"
COPY_FROM_MODEL = "Copy it from the model's folder in nnUNet_results."


def dataset_folder(variable: str, dataset: str | int) -> Path:
    """Find the folder of a dataset.

    Args:
        variable: The environment variable that names the root folder, such as "nnUNet_results".
        dataset: The number of the dataset, or its full name.
    """
    root = os.environ.get(variable)
    if not root:
        raise UserError(f"The environment variable {variable} is not set. Set it as for nnU-Net.")
    folders = [path for path in listing(Path(root)) if path.is_dir()]
    if str(dataset).isdecimal():
        matches = [path for path in folders if path.name.startswith(f"Dataset{int(dataset):03d}_")]
    else:
        matches = [path for path in folders if path.name == dataset]
    if len(matches) != 1:
        names = ", ".join(path.name for path in matches or folders) or "nothing"
        raise UserError(f"{root} ({variable}) has {len(matches)} datasets that match {dataset}. Choose from: {names}.")
    return matches[0]


def resolve_configuration(plans: Mapping[str, Any], name: str, path: Path) -> dict[str, Any]:
    """Return the configuration `name` with all that it inherits. `path` is the plans file, for messages.

    As in nnU-Net, a key replaces its parent's value whole.
    """
    configurations = plans.get("configurations", {})
    resolved: dict[str, Any] = {}
    visited = []
    parent: str | None = name
    while parent is not None:
        if parent in visited:
            raise UserError(f"{path}: the configuration {parent!r} inherits from itself. Correct inherits_from.")
        if parent not in configurations:
            raise UserError(f"{path} has no configuration {parent!r}. Choose from: {', '.join(configurations)}.")
        visited.append(parent)
        resolved = {**configurations[parent], **resolved}
        parent = configurations[parent].get("inherits_from")
    return resolved


def model_folders(
    dataset: str | int, configuration: str, trainer: str = "nnUNetTrainer", plans: str = "nnUNetPlans"
) -> list[Path]:
    """Find a trained model in nnUNet_results, as nnU-Net's options -d, -c, -tr and -p do.

    Args:
        dataset: The number of the dataset, or its full name.
        configuration: The name of the configuration, such as "3d_fullres", or that of a deep ensemble.
        trainer: The name of the trainer class.
        plans: The name of the plans.

    Returns:
        The model's folder or, for a deep ensemble, one folder for each seed in rising order.
    """
    folder = dataset_folder("nnUNet_results", dataset) / f"{trainer}__{plans}__{configuration}"
    siblings = listing(folder.parent)
    trained_seeds = [path for path in siblings if seed_of(path.name, folder.name) is not None]
    if trained_seeds:
        return _deep_ensemble_folders(folder, configuration, trained_seeds)
    if not folder.is_dir():
        names = ", ".join(path.name for path in siblings if "__" in path.name) or "none"
        raise UserError(f"There is no model {folder}. Set -tr, -p and -c to match TRAINER__PLANS__CONFIG: {names}.")
    return [folder]


def _deep_ensemble_folders(folder: Path, configuration: str, trained_seeds: list[Path]) -> list[Path]:
    """Return the folder of each seed of the deep ensemble `folder`, and refuse it if a planned seed is missing."""
    if folder.is_dir():
        raise UserError(f"{folder} is a model and the name of a deep ensemble. Name the folders with -m.")
    planned = read_json(trained_seeds[0] / "plans.json", COPY_FROM_MODEL).get("configurations", {})
    seeds = {seed_of(name, configuration) for name in planned}
    seeds |= {seed_of(path.name, folder.name) for path in trained_seeds}
    ordered = sorted(seed for seed in seeds if seed is not None)
    folders = [folder.with_name(seed_name(folder.name, seed)) for seed in ordered]
    if missing := [path.name for path in folders if not path.is_dir()]:
        raise UserError(
            f"The deep ensemble in {folder.parent} lacks {', '.join(missing)}. "
            f"Train them, or name the seeds to use: -c {seed_name(configuration, 0)} ..."
        )
    return folders


def seed_name(ensemble: str, seed: int) -> str:
    """Return the name of the configuration, or of the folder, of one seed of a deep ensemble."""
    return f"{ensemble}_seed{seed}"


def seed_of(name: str, ensemble: str) -> int | None:
    """Return the seed that `seed_name` put into `name`, or None if `name` is no seed of `ensemble`."""
    match = re.fullmatch(re.escape(ensemble) + "_seed([0-9]+)", name)
    return int(match[1]) if match else None


def fold_name(folder: Path) -> str | None:
    """Return "3" for a folder named fold_3 and "all" for fold_all, or None for any other name."""
    match = re.fullmatch(r"fold_([0-9]+|all)", folder.name)
    return match[1] if match else None
