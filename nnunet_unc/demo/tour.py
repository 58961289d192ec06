"""The guided run: the commands that a user would type, on the phantom cohort."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import entry_points
from pathlib import Path

from nnunet_unc.demo.phantoms import write_dataset
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import claim_folder, write_json
from nnunet_unc.parallel import default_workers

_RAW = "nnUNet_raw/Dataset901_Phantoms"
_TRAINER = "-tr nnUNetTrainerCheckpointSampling"
_FOLDS = (0, 1)
_SETTINGS = (
    "epochs=6 iterations_per_epoch=30 validation_iterations=2 snapshots=3 seed=0 "
    "optimizer=adam features=8,16,32 patch_size=24,32,32"  # nnU-Net's SGD needs thousands of steps to be reliable
)
_NOTE = "These data are synthetic: generated brain phantoms, and a small model that was trained for under a minute."
_MADE = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results", "logs", "predictions", "report", "review")


def run_demo(folder: Path) -> list[Path]:
    """Generate a cohort in `folder`, train, predict and report. Returns the pages to open."""
    folder = folder.absolute()
    claim_folder(folder, "demo")
    for name in _MADE:
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / "logs").mkdir()
    roots = {name: str(folder / name) for name in _MADE[:3]}
    print(f"The commands below run in {folder}, with {', '.join(roots)} set to its subfolders.")
    environment = {**os.environ, **roots, "nnUNet_def_n_proc": "1"}

    def step(title: str, *commands: str, **variables: str) -> None:
        print(f"\n{title}")
        _run_together([shlex.split(command) for command in commands], folder, {**environment, **variables})

    print("\nGenerating 20 training and 10 test phantoms.")
    write_dataset(folder / _RAW, training=20, test=10)
    step("Planning and preprocessing.", "nnUNetv2_plan_and_preprocess -d 901 -c 3d_fullres -npfp 1 -np 1")
    step("Making the training short.", f"nnunet-unc configure -d 901 -c 3d_fullres --name quick --set {_SETTINGS}")
    _write_splits(folder)
    step(
        "Training two folds.",
        *(f"nnUNetv2_train 901 quick {fold} {_TRAINER} -device cpu" for fold in _FOLDS),
        nnUNet_n_proc_DA="0",
    )
    step(
        "Predicting with their six snapshots.",
        f"nnunet-unc predict -i {_RAW}/imagesTs -o predictions -d 901 -c quick {_TRAINER} -step_size 1",
    )
    step(
        "Checking the calibration.",
        f"nnunet-unc report -i predictions --reference {_RAW}/labelsTs -o report --note '{_NOTE}'",
    )
    step(
        "Finding what to check by eye.",
        f"nnunet-unc review -i predictions --images {_RAW}/imagesTs -o review --note '{_NOTE}'",
    )
    return [folder / "report" / "report.html", folder / "review" / "review.html"]


def _write_splits(folder: Path) -> None:
    """Before the folds start, or each would write this file while the other reads it."""
    cases = sorted(path.name.partition(".")[0] for path in (folder / _RAW / "labelsTr").iterdir())
    held_out = [cases[2 * fold : 2 * fold + 2] for fold in _FOLDS]
    splits = [{"train": [case for case in cases if case not in val], "val": val} for val in held_out]
    write_json(folder / "nnUNet_preprocessed" / Path(_RAW).name / "splits_final.json", splits)


def _run_together(commands: Sequence[list[str]], folder: Path, environment: Mapping[str, str]) -> None:
    """Run console scripts side by side in this interpreter, whether or not they are on the PATH."""
    start, running = time.monotonic(), {}
    threads = str(max(1, default_workers() // len(commands)))
    with ExitStack() as stack:
        for command in commands:
            print("$", shlex.join(command), flush=True)
            (script, *_) = entry_points(group="console_scripts", name=command[0])
            # nnUNetv2_train takes every core, and folds that compete for them spin instead of working.
            share = f"import multiprocessing; multiprocessing.cpu_count = lambda: {threads}"
            code = f"{share}; import sys, {script.module} as m; sys.exit(m.{script.attr}())"
            log = folder / "logs" / f"{len(list((folder / 'logs').iterdir())) + 1}_{command[0]}.txt"
            process = subprocess.Popen(
                [sys.executable, "-c", code, *command[1:]],
                cwd=folder,
                env={**environment, "OMP_NUM_THREADS": threads},
                stdout=stack.enter_context(log.open("wb")),
                stderr=subprocess.STDOUT,
            )
            running[log] = stack.enter_context(process)
            stack.callback(process.kill)
        for log, process in running.items():
            if process.wait():
                last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
                raise UserError(f"That command failed. Its output is in {log}, and ends:\n{last_lines}")
    print(f"  done in {time.monotonic() - start:.0f} s")
