"""The studies' second step: every run of `nnunet-unc predict`. A rerun skips what is done.

The results go to results/COHORT/SPLIT/NAME in the working folder. The nodules' `stock` is a five-fold model of stock
nnU-Net. `final` and `snapshots` come from five folds that have snapshots: their final checkpoints, and all 50
snapshots. The runs named five_* take five forward passes a tile.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import nibabel
import numpy as np
from lab import (
    DATASETS,
    DROPOUT_RATES,
    ENSEMBLE_SIZE,
    FINAL,
    Job,
    Lab,
    add_device,
    add_selection,
    is_selected,
    parser,
)

# Some runs leave out maps that no study reads, which changes no figure.
PROBABILITY = ["--maps", "probability", "lesions"]
LONE_FLAGS = {"alone": ["--disable_tta"], "mirrors": [], "variations": ["--disable_tta", "--passes", 8]}
"""The ways in which fold 0's final checkpoint is run on its own."""
SINGLE_FOLDS = [f"hippocampus/Ts/fold{fold}" for fold in range(5)]
MS_CASES = ("ms04", "ms07")
"""The third MS test scan, ms12, is of a training patient."""
MS_PARTS = {"Ts": np.s_[:, :], "Crops": np.s_[80:176, 32:224]}
"""The 400 passes of the MS snapshots are run on the middle of each test scan, which has a fifth of its tiles."""


@dataclass(frozen=True)
class Run:
    """One result.

    Attributes:
        name: COHORT/SPLIT/NAME. The split `Tr` is predicted out of fold.
        flags: The model and further flags of `predict`.
    """

    name: str
    flags: Sequence[object]


def five_fold_runs(name: str, model: Sequence[object]) -> list[Run]:
    """Return the run of five final checkpoints, its run out of fold, and the runs that it is compared with."""
    lone = [*model, "-f", 0, *PROBABILITY, "entropy"]
    return [
        Run(name, model),
        Run(name.replace("/Ts/", "/Tr/"), [*model, *PROBABILITY]),
        Run(f"{name}_fast", [*model, "--fast"]),
        Run(f"{name}_logits", [*model, "--average", "logits", *PROBABILITY]),
        *(Run(f"{name}_{kind}", [*lone, *flags]) for kind, flags in LONE_FLAGS.items()),
    ]


def snapshot_runs(cohort: str, model: Sequence[object]) -> list[Run]:
    """Return the runs of all 50 snapshots."""
    return [
        Run(f"{cohort}/Ts/snapshots", model),
        Run(f"{cohort}/Ts/snapshots_fast", [*model, "--fast"]),
        Run(f"{cohort}/Tr/snapshots", [*model, *PROBABILITY]),
    ]


def nodule_runs(lab: Lab) -> list[Run]:
    """Return the runs on the lung nodules."""
    sampled = ["-m", lab.model("nodules", "sampled")]
    final = [*sampled, "-chk", FINAL]
    stock = ["-m", lab.data / "results" / DATASETS["nodules"] / "nnUNetTrainer__smallPlans__2d"]
    other_seeds = [lab.model("nodules", f"deep_seed{seed}") for seed in range(1, ENSEMBLE_SIZE)]
    methods = {
        "snapshots": sampled,
        "views": final,
        **{
            f"dropout{rate}": ["-m", lab.model("nodules", f"dropout{rate}"), "--samples", ENSEMBLE_SIZE]
            for rate in DROPOUT_RATES
        },
        "ensemble": [*sampled, *other_seeds, "-chk", FINAL],
    }
    return [
        *snapshot_runs("nodules", sampled),
        Run("nodules/Ts/final", final),
        Run("nodules/Tr/final", [*final, *PROBABILITY]),
        Run("nodules/Cal/stock", stock),
        Run("nodules/Cal/stock_fast", [*stock, "--fast"]),
        *five_fold_runs("nodules/Ts/stock", stock),
        *(
            Run(f"nodules/{split}/five_{name}", [*model, "-f", 0, "--passes", ENSEMBLE_SIZE])
            for split in ("Ts", "Cal")
            for name, model in methods.items()
        ),
    ]


def glioma_runs(lab: Lab) -> list[Run]:
    """Return the runs on the gliomas."""
    stock = ["-m", lab.data / "results" / DATASETS["gliomas"] / "nnUNetTrainer__smallPlans__2d"]
    return [
        *(Run(f"gliomas/{split}/stock", stock) for split in ("Cal", "Ts", "Tr")),
        *(Run(f"gliomas/{split}/stock_fast", [*stock, "--fast"]) for split in ("Cal", "Ts")),
    ]


def other_runs(lab: Lab) -> list[Run]:
    """Return the runs on the hippocampus and on MS lesions."""
    hippocampus = ["-m", lab.model("hippocampus", "sampled")]
    ms = ["-m", lab.data / "results" / DATASETS["ms"] / "nnUNetTrainer__smallPlans__3d_fullres", "-step_size", 1]
    return [
        *snapshot_runs("hippocampus", hippocampus),
        *five_fold_runs("hippocampus/Ts/final", [*hippocampus, "-chk", FINAL]),
        *(Run(name, [*hippocampus, "-chk", FINAL, "-f", name[-1], *PROBABILITY]) for name in SINGLE_FOLDS),
        Run("ms/Crops/snapshots", [*ms, *PROBABILITY]),
        Run("ms/Crops/snapshots_fast", [*ms, "--fast", *PROBABILITY]),
        Run("ms/Crops/final", [*ms, "-chk", FINAL, *PROBABILITY]),
        *five_fold_runs("ms/Ts/final", [*ms, "-chk", FINAL]),
    ]


def write_ms_test_cases(lab: Lab) -> None:
    """Write the images and the references of the two MS test patients, whole and cropped."""
    for (split, part), (kind, suffix) in itertools.product(MS_PARTS.items(), (("images", "_0000"), ("labels", ""))):
        folder = lab.files(f"ms/{split}", kind)
        folder.mkdir(parents=True, exist_ok=True)
        for name in (f"{case}{suffix}.nii.gz" for case in MS_CASES):
            if not (folder / name).exists():
                nibabel.save(nibabel.load(lab.raw("ms") / f"{kind}Ts" / name).slicer[part], folder / name)


def job_of(lab: Lab, run: Run, device: str) -> Job:
    """Return the command that makes a result."""
    command = ["nnunet-unc", "predict", "-i", lab.files(run.name, "images"), "-o", f"results/{run.name}", *run.flags]
    command += ["-device", device, "--disable_progress_bar"]
    if "/Tr/" in run.name:
        command += ["--out-of-fold"]
    return Job(run.name, command)


def main() -> None:
    options = parser(__doc__)
    add_selection(options)
    add_device(options)
    arguments = options.parse_args()
    lab = Lab(arguments)

    write_ms_test_cases(lab)
    runs = nodule_runs(lab) + glioma_runs(lab) + other_runs(lab)
    lab.run([job_of(lab, run, arguments.device) for run in runs if is_selected(run.name, arguments)])
    lab.exit_if_any_failed()


if __name__ == "__main__":
    main()
