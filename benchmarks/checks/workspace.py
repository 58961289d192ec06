"""The sizes of the check, and the temporary folder and the environment that its steps share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from network import SIZES, Size

DATASET = "Dataset004_Hippocampus"
CONFIGURATION = "3d_fullres"
TRAINERS = ("CheckpointSampling", "CyclicSampling", "Focal", "Dropout", "SmallLesion", "SmallLesionDropout")
"""Our trainers' names without "nnUNetTrainer". Each also names the configuration that has its settings."""


@dataclass(frozen=True)
class Scale:
    """How much work the check does.

    Attributes:
        description: Its words in the report.
        training_cases: The most cases that are preprocessed. A tenth of them is for validation.
        planner_flags: Flags of `nnUNetv2_plan_and_preprocess`.
        epochs: The epochs of each training.
        iterations: The iterations of an epoch.
        settings: Further settings of every training.
        min_pseudo_dice: What a training must reach. An untrained network has less than 0.1.
        compared_scans: The number of test scans that are compared with stock nnU-Net.
        timed_scans: The number of hippocampus scans that are timed.
        brain: The larger network that is timed, and its synthetic scans.
    """

    description: str
    training_cases: int
    planner_flags: tuple[str, ...]
    epochs: int
    iterations: int
    settings: Mapping[str, object]
    min_pseudo_dice: float
    compared_scans: int
    timed_scans: int
    brain: Size


FULL = Scale(
    description="the planner's sizes",
    training_cases=100,
    planner_flags=(),
    epochs=8,
    iterations=125,  # SGD needs some 500 iterations to tell the two classes apart
    settings={},
    min_pseudo_dice=0.5,  # which one class alone cannot reach
    compared_scans=3,
    timed_scans=20,
    brain=replace(SIZES["brain"], scans=3),
)
SMALL = Scale(
    description="small networks and Adam (a rehearsal, whose timings mean nothing)",
    training_cases=20,
    planner_flags=("-overwrite_target_spacing", "2", "2", "2"),
    epochs=4,
    iterations=80,
    settings={"features": [8, 16, 32], "batch_size": 2, "optimizer": "adam", "seed": 0},
    min_pseudo_dice=0.2,
    compared_scans=2,
    timed_scans=2,
    brain=Size(patch=(16, 16, 16), stages=3, shape=(16, 20, 16), scans=2),
)


@dataclass(frozen=True)
class Workspace:
    """Where and how the steps run.

    Attributes:
        folder: The temporary folder.
        dataset: The raw dataset, which is only read.
        device: "cuda" or "cpu".
        scale: The sizes.
        jobs: The number of untimed steps that run at once.
    """

    folder: Path
    dataset: Path
    device: str
    scale: Scale
    jobs: int

    @property
    def preprocessed(self) -> Path:
        """The dataset's folder in nnUNet_preprocessed."""
        return self.folder / "preprocessed" / DATASET

    def model(self, trainer: str) -> Path:
        """Return the model folder of one of `TRAINERS`."""
        return self.folder / "results" / DATASET / f"nnUNetTrainer{trainer}__nnUNetPlans__{trainer}"

    def test_scans(self, count: int) -> list[Path]:
        """Return the first images of the test set."""
        return sorted(self.dataset.glob("imagesTs/[!.]*_0000.nii.gz"))[:count]

    def environment(self, **variables: object) -> dict[str, str]:
        """Return a step's environment. The user's own nnU-Net folders and settings are left out."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("nnUNet_")}
        environment |= {f"nnUNet_{name}": str(self.folder / name) for name in ("raw", "preprocessed", "results")}
        environment |= {"nnUNet_compile": "false", "PYTHONUNBUFFERED": "1"}
        return environment | {name: str(value) for name, value in variables.items()}


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
