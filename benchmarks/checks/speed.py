"""The time and the peak memory of `predict` beside stock nnU-Net's command, for five folds."""

import json
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import network
from measure import script

from checks.device_memory import run_script
from checks.step import Finding, Outcome, Step, Table, python_call
from checks.workspace import CONFIGURATION, Workspace

TABLE = Table(
    "Speed and memory",
    "Five folds with random weights predict a folder. Each command runs once and alone, and is timed from start to "
    "exit. The time of a further scan is the mean gap between the masks' files, and so leaves out the start. Device "
    "memory is torch's peak, allocated and reserved, with cuDNN's tuning. Host memory is the peak proportional set "
    "size of all the command's processes, sampled twice a second.",
    ("scans", "command", "s", "times faster", "s a further scan", "device GB", "host GB", "network"),
)
_STOCK = "stock"
_COMMANDS = {
    _STOCK: ("nnUNetv2_predict_from_modelfolder",),
    "predict": ("nnunet-unc", "predict"),
    "predict --fast": ("nnunet-unc", "predict", "--fast"),
}


@dataclass
class Workload:
    """A folder that holds `model` and `images`, and the seconds of the commands that have predicted it."""

    folder: Path
    scans: int
    seconds: dict[str, float] = field(default_factory=dict)

    def output(self, command: str) -> Path:
        return self.folder / command.replace(" ", "")

    def describe(self) -> str:
        plans = json.loads((self.folder / "model/plans.json").read_text())
        patch = next(iter(plans["configurations"].values()))["patch_size"]
        return f"{self.scans} {self.folder.name}, patch {'x'.join(map(str, patch))}"


def brain_model_step(workspace: Workspace) -> Step:
    command = python_call(network.build, workspace.folder / "brain", workspace.scale.brain, 0)
    return Step("building the brain model", command, 30, workspace.environment(OMP_NUM_THREADS=2))


def hippocampus_model_step(workspace: Workspace) -> Step:
    command = python_call(build_hippocampus_model, workspace)
    return Step("building the hippocampus model", command, 20, workspace.environment(OMP_NUM_THREADS=1))


def build_hippocampus_model(workspace: Workspace) -> None:
    """Write five folds of the planned network with random weights, which depend on no training, and copy the scans."""
    import fakes

    folder = workspace.folder / "hippocampus"
    plans = json.loads((workspace.preprocessed / "nnUNetPlans.json").read_text())
    plans["configurations"] = {CONFIGURATION: plans["configurations"][CONFIGURATION]}
    dataset = json.loads((workspace.preprocessed / "dataset.json").read_text())
    fakes.make_model(folder / "model", plans, dataset, CONFIGURATION, folds=range(5), drift=1e-4, background=8)
    (folder / "images").mkdir()
    for scan in workspace.test_scans(workspace.scale.timed_scans):
        shutil.copyfile(scan, folder / "images" / scan.name)


def steps(workspace: Workspace) -> list[Step]:
    """Return the timed commands. The brain is first, since it says more about a GPU if time runs out."""
    brain = Workload(workspace.folder / "brain", workspace.scale.brain.scans)
    hippocampus = Workload(workspace.folder / "hippocampus", len(workspace.test_scans(workspace.scale.timed_scans)))
    return [
        _step(workspace, brain, _STOCK, weight=55),
        _step(workspace, brain, "predict", weight=50),
        _step(workspace, brain, "predict --fast", weight=35),
        _step(workspace, hippocampus, _STOCK, weight=35),
        _step(workspace, hippocampus, "predict", weight=25),
        _step(workspace, hippocampus, "predict --fast", weight=25),
    ]


def _step(workspace: Workspace, workload: Workload, command: str, weight: float) -> Step:
    program, *flags = _COMMANDS[command]
    flags += ["-m", workload.folder / "model", "-i", workload.folder / "images", "-o", workload.output(command)]
    flags += ["-device", workspace.device, "--disable_progress_bar"]
    call = python_call(run_script, script(program), [str(flag) for flag in flags])
    name = f"timing {workload.folder.name}, {command}"
    return Step(
        name, call, weight, workspace.environment(), TABLE, partial(judge, workload, command), samples_memory=True
    )


def judge(workload: Workload, command: str, outcome: Outcome) -> Finding:
    """Return a command's row. There is no criterion of speed, but every mask must have been written."""
    written = sorted(mask.stat().st_mtime for mask in workload.output(command).glob("*.nii.gz"))
    problems = [] if len(written) == workload.scans else [f"{len(written)} of {workload.scans} masks were written"]
    if not written:
        return Finding(problems=problems)
    is_complete = outcome.status == 0 and not problems
    if is_complete:
        workload.seconds[command] = outcome.seconds
    stock_seconds = workload.seconds.get(_STOCK)
    peaks = [f"{peak['allocated'] / 1e9:.1f}, {peak['reserved'] / 1e9:.1f}" for peak in outcome.results()]
    row = (
        workload.describe(),
        command,
        f"{outcome.seconds:.1f}" if is_complete else "unfinished",
        f"{stock_seconds / outcome.seconds:.2f}" if is_complete and stock_seconds else "",
        f"{(written[-1] - written[0]) / (len(written) - 1):.2f}" if len(written) > 1 else "",
        "".join(peaks),
        f"{outcome.host_bytes / 1e9:.1f}",
        _network(workload.output(command)),
    )
    return Finding([row], problems)


def _network(output: Path) -> str:
    """Return the precision and the network that our result folder records. Stock's records none."""
    if not (output / "run.json").exists():
        return ""
    record = json.loads((output / "run.json").read_text())
    return f"{record['precision']}, {record['network']}"
