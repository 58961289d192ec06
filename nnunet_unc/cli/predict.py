"""Predict with an ensemble, and write its mask, probability and uncertainty maps."""

import argparse
import os
from pathlib import Path

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar
from nnunet_unc.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", required=True, metavar="DIR", help="the images, named CASE_0000 and so on as for nnU-Net")
    add = parser.add_argument_group("the members").add_argument
    add("-d", metavar="DATASET", help="dataset name or number")
    add("-c", nargs="+", metavar="CONFIG", help="configuration, such as 3d_fullres; several make one ensemble")
    add("-tr", default="nnUNetTrainer", metavar="TRAINER", help="trainer (default: %(default)s)")
    add("-p", default="nnUNetPlans", metavar="PLANS", help="plans (default: %(default)s)")
    add("-m", nargs="+", metavar="MODEL_DIR", help="model folders, in place of -d, -c, -tr and -p")
    add("-f", nargs="+", metavar="FOLD", help="folds, or `all` (default: the numbered folds that are there)")
    add("-chk", metavar="FILE", help="a checkpoint's name, or a glob (default: the snapshots, else the final one)")
    add("--samples", type=int, metavar="N", help="dropout samples a checkpoint (default: 10 with our dropout trainers)")
    add("--seed", type=int, default=0, metavar="N", help="the seed of those samples (default: %(default)s)")
    add("--out-of-fold", action="store_true", help="predict each training case with the members that never saw it")
    add("--splits", metavar="FILE", help="splits_final.json, for --out-of-fold with a stock model")
    add("--trust", nargs="+", default=[], metavar="PACKAGE", help="let the plans name network classes from these")
    add = parser.add_argument_group("the network").add_argument
    add("-step_size", type=float, default=0.5, metavar="SHARE", help="distance between tiles (default: %(default)s)")
    add("--disable_tta", action="store_true", help="do not average over mirrors")
    add("-prev_stage_predictions", metavar="DIR", help="the previous stage's masks, for a cascade")
    add(
        "--fast", action="store_true", help="run each snapshot on one mirror only, if a check on these images allows it"
    )
    add("-device", nargs="+", default=[None], help="cuda, cuda:N, mps or cpu, or several (default: the best there is)")
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="auto is fp16 on CUDA, bf16 on a CPU that has it, else fp32",
    )
    add("--not_on_device", action="store_true", help="keep everything but the network in main memory")
    add(
        "--bias-corrected",
        action="store_true",
        help="the images have had N4 already, though their headers do not say so",
    )
    options.add_result_options(parser)
    add = parser.add_argument_group("running").add_argument
    add("--save_probabilities", action="store_true", help="also write CASE.npz and CASE.pkl as nnU-Net does")
    add("--continue_prediction", "--c", action="store_true", help="skip finished cases, which is the default here")
    for flag, work in (("npp", "read ahead of"), ("nps", "written behind")):
        default = os.environ.get(f"nnUNet_{flag}", "3")
        add(f"-{flag}", type=options.count, default=default, metavar="N", help=f"cases {work} the network (default: 3)")
    add("-num_parts", type=int, default=1, metavar="N", help="the number of calls that share the cases")
    add("-part_id", type=int, default=0, metavar="K", help="which of those calls this is, from 0")
    options.add_scheduler(parser)


def _model_folders(arguments: argparse.Namespace) -> list[Path]:
    from nnunet_unc.io.nnunet import model_folders

    if arguments.m and not (arguments.d or arguments.c):
        return [Path(folder) for folder in arguments.m]
    if arguments.m or not (arguments.d and arguments.c):
        raise UserError("Name the model either with -d and -c, or with -m.")
    return [folder for name in arguments.c for folder in model_folders(arguments.d, name, arguments.tr, arguments.p)]


def run(arguments: argparse.Namespace) -> None:
    from nnunet_unc.io.files import listing
    from nnunet_unc.results.output_folder import OutputFolder

    if arguments.continue_prediction and arguments.overwrite:
        raise UserError("--continue_prediction keeps finished cases and --overwrite replaces them. Pass one.")
    folders, chosen = _model_folders(arguments), options.result_options(arguments)
    for folder in [Path(arguments.i), *folders]:  # a mistyped path should not wait for torch
        listing(folder)
    OutputFolder(arguments.o, "predict", [arguments.i])

    from nnunet_unc.inference.ensemble import Ensemble
    from nnunet_unc.workflows.predict import predict

    ensemble = Ensemble(
        folders,
        folds=arguments.f,
        checkpoint=arguments.chk,
        device=arguments.device[0],
        precision=arguments.precision,
        step_size=arguments.step_size,
        mirror=not arguments.disable_tta,
        average=arguments.average,
        fast=arguments.fast,
        samples=arguments.samples,
        seed=arguments.seed,
        on_device=not arguments.not_on_device,
        trust=arguments.trust,
        bias_corrected=arguments.bias_corrected,
    )
    with progress_bar("Predicting", disable=arguments.disable_progress_bar) as progress:
        predict(
            ensemble,
            arguments.i,
            arguments.o,
            **chosen,
            previous_stage=arguments.prev_stage_predictions,
            out_of_fold=arguments.out_of_fold,
            splits=arguments.splits,
            save_probabilities=arguments.save_probabilities,
            num_parts=arguments.num_parts,
            part_id=arguments.part_id,
            read_workers=arguments.npp,
            write_workers=arguments.nps,
            more_devices=arguments.device[1:],
            scheduler=arguments.scheduler,
            progress=progress,
        )
    print(f"The results are in {arguments.o}")
