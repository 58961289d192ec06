"""Make the result folder from stock --save_probabilities folders, one a member."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument("-i", required=True, nargs="+", metavar="DIR", help="the members' output folders")
    options.add_workers(parser, cluster=True)
    options.add_result_options(parser)


def run(arguments: argparse.Namespace) -> None:
    """Write the result, and print where it is."""
    from nnunet_unc.workflows.combine import combine

    with progress_bar("Combining", disable=arguments.disable_progress_bar) as progress:
        combine(
            arguments.i,
            arguments.o,
            average=arguments.average,
            **options.result_options(arguments),
            workers=arguments.np,
            scheduler=arguments.scheduler,
            progress=progress,
        )
    print(f"The results are in {arguments.o}")
