"""Write trainer settings into a dataset's plans, as a configuration that inherits from another."""

import re
from collections.abc import Mapping
from typing import Any

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import read_json, write_json
from nnunet_unc.io.nnunet import Dataset, dataset_folder, resolve_configuration, seed_name, seed_of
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

    The settings are checked against the preset of `trainer`. With `seeds`, there is one configuration for each member
    of a deep ensemble. For a stage of a cascade the other stage is written too, with the same settings.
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
    content = read_json(path, "Run nnUNetv2_plan_and_preprocess first, or name other plans with -p.")
    labels = Dataset.read(folder).labels
    chosen = resolve_configuration(content, configuration, path)
    stages = [stage for stage in (chosen.get("previous_stage"), configuration) if stage]
    members = (
        {seed_name(name, seed): {**settings, "seed": seed} for seed in range(seeds)} if seeds else {name: settings}
    )

    added: dict[str, dict[str, Any]] = {}
    for member, overrides in members.items():
        names = [f"{member}_lowres", member][-len(stages) :]
        for stage, stage_name in zip(stages, names, strict=True):
            parent = resolve_configuration(content, stage, path)
            merged = {**parent.get(KEY, {}), **overrides}  # nnU-Net's inheritance would drop the parent's
            resolved = resolve_settings(TRAINERS[trainer], merged, "--set")
            apply_settings(parent, resolved, labels, "--set")
            added[stage_name] = {"inherits_from": stage, KEY: resolved.model_dump(mode="json", include=set(merged))}
            if parent.get("next_stage"):
                added[stage_name]["next_stage"] = member if stage_name != member else None
        if len(stages) == 2:
            added[member]["previous_stage"] = names[0]

    existing = content["configurations"]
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
    content["configurations"] = {old: value for old, value in existing.items() if old not in replaced} | added
    for written in content["configurations"]:
        resolve_configuration(content, written, path)  # nothing may inherit from itself or from what is gone
    write_json(path, content)
    return list(added)
