"""Fit a recalibration, an error model and conformal bounds on out-of-fold or held-out predictions, or on both."""

import argparse
from typing import TYPE_CHECKING

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar

if TYPE_CHECKING:
    from nnunet_unc.calibration.file import LabelCalibration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add = parser.add_argument
    add(
        "-i",
        required=True,
        nargs="+",
        metavar="DIR",
        help="a result folder, a stock --save_probabilities folder, or a model's folder or fold_N/validation folders; "
        "or out-of-fold and held-out cases together",
    )
    add("--reference", required=True, nargs="+", metavar="DIR", help="the reference masks, in one folder for each run")
    add("-o", required=True, metavar="FILE", help="the JSON file for `predict --calibration` and `apply --calibration`")
    add("--cases", metavar="FILE", help="a CSV or .xlsx with the columns case and patient")
    add("--images", metavar="DIR", help="the images, for the shift alarm; results of `predict` do not need them")
    add("--training-images", metavar="DIR", help="for the shift alarm too (default: imagesTr in nnUNet_raw)")
    methods = ["auto", "none", "temperature", "platt", "isotonic", "spline"]
    add("--method", choices=methods, default="auto", help="the recalibration (default: spline, if it gains)")
    add("--objective", choices=["dice", "lesion_f1"], default="dice", help="what the threshold is for (default: dice)")
    add("--level", type=float, metavar="SHARE", help="of the conformal bounds (default: 0.9 if the patients allow it)")
    add("--held-out", action="store_true", help="state that no member was trained on these cases, if that is unknown")
    add("--overwrite", action="store_true", help="replace an earlier calibration file")
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    """Fit the calibration, and print what it holds."""
    from nnunet_unc.workflows.calibrate import calibrate

    with progress_bar("Fitting", disable=arguments.disable_progress_bar) as progress:
        calibration = calibrate(
            arguments.i,
            arguments.reference,
            arguments.o,
            cases=arguments.cases,
            images=arguments.images,
            training_images=arguments.training_images,
            method=arguments.method,
            objective=arguments.objective,
            level=arguments.level,
            held_out=arguments.held_out,
            overwrite=arguments.overwrite,
            workers=arguments.np,
            progress=progress,
        )
    manner = ", out of fold" if calibration.out_of_fold else ""
    if calibration.training_patients and not calibration.out_of_fold:
        manner = f", with an error model of {calibration.training_patients} training patients"
    print(f"Fitted on {calibration.patients} patients{manner}:")
    for label, fit in calibration.labels.items():
        print(f"  {label}:")
        for line in _describe(fit, chosen_by_test=arguments.method == "auto"):
            print(f"    {line}")
    if calibration.shift_alarm:
        print("  a shift alarm, which tells images that are unlike these")
    if not arguments.cases:
        print("Each case was taken for a different patient. If some share one, no guarantee holds without --cases.")
    print(f"The calibration is in {arguments.o}")


def _describe(fit: "LabelCalibration", *, chosen_by_test: bool) -> list[str]:
    """Say what a label's calibration does, a line for each part that it has."""
    from nnunet_unc.calibration.lesion_model import LesionModel

    no_gain = ", since these patients show no clear gain from changing it"
    lines = []
    if fit.changes_probability:
        before, after = (fit.cross_validation[f"candidates_nll_{name}"] for name in ("none", fit.recalibration.method))
        lines.append(
            f"recalibration {fit.recalibration.method}: the candidates' log loss goes from {before:.3f} to {after:.3f}"
        )
    else:
        lines.append(f"the probability stays as it is{no_gain if chosen_by_test else ''}")
    if fit.moves_threshold:
        lines.append(f"threshold {fit.threshold} on the raw probability")
    elif fit.threshold:
        lines.append(f"the threshold stays at {fit.threshold}")
    if fit.lesion_model:
        lines.append(f"p_real with AUROC {fit.cross_validation['p_real_auroc']:.2f}")
    if isinstance(fit.lesion_model, LesionModel) and fit.lesion_model.limits:
        lines.append(f"thresholds for --max-false-share, from {fit.lesion_model.limits[0].share:g} on")
    if fit.case_models:
        lines.append("an estimate of each mask's Dice, for `triage`")
    if bounds := fit.bounds:
        for kind, limits, generous in (
            ("non-empty", bounds.non_empty, bounds.generous_threshold),
            ("empty", bounds.empty, bounds.empty_generous_threshold),
        ):
            parts = {
                "the volume": limits and limits.volume_margins,
                "the lesion count": limits and limits.lesions,
                "the generous mask": generous,
            }
            if given := [name for name, part in parts.items() if part is not None]:
                lines.append(f"conformal bounds at {bounds.level} for {kind} masks: {', '.join(given)}")
    return lines
