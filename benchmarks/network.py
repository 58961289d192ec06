"""`predict` beside stock nnU-Net: equality, speed and memory.

The networks have the planner's usual widths and random weights, and their outputs are mostly background, as real ones
are. `each_member` sets the Python API beside nnUNetPredictor at its best, in one process that preprocesses once and
then runs member after member. `whole_command` sets the two commands beside each other on a folder of scans.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from measure import Cost, apart, call, command, show


@dataclass(frozen=True)
class Size:
    """A network's patch and number of stages, the shape of a scan, and the number of scans in a folder."""

    patch: tuple[int, ...]
    stages: int
    shape: tuple[int, ...]
    scans: int


SIZES = {
    "small": Size((40, 56, 40), 4, (36, 50, 36), 4),
    "medium": Size((64, 96, 96), 5, (64, 96, 96), 2),
    "brain": Size((128, 128, 128), 6, (182, 218, 182), 12),
}
FINAL = "checkpoint_final.pth"


def build(folder: Path, size: Size, snapshots: int) -> None:
    """Write five folds with random weights to folder/model, and synthetic scans to folder/images."""
    import fakes

    plans = fakes.plans_json(patch=size.patch, stages=size.stages)
    plans["configurations"]["net"]["architecture"]["arch_kwargs"] |= {
        "features_per_stage": [min(32 * 2**stage, 320) for stage in range(size.stages)],
        "n_conv_per_stage": [2] * size.stages,
        "n_conv_per_stage_decoder": [2] * (size.stages - 1),
    }
    fakes.make_model(folder / "model", plans, folds=range(5), snapshots=snapshots, drift=1e-4, background=8)
    first = fakes.make_images(folder / "images", ["a"], shape=size.shape) / "a_0000.nii.gz"
    for number in range(1, size.scans):
        shutil.copyfile(first, first.with_name(f"copy{number}_0000.nii.gz"))


def _stock(folder: Path, members: int, device: str) -> Callable[[], np.ndarray]:
    import torch
    from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(
        device=torch.device(device), allow_tqdm=False, perform_everything_on_device=device != "cpu"
    )
    predictor.initialize_from_trained_model_folder(str(folder / "model"), list(range(members)))
    managers = predictor.plans_manager, predictor.configuration_manager

    def work() -> np.ndarray:
        data, _, properties = (
            managers[1]
            .preprocessor_class(verbose=False)
            .run_case([str(folder / "images/a_0000.nii.gz")], None, *managers, predictor.dataset_json)
        )
        maps = []
        for weights in predictor.list_of_parameters:
            getattr(predictor.network, "_orig_mod", predictor.network).load_state_dict(weights)
            logits = predictor.predict_sliding_window_return_logits(torch.from_numpy(data)).cpu()
            export = convert_predicted_logits_to_segmentation_with_correct_shape
            maps.append(export(logits, *managers, predictor.label_manager, properties, True)[1][1])
        return np.array([np.mean(maps, axis=0), np.std(maps, axis=0)])

    if device != "cpu":
        work()  # cuDNN's tuning is paid once for a whole folder
    return work


def _ours(folder: Path, members: int, device: str, precision: str) -> Callable[[], Any]:
    import nnunet_unc

    options = {"device": device, "precision": precision, "tune_process": True}
    ensemble = nnunet_unc.Ensemble(folder / "model", folds=range(members), checkpoint=FINAL, **options)
    case = ensemble.prepare([folder / "images/a_0000.nii.gz"], None)
    ensemble.run(case, ensemble.members if device != "cpu" else ensemble.members[:1])  # the one-off check and tuning

    def work() -> np.ndarray:
        prediction = ensemble.predict_files(folder / "images/a_0000.nii.gz")
        prediction.segmentation(), prediction.mutual_information()
        return np.array([prediction.probability(), np.sqrt(prediction.variance())])

    print(f"  {ensemble.precision}, {ensemble.network} network", flush=True)
    return work


