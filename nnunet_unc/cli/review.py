"""Write a page on which a reader checks the lesions that are likeliest to be wrong. It needs no reference."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add = parser.add_argument
    add("-i", required=True, metavar="DIR", help="a result folder, or a stock --save_probabilities folder")
    add("--images", required=True, metavar="DIR", help="the images that were predicted")
    add("-o", required=True, metavar="DIR", help="where review.html and its copy of the scans go")
    add("--channel", type=options.count, default=0, metavar="N", help="the channel to show first (default: 0)")
    add("--triage", metavar="DIR", help="what `triage` wrote; the page opens on the cases that need review")
    add("--note", metavar="TEXT", help="a line for the top of the page")
    options.add_workers(parser, cluster=True)


def run(arguments: argparse.Namespace) -> None:
    """Write the page, and print where it is."""
    from nnunet_unc.workflows.review import write_review

    with progress_bar("Drawing", disable=arguments.disable_progress_bar) as progress:
        page = write_review(
            arguments.i,
            arguments.images,
            arguments.o,
            channel=arguments.channel,
            triage=arguments.triage,
            note=arguments.note,
            workers=arguments.np,
            scheduler=arguments.scheduler,
            progress=progress,
        )
    print(f"Open {page}")
