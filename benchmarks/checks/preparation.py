"""Planning and preprocessing the hippocampus, and shortening each trainer's preset."""

import json
import shutil
import subprocess

from measure import script

from checks.step import Step, python_call
from checks.workspace import CONFIGURATION, DATASET, TRAINERS, Scale, Workspace, cores

_SEEDED = ("CyclicSampling", "Dropout", "SmallLesionDropout")
"""With a seed our own data loader runs, and without one nnU-Net's. Both should meet the device."""


def step(workspace: Workspace) -> Step:
    """Return the step, whose share of the time is generous: all trainings need it, and it meets cold caches."""
    return Step("preprocessing", python_call(prepare, workspace), 90, workspace.environment(OMP_NUM_THREADS=1))


def training_settings(trainer: str, scale: Scale) -> dict[str, object]:
    """Return the settings that fit a trainer's schedule into the scale's epochs. Its other settings stay."""
    settings = {"epochs": scale.epochs, "iterations_per_epoch": scale.iterations, "validation_iterations": 5}
    if trainer in _SEEDED:
        settings |= {"seed": 0}
    if trainer in ("CheckpointSampling", "CyclicSampling", "SmallLesion"):
        settings |= {"snapshots": 2}
    if trainer == "CyclicSampling":
        settings |= {"cycles": 2}
    if trainer.startswith("SmallLesion"):
        # Half the iterations, since the batches are larger and Adam learns sooner. The epochs are short, since the
        # normalised focal loss does most of its falling in the first few dozen iterations.
        iterations = scale.iterations // 4
        settings |= {"epochs": 2 * scale.epochs, "iterations_per_epoch": iterations}
        settings |= {"warmup_iterations": 3 * iterations}
    return {**settings, **scale.settings}


def prepare(workspace: Workspace) -> None:
    """Preprocess a copy of the dataset with nnU-Net's command, and write a configuration for each trainer."""
    import nnunet_unc

    cases = _copy_dataset(workspace)
    workers = str(min(4, max(1, cores() // 2)))
    flags = ["-d", "4", "-c", CONFIGURATION, "-np", workers, "-npfp", workers, *workspace.scale.planner_flags]
    subprocess.run([script("nnUNetv2_plan_and_preprocess"), *flags], check=True)
    validation = cases[::10]
    split = {"train": [case for case in cases if case not in validation], "val": validation}
    # Otherwise each training would write this file while the others read it.
    (workspace.preprocessed / "splits_final.json").write_text(json.dumps([split]))
    for trainer in TRAINERS:
        settings = training_settings(trainer, workspace.scale)
        nnunet_unc.configure(DATASET, CONFIGURATION, trainer, settings, trainer=f"nnUNetTrainer{trainer}")


def _copy_dataset(workspace: Workspace) -> list[str]:
    """Copy the scale's number of training cases to nnUNet_raw, and return their names."""
    raw = workspace.folder / "raw" / DATASET
    labels = sorted(workspace.dataset.glob("labelsTr/[!.]*.nii.gz"))[: workspace.scale.training_cases]
    cases = [label.name.removesuffix(".nii.gz") for label in labels]
    for folder, ending in (("imagesTr", "_0000.nii.gz"), ("labelsTr", ".nii.gz")):
        (raw / folder).mkdir(parents=True)
        for case in cases:
            shutil.copyfile(workspace.dataset / folder / f"{case}{ending}", raw / folder / f"{case}{ending}")
    description = json.loads((workspace.dataset / "dataset.json").read_text())
    (raw / "dataset.json").write_text(json.dumps(description | {"numTraining": len(cases)}))
    return cases
