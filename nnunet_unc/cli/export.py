"""Write a result's masks for 3D Slicer, with the doubtful lesions apart, or as DICOM SEG."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add = parser.add_argument
    add("-i", required=True, metavar="DIR", help="a result folder, or an output folder of stock nnU-Net")
    add("-o", required=True, metavar="DIR", help="where the files go; those that were edited in Slicer stay")
    add("--format", required=True, choices=["slicer", "dicom-seg"], help="dicom-seg needs the extra `dicom`")
    options.add_workers(parser)
    add = parser.add_argument_group("slicer", "`apply --edited DIR` takes the edited files back.").add_argument
    add(
        "--max-doubtful",
        type=options.count,
        metavar="N",
        help="the lesions and candidates of a case that get a segment and a point of their own (default: 20)",
    )
    add = parser.add_argument_group("dicom-seg").add_argument
    add("--source", metavar="DIR", help="the DICOM series that the images were converted from, in any subfolders")
    add("--images", metavar="DIR", help="the converted images (default: where they were when they were predicted)")
    add("--probability", action="store_true", help="also write each label's probability, as a fractional SEG")


def run(arguments: argparse.Namespace) -> None:
    """Write the files, and print where they are."""
    from nnunet_unc.workflows.export import export

    with progress_bar("Exporting", disable=arguments.disable_progress_bar) as progress:
        files = export(
            arguments.i,
            arguments.o,
            format=arguments.format,
            max_doubtful=arguments.max_doubtful,
            source=arguments.source,
            images=arguments.images,
            probability=arguments.probability,
            workers=arguments.np,
            progress=progress,
        )
    print(f"The files of {len(files)} case(s) are in {arguments.o}")
