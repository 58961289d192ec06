"""What fewer forward passes cost, and how well the views of a lone checkpoint find errors.

Run its steps in order, after `train.py` and `predict.py` in the same working folder:

train    a 3D model of the hippocampus, since a 3D network has eight mirrors to save on and a 2D one only four
predict  the runs that `predict.py` does not make
score    `nnunet-unc report` on each pair or group of runs, and the tables of docs/studies/passes.md
"""

from pathlib import Path

import pandas as pd
from lab import DATASETS, FINAL, TRAINER, Job, Lab, parser
from predict import Run, jobs_of

SETTINGS_3D = "features=8,16,32,32 batch_size=2 epochs=40 iterations_per_epoch=25 validation_iterations=1"
SETTINGS_3D += " optimizer=adam learning_rate=0.005 seed=0"
FULL_RUNS = (
    *("nodules/Ts/stock", "nodules/Ts/final", "hippocampus/Ts/final", "hippocampus/Ts/final3d", "ms/Ts/final"),
    *("nodules/Ts/snapshots", "hippocampus/Ts/snapshots", "hippocampus/Ts/snapshots3d", "ms/Ts/snapshots"),
    *("ms/Tr/snapshots", "nodules/Ts/dropout"),
)
"""Each is compared with the run of the same name and `_fast`."""
FIVE_FOLD_RUNS = ("nodules/Ts/stock", "hippocampus/Ts/final3d", "ms/Ts/final")
LONE_FLAGS = {"alone": ["--disable_tta"], "mirrors": [], "variations": ["--disable_tta", "--passes", 8]}
PROBABILITY = ["--maps", "probability", "lesions"]


def train(lab: Lab, device: str) -> None:
    """Train five folds with snapshots."""
    dataset = DATASETS["hippocampus"]
    plan = ["nnUNetv2_plan_and_preprocess", "-d", 4, "-c", "3d_fullres", "-np", 2, "-npfp", 2]
    configure = ["nnunet-unc", "configure", "-d", dataset, "-c", "3d_fullres", "--name", "sampled3d"]
    lab.run([Job("hippocampus/preprocess3d", plan)])
    lab.run([Job("hippocampus/configure-sampled3d", [*configure, "--set", *SETTINGS_3D.split()])])
    lab.run(
        [
            Job(
                f"hippocampus/train-sampled3d-{fold}",
                ["nnUNetv2_train", dataset, "sampled3d", fold, "-tr", TRAINER, "-device", device, "--c"],
                stop_at=lab.model("hippocampus", "sampled3d") / f"fold_{fold}" / FINAL,
                environment={"nnUNet_n_proc_DA": "0"},
            )
            for fold in range(5)
        ]
    )


def runs(lab: Lab) -> list[Run]:
    """Return the runs that only this study needs, the longest first."""
    hippocampus = ["-m", lab.model("hippocampus", "sampled3d")]
    ms = ["-m", lab.data / "results" / DATASETS["ms"] / "nnUNetTrainer__smallPlans__3d_fullres", "-step_size", 1]
    nodules = ["-m", lab.data / "results" / DATASETS["nodules"] / "nnUNetTrainer__smallPlans__2d"]
    with_fast = {
        "ms/Tr/snapshots": [*ms, *PROBABILITY],
        "hippocampus/Ts/snapshots3d": [*hippocampus, *PROBABILITY],
        "nodules/Ts/dropout": ["-m", lab.model("nodules", "dropout0.1"), "-f", 0, *PROBABILITY],
        "hippocampus/Ts/final3d": [*hippocampus, "-chk", FINAL],
    }
    chosen = [Run(name, flags) for name, flags in with_fast.items()]
    chosen += [Run(f"{name}_fast", [*flags, "--fast"]) for name, flags in with_fast.items()]
    for name, model in zip(FIVE_FOLD_RUNS, (nodules, hippocampus, ms), strict=True):
        for kind, flags in LONE_FLAGS.items():
            chosen.append(Run(f"{name}_{kind}", [*model, "-chk", FINAL, "-f", 0, *flags, *PROBABILITY, "entropy"]))
    return chosen


def report(lab: Lab, name: str, results: list[str]) -> Job:
    """Return the job that scores results of one cohort and split, with the first as the baseline."""
    cohort, split, _ = results[0].split("/")
    command = ["nnunet-unc", "report", "-i", *(f"results/{result}" for result in results), "-o", f"passes/{name}"]
    command += ["--reference", str(lab.raw(cohort) / f"labels{split}")]
    if cohort == "nodules":
        command += ["--cases", str(lab.raw(cohort) / "cases.csv")]
    return Job(f"passes/{name}", command)


def show(path: Path, keys: list[str], metrics: dict[str, str]) -> None:
    """Print some metrics of a report's table as Markdown rows. `metrics` gives the region of each."""
    table = pd.read_csv(path).set_index(["metric", "region"])
    for key, rows in table.groupby(keys, sort=False):
        cells = [_cell(rows.loc[index]) if index in rows.index else "" for index in metrics.items()]
        print("|", " | ".join([path.parent.name, *key, *cells]), "|")


def _cell(row: pd.Series) -> str:
    interval = f" ({row.low:.4f} to {row.high:.4f})" if pd.notna(row.low) else ""
    return f"{row.value:.4f}{interval}"


def score(lab: Lab) -> None:
    """Report on the runs, and print the tables."""
    pairs = {name.replace("/", "-"): [name, f"{name}_fast"] for name in FULL_RUNS}
    groups = {
        f"{name.replace('/', '-')}-lone": [name, *(f"{name}_{kind}" for kind in LONE_FLAGS)] for name in FIVE_FOLD_RUNS
    }
    lab.run([report(lab, name, results) for name, results in (pairs | groups).items()])
    lab.exit_if_any_failed()
    finding = dict.fromkeys(("retention_lesion_lsu", "retention_case_pairwise_dice"), "all")
    print("--fast minus the full computation: Dice, log loss, and the areas of LSU and of pairwise Dice")
    for name in pairs:
        metrics = {"dice": "all", "nll": "candidates_union", **finding}
        show(lab.work / "passes" / name / "comparison.csv", ["label"], metrics)
    print("Dice, then the areas of lesions by LSU, entropy and size, and of cases by pairwise Dice, entropy and size")
    measures = ["lesion_lsu", "lesion_mean_entropy", "lesion_voxels", "case_pairwise_dice", "case_mean_entropy"]
    metrics = dict.fromkeys(["dice", *(f"retention_{measure}" for measure in [*measures, "case_volume_voxels"])], "all")
    for name in groups:
        show(lab.work / "passes" / name / "metrics.csv", ["label", "run"], metrics)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("step", choices=["train", "predict", "score"])
    options.add_argument("--device", default="cuda")
    arguments = options.parse_args()
    lab = Lab(arguments)
    if arguments.step == "train":
        train(lab, arguments.device)
    elif arguments.step == "predict":
        lab.run([job for run in runs(lab) for job in jobs_of(lab, run, arguments.device)])
    else:
        score(lab)
    lab.exit_if_any_failed()


if __name__ == "__main__":
    main()
