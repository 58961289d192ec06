"""What fewer forward passes cost, and how well the views of a lone checkpoint find errors.

Run it after `train.py` and `predict.py`, in the same working folder. It makes the few results that they do not, runs
`nnunet-unc report` on each pair or group of results, and prints the tables of docs/studies/passes.md.
"""

import shutil

import nibabel
import numpy as np
import pandas as pd
from lab import DATASETS, FINAL, Job, Lab, add_device, add_selection, is_selected, parser
from paired import print_table, show, with_interval
from sklearn.metrics import roc_auc_score

from nnunet_unc.metrics.intervals import Estimate, Jackknife

FIVE_FOLD_RUNS = ("nodules/Ts/stock", "hippocampus/Ts/final", "ms/Ts/final")
PAIRS = {
    **{name: f"{name}_fast" for name in FIVE_FOLD_RUNS},
    "hippocampus/first30/snapshots": "hippocampus/Ts/snapshots_fast",
    "ms/crops/snapshots": "ms/crops/snapshots_fast",
}
"""Each result of the full computation, and the one with --fast. They are compared on the cases that both have."""
FAILED_BELOW = {"nodules": 0.5, "hippocampus": 0.75, "ms": 0.5}
"""The Dice under which a case counts as failed."""
MS_CASES, MS_CROP = ("ms04", "ms07"), (slice(80, 176), slice(32, 224))
"""The 400 passes of the MS snapshots are run on the middle of each test scan, which has a fifth of its tiles."""
LONE_FLAGS = {"alone": ["--disable_tta"], "mirrors": [], "variations": ["--disable_tta", "--passes", 8]}
PROBABILITY = ["--maps", "probability", "lesions"]


def make_inputs(lab: Lab) -> None:
    """Copy the first 30 test scans of the hippocampus, and write the crops of the MS test scans and their labels."""
    (lab.work / "hippocampus_first30").mkdir(exist_ok=True)
    for path in sorted((lab.raw("hippocampus") / "imagesTs").iterdir())[:30]:
        shutil.copyfile(path, lab.work / "hippocampus_first30" / path.name)
    for kind, suffix in (("images", "_0000"), ("labels", "")):
        (lab.work / "ms_crops" / kind).mkdir(parents=True, exist_ok=True)
        for name in (f"{case}{suffix}.nii.gz" for case in MS_CASES):
            scan = nibabel.load(lab.raw("ms") / f"{kind}Ts" / name)
            nibabel.save(scan.slicer[MS_CROP], lab.work / "ms_crops" / kind / name)


def predictions(lab: Lab, device: str) -> list[Job]:
    """Return the jobs for the results that only this study needs."""
    nodules = ["-m", lab.data / "results" / DATASETS["nodules"] / "nnUNetTrainer__smallPlans__2d"]
    ms = ["-m", lab.data / "results" / DATASETS["ms"] / "nnUNetTrainer__smallPlans__3d_fullres", "-step_size", 1]
    hippocampus = ["-m", lab.model("hippocampus", "sampled")]
    inputs = (
        [*nodules, "-i", lab.raw("nodules") / "imagesTs"],
        [*hippocampus, "-i", lab.raw("hippocampus") / "imagesTs"],
        [*ms, "-i", "ms_imagesTs"],
    )
    crops = [*ms, "-i", "ms_crops/images", *PROBABILITY]
    flags = {"ms/crops/snapshots": crops, "ms/crops/snapshots_fast": [*crops, "--fast"]}
    flags["hippocampus/first30/snapshots"] = [*hippocampus, "-i", "hippocampus_first30"]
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


