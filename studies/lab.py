"""A working folder in which a study runs the public commands, and prints each. A rerun skips what is done."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("raw", type=Path, help="an nnU-Net raw dataset with imagesTs and labelsTs")
    options.add_argument("work", type=Path, help="where models, results and reports go")
    options.add_argument("-c", default="3d_fullres", help="the planner's configuration to start from")
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="trainer settings")
    options.add_argument("--predict", default="", metavar="FLAGS", help="more flags for predict, as one argument")
    options.add_argument("--leave-out", nargs="+", default=[], metavar="CASE", help="test cases to leave out")
    options.add_argument("--device", default="cuda")
    return options


class Lab:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.raw, self.work, self._arguments = arguments.raw.absolute(), arguments.work.absolute(), arguments
        self.dataset = self.raw.name
        roots = {"raw": self.raw.parent, "preprocessed": self.work / "preprocessed", "results": self.work / "models"}
        self._environment = {**os.environ, **{f"nnUNet_{name}": str(path) for name, path in roots.items()}}
        self.work.mkdir(parents=True, exist_ok=True)
        self.images = {name: self.raw / name for name in ("imagesTr", "imagesTs")}
        if arguments.leave_out:
            shutil.rmtree(kept := self.work / "imagesTs_kept", ignore_errors=True)
            others = shutil.ignore_patterns(*(f"{case}_[0-9][0-9][0-9][0-9].*" for case in arguments.leave_out))
            self.images["imagesTs"] = shutil.copytree(self.raw / "imagesTs", kept, ignore=others)

    def run(self, program: str, *arguments: object) -> None:
        words = list(map(str, arguments))
        print("$", shlex.join([program, *words]), flush=True)
        start, command = time.monotonic(), [Path(sys.executable).with_name(program), *words]
        environment = dict(self._environment)
        if program == "nnUNetv2_train" and self._arguments.device == "cpu":
            environment["nnUNet_n_proc_DA"] = "0"  # augmentation workers would only compete with the network
        with (self.work / "log.txt").open("ab") as log:
            if subprocess.run(command, cwd=self.work, env=environment, stdout=log, stderr=log).returncode:
                sys.exit(f"That command failed; see {log.name}.")
        print(f"  {time.monotonic() - start:.0f} s", flush=True)

    def configure(self, name: str, trainer: str, *settings: str, seeds: int | None = None) -> None:
        base = self._arguments.c
        if not (self.work / "preprocessed" / self.dataset / "gt_segmentations").is_dir():
            (self.work / "preprocessed").mkdir(exist_ok=True)
            self.run("nnUNetv2_plan_and_preprocess", "-d", self.dataset[7:10], "-c", base, "-np", 1, "-npfp", 1)
        chosen = [f"--set={setting}" for setting in (*self._arguments.set, *settings)]
        chosen += [f"--seeds={seeds}"] if seeds else []
        self.run("nnunet-unc", "configure", "-d", self.dataset, "-c", base, "-tr", trainer, "--name", name, *chosen)

    def train(self, name: str, trainer: str, fold: int) -> Path:
        """Returns the model's folder."""
        model = self.work / "models" / self.dataset / f"{trainer}__nnUNetPlans__{name}"
        if not (model / f"fold_{fold}" / "checkpoint_final.pth").is_file():
            again = ["--c"] if (model / f"fold_{fold}" / "checkpoint_latest.pth").is_file() else []
            self.run(
                "nnUNetv2_train", self.dataset, name, fold, "-tr", trainer, "-device", self._arguments.device, *again
            )
        return model

    def predict(self, images: str, output: str, *flags: object) -> None:
        more = ["-device", self._arguments.device, *shlex.split(self._arguments.predict)]
        self.run("nnunet-unc", "predict", "-i", self.images[images], "-o", output, *flags, *more)

    def report(self, output: str, *runs: str, labels: str = "labelsTs") -> None:
        self.run("nnunet-unc", "report", "-i", *runs, "--reference", self.raw / labels, "-o", output)
