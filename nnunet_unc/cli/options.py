"""Options that several commands share."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any


def count(text: str) -> int:
    """Parse a whole number from 0 up."""
    if (number := int(text)) < 0:
        raise ValueError(text)
    return number


def add_workers(parser: argparse.ArgumentParser, *, cluster: bool = False) -> None:
    """Add -np and, with `cluster`, --scheduler."""
    parser.add_argument("-np", type=count, metavar="N", help="cases worked on at once (default: one a core, up to 8)")
    if cluster:
        add_scheduler(parser)


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    """Add --scheduler."""
    parser.add_argument("--scheduler", metavar="ADDRESS", help="share the cases among this Dask scheduler's workers")


def add_output_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name a result folder and allow it to be replaced."""
    parser.add_argument("-o", required=True, metavar="DIR", help="the result folder; a rerun finishes what is missing")
    parser.add_argument("--overwrite", action="store_true", help="replace the results that the folder holds")


def add_lesion_options(parser: argparse.ArgumentParser, defaults: str) -> None:
    """Add the flags that say how masks are made. `defaults` is a sentence on what holds without them."""
    add = parser.add_argument_group("lesions", defaults).add_argument
    add("--calibration", metavar="FILE", help="from `calibrate`; its threshold and lesion options become the defaults")
    add("--threshold", type=float, metavar="P", help="in steps of 0.005 from 0.05; not for several exclusive classes")
    add("--connectivity", type=int, metavar="N", help="6, 18 or 26 neighbours (4 or 8 in 2D)")
    add("--min-lesion-voxels", type=int, metavar="N", help="drop smaller components, from the members too")
    add(
        "--max-false-share",
        type=float,
        metavar="SHARE",
        help="make the least likely lesions candidates, until at most this share of the rest is expected to be false",
    )
    add("--mask", metavar="DIR", help="masks named like the cases, such as the brain; keep only the lesions in them")


def lesion_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return those fields of `LesionOptions` that were given as flags."""
    names = ("threshold", "connectivity", "min_lesion_voxels", "max_false_share")
    given = {name: getattr(arguments, name) for name in names}
    return {key: value for key, value in given.items() if value is not None}


def add_result_options(parser: argparse.ArgumentParser) -> None:
    """Add all flags that `predict` and `combine` have for their result."""
    add_output_options(parser)
    add = parser.add_argument_group("the result").add_argument
    add(
        "--average",
        choices=["probabilities", "logits"],
        default="probabilities",
        help="what the probability map and the mask average; stock nnU-Net averages logits (default: %(default)s)",
    )
    add(
        "--maps",
        nargs="*",
        metavar="MAP",
        help="write only these of probability, variance, entropy, mutual_information and lesions (default: all)",
    )
    add("--labels", nargs="+", metavar="NAME", help="write maps and tables only for these labels (default: all)")
    add_lesion_options(parser, "The defaults are 0.5, 18 and 1.")


def result_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Turn those flags, but for --average, into the keywords of the two workflows."""
    from nnunet_unc.calibration.file import Calibration
    from nnunet_unc.lesions.masks import LesionOptions

    given = lesion_options(arguments)
    base = Calibration.read(Path(arguments.calibration)).lesion_options if arguments.calibration else LesionOptions()
    return {
        "lesions": replace(base, **given),
        **{key: getattr(arguments, key) for key in ("maps", "labels", "calibration", "mask", "overwrite")},
    }
