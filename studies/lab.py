"""A working folder in which the studies run the public commands, several at once, and print each."""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

DATASETS = {
    "nodules": "Dataset503_LungNodules",
    "gliomas": "Dataset505_Glioma",
    "hippocampus": "Dataset004_Hippocampus",
    "ms": "Dataset501_MSFlair",
}
TRAINER = "nnUNetTrainerCheckpointSampling"
FINAL = "checkpoint_final.pth"
ENSEMBLE_SIZE = 5
DROPOUT_RATES = (0.1,)

# The networks are small, so each command gets one core, and `--jobs` fills the machine.
ONE_CORE = {"nnUNet_def_n_proc": "1", "nnUNet_compile": "false", "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments that all steps of the studies share."""
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("data", type=Path, help="the folder with the datasets in raw/ and given models in results/")
    options.add_argument("work", type=Path, help="where models, results, reports and logs go")
    options.add_argument("--jobs", type=int, default=1, help="commands to run at once")
    return options


def add_device(options: argparse.ArgumentParser) -> None:
    """Add the argument of the steps that train or predict."""
    options.add_argument("--device", default="cuda", help="where the networks run (default: %(default)s)")


def add_selection(options: argparse.ArgumentParser) -> None:
    """Add the arguments that `is_selected` reads."""
    options.add_argument("--runs", nargs="+", default=["*"], metavar="PATTERN", help="only these, such as 'ms/*'")
    options.add_argument("--skip", nargs="+", default=[], metavar="PATTERN", help="not these")


def is_selected(name: str, arguments: argparse.Namespace) -> bool:
    """Return whether a name matches a pattern of `--runs` and none of `--skip`."""
    is_wanted = any(fnmatch(name, pattern) for pattern in arguments.runs)
    return is_wanted and not any(fnmatch(name, pattern) for pattern in arguments.skip)


@dataclass(frozen=True)
class Job:
    """One command.

    Attributes:
        name: What the command makes. Its log has this name.
        command: The program and its arguments. Relative paths start from the working folder.
        stop_at: A file whose appearance ends the command early, as a success.
        environment: Further environment variables.
        after: The names of earlier jobs that must have ended first.
    """

    name: str
    command: Sequence[object]
    stop_at: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    after: Sequence[str] = ()


class Lab:
    """The folders of the studies, and the running of commands in them."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.data: Path = arguments.data.absolute()
        self.work: Path = arguments.work.absolute()
        self._jobs_at_once: int = arguments.jobs
        self._failed: list[str] = []
        self._environment = {
            **os.environ,
            **ONE_CORE,
            "nnUNet_raw": str(self.data / "raw"),
            "nnUNet_preprocessed": str(self.work / "preprocessed"),
            "nnUNet_results": str(self.work / "models"),
        }
        for folder in ("logs", "preprocessed"):
            (self.work / folder).mkdir(parents=True, exist_ok=True)

    def raw(self, cohort: str) -> Path:
        """Return the folder of a cohort's nnU-Net dataset."""
        return self.data / "raw" / DATASETS[cohort]

    def files(self, result: str, kind: str) -> Path:
        """Return the folder of the "images" or the "labels" of a result, whose name starts with COHORT/SPLIT."""
        cohort, split, *_ = result.split("/")
        is_selection = cohort == "ms" and split != "Tr"  # which `predict.py` writes
        return (self.work / cohort if is_selection else self.raw(cohort)) / f"{kind}{split}"

    def model(self, cohort: str, configuration: str) -> Path:
        """Return the folder of a model that `train.py` trains."""
        return self.work / "models" / DATASETS[cohort] / f"{TRAINER}__nnUNetPlans__{configuration}"

    def run(self, jobs: Sequence[Job]) -> None:
        """Run the jobs that have not yet succeeded in this folder, in their order. A failure stops no other job."""
        to_do = [job for job in jobs if not self._log(job).with_suffix(".done").exists()]
        futures: dict[str, Future[None]] = {}
        with ThreadPoolExecutor(self._jobs_at_once) as pool:
            for job in to_do:
                earlier = [futures[name] for name in job.after if name in futures]
                futures[job.name] = pool.submit(self._run_job, job, earlier)
        for future in futures.values():
            future.result()

    def exit_if_any_failed(self) -> None:
        """End the script with the names of the jobs that have failed, if there are any."""
        if self._failed:
            sys.exit(f"These failed: {', '.join(self._failed)}. Their logs are in {self.work / 'logs'}.")

    def _log(self, job: Job) -> Path:
        return self.work / "logs" / f"{job.name.replace('/', '-')}.log"

    def _run_job(self, job: Job, earlier: Sequence[Future[None]]) -> None:
        wait(earlier)
        program, *arguments = map(str, job.command)
        print(f"$ {shlex.join([program, *arguments])}", flush=True)
        start = time.monotonic()
        with self._log(job).open("ab") as log:
            process = subprocess.Popen(
                [Path(sys.executable).with_name(program), *arguments],
                cwd=self.work,
                env={**self._environment, **job.environment},
                stdout=log,
                stderr=log,
            )
            succeeded = _succeeds(process, job.stop_at)
        if succeeded:
            self._log(job).with_suffix(".done").touch()
        else:
            self._failed.append(job.name)
        print(f"{job.name}: {'done' if succeeded else 'FAILED'} after {time.monotonic() - start:.0f} s", flush=True)


def _succeeds(process: subprocess.Popen[bytes], stop_at: Path | None) -> bool:
    """Wait until a process has ended or written the file `stop_at`, and return whether it succeeded."""
    if stop_at is None:
        return process.wait() == 0
    while process.poll() is None and not stop_at.exists():
        time.sleep(0.1)
    process.terminate()
    process.wait()
    return stop_at.exists()
