"""Run every command on a generated cohort, with no download and no GPU."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument("-o", default="nnunet-unc-demo", metavar="DIR", help="where all goes (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    """Run the demo, and print which page to open."""
    from nnunet_unc.demo.tour import run_demo

    print(f"\nOpen {run_demo(Path(arguments.o))}")