def each_member(folder: Path, size: Size, device: str) -> None:
    """Time the full computation of a few members on one scan, and compare its mean and SD with stock's."""
    members = 2 if device == "cpu" else 5
    apart(build, folder, size, 0)
    stock = call(_stock, folder, members, device)
    inner = (slice(None), *(slice(tile // 8, -(tile // 8)) for tile in size.patch))  # stock's float16 errs further out
    for precision in ("auto", "fp32"):
        ours = call(_ours, folder, members, device, precision)
        show(f"{members} members of {size.patch}, {precision}", ours, "stock", stock)
        share = (np.abs(ours.result - stock.result) <= 0.05 * stock.result[0])[inner].all(axis=0).mean()
        print(f"  mean and SD differ from stock's by under 5% of the mean in {share:.3%} of the voxels")
        if precision == "fp32" and share < 0.999:
            raise SystemExit("The result differs from stock nnU-Net's.")


def whole_command(folder: Path, size: Size, device: str) -> None:
    """Time `predict` on a folder. Stock takes one checkpoint of each fold, so 50 snapshots are ten of its calls."""
    apart(build, folder, size, 10)
    common = ["-m", folder / "model", "-i", folder / "images", "-device", device, "--disable_progress_bar"]
    stock = command(*common, "-o", folder / "stock", program="nnUNetv2_predict_from_modelfolder")
    five_folds = command("predict", *common, "-o", folder / "five", "-chk", FINAL, "--fast")
    show(f"predict --fast, 5 folds, {size.scans} scans of {size.shape}", five_folds, "stock, 5 folds", stock)
    snapshots = command("predict", *common, "-o", folder / "fifty", "--fast")
    show("predict --fast, 50 snapshots", snapshots, "ten times that", stock * 10)
    for name in ("five", "fifty"):
        timings = list(json.loads((folder / name / "run.json").read_text())["timings"].values())
        steps = {step: round(float(np.median([case[step] for case in timings])), 2) for step in timings[0]}
        print(f"  {name}: the median case's seconds are {steps}; the first's members take {timings[0]['members']}")


def nodules(folder: Path, data: Path, device: str) -> None:
    """Time `predict` on 1,000 real crops. Stock's time is scaled from every 20th of them, with one start-up."""
    images = sorted((data / "raw/Dataset503_LungNodules").glob("images*/*.nii.gz"))[:1000]
    model = data / "results/Dataset503_LungNodules/nnUNetTrainer__smallPlans__2d"

    def flags(name: str, chosen: list[Path]) -> list[object]:
        (folder / name).mkdir()
        for image in chosen:
            shutil.copyfile(image, folder / name / image.name)
        return ["-m", model, "-i", folder / name, "-o", folder / f"{name}_out", "-device", device]

    program = "nnUNetv2_predict_from_modelfolder"
    one, some = (command(*flags(f"{len(part)}", part), program=program) for part in (images[:1], images[::20]))
    stock = Cost(one.seconds + (some.seconds - one.seconds) * 999 / 49, some.megabytes)
    show("predict --fast, 1,000 nodule crops", command("predict", *flags("all", images), "--fast"), "stock", stock)
    print(f"  the result has {sum(path.stat().st_size for path in folder.glob('all_out/**/*')) / 1e6:.0f} MB")


def memory(folder: Path, device: str) -> None:
    """Compare the peak memory with 50 members and with 5."""
    apart(build, folder, Size((40, 56, 40), 4, (40, 56, 40), 1), 10)
    predict = ["predict", "-m", folder / "model", "-i", folder / "images", "-device", device, "--disable_tta"]
    few, many = command(*predict, "-o", folder / "5", "-chk", FINAL), command(*predict, "-o", folder / "50")
    show("nnunet-unc predict, 50 members", many, "5 members", few)
    print(f"  peak memory {many.megabytes / few.megabytes:.2f}x")
