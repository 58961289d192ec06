"""Make a new result from an old one, with a calibration, other lesion options or a reader's decisions."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument("-i", required=True, metavar="DIR", help="a result folder, or a stock probability folder")
    parser.add_argument(
        "--decisions",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="the CSV that the review page saved; give one for each reader",
    )
    parser.add_argument("--edited", metavar="DIR", help="the files of `export --format slicer`, edited in 3D Slicer")
    options.add_workers(parser)
    options.add_output_options(parser)
    options.add_lesion_options(parser, "Those that are not given stay as they were.")


def run(arguments: argparse.Namespace) -> None:
    """Write the new result, and print where it is."""
    from nnunet_unc.workflows.apply import apply

    with progress_bar("Applying", disable=arguments.disable_progress_bar) as progress:
        apply(
            arguments.i,
            arguments.o,
            **options.lesion_options(arguments),
            calibration=arguments.calibration,
            mask=arguments.mask,
            decisions=arguments.decisions,
            edited=arguments.edited,
            overwrite=arguments.overwrite,
            workers=arguments.np,
            progress=progress,
        )
    print(f"The results are in {arguments.o}")
