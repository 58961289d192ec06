"""The guided run: the commands that a user would type, on the phantom cohort."""

import os
import shlex
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import entry_points
from pathlib import Path

from nnunet_unc.demo.phantoms import flip_label, write_dataset, write_new_scans
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import write_json
from nnunet_unc.io.output_folder import OutputFolder, checksums_of
from nnunet_unc.report.pages import render_page
from nnunet_unc.runtime.parallel import default_workers

_RAW = "nnUNet_raw/Dataset901_Phantoms"
_CORRECTED = "nnUNet_raw/Dataset902_Corrected"
_TRAINER = "-tr nnUNetTrainerCheckpointSampling"
_FOLDS = (0, 1)
_SETTINGS = (
    "epochs=6 iterations_per_epoch=20 validation_iterations=1 snapshots=3 seed=0 "
    "optimizer=adam features=8,16,32 patch_size=24,32,32"  # nnU-Net's SGD needs thousands of steps to be reliable
)
_NOTE = "These data are synthetic: generated brain phantoms, and a small model that was only briefly trained."
_ROOTS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""Otherwise glibc gives a network's activations back to the system after every pass, and asks for them again."""
_SKIP_VALIDATION = (
    "from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer; "
    "nnUNetTrainer.perform_actual_validation = lambda *_: None"
)
_FAILED_LOGS = "logs_of_failed_demo"


def run_demo(folder: Path) -> Path:
    """Generate a cohort in `folder` and run every command on it. Returns the page to open."""
    with OutputFolder(folder.absolute(), "demo", task=uuid.uuid4().hex) as output, output.staging() as stage:
        try:
            _run_steps(stage, output.path)
        except UserError as error:
            with output.staging() as logs:
                (stage / "logs").rename(logs / _FAILED_LOGS)
                output.commit("logs", logs, checksums_of(logs))
            raise UserError(f"{error}\nAll that the commands printed is in {output.path / _FAILED_LOGS}.") from None
        output.commit("demo", stage, checksums_of(stage))
        output.remove("logs")
    return output.path / "index.html"


