"""The forward pass beside stock nnU-Net at its best: equality, speed and memory. This is also the check of a GPU.

The networks have the planner's usual widths and random weights. Stock is nnUNetPredictor in one process, which
preprocesses once and then runs member after member. Its time for 50 members is scaled from the few that are run.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measure import apart, call, command, show

SIZES = {  # the patch, the stages, the image, and the members that are run in full
    "small": ((40, 56, 40), 4, (40, 56, 60), 5),
    "medium": ((64, 96, 96), 5, (64, 96, 96), 3),
    "brain": ((128, 128, 128), 6, (182, 218, 182), 5),
}
FINAL = "checkpoint_final.pth"


def _build(folder: Path, patch: tuple[int, ...], stages: int, shape: tuple[int, ...]) -> None:
    import fakes

    plans = fakes.plans_json(patch=patch, stages=stages)
    plans["configurations"]["net"]["architecture"]["arch_kwargs"] |= {
        "features_per_stage": [min(32 * 2**stage, 320) for stage in range(stages)],
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
    }
    fakes.make_model(folder / "model", plans, folds=range(5), snapshots=10, drift=1e-4)
    fakes.make_images(folder / "images", ["a"], shape=shape)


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
        return np.array([np.mean(maps, axis=0), np.var(maps, axis=0)])

    if device != "cpu":
        work()  # cuDNN's tuning is paid once for a whole folder
    return work


def _ours(folder: Path, members: int, device: str, precision: str, mode: str) -> Callable[[], Any]:
    import nnunet_unc
    from nnunet_unc.inference import shortcut

    chosen = {"folds": range(members), "checkpoint": FINAL} if mode == "full" else {"fast": True}
    ensemble = nnunet_unc.Ensemble(folder / "model", device=device, precision=precision, tune_process=True, **chosen)
    files = [folder / "images/a_0000.nii.gz"]
    if mode == "check":  # as when it passes at once
        shortcut.MIN_DICE, shortcut.MIN_CORRELATION, shortcut.VARIANCE_TOLERANCE = 0, -1, np.inf
        return lambda: ensemble.check_shortcut([ensemble.prepare(files, None)], ensemble.members)
    # Random weights know nothing of mirrors and would fail the check, so it is timed apart and all folds are anchored.
    checks = [{"anchored": np.arange(50).reshape(5, 10).tolist(), "mirrors": [1] * 5}] if mode == "fast" else []

    def work() -> np.ndarray:
        prediction = ensemble.run(ensemble.prepare(files, None), checks=checks)
        prediction.segmentation(), prediction.mutual_information()
        return np.array([prediction.probability(), prediction.variance()])

    if device != "cpu":
        work()
    return work


def speed(folder: Path, size: str, device: str) -> None:
    patch, stages, shape, members = SIZES[size]
    apart(_build, folder, patch, stages, shape)
    stock = call(_stock, folder, members, device)
    inner = (slice(None), *(slice(tile // 8, -(tile // 8)) for tile in patch))  # stock's float16 is wrong further out
    for precision in ("auto", "fp32"):
        ours = call(_ours, folder, members, device, precision, "full")
        show(f"predict, {size}, {members} members, {precision}", ours, "stock", stock)
        share = (np.abs(ours.result - stock.result)[inner] <= 0.005).all(axis=0).mean()
        print(f"  mean and variance within 0.005 of stock's in {share:.3%} of the voxels")
        if precision == "fp32" and share < 0.999:
            raise SystemExit("The result differs from stock nnU-Net's.")
        fast = call(_ours, folder, 50, device, precision, "fast")
        show(f"predict --fast, {size}, 50 members, {precision}", fast, "stock, scaled to 50", stock * (50 / members))
    show("  its check, once for a run", call(_ours, folder, 50, device, "auto", "check"))


def memory(folder: Path, device: str) -> None:
    apart(_build, folder, *SIZES["small"][:2], (40, 56, 40))
    predict = ["predict", "-m", folder / "model", "-i", folder / "images", "-device", device, "--disable_tta"]
    few, many = command(*predict, "-o", folder / "5", "-chk", FINAL), command(*predict, "-o", folder / "50")
    show("nnunet-unc predict, 50 members", many, "5 members", few)
    print(f"  peak memory {many.megabytes / few.megabytes:.2f}x")


def _build_large(folder: Path) -> None:
    import fakes

    labels = {"background": 0} | {f"organ{value}": value for value in range(1, 20)}
    plans = fakes.plans_json(patch=(96, 128, 128), spacing=(2, 2, 2))
    model = fakes.make_model(folder / "model", plans, fakes.dataset_json(labels))

    def as_if_trained(checkpoint: dict[str, Any]) -> None:
        """Smooth organs with sure insides, and mostly background."""
        for key, value in checkpoint["network_weights"].items():
            if "seg_layers" in key:
                value.mul_(3) if key.endswith("weight") else value[:1].add_(16)
            elif "transpconvs" in key and value.ndim == 5:
                value.copy_(value.mean((2, 3, 4), keepdim=True).expand_as(value))

    for path in model.glob("*/*.pth"):
        fakes.edit_checkpoint(path, as_if_trained)
    coarse = fakes.ndimage.zoom(fakes.noise((13, 16, 16)), (200 / 13, 16, 16), order=3)
    fakes.save(
        folder / "images/a_0000.nii.gz", (2000 + 200 * coarse).astype(np.int16).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    )


def large_scan(folder: Path, device: str) -> None:
    """A tiny network at half the resolution, so that the rest shows."""
    import json

    apart(_build_large, folder)
    predict = ["predict", "-m", folder / "model", "-i", folder / "images", "-device", device, "--disable_tta"]
    show("nnunet-unc predict, 512x512x400, 20 classes", command(*predict, "-o", folder / "out"))
    print("  seconds:", json.loads((folder / "out/run.json").read_text())["timings"]["a"])
