"""Say which kinds of lesion the model is unsure about, by regressing uncertainty on their features."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `explain`. Each is named as the argument of `nnunet_unc.explain` that it sets."""
    add = parser.add_argument
    add("--train", required=True, nargs="+", metavar="DIR", help="results to fit on; several are set side by side")
    add("--test", nargs="+", metavar="DIR", help="results of other patients to score on, one for each --train")
    add("--images", required=True, nargs="+", metavar="DIR", help="the images of all those cases")
    add("--reference", nargs="+", metavar="DIR", help="reference masks of some or all, which add the adjusted IoU")
    add("-o", dest="output", required=True, metavar="DIR", help="where report.html, its figures and its tables go")
    add("--cases", metavar="FILE", help="a CSV or .xlsx with the columns case and patient, and any covariates")
    add("--cache", metavar="DIR", help="where features are kept for later analyses (default: in the output folder)")
    add("--note", metavar="TEXT", help="a line for the top of the page")
    options.add_workers(parser, cluster=True)
    add = parser.add_argument_group("the regression").add_argument
    add(
        "--target", metavar="COLUMN", help="of lesions.csv (default: lsu), or at case scale of cases.csv (default: psu)"
    )
    add("--scale", choices=["lesion", "case"], default="lesion", help="what a row is (default: %(default)s)")
    add("--seeds", type=int, default=10, metavar="N", help="repeats with other folds (default: %(default)s)")
    add("--paper", action="store_true", help="only the paper's features: no surroundings and no covariates")
    add = parser.add_argument_group("intensities").add_argument
    add("--no-normalize", dest="normalize", action="store_false", help="use raw intensities, as for CT")
    add("--mask", nargs="+", metavar="DIR", help="masks within which to z-score (default: the image's foreground)")
    add("--bin-width", type=float, metavar="WIDTH", help="of the grey levels (default: 0.1, or 25 with --no-normalize)")
    add("--radiomics-params", metavar="FILE", help="run PyRadiomics with this file; needs the extra `pyradiomics`")
    add = parser.add_argument_group("location").add_argument
    add(
        "--atlas",
        default="mni",
        metavar="FILE",
        help="a label image, `none` for other organs, or `mni` (the default, which is under FreeSurfer's licence)",
    )
    add(
        "--atlas-names",
        metavar="FILE",
        help="a table of index and name, or the label file of FSL, FreeSurfer or ITK-SNAP (default: the one beside it)",
    )
    add("--template", metavar="FILE", help="a brain in that atlas' space, if it is not MNI")
    add("--in-mni", action="store_true", help="the images are in the atlas' space already")
    add("--transforms", metavar="DIR", help="each case's ITK or ANTs affine, with the template as the fixed image")
    add("--channel", type=options.count, default=0, metavar="N", help="the channel to register and show (default: 0)")


def run(arguments: argparse.Namespace) -> None:
    """Run `explain`, and print where its page is."""
    from nnunet_unc.workflows.explain import explain

    given = {
        name: value
        for name, value in vars(arguments).items()
        if name not in ("command", "verbose", "disable_progress_bar", "np")
    }
    with progress_bar("Explaining", disable=arguments.disable_progress_bar) as progress:
        page = explain(**given, workers=arguments.np, progress=progress)
    print(f"Open {page}")
