"""Write a plans configuration with trainer settings. It needs no new preprocessing."""

import argparse
import json
import shlex
from typing import Any

from nnunet_unc.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add = parser.add_argument
    add("-d", required=True, metavar="DATASET", help="dataset name or number")
    add("-c", required=True, metavar="CONFIG", help="the configuration to inherit from, such as 3d_fullres")
    add("-p", default="nnUNetPlans", metavar="PLANS", help="plans (default: %(default)s)")
    add("-tr", default="nnUNetTrainerCheckpointSampling", metavar="TRAINER", help="the trainer (default: %(default)s)")
    add("--name", required=True, help="the new configuration's name")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="settings, such as epochs=20")
    add("--seeds", type=int, metavar="N", help="write NAME_seed0 and so on, for a deep ensemble of N members")
    add("--overwrite", action="store_true", help="replace a configuration that this command wrote before")


def _parse(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, such as epochs=20, not {assignment!r}.")
    try:
        return key, json.loads(f"[{text}]" if "," in text and not text.startswith("[") else text)
    except ValueError:
        return key, text


def run(arguments: argparse.Namespace) -> None:
    """Write the configuration, and print the commands that train it."""
    from nnunet_unc.workflows.configure import configure

    names = configure(
        arguments.d,
        arguments.c,
        arguments.name,
        dict(map(_parse, arguments.set)),
        seeds=arguments.seeds,
        trainer=arguments.tr,
        plans=arguments.p,
        overwrite=arguments.overwrite,
    )
    plans = ["-p", arguments.p] if arguments.p != "nnUNetPlans" else []
    print("Train fold 0, and likewise any other fold, with:")
    for name in names:
        print(shlex.join(["nnUNetv2_train", arguments.d, name, "0", "-tr", arguments.tr, *plans]))
    if arguments.seeds:
        model = ["-d", arguments.d, "-c", arguments.name, "-tr", arguments.tr, *plans]
        print("Then predict with all seeds:\nnnunet-unc predict -i IMAGES -o OUT", shlex.join(model))
