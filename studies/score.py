"""The studies' third step: calibrate, report on and explain the results of `predict.py`. A rerun skips what is done.

The pages and their tables go to reports/ in the working folder. What the other study scripts print is in logs/.
"""

from collections.abc import Sequence
from pathlib import Path

from lab import DROPOUT_RATES, Job, Lab, add_selection, is_selected, parser

SCRIPTS = Path(__file__).absolute().parent
QUIET = ["-np", 1, "--disable_progress_bar"]

CALIBRATED = {
    "nodules/Ts/stock_held_out": ("nodules/Ts/stock", "nodules/Cal/stock"),
    "nodules/Ts/stock_out_of_fold": ("nodules/Ts/stock", "nodules/Tr/stock"),
    "hippocampus/Ts/final_out_of_fold": ("hippocampus/Ts/final", "hippocampus/Tr/final"),
    "ms/Ts/final_out_of_fold": ("ms/Ts/final", "ms/Tr/final"),
}
"""Each calibrated result, with the raw result that it is made from and the one that its calibration is fitted on."""

METHODS = [f"five_{name}" for name in ("ensemble", *(f"dropout{rate}" for rate in DROPOUT_RATES), "snapshots", "views")]
REPORTS = {
    "nodules/stock": ["stock_logits", "stock", "stock_held_out", "stock_out_of_fold"],
    "nodules/sampling": ["final", "snapshots_fast"],
    "nodules/methods": METHODS,
    "hippocampus/sampling": ["logits", "final", "snapshots_fast", "final_out_of_fold"],
    "ms/sampling": ["logits", "final", "final_out_of_fold"],
}
"""Each report, with the results on the test cases that it compares."""


def labels(lab: Lab, result: str) -> Path:
    """Return the folder with the references of a result."""
    cohort, split, _ = result.split("/")
    return lab.raw(cohort) / f"labels{split}"


def patients(lab: Lab, name: str) -> list[object]:
    """Return the flag that names the patients of a result's cohort. Without it, each case is a patient."""
    return ["--cases", lab.work / "patients.csv"] if name.startswith("nodules/") else []


def write_patients(lab: Lab) -> None:
    """Keep the first two columns of the nodules' table: `explain` would take its count of raters for a covariate."""
    lines = (lab.raw("nodules") / "cases.csv").read_text().splitlines()
    (lab.work / "patients.csv").write_text("".join(",".join(line.split(",")[:2]) + "\n" for line in lines))


def raters(lab: Lab) -> list[object]:
    """Return the flag that names the masks of the nodules' raters."""
    return ["--raters", *sorted((lab.raw("nodules") / "ratersTs").iterdir())]


def command(name: str, *arguments: object, after: Sequence[str] = ()) -> Job:
    """Return a job that runs nnunet-unc."""
    return Job(name, ["nnunet-unc", *arguments, *QUIET], after=after)


def calibration_jobs(lab: Lab) -> list[Job]:
    """Return the jobs that fit each calibration, and then those that apply it."""
    fits, applications = [], []
    for name, (raw, fitted_on) in CALIBRATED.items():
        file = f"reports/{name.replace('/Ts/', '/')}.json"
        data = ["-i", f"results/{fitted_on}", "--reference", labels(lab, fitted_on), *patients(lab, name)]
        fits.append(command(f"{name}-calibrate", "calibrate", *data, "-o", file))
        apply = ["apply", "-i", f"results/{raw}", "-o", f"results/{name}", "--calibration", file]
        applications.append(command(name, *apply, after=[fits[-1].name]))
    return fits + applications


def report_job(lab: Lab, name: str) -> Job:
    """Return the job that writes one of `REPORTS`."""
    results = [f"{name.split('/')[0]}/Ts/{result}" for result in REPORTS[name]]
    report = ["report", "-i", *(f"results/{result}" for result in results), "-o", f"reports/{name}"]
    report += ["--reference", labels(lab, results[0]), *patients(lab, name)]
    if name in ("nodules/stock", "nodules/methods"):
        report += raters(lab)
    return command(f"{name}-report", *report, after=results)


def explain_job(lab: Lab, result: str) -> Job:
    """Return the job that fits LSU on the nodules' calibration cases, and scores the fit on their test cases."""
    raw, name = lab.raw("nodules"), f"nodules/explain_{result}"
    explain = ["explain", "--train", f"results/nodules/Cal/{result}", "--test", f"results/nodules/Ts/{result}"]
    explain += ["--images", raw / "imagesCal", raw / "imagesTs", "--reference", raw / "labelsCal", raw / "labelsTs"]
    return command(name, *explain, *patients(lab, name), "--atlas", "none", "--seeds", 1, "-o", f"reports/{name}")


def script_jobs(lab: Lab) -> list[Job]:
    """Return the jobs that run the other study scripts."""

    def data(result: str) -> list[object]:
        return [f"results/{result}", labels(lab, result)]

    test = ["--test", *data("nodules/Ts/stock"), *patients(lab, "nodules/")]
    held_out = [*data("nodules/Cal/stock"), *test]
    compared = [f"results/nodules/Ts/{result}" for result in ("stock", *METHODS)]
    scripts = {
        "nodules/draws_held_out": ["calibration_data.py", *held_out],
        "nodules/draws_out_of_fold": ["calibration_data.py", *data("nodules/Tr/stock"), *test],
        "nodules/risk": ["triage_risk.py", *held_out, "--min-dice", 0.5, 0.7],
        "nodules/raters": ["raters.py", *compared, *raters(lab), *patients(lab, "nodules/")],
        "hippocampus/risk": ["triage_risk.py", *data("hippocampus/Ts/final"), "--min-dice", 0.8],
    }
    return [Job(name, ["python", SCRIPTS / script, *arguments]) for name, (script, *arguments) in scripts.items()]


def triage_job(lab: Lab) -> Job:
    """Return the job that triages the nodules' test cases, with the shift alarm."""
    triage = ["triage", "-i", "results/nodules/Ts/stock_held_out", "-o", "reports/nodules/triage"]
    triage += [*patients(lab, "nodules/"), "--min-dice", 0.5, "--risk", 0.2]
    return command("nodules/triage", *triage, after=["nodules/Ts/stock_held_out"])


def main() -> None:
    options = parser(__doc__)
    add_selection(options)
    arguments = options.parse_args()
    lab = Lab(arguments)
    write_patients(lab)
    jobs = [
        *calibration_jobs(lab),
        *(report_job(lab, name) for name in REPORTS),
        explain_job(lab, "stock"),
        *script_jobs(lab),
        triage_job(lab),
    ]
    lab.run([job for job in jobs if is_selected(job.name, arguments)])
    lab.exit_if_any_failed()


if __name__ == "__main__":
    main()
