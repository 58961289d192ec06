"""Say which new scans can be used without looking, at a stated risk. It needs no reference."""

import argparse
from pathlib import Path

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add = parser.add_argument
    add("-i", required=True, metavar="DIR", help="a result folder, or an output folder of stock nnU-Net")
    add("-o", required=True, metavar="DIR", help="where triage.html and triage.csv go")
    add("--calibration", metavar="FILE", help="from `calibrate` (default: the one that the result was made with)")
    add("--images", metavar="DIR", help="the images (default: where they were when they were predicted)")
    add("--cases", metavar="FILE", help="a CSV or .xlsx with the columns case and patient")
    add("--min-dice", type=float, default=0.7, metavar="D", help="the Dice that a good mask has (default: %(default)s)")
    add(
        "--risk",
        type=float,
        default=0.1,
        metavar="R",
        help="the share of accepted scans that may have a worse mask (default: 0.1)",
    )
    add("--level", type=float, default=0.9, metavar="P", help="the probability that the risk holds (default: 0.9)")
    add("--note", metavar="TEXT", help="a line for the top of the page")
    options.add_workers(parser, cluster=True)


def run(arguments: argparse.Namespace) -> None:
    """Write the page and the table, and print where the page is."""
    from nnunet_unc.workflows.triage import triage

    with progress_bar("Reading", disable=arguments.disable_progress_bar) as progress:
        triage(
            arguments.i,
            arguments.o,
            calibration=arguments.calibration,
            images=arguments.images,
            cases=arguments.cases,
            min_dice=arguments.min_dice,
            risk=arguments.risk,
            level=arguments.level,
            note=arguments.note,
            workers=arguments.np,
            scheduler=arguments.scheduler,
            progress=progress,
        )
    print(f"Open {Path(arguments.o, 'triage.html')}")
