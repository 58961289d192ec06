"""Find the training labels that are likely to be wrong, from their out-of-fold predictions."""

import argparse
from pathlib import Path

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add = parser.add_argument
    add("-i", required=True, nargs="+", metavar="DIR", help="a model's folder, or out-of-fold or held-out predictions")
    add("--reference", required=True, metavar="DIR", help="the labels to audit, such as labelsTr")
    add("-o", required=True, metavar="DIR", help="where audit.html and audit.csv go")
    add("--images", metavar="DIR", help="the images (default: where they were when they were predicted)")
    add("--cases", metavar="FILE", help="a CSV or .xlsx with the columns case and patient")
    add("--held-out", action="store_true", help="state that no member was trained on these cases")
    add("--top", type=int, metavar="N", help="the cases that the page shows (default: 100, or fewer large ones)")
    add("--note", metavar="TEXT", help="a line for the top of the page")
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    """Write the page and the table, and print where the page is."""
    from nnunet_unc.workflows.audit import audit

    with progress_bar("Comparing", disable=arguments.disable_progress_bar) as progress:
        audit(
            arguments.i,
            arguments.reference,
            arguments.o,
            images=arguments.images,
            cases=arguments.cases,
            held_out=arguments.held_out,
            top=arguments.top,
            note=arguments.note,
            workers=arguments.np,
            progress=progress,
        )
    print(f"Open {Path(arguments.o, 'audit.html')}")
