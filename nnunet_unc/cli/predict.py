"""Predict with an ensemble, and write its mask, probability and uncertainty maps."""

import argparse
import dataclasses
import os
from pathlib import Path

from nnunet_unc.cli import options
from nnunet_unc.cli.terminal import progress_bar
from nnunet_unc.errors import UserError

_DEFAULT_WORKERS = "3"  # as in nnU-Net


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags. One whose `dest` is a field of `EnsembleOptions` sets that option."""
    parser.add_argument("-i", required=True, metavar="DIR", help="the images, named CASE_0000 and so on as for nnU-Net")
    _add_member_arguments(parser)
    _add_network_arguments(parser)
    options.add_result_options(parser)
    _add_running_arguments(parser)
    options.add_scheduler(parser)


def _add_member_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the members").add_argument
    add("-d", metavar="DATASET", help="dataset name or number")
    add("-c", nargs="+", metavar="CONFIG", help="configuration, such as 3d_fullres; several make one ensemble")
    add("-tr", default="nnUNetTrainer", metavar="TRAINER", help="trainer (default: %(default)s)")
    add("-p", default="nnUNetPlans", metavar="PLANS", help="plans (default: %(default)s)")
    add("-m", nargs="+", metavar="MODEL_DIR", help="model folders or fold folders, in place of -d, -c, -tr and -p")
    add("-f", dest="folds", nargs="+", metavar="FOLD", help="folds, or `all` (default: the numbered ones that exist)")
    add("-chk", dest="checkpoint", metavar="FILE", help="a name or a glob (default: the snapshots, else the final one)")
    add("--samples", type=int, metavar="N", help="dropout samples a checkpoint (default: 10 with our dropout trainers)")
    add("--seed", type=int, metavar="N", help="the seed of those samples (default: 0)")
    add("--passes", type=int, metavar="N", help="run N forward passes a tile, each of which is a member")
    add("--fast", action="store_true", help="one pass for each checkpoint or dropout sample, and at least ten in all")
    add("--out-of-fold", action="store_true", help="predict each training case with the members that never saw it")
    add("--splits", metavar="FILE", help="the model's splits_final.json, if --out-of-fold does not find it")
    add("--trust", nargs="+", metavar="PACKAGE", help="let the plans name network classes from these")
    add(
        "--network-from-plans",
        action="store_true",
        help="build the network from plans.json, for a model whose trainer is not installed or no longer runs",
    )


def _add_network_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the network").add_argument
    add("-step_size", type=float, metavar="SHARE", help="distance between tiles (default: 0.5)")
    add("--disable_tta", dest="mirror", action="store_false", help="do not average over mirrors")
    add("-prev_stage_predictions", metavar="DIR", help="the previous stage's masks, for a cascade")
    add(
        "-device",
        dest="devices",
        nargs="+",
        default=[None],
        metavar="DEVICE",
        help="cuda, cuda:N, mps or cpu, or several (default: the best there is)",
    )
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="the default, auto, is fp16 on CUDA, bf16 on a CPU that has it, else fp32",
    )
    add("--plain-network", action="store_true", help="run the network untouched, and not rewritten for speed")
    add("--not_on_device", dest="on_device", action="store_false", help="keep all but the network in main memory")
    add("--bias-corrected", action="store_true", help="the images have had N4, though their headers do not say so")
    add(
        "--keep-orientation",
        dest="reorient",
        action="store_false",
        help="use each scan as it is stored, as nnU-Net does, even if the training images have another axis order",
    )


def _add_running_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--save_probabilities", action="store_true", help="also write CASE.npz and CASE.pkl as nnU-Net does")
    add("--continue_prediction", "--c", action="store_true", help="skip finished cases, which is the default here")
    add("-npp", type=options.count, metavar="N", help="cases read ahead of the network (default: 3)")
    add("-nps", type=options.count, metavar="N", help="cases written behind the network (default: 3)")
    add("-np", type=options.count, metavar="N", help="cases worked on at once; it sets the defaults of -npp and -nps")
    add("-num_parts", type=int, default=1, metavar="N", help="the number of calls that share the cases")
    add("-part_id", type=int, default=0, metavar="K", help="which of those calls this is, from 0")


def _model_folders(arguments: argparse.Namespace) -> list[Path]:
    from nnunet_unc.io.nnunet.folders import model_folders

    if arguments.m and not (arguments.d or arguments.c):
        return [Path(folder) for folder in arguments.m]
    if arguments.m or not (arguments.d and arguments.c):
        raise UserError("Name the model either with -d and -c, or with -m.")
    return [folder for name in arguments.c for folder in model_folders(arguments.d, name, arguments.tr, arguments.p)]


def _read_and_write_workers(arguments: argparse.Namespace) -> tuple[int, int]:
    """Return how many cases are read ahead of the networks, and how many are written behind them."""
    if arguments.np:  # each device has one case, and reading and writing share the rest
        spare = max(arguments.np - len(arguments.devices), 0)
        read = spare - spare // 2
        write = spare // 2
    else:
        read = _count_from_environment("nnUNet_npp")
        write = _count_from_environment("nnUNet_nps")
    return read if arguments.npp is None else arguments.npp, write if arguments.nps is None else arguments.nps


def _count_from_environment(variable: str) -> int:
    text = os.environ.get(variable, _DEFAULT_WORKERS)
    if not text.isdecimal():
        raise UserError(f"The environment variable {variable} is {text!r}. Set it to a whole number from 0 up.")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    """Check what needs no torch, so that a mistake is reported at once. Then load the ensemble and predict."""
    from nnunet_unc.io.files import listing
    from nnunet_unc.io.output_folder import OutputFolder
    from nnunet_unc.models.folders import locate_models
    from nnunet_unc.settings import EnsembleOptions

    if arguments.continue_prediction and arguments.overwrite:
        raise UserError("--continue_prediction keeps finished cases and --overwrite replaces them. Pass one.")
    names = {option.name for option in dataclasses.fields(EnsembleOptions)}
    given = {name: value for name, value in vars(arguments).items() if name in names and value is not None}
    ensemble_options = EnsembleOptions(**given, device=arguments.devices[0], tune_process=True)
    folders = _model_folders(arguments)
    result_options = options.result_options(arguments)
    read_workers, write_workers = _read_and_write_workers(arguments)
    listing(Path(arguments.i))
    locate_models(folders, ensemble_options.folds)
    OutputFolder(arguments.o, "predict", [arguments.i])

    from nnunet_unc.inference.ensemble import Ensemble
    from nnunet_unc.workflows.predict import predict

    ensemble = Ensemble(folders, ensemble_options)
    with progress_bar("Predicting", disable=arguments.disable_progress_bar) as progress:
        predict(
            ensemble,
            arguments.i,
            arguments.o,
            **result_options,
            previous_stage=arguments.prev_stage_predictions,
            out_of_fold=arguments.out_of_fold,
            splits=arguments.splits,
            save_probabilities=arguments.save_probabilities,
            num_parts=arguments.num_parts,
            part_id=arguments.part_id,
            read_workers=read_workers,
            write_workers=write_workers,
            more_devices=arguments.devices[1:],
            scheduler=arguments.scheduler,
            progress=progress,
        )
    print(f"The results are in {arguments.o}")
