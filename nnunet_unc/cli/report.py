"""Report calibration and accuracy against reference masks, and compare runs."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `report`."""
    add = parser.add_argument
    add("-i", required=True, nargs="+", metavar="DIR", help="result folders, stock output folders, or a model's folder")
    add("--reference", required=True, metavar="DIR", help="the reference masks")
    add("-o", required=True, metavar="DIR", help="where report.html, its figures and its tables go")
    add("--cases", metavar="FILE", help="a CSV or .xlsx with the columns case and patient, and any subgroups")
    add("--mask", metavar="DIR", help="masks, such as brains, within which calibration is reported too")
    add("--raters", nargs="+", default=[], metavar="DIR", help="each rater's masks, for GED, NCC and the raters' Dice")
    add("--nsd-tolerance", type=float, default=1.0, metavar="MM", help="the tolerance of NSD (default: %(default)s)")
    add("--bins", type=int, default=10, metavar="N", help="probability bins (default: %(default)s)")
    add("--binning", choices=["width", "count"], default="width", help="what the bins have equal (default: width)")
    add("--images", metavar="DIR", help="the images for the example rows (default: where they were when predicted)")
    add("--detail", nargs="+", default=[], metavar="LABEL", help="the labels with figures (default: the 4 worst)")
    add("--note", metavar="TEXT", help="a line for the top of the page")
    options.add_workers(parser, cluster=True)


def run(arguments: argparse.Namespace) -> None:
    """Write the report, and say where it is."""
    from nnunet_unc.workflows.report import write_report

    with progress_bar("Scoring", disable=arguments.disable_progress_bar) as progress:
        page = write_report(
            arguments.i,
            arguments.reference,
            arguments.o,
            cases=arguments.cases,
            mask=arguments.mask,
            raters=arguments.raters,
            nsd_tolerance=arguments.nsd_tolerance,
            bins=arguments.bins,
            binning=arguments.binning,
            images=arguments.images,
            detail=arguments.detail,
            note=arguments.note,
            workers=arguments.np,
            scheduler=arguments.scheduler,
            progress=progress,
        )
    print(f"Open {page}")
