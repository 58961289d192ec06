"""The studies' third step: calibrate, report on and explain the results of `predict.py`. A rerun skips what is done.

The pages and their tables go to reports/ in the working folder. What the other study scripts print is in logs/.
"""

from collections.abc import Sequence
from pathlib import Path

from lab import DROPOUT_RATES, Job, Lab, add_selection, is_selected, parser
from predict import LONE_FLAGS, SINGLE_FOLDS

SCRIPTS = Path(__file__).absolute().parent
QUIET = ["-np", 1, "--disable_progress_bar"]

FIVE_FOLDS = ("nodules/Ts/stock", "hippocampus/Ts/final", "ms/Ts/final")
SNAPSHOTS = ("nodules/Ts/snapshots", "hippocampus/Ts/snapshots", "ms/Crops/snapshots")
CALIBRATED = {
    "nodules/Ts/stock_held_out": ("nodules/Ts/stock", "nodules/Cal/stock"),
    "gliomas/Ts/stock_held_out": ("gliomas/Ts/stock", "gliomas/Cal/stock"),
    "gliomas/Cal/stock_in_sample": ("gliomas/Cal/stock", "gliomas/Cal/stock"),
    "hippocampus/Ts/final_in_sample": ("hippocampus/Ts/final", "hippocampus/Ts/final"),
    "ms/Tr/final_in_sample": ("ms/Tr/final", "ms/Tr/final"),
    **{
        f"{raw}_out_of_fold": (raw, raw.replace("/Ts/", "/Tr/"))
        for raw in (*FIVE_FOLDS, "nodules/Ts/final", "nodules/Ts/snapshots", "hippocampus/Ts/snapshots")
    },
}
"""Each calibrated result, with the raw result that it is made from and the one that its calibration is fitted on."""

POOLS = {
    "nodules": (["nodules/Cal/stock", "nodules/Ts/stock"], [20, 50, 169], [(0.5, 0.2), (0.7, 0.2), (0.7, 0.1)]),
    "gliomas": (["gliomas/Cal/stock", "gliomas/Ts/stock"], [10, 20, 30, 50], [(0.7, 0.2), (0.7, 0.1)]),
    "hippocampus": (["hippocampus/Ts/final"], [10, 20, 50], [(0.8, 0.2), (0.7, 0.1)]),
    "ms": (["ms/Tr/final", "ms/Ts/final"], [10], [(0.5, 0.3)]),
}
"""The results whose patients are dealt anew, the sizes of the calibration, and each Dice and risk of `triage`."""

POPULATIONS = {
    "nodules": ["nodules/Ts/stock_held_out"],
    "gliomas": ["gliomas/Ts/stock_held_out", "gliomas/Cal/stock_in_sample"],
    "hippocampus": ["hippocampus/Ts/final_in_sample"],
    "ms": ["ms/Tr/final_in_sample", "ms/Ts/final_out_of_fold"],
}
"""The calibrated results whose patients stand for a population, to measure the coverage of the report's intervals."""

METHODS = [f"five_{name}" for name in ("ensemble", *(f"dropout{rate}" for rate in DROPOUT_RATES), "snapshots", "views")]
SAMPLING = ["final", "snapshots", "final_out_of_fold", "snapshots_out_of_fold"]


def _in(folder: str, names: Sequence[str]) -> list[str]:
    return [f"{folder}/{name}" for name in names]


def report_name(result: str, kind: str) -> str:
    """Return the name of the report that sets a result beside its "fast" run, or beside its "lone" checkpoint."""
    cohort, _, name = result.split("/")
    return f"{cohort}/{name}_{kind}"


ERROR_MODELS = {
    "nodules": ("nodules/Tr/stock", POOLS["nodules"][0], [10, 20, 50, 259], [(0.5, 0.2), (0.7, 0.2), (0.5, 0.1)]),
    "gliomas": ("gliomas/Tr/stock", POOLS["gliomas"][0], [10, 20, 50], [(0.7, 0.2), (0.7, 0.1), (0.8, 0.2)]),
    "hippocampus": (
        "hippocampus/Tr/final",
        ["hippocampus/Ts/final"],
        [10, 20, 50, 100],
        [(0.7, 0.1), (0.75, 0.1), (0.75, 0.2), (0.8, 0.2)],
    ),
    "ms": ("ms/Tr/final", ["ms/Ts/final"], [5, 10], []),
}
"""For each cohort: the training cases, the held-out results, the numbers of training patients, and triage's limits."""
REPORTS = {
    "nodules/stock": _in("nodules/Ts", ["stock_logits", "stock", "stock_held_out", "stock_out_of_fold"]),
    "nodules/sampling": _in("nodules/Ts", SAMPLING),
    "nodules/methods": _in("nodules/Ts", METHODS),
    "hippocampus/sampling": _in("hippocampus/Ts", ["final_logits", *SAMPLING]),
    "ms/calibration": _in("ms/Ts", ["final_logits", "final", "final_out_of_fold"]),
    "ms/sampling": _in("ms/Crops", ["final", "snapshots"]),
    **{report_name(result, "fast"): [result, f"{result}_fast"] for result in (*FIVE_FOLDS, *SNAPSHOTS)},
    **{report_name(result, "lone"): [result, *(f"{result}_{kind}" for kind in LONE_FLAGS)] for result in FIVE_FOLDS},
}
"""Each report, with the results that it compares."""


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
        data = ["-i", f"results/{fitted_on}", "--reference", lab.files(fitted_on, "labels"), *patients(lab, name)]
        fits.append(command(f"{name}-calibrate", "calibrate", *data, "-o", file))
        apply = ["apply", "-i", f"results/{raw}", "-o", f"results/{name}", "--calibration", file]
        applications.append(command(name, *apply, after=[fits[-1].name]))
    return fits + applications


