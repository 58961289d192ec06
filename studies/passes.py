"""What fewer forward passes cost, and how well the views of a lone checkpoint find errors.

Run it after `train.py` and `predict.py`, in the same working folder. It makes the few results that they do not, runs
`nnunet-unc report` on each pair or group of results, and prints the tables of docs/studies/passes.md.
"""

from pathlib import Path

import nibabel
import pandas as pd
from lab import DATASETS, FINAL, Job, Lab, add_selection, is_selected, parser

FULL_RUNS = (
    *("nodules/Ts/stock", "nodules/Ts/final", "hippocampus/Ts/final", "ms/Ts/final"),
    *("nodules/Ts/snapshots", "hippocampus/Ts/snapshots", "ms/crops/snapshots"),
)
"""Each is compared with the run of the same name and `_fast`."""
FIVE_FOLD_RUNS = ("nodules/Ts/stock", "hippocampus/Ts/final", "ms/Ts/final")
MS_CASES, MS_CROP = ("ms04", "ms07"), (slice(80, 176), slice(32, 224))
"""The 400 passes of the MS snapshots are run on the middle of each test scan, which has a fifth of its tiles."""
LONE_FLAGS = {"alone": ["--disable_tta"], "mirrors": [], "variations": ["--disable_tta", "--passes", 8]}
PROBABILITY = ["--maps", "probability", "lesions"]


def crop_ms(lab: Lab) -> None:
    """Write the crops of the MS test scans and of their labels."""
    for kind, suffix in (("images", "_0000"), ("labels", "")):
        (lab.work / "ms_crops" / kind).mkdir(parents=True, exist_ok=True)
        for name in (f"{case}{suffix}.nii.gz" for case in MS_CASES):
            scan = nibabel.load(lab.raw("ms") / f"{kind}Ts" / name)
            nibabel.save(scan.slicer[MS_CROP], lab.work / "ms_crops" / kind / name)


def predictions(lab: Lab, device: str) -> list[Job]:
    """Return the jobs for the results that only this study needs."""
    nodules = ["-m", lab.data / "results" / DATASETS["nodules"] / "nnUNetTrainer__smallPlans__2d"]
    ms = ["-m", lab.data / "results" / DATASETS["ms"] / "nnUNetTrainer__smallPlans__3d_fullres", "-step_size", 1]
    inputs = (
        [*nodules, "-i", lab.raw("nodules") / "imagesTs"],
        ["-m", lab.model("hippocampus", "sampled"), "-i", lab.raw("hippocampus") / "imagesTs"],
        [*ms, "-i", "ms_imagesTs"],
    )
    crops = [*ms, "-i", "ms_crops/images", *PROBABILITY]
    flags = {"ms/crops/snapshots": crops, "ms/crops/snapshots_fast": [*crops, "--fast"]}
    for name, model_and_images in zip(FIVE_FOLD_RUNS, inputs, strict=True):
        for kind, more in LONE_FLAGS.items():
            flags[f"{name}_{kind}"] = [*model_and_images, "-chk", FINAL, "-f", 0, *more, *PROBABILITY, "entropy"]
    predict = ["nnunet-unc", "predict", "-device", device, "--disable_progress_bar"]
    return [Job(name, [*predict, "-o", f"results/{name}", *flags[name]]) for name in flags]


def report(lab: Lab, name: str, results: list[str]) -> Job:
    """Return the job that scores results of one cohort and split, with the first as the baseline."""
    cohort, split, _ = results[0].split("/")
    command = ["nnunet-unc", "report", "-i", *(f"results/{result}" for result in results), "-o", f"passes/{name}"]
    command += ["--reference", "ms_crops/labels" if split == "crops" else str(lab.raw(cohort) / "labelsTs")]
    if cohort == "nodules":
        command += ["--cases", str(lab.raw(cohort) / "cases.csv")]
    return Job(f"passes/{name}", command)


def show(path: Path, keys: list[str], metrics: dict[str, str]) -> None:
    """Print some metrics of a report's table as Markdown rows. `metrics` gives the region of each."""
    if not path.exists():  # it was not selected
        return
    table = pd.read_csv(path).set_index(["metric", "region"])
    for key, rows in table.groupby(keys, sort=False):
        cells = [_cell(rows.loc[index]) if index in rows.index else "" for index in metrics.items()]
        print("|", " | ".join([path.parent.name, *key, *cells]), "|")


def _cell(row: pd.Series) -> str:
    interval = f" ({row.low:.4f} to {row.high:.4f})" if pd.notna(row.low) else ""
    return f"{row.value:.4f}{interval}"


def main() -> None:
    options = parser(__doc__)
    add_selection(options)
    options.add_argument("--device", default="cuda")
    arguments = options.parse_args()
    lab = Lab(arguments)
    pairs = {name.replace("/", "-"): [name, f"{name}_fast"] for name in FULL_RUNS}
    groups = {
        f"{name.replace('/', '-')}-lone": [name, *(f"{name}_{kind}" for kind in LONE_FLAGS)] for name in FIVE_FOLD_RUNS
    }
    reports = [report(lab, name, results) for name, results in (pairs | groups).items()]
    crop_ms(lab)
    for jobs in (predictions(lab, arguments.device), reports):
        lab.run([job for job in jobs if is_selected(job.name, arguments)])
    lab.exit_if_any_failed()

    print("--fast minus the full computation: Dice, log loss, and the retention areas of LSU and of pairwise Dice")
    finding = dict.fromkeys(("retention_lesion_lsu", "retention_case_pairwise_dice"), "all")
    for name in pairs:
        metrics = {"dice": "all", "nll": "candidates_union", **finding}
        show(lab.work / "passes" / name / "comparison.csv", ["label"], metrics)
    print("Dice, then the areas of lesions by LSU, entropy and size, and of cases by pairwise Dice, entropy and size")
    measures = ["lesion_lsu", "lesion_mean_entropy", "lesion_voxels"]
    measures += ["case_pairwise_dice", "case_mean_entropy", "case_volume_voxels"]
    metrics = dict.fromkeys(["dice", *(f"retention_{measure}" for measure in measures)], "all")
    for name in groups:
        show(lab.work / "passes" / name / "metrics.csv", ["label", "run"], metrics)


if __name__ == "__main__":
    main()
