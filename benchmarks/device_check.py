"""Check nnunet-unc on a GPU within eight minutes: equality with stock nnU-Net, the trainers, and speed and memory.

    python benchmarks/device_check.py RAW/Dataset004_Hippocampus -o REPORT
    python benchmarks/device_check.py RAW/Dataset004_Hippocampus -o REPORT --device cpu --small --minutes 30

It needs the package's core dependencies and pytest. It writes REPORT/report.md, and all that its steps print to
REPORT/log.txt. The exit status is 1 if a step failed or ran out of time.
"""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

from checks import device_tests, equality, learning, machine, preparation, speed
from checks.report import Report
from checks.schedule import Stage, in_batches, run_stages
from checks.workspace import FULL, SMALL, TRAINERS, Workspace

SECTIONS = ("equality", "trainers", "speed")


def plan(workspace: Workspace, sections: list[str]) -> list[Stage]:
    """Return the steps of the chosen sections, in stages. A timed command has a stage to itself."""
    first = [machine.step(workspace), preparation.step(workspace)]
    trainers: tuple[str, ...] = ()
    comparisons = []
    timed = []
    if "equality" in sections:
        first.append(device_tests.step(workspace))
        trainers = equality.TRAINERS
        comparisons = [equality.step(workspace, trainer) for trainer in trainers]
    if "trainers" in sections:
        trainers = TRAINERS
    if "speed" in sections:
        first.append(speed.brain_model_step(workspace))
        comparisons.append(speed.hippocampus_model_step(workspace))
        timed = speed.steps(workspace)
    trainings = [learning.step(workspace, trainer) for trainer in trainers]
    side_by_side = [stage for steps in (first, trainings, comparisons) for stage in in_batches(steps, workspace.jobs)]
    return side_by_side + in_batches(timed, 1)


def check(stages: list[Stage], seconds: float, report: Report) -> int:
    """Run the stages within so many seconds, report after each step, and return the exit status."""
    report.write()
    with contextlib.closing(run_stages(stages, time.monotonic() + seconds)) as ended:
        for step, outcome in ended:
            print(report.add(step, outcome), flush=True)
    return 0 if report.passed else 1


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("dataset", type=Path, help="the hippocampus data as an nnU-Net raw dataset, with imagesTs")
    add("-o", dest="output", type=Path, required=True, metavar="REPORT", help="the folder for the report and the log")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="CUDA_VISIBLE_DEVICES chooses among several GPUs")
    add("--small", action="store_true", help="rehearse with small networks, whose timings mean nothing")
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="(default: all)")
    add("--minutes", type=float, default=8, help="the deadline (default: %(default)s)")
    add("--jobs", type=int, help="untimed steps that run at once (default: 6 on a GPU, 1 on a CPU)")
    arguments = parser.parse_args()
    for name in ("dataset.json", "imagesTr", "labelsTr", "imagesTs"):
        if not (arguments.dataset / name).exists():
            parser.error(f"{arguments.dataset} has no {name}. Name the folder Dataset004_Hippocampus of nnUNet_raw.")
    if arguments.jobs is None:
        arguments.jobs = len(TRAINERS) if arguments.device == "cuda" else 1
    if arguments.jobs < 1 or not arguments.minutes > 0:
        parser.error("--jobs and --minutes must be above 0.")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    for stop in (signal.SIGTERM, signal.SIGHUP):  # so that the running steps are ended too
        signal.signal(stop, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="device-check-", ignore_cleanup_errors=True) as folder:
        scale = SMALL if arguments.small else FULL
        workspace = Workspace(Path(folder), arguments.dataset.absolute(), arguments.device, scale, arguments.jobs)
        stages = plan(workspace, arguments.sections)
        introduction = f"Device `{arguments.device}`, {scale.description}, deadline {arguments.minutes:g} minutes."
        report = Report(arguments.output, stages, introduction, private=[workspace.folder, workspace.dataset])
        status = check(stages, 0.98 * 60 * arguments.minutes, report)  # the rest is for deleting the folder
    print(f"\n{report.markdown()}\nThe report is in {report.path}")
    return status


if __name__ == "__main__":
    sys.exit(main())