class Scores:
    """The tables of one report, with each case's patient. A hippocampus or an MS scan counts as a patient."""

    def __init__(self, lab: Lab, name: str) -> None:
        folder, self._cohort = lab.work / "passes" / name, name.partition("-")[0]
        self.cases, self._lesions = pd.read_csv(folder / "cases.csv"), pd.read_csv(folder / "lesions.csv")
        self._comparison = pd.read_csv(folder / "comparison.csv").set_index(["label", "run", "region", "metric"])
        self.runs, self.labels = self.cases["run"].unique().tolist(), self.cases["label"].unique().tolist()
        runs_of_case = self.cases.groupby("case")["run"].nunique()
        self.shared = runs_of_case.index[runs_of_case == len(self.runs)]
        patients = self.shared
        if self._cohort == "nodules":
            patients = pd.read_csv(lab.raw("nodules") / "cases.csv", index_col="case")["patient"][self.shared]
        self._jackknife = Jackknife(patients.tolist())

    def difference(self, label: str, metric: str, region: str = "all") -> str:
        """Format the report's own paired difference between the second run and the first."""
        row = self._comparison.loc[label, self.runs[1], region, metric]
        return with_interval(row.value, row.low, row.high, 3)

    def lesion_auroc(self, label: str, run: str, measure: str, sign: int = 1) -> Estimate:
        """Return how well a measure tells the false predicted lesions from the others."""
        lesions = self.rows(self._lesions, label, run).query("outcome != 'missed'")
        return self._auroc(lesions["case"], lesions["outcome"] == "false_positive", sign * lesions[measure])

    def case_auroc(self, label: str, run: str, measure: str, sign: int = 1) -> Estimate:
        """Return how well a measure tells the failed cases from the others, among those with a predicted mask."""
        cases = self.rows(self.cases, label, run).query("volume_voxels > 0")
        return self._auroc(cases["case"], cases["dice"] < FAILED_BELOW[self._cohort], sign * cases[measure])

    def rows(self, table: pd.DataFrame, label: str, run: str) -> pd.DataFrame:
        """Return the rows of a table for one label and run, on the cases that all runs have."""
        return table[(table["label"] == label) & (table["run"] == run) & table["case"].isin(self.shared)]

    def _auroc(self, cases: pd.Series, is_wrong: pd.Series, doubt: pd.Series) -> Estimate:
        if doubt.isna().any():  # one member has no LSU and no pairwise Dice
            return Estimate.exact(np.nan)
        values = [
            roc_auc_score(is_wrong[kept], doubt[kept]) if is_wrong[kept].nunique() == 2 else np.nan
            for kept in self._jackknife.samples(self.shared.get_indexer(cases))
        ]
        return Estimate(values[0], np.array(values[1:]))


def fast_rows(scores: Scores, name: str) -> dict[str, dict[str, str]]:
    """Return the rows that set --fast beside the full computation."""
    rows = {}
    for label in scores.labels:
        full_lesions, fast_lesions = (scores.lesion_auroc(label, run, "lsu") for run in scores.runs)
        full_cases, fast_cases = (scores.case_auroc(label, run, "pairwise_dice", -1) for run in scores.runs)
        rows[f"{name} {label} ({len(scores.shared)} cases)"] = {
            "Dice": scores.difference(label, "dice"),
            "log loss": scores.difference(label, "nll", "candidates_union"),
            "false lesions a scan": scores.difference(label, "false_lesions_per_scan"),
            "AUROC for lesions": f"{full_lesions.value:.3f}, {show(fast_lesions - full_lesions, 3)}",
            "AUROC for cases": f"{full_cases.value:.3f}, {show(fast_cases - full_cases, 3)}",
        }
    return rows


def lone_rows(scores: Scores, name: str) -> dict[str, dict[str, str]]:
    """Return the rows that set a lone checkpoint beside five folds."""
    return {
        f"{name} {label} {run}": {
            "Dice": f"{scores.rows(scores.cases, label, run)['dice'].mean():.3f}",
            "lesions by LSU": show(scores.lesion_auroc(label, run, "lsu")),
            "by entropy": show(scores.lesion_auroc(label, run, "mean_entropy")),
            "by size": show(scores.lesion_auroc(label, run, "voxels", -1)),
            "cases by pairwise Dice": show(scores.case_auroc(label, run, "pairwise_dice", -1)),
            "by mean entropy": show(scores.case_auroc(label, run, "mean_entropy")),
            "by volume": show(scores.case_auroc(label, run, "volume_voxels", -1)),
        }
        for label in scores.labels
        for run in scores.runs
    }


def main() -> None:
    options = parser(__doc__)
    add_selection(options)
    add_device(options)
    arguments = options.parse_args()
    lab = Lab(arguments)
    pairs = {full.replace("/", "-"): [full, fast] for full, fast in PAIRS.items()}
    groups = {
        f"{name.replace('/', '-')}-lone": [name, *(f"{name}_{kind}" for kind in LONE_FLAGS)] for name in FIVE_FOLD_RUNS
    }
    reports = [report(lab, name, results) for name, results in (pairs | groups).items()]
    make_inputs(lab)
    for jobs in (predictions(lab, arguments.device), reports):
        lab.run([job for job in jobs if is_selected(job.name, arguments)])
    lab.exit_if_any_failed()

    for title, names, rows_of in (("--fast minus full", pairs, fast_rows), ("lone checkpoint", groups, lone_rows)):
        rows: dict[str, dict[str, str]] = {}
        for name in names:
            if is_selected(f"passes/{name}", arguments):
                rows |= rows_of(Scores(lab, name), name)
        print_table(title, rows)


if __name__ == "__main__":
    main()
