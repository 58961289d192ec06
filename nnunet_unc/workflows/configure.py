"""Write trainer settings into a dataset's plans, as a configuration that inherits from another."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import read_json, write_json
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.folders import dataset_folder, resolve_configuration, seed_name, seed_of
from nnunet_unc.models.plans import apply_settings
from nnunet_unc.settings import KEY, TRAINERS, resolve_settings

MAX_SEEDS = 1000


def configure(
    dataset: str | int,
    configuration: str,
    name: str,
    settings: Mapping[str, Any],
    *,
    seeds: int | None = None,
    trainer: str = "nnUNetTrainerCheckpointSampling",
    plans: str = "nnUNetPlans",
    overwrite: bool = False,
) -> list[str]:
    """Add the configuration `name` to the plans in nnUNet_preprocessed, and return the names to train, in order.

    For a stage of a cascade the other stage is written too, with the same settings.

    Args:
        dataset: the dataset's number or name.
        configuration: the configuration to inherit from, such as "3d_fullres".
        name: the name of the new configuration.
        settings: trainer settings by name, such as {"epochs": 20}.
        seeds: write one configuration for each of so many members of a deep ensemble.
        trainer: the trainer against whose preset the settings are checked.
        plans: the name of the plans file.
        overwrite: replace a configuration of this name that `configure` wrote before.
    """
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*(_[A-Za-z0-9.-]+)*", name):
        raise UserError(f"{name!r} cannot be part of a model's folder name. Use letters, digits, -, . and single _.")
    if trainer not in TRAINERS:
        raise UserError(f"Only our trainers read these settings. Choose -tr from: {', '.join(TRAINERS)}.")
    if seeds is not None and not 2 <= seeds <= MAX_SEEDS:
        raise UserError(f"--seeds must be from 2 to {MAX_SEEDS}, not {seeds}.")
    if seeds and "seed" in settings:
        raise UserError("--seeds gives each member its seed. Leave seed= out.")
    folder = dataset_folder("nnUNet_preprocessed", dataset)
    path = folder / f"{plans}.json"
    labels = Dataset.read(folder).labels
    members = {name: dict(settings)}
    if seeds:
        members = {seed_name(name, seed): {**settings, "seed": seed} for seed in range(seeds)}
    remedy = "Run nnUNetv2_plan_and_preprocess first, or name other plans with -p."
    read_json(path, remedy)  # a mistyped name should not leave a lock file
    with FileLock(path.resolve().with_name(f".{path.resolve().name}.lock")):  # other calls may change the plans too
        content = read_json(path, remedy)
        added: dict[str, dict[str, Any]] = {}
        for member, overrides in members.items():
            added |= _configurations(content, configuration, member, overrides, trainer, labels, path)
        content["configurations"] = _without_replaced(content["configurations"], added, name, path, overwrite) | added
        for written in content["configurations"]:
            resolve_configuration(content, written, path)  # nothing may inherit from itself or from what is gone
        write_json(path, content)
    return list(added)


def _configurations(
    plans: Mapping[str, Any],
    base: str,
    name: str,
    overrides: Mapping[str, Any],
    trainer: str,
    labels: LabelScheme,
    path: Path,
) -> dict[str, dict[str, Any]]:
    """Return the configuration `name` that inherits from `base`, after that of its previous stage if it has one."""
    previous_stage = resolve_configuration(plans, base, path).get("previous_stage")
    parents = {f"{name}_lowres": previous_stage, name: base} if previous_stage else {name: base}
    added: dict[str, dict[str, Any]] = {}
    for stage_name, parent_name in parents.items():
        parent = resolve_configuration(plans, parent_name, path)
        merged = {**parent.get(KEY, {}), **overrides}  # nnU-Net's inheritance would drop the parent's
        resolved = resolve_settings(TRAINERS[trainer], merged, "--set")
        apply_settings(parent, resolved, labels, "--set")
        added[stage_name] = {"inherits_from": parent_name, KEY: resolved.model_dump(mode="json", include=set(merged))}
        if parent.get("next_stage"):
            added[stage_name]["next_stage"] = name if stage_name != name else None
    if previous_stage:
        added[name]["previous_stage"] = f"{name}_lowres"
    return added


def _without_replaced(
    existing: Mapping[str, Any], added: Mapping[str, Any], name: str, path: Path, overwrite: bool
) -> dict[str, Any]:
    """Return the existing configurations without those of `name`, its seeds and its stages that now differ."""
    family = [
        old for old in existing if (stem := old.removesuffix("_lowres")) == name or seed_of(stem, name) is not None
    ]
    for old in family:
        if KEY not in existing[old] and (old in added or old == name):
            raise UserError(
                f"{path} has a configuration {old!r} that this command did not write. Choose another --name."
            )
    replaced = [old for old in family if KEY in existing[old] and existing[old] != added.get(old)]
    if replaced and not overwrite:
        raise UserError(f"{path} has {replaced[0]!r} with other settings. Choose another --name, or pass --overwrite.")
    return {old: value for old, value in existing.items() if old not in replaced}
