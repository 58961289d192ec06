"""The studies' second step: every run of `nnunet-unc predict`. A rerun skips what is done.

The results go to results/COHORT/SPLIT/NAME in the working folder. The nodules' `stock` is a five-fold model of stock
nnU-Net. `final`, `logits` and `snapshots_fast` come from five folds that have snapshots: their final checkpoints, the
same with logits averaged, and all 50 snapshots. The runs named five_* take five forward passes a tile.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Run:
    """One result.

    Attributes:
        name: COHORT/SPLIT/NAME. The split `Tr` is predicted out of fold.
        flags: The model and further flags of `predict`.
    """

    name: str
    flags: Sequence[object]


def nodule_runs(lab: Lab) -> list[Run]:
    """Return the runs on the lung nodules."""
    sampled = ["-m", lab.model("nodules", "sampled")]
    stock = ["-m", lab.data / "results" / DATASETS["nodules"] / "nnUNetTrainer__smallPlans__2d"]
    other_seeds = [lab.model("nodules", f"deep_seed{seed}") for seed in range(1, ENSEMBLE_SIZE)]
    methods = {
        "snapshots": [*sampled, "-f", 0],
        "views": [*sampled, "-f", 0, "-chk", FINAL],
        **{
            f"dropout{rate}": ["-m", lab.model("nodules", f"dropout{rate}"), "-f", 0, "--samples", ENSEMBLE_SIZE]
            for rate in DROPOUT_RATES
        },
        "ensemble": [*sampled, *other_seeds, "-f", 0, "-chk", FINAL],
    }
    return [
        Run("nodules/Ts/snapshots_fast", [*sampled, "--fast"]),
        Run("nodules/Ts/final", [*sampled, "-chk", FINAL]),
        Run("nodules/Tr/stock", [*stock, *PROBABILITY]),
        Run("nodules/Cal/stock", stock),
        Run("nodules/Ts/stock", stock),
        Run("nodules/Ts/stock_fast", [*stock, "--fast"]),
        Run("nodules/Ts/stock_logits", [*stock, "--average", "logits", *PROBABILITY]),
        *(Run(f"nodules/Ts/five_{name}", [*model, "--passes", ENSEMBLE_SIZE]) for name, model in methods.items()),
    ]


def other_runs(lab: Lab) -> list[Run]:
    """Return the runs on the hippocampus and on MS lesions."""
    models = {
        "hippocampus": ["-m", lab.model("hippocampus", "sampled")],
        "ms": ["-m", lab.data / "results" / DATASETS["ms"] / "nnUNetTrainer__smallPlans__3d_fullres", "-step_size", 1],
    }
    runs = [Run("hippocampus/Ts/snapshots_fast", [*models["hippocampus"], "--fast"])]
    for cohort, model in models.items():
        final = [*model, "-chk", FINAL]
        runs += [
            Run(f"{cohort}/Ts/final", final),
            Run(f"{cohort}/Ts/final_fast", [*final, "--fast"]),
            Run(f"{cohort}/Ts/logits", [*final, "--average", "logits", *PROBABILITY]),
            Run(f"{cohort}/Tr/final", [*final, *PROBABILITY]),
        ]
    return runs


def images(lab: Lab, cohort: str, split: str) -> Path:
    """Return the folder of a split's images. The MS test scan ms12 is of a training patient, and is left out."""
    folder = lab.raw(cohort) / f"images{split}"
    if (cohort, split) != ("ms", "Ts"):
        return folder
    kept = lab.work / "ms_imagesTs"
    if not kept.exists():
        shutil.copytree(folder, kept, ignore=shutil.ignore_patterns("ms12_*"))
    return kept


def job_of(lab: Lab, run: Run, device: str) -> Job:
    """Return the command that makes a result."""
    cohort, split, _ = run.name.split("/")
    command = ["nnunet-unc", "predict", "-i", images(lab, cohort, split), "-o", f"results/{run.name}", *run.flags]
    command += ["-device", device, "--disable_progress_bar"]
    if split == "Tr":
        command += ["--out-of-fold"]
    return Job(run.name, command)


def main() -> None:
    options = parser(__doc__)
    add_selection(options)
    add_device(options)
    arguments = options.parse_args()
    lab = Lab(arguments)

    runs = nodule_runs(lab) + other_runs(lab)
    lab.run([job_of(lab, run, arguments.device) for run in runs if is_selected(run.name, arguments)])
    lab.exit_if_any_failed()


if __name__ == "__main__":
    main()