def report_job(lab: Lab, name: str) -> Job:
    """Return the job that writes one of `REPORTS`."""
    results = REPORTS[name]
    report = ["report", "-i", *_in("results", results), "-o", f"reports/{name}"]
    report += ["--reference", lab.files(results[0], "labels"), *patients(lab, name)]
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
        return [f"results/{result}", lab.files(result, "labels")]

    pool = [*data("nodules/Cal/stock"), *data("nodules/Ts/stock"), *patients(lab, "nodules/")]
    out_of_fold = [*data("nodules/Tr/stock"), "--test", *pool, "--repeats", 100]
    compared = _in("results/nodules/Ts", ["stock", *METHODS])
    ranked = ["--score", *data("nodules/Ts/stock"), "--fit-on", *data("nodules/Cal/stock"), "--decisions", 1, 10]
    scripts = {
        "nodules/draws_held_out": ["calibration_data.py", *pool, "--sizes", 5, 10, 20, 50, 169],
        "nodules/draws_out_of_fold": ["calibration_data.py", *out_of_fold, "--sizes", 10, 20, 50, 259],
        "nodules/raters": ["raters.py", *compared, *raters(lab), *patients(lab, "nodules/")],
        "nodules/ranking": ["review_ranking.py", *ranked],
        "nodules/failed_fold": ["failed_fold.py", "results/nodules/Ts/stock"],
        "ms/ranking": ["review_ranking.py", "--score", *data("ms/Ts/final"), "--score", *data("ms/Tr/final")],
        "all/shift_alarm": ["shift_alarm.py", lab.data],
    }
    for cohort, (results, sizes, limits) in POOLS.items():
        pool = [word for result in results for word in ("--pool", *data(result))]
        pool += [*patients(lab, f"{cohort}/"), "--patients", *sizes]
        scripts[f"{cohort}/risk"] = [
            "triage_risk.py",
            *pool,
            *(word for limit in limits for word in ("--limit", *limit)),
        ]
        scripts[f"{cohort}/bounds"] = ["bounds.py", *pool, "--repeats", 500]
    for cohort, (training, results, sizes, limits) in ERROR_MODELS.items():
        pool = [word for result in results for word in ("--pool", *data(result))]
        pool += [*patients(lab, f"{cohort}/"), "--patients", *sizes, "--repeats", 100]
        pool += [word for limit in limits for word in ("--limit", *limit)]
        scripts[f"{cohort}/error_model"] = ["error_model.py", "--training", *data(training), *pool]
    scripts["hippocampus/error_model"] += ["--single-folds", *_in("results", SINGLE_FOLDS)]
    return [Job(name, ["python", SCRIPTS / script, *arguments]) for name, (script, *arguments) in scripts.items()]


def coverage_job(lab: Lab, cohort: str) -> Job:
    """Return the job that measures the coverage of the report's intervals in one of `POPULATIONS`."""
    name = f"{cohort}/intervals"
    arguments = [*patients(lab, name), *(raters(lab) if cohort == "nodules" else [])]
    for result in POPULATIONS[cohort]:
        raw, _ = CALIBRATED[result]
        arguments += ["--runs", *_in("results", [raw, result]), "--reference", lab.files(raw, "labels")]
    return Job(name, ["python", SCRIPTS / "interval_coverage.py", *arguments], after=POPULATIONS[cohort])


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
        *(explain_job(lab, result) for result in ("stock", *METHODS)),
        *script_jobs(lab),
        *(coverage_job(lab, cohort) for cohort in POPULATIONS),
        triage_job(lab),
    ]
    lab.run([job for job in jobs if is_selected(job.name, arguments)])
    lab.exit_if_any_failed()


if __name__ == "__main__":
    main()