def _run_steps(folder: Path, destination: Path) -> None:
    """Run the commands in the hidden staging `folder`, so that an earlier demo stays whole until this one is."""
    (folder / "logs").mkdir()
    print(f"The commands below run with {', '.join(_ROOTS)} set to subfolders of one folder.")
    print(f"What they make appears in {destination} at the end.")
    roots = {name: str(folder / name) for name in _ROOTS}
    environment = {**os.environ, **roots, **_KEEP_MEMORY, "nnUNet_def_n_proc": "1"}
    steps: dict[str, tuple[str, ...]] = {}

    def step(title: str, *commands: str, **variables: str) -> None:
        print(f"\n{title}")
        steps[title] = commands
        _run_together([shlex.split(command) for command in commands], folder, {**environment, **variables})

    print("\nGenerating phantoms: 20 to train on, 10 to calibrate on, 10 to test on, and 6 new ones without masks.")
    write_dataset(folder / _RAW, {"Tr": 20, "Cal": 10, "Ts": 10})
    write_new_scans(folder / "new_scans", 5)
    step("Correcting the bias field.", f"nnunet-unc correct-bias -i {_RAW} -o {_CORRECTED} --levels 1 --resolution 6")
    step("Planning and preprocessing.", "nnUNetv2_plan_and_preprocess -d 902 -c 3d_fullres -npfp 1 -np 1")
    step("Making the training short.", f"nnunet-unc configure -d 902 -c 3d_fullres --name quick --set {_SETTINGS}")
    _write_splits(folder)
    step(
        "Training two folds. The demo skips nnU-Net's final validation, which is slow on a CPU.",
        *(f"nnUNetv2_train 902 quick {fold} {_TRAINER} -device cpu" for fold in _FOLDS),
        nnUNet_n_proc_DA="0",
    )
    model = f"-d 902 -c quick {_TRAINER} -step_size 1 --disable_tta"
    note = f"--note '{_NOTE}'"
    step(
        "Predicting with their six snapshots. The raw images are corrected as the training images were.",
        f"nnunet-unc predict -i {_RAW}/imagesCal -o results/held_out {model}",
        f"nnunet-unc predict -i {_RAW}/imagesTs -o results/sampled {model}",
        f"nnunet-unc predict -i new_scans -o results/new {model}",
        f"nnunet-unc predict -i {_CORRECTED}/imagesTr -o results/out_of_fold {model} --out-of-fold",
    )
    stock = f"nnUNetv2_predict -i {_CORRECTED}/imagesTs {model} -device cpu -npp 0 -nps 0 --save_probabilities"
    step(
        "For comparison, stock nnU-Net with each fold's final checkpoint.",
        *(f"{stock} -f {fold} -o results/fold{fold}" for fold in _FOLDS),
    )
    step(
        "Combining stock's folds. Fitting one calibration on the training cases alone, and one on the held-out cases "
        "too. Explaining the uncertainty.",
        "nnunet-unc combine -i results/fold0 results/fold1 -o results/stock",
        f"nnunet-unc calibrate -i results/out_of_fold --reference {_RAW}/labelsTr -o results/cross_validated.json",
        f"nnunet-unc calibrate -i results/out_of_fold results/held_out --reference {_RAW}/labelsTr {_RAW}/labelsCal "
        "-o results/calibration.json",
        f"nnunet-unc explain --train results/held_out --test results/sampled --images {_RAW}/imagesCal {_RAW}/imagesTs "
        f"--reference {_RAW}/labelsCal {_RAW}/labelsTs --atlas none --seeds 1 -o explanation {note}",
    )
    step(
        "Applying the calibrations, dropping unlikely lesions, and finding the new scans that can be used without "
        "looking. One of those is spoiled.",
        "nnunet-unc apply -i results/sampled -o results/calibrated --calibration results/calibration.json",
        "nnunet-unc apply -i results/new -o results/cleaned --calibration results/cross_validated.json "
        "--max-false-share 0.2",
        "nnunet-unc triage -i results/new --calibration results/cross_validated.json --min-dice 0.5 --risk 0.3 "
        f"-o triage {note}",
    )
    print("\nFlipping the label of the first training case, for `audit` to find.")
    flip_label(folder / _RAW / "labelsTr/phantom01.nii.gz")
    step(
        "Finding wrong labels and what to correct in the rest, and checking the calibration.",
        f"nnunet-unc audit -i results/out_of_fold --reference {_RAW}/labelsTr -o audit {note}",
        f"nnunet-unc review -i results/new --images new_scans --triage triage -o review {note}",
        "nnunet-unc export -i results/new --format slicer -o slicer",
        f"nnunet-unc report -i results/stock results/sampled results/calibrated --reference {_RAW}/labelsTs "
        f"--images {_RAW}/imagesTs -o report {note}",
    )
    (folder / "index.html").write_bytes(render_page("demo.html", note=_NOTE, steps=steps))


def _write_splits(folder: Path) -> None:
    """Before the folds start, or each would write this file while the other reads it."""
    cases = sorted(path.name.partition(".")[0] for path in (folder / _RAW / "labelsTr").iterdir())
    unseen = [cases[fold :: len(_FOLDS)] for fold in _FOLDS]
    splits = [{"train": [case for case in cases if case not in own], "val": own} for own in unseen]
    write_json(folder / "nnUNet_preprocessed" / Path(_CORRECTED).name / "splits_final.json", splits)


def _run_together(commands: Sequence[list[str]], folder: Path, environment: Mapping[str, str]) -> None:
    """Run console scripts side by side in this interpreter, whether or not they are on the PATH."""
    start = time.monotonic()
    running = {}
    threads = str(max(1, default_workers() // len(commands)))
    with ExitStack() as stack:
        for command in commands:
            print("$", shlex.join(command), flush=True)
            (script, *_) = entry_points(group="console_scripts", name=command[0])
            # nnUNetv2_train takes every core, and folds that compete for them spin instead of working.
            share = f"import multiprocessing; multiprocessing.cpu_count = lambda: {threads}"
            skip = _SKIP_VALIDATION if command[0] == "nnUNetv2_train" else "pass"
            code = f"{share}; import sys, {script.module} as m; {skip}; sys.exit(m.{script.attr}())"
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
                raise UserError(f"That command failed. Its output ends:\n{last_lines}")
    print(f"  done in {time.monotonic() - start:.0f} s")
