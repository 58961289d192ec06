"""Options that several commands share."""

import argparse
from typing import Any


def count(text: str) -> int:
    """An integer from 0 up."""
    if (number := int(text)) < 0:
        raise ValueError(text)
    return number


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-np", type=count, metavar="N", help="cases worked on at once (default: one a core, up to 8)")


def add_result_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the result")
    group.add_argument("-o", required=True, metavar="DIR", help="the result folder; a rerun finishes what is missing")
    group.add_argument(
        "--average",
        choices=["probabilities", "logits"],
        default="probabilities",
        help="what the probability map and the mask average; stock nnU-Net averages logits (default: %(default)s)",
    )
    group.add_argument(
        "--maps",
        nargs="*",
        metavar="MAP",
        help="write only these of probability, variance, entropy and mutual_information (default: all)",
    )
    group.add_argument("--labels", nargs="+", metavar="NAME", help="write maps only for these labels (default: all)")
    group.add_argument("--overwrite", action="store_true", help="replace the results that the folder holds")
    group.add_argument("--disable_progress_bar", action="store_true", help="show no progress")


def result_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"maps": arguments.maps, "labels": arguments.labels, "overwrite": arguments.overwrite}
