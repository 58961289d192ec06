"""Short trainings of each recipe beside stock nnU-Net at the same budget: does it learn, and what does an epoch cost?

    python benchmarks/trainers.py RAW_DATASET WORK_DIR

RAW_DATASET is an nnU-Net raw dataset with imagesTs and labelsTs. Every recipe gets the same small network, iterations
and batch, on fold 0, and starts from the same seed. The patch size suits thick-slice brain MRI.

Augmentation makes epochs vary by more than a trainer adds. So with --overhead, a network of the planner's usual widths
takes one real step, whose batch and result then stand for all others: what is left is the trainer's own work.
"""

import argparse
import contextlib
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import nnunet_unc

BUDGET = {"epochs": 24, "iterations_per_epoch": 25, "validation_iterations": 5}
NETWORK = {"features": [16, 32, 48, 48], "patch_size": [4, 96, 96], "batch_size": 2}
SMALL_LESION = {"warmup_iterations": 50, "plateau_patience": 2}  # scaled to the budget
RECIPES = {
    "stock": ("nnUNetTrainer", {}),
    "checkpoints": ("nnUNetTrainerCheckpointSampling", {"snapshots": 2}),
    "focal": ("nnUNetTrainerFocal", {}),
    "dropout": ("nnUNetTrainerDropout", {}),
    "small-lesion": ("nnUNetTrainerSmallLesion", SMALL_LESION),
}


def _take_one_step_only() -> None:
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    def once(step: Any) -> Any:
        return lambda self, batch: vars(self).get(step) or vars(self).setdefault(step, step(self, batch))

    loaders = nnUNetTrainer.get_dataloaders
    nnUNetTrainer.get_dataloaders = lambda self: [itertools.repeat(next(loader)) for loader in loaders(self)]
    nnUNetTrainer.train_step = once(nnUNetTrainer.train_step)
    nnUNetTrainer.validation_step = once(nnUNetTrainer.validation_step)


def overhead(dataset: str, device: str, work: Path) -> None:
    _take_one_step_only()
    BUDGET.update(epochs=41, iterations_per_epoch=250, validation_iterations=50)
    NETWORK.update(features=[32, 64, 128, 256, 320, 320], patch_size=[8, 128, 128])
    RECIPES["checkpoints"][1].update(snapshots=21)
    for name in ("stock", "checkpoints"):
        with (work / f"{name}.txt").open("w") as log, contextlib.redirect_stdout(log):
            seconds = train(dataset, name, device)[1]
        early, late = np.median(seconds[:20]), np.median(seconds[20:])
        print(f"{name:14} {early:.3f} s an epoch, and {late:.3f} s in those that keep a snapshot", flush=True)


def train(dataset: str, name: str, device: str) -> tuple[Path, np.ndarray]:
    """The model's folder, and the seconds from each epoch's start to the next. Skips the final validation."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    from nnunet_unc.io.files import read_json, write_json
    from nnunet_unc.io.nnunet.dataset import Dataset
    from nnunet_unc.io.nnunet.folders import resolve_configuration
    from nnunet_unc.models.plans import apply_settings
    from nnunet_unc.settings import TrainingSettings

    trainer_name, settings = RECIPES[name]
    if name == "stock":  # it reads no settings, so the network goes into its plans
        path = Path(os.environ["nnUNet_preprocessed"], dataset, "nnUNetPlans.json")
        plans = read_json(path)
        planned = resolve_configuration(plans, "3d_fullres", path)
        changes = apply_settings(planned, TrainingSettings(**NETWORK), Dataset.read(path.parent).labels, path)
        plans["configurations"][name] = {"inherits_from": "3d_fullres", **changes}
        write_json(path, plans)
    else:
        merged = {**BUDGET, **NETWORK, **settings}
        nnunet_unc.configure(dataset, "3d_fullres", name, merged, trainer=trainer_name, overwrite=True)
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # stock has no setting for it
        seed(0)
    trainer = get_trainer_from_args(dataset, name, 0, trainer_name, device=torch.device(device))
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = BUDGET.values()
    trainer.run_training()
    return Path(trainer.output_folder_base), np.diff(trainer.logger.get_value("epoch_start_timestamps", step=None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=list(RECIPES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--overhead", action="store_true")
    arguments = parser.parse_args()
    raw, work = arguments.raw.absolute(), arguments.work.absolute()
    os.environ.update(
        nnUNet_raw=str(raw.parent), nnUNet_preprocessed=str(work / "pre"), nnUNet_results=str(work / "res")
    )
    if not (work / "pre" / raw.name / "gt_segmentations").is_dir():
        (work / "pre").mkdir(parents=True, exist_ok=True)
        plan = [Path(sys.executable).with_name("nnUNetv2_plan_and_preprocess"), "-d", raw.name[7:10]]
        subprocess.run([*plan, "-c", "3d_fullres", "-np", "1", "-npfp", "1"], check=True, capture_output=True)
    if arguments.device == "cpu":
        os.environ["nnUNet_n_proc_DA"] = "0"
    if arguments.overhead:
        overhead(raw.name, arguments.device, work)
        return
    for name in arguments.recipes:
        with (work / f"{name}.txt").open("w") as log, contextlib.redirect_stdout(log):
            model, seconds = train(raw.name, name, arguments.device)
        ensemble = nnunet_unc.Ensemble(model, device=arguments.device, step_size=1, samples=0, tune_process=True)
        nnunet_unc.predict(ensemble, raw / "imagesTs", work / name, overwrite=True)
        page = nnunet_unc.write_report(work / name, raw / "labelsTs", work / f"{name}-report")
        cases = pd.read_csv(page.with_name("cases.csv"))
        dice = ", ".join(f"{row.case} {row.dice:.2f}" for row in cases.itertuples())
        print(f"{name:14} Dice {dice}; {np.median(seconds):.2f} s an epoch", flush=True)


if __name__ == "__main__":
    main()
