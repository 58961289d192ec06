"""Fit a recalibration, a threshold and conformal bounds on held-out or out-of-fold predictions."""

import argparse

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", required=True, metavar="DIR", help="a result folder, or a stock --save_probabilities folder")
    add("--reference", required=True, metavar="DIR", help="the reference masks")
    add("-o", required=True, metavar="FILE", help="the JSON file for `predict --calibration` and `apply --calibration`")
    add("--cases", metavar="FILE", help="a CSV or .xlsx with the columns case and patient")
    methods = ["auto", "none", "temperature", "platt", "isotonic"]
    add("--method", choices=methods, default="auto", help="the recalibration (default: chosen by cross-validation)")
    add("--objective", choices=["dice", "lesion_f1"], default="dice", help="what the threshold is for (default: dice)")
    add("--level", type=float, metavar="SHARE", help="of the conformal bounds (default: 0.9 if the patients allow it)")
    add("--overwrite", action="store_true", help="replace an earlier calibration file")
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    from nnunet_unc.workflows.calibrate import calibrate

    with progress_bar("Fitting", disable=arguments.disable_progress_bar) as progress:
        calibration = calibrate(
            arguments.i,
            arguments.reference,
            arguments.o,
            cases=arguments.cases,
            method=arguments.method,
            objective=arguments.objective,
            level=arguments.level,
            overwrite=arguments.overwrite,
            workers=arguments.np,
            progress=progress,
        )
    print(f"Fitted on {calibration.patients} patients:")
    for label, fit in calibration.labels.items():
        parts = [f"recalibration {fit.recalibration.method}"]
        parts += [f"threshold {fit.threshold} on the raw probability"] if fit.threshold else []
        parts += [f"p_real with AUROC {fit.cross_validation['p_real_auroc']:.2f}"] if fit.lesion_model else []
        parts += [f"conformal bounds at {fit.bounds.level}"] if fit.bounds else []
        print(f"  {label}: {', '.join(parts)}")
    print(f"The calibration is in {arguments.o}")
