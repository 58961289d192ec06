"""Correct the bias field of a raw dataset or a folder of images with N4, into a new folder."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `correct-bias`."""
    add = parser.add_argument
    add("-i", required=True, metavar="DIR", help="a dataset in nnUNet_raw, or a folder of images")
    add("-o", required=True, metavar="DIR", help="the new folder; for a dataset, one with a new number in nnUNet_raw")
    add("--channels", nargs="+", type=options.count, metavar="N", help="channels to correct (default: all but CT)")
    add("--resolution", type=float, default=4.0, metavar="MM", help="at which the field is fitted (default: 4)")
    add("--levels", type=int, default=4, metavar="N", help="fitting levels (default: %(default)s)")
    add("--iterations", type=int, default=50, metavar="N", help="at most, for each level (default: %(default)s)")
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    """Correct the images, and say where they are."""
    from nnunet_unc.workflows.correct_bias import correct_bias

    with progress_bar("Correcting", disable=arguments.disable_progress_bar) as progress:
        correct_bias(
            arguments.i,
            arguments.o,
            channels=arguments.channels,
            resolution_mm=arguments.resolution,
            levels=arguments.levels,
            iterations=arguments.iterations,
            workers=arguments.np,
            progress=progress,
        )
    print(f"The corrected images are in {arguments.o}")
