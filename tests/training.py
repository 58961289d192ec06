"""A tiny preprocessed dataset, and stock nnU-Net's commands run in this process."""

import json
import sys
from contextlib import contextmanager
from unittest import mock

import fakes
import numpy as np
import torch

TINY = {"epochs": 4, "iterations_per_epoch": 2, "validation_iterations": 1}
CASES = [f"case{number}" for number in range(5)]


class Stopped(Exception):
    pass


def prepare(root, labels=fakes.LESION, **options):
    """Returns the environment for nnU-Net. The raw images are in root/images."""
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    folder, plans, dataset = root / "pre" / "Dataset001_Test", fakes.plans_json(**options), fakes.dataset_json(labels)
    (folder / "nnUNetPlans_3d_fullres").mkdir(parents=True)
    (root / "res").mkdir()
    for name, content in (("nnUNetPlans", plans), ("dataset", dataset), ("dataset_fingerprint", {})):
        (folder / f"{name}.json").write_text(json.dumps(content))
    manager = PlansManager(plans)
    for number, case in enumerate(CASES):
        field = fakes.noise((10, 18, 18), number, 1.5)
        top = max(max(np.atleast_1d(value)) for value in labels.values())
        mask = fakes.save(
            folder / "gt_segmentations" / f"{case}.nii.gz", np.digitize(field, 0.8 + 0.3 * np.arange(top)).astype("u1")
        )
        image = fakes.save(root / "images" / f"{case}_0000.nii.gz", 100 + 20 * field)
        DefaultPreprocessor(verbose=False).run_case_save(
            str(folder / "nnUNetPlans_3d_fullres" / case),
            [str(image)],
            str(mask),
            manager,
            manager.get_configuration("net"),
            dataset,
        )
    return {
        "nnUNet_preprocessed": str(root / "pre"),
        "nnUNet_results": str(root / "res"),
        "nnUNet_raw": str(root),
        "nnUNet_n_proc_DA": "0",
    }


@contextmanager
def stopping_after(epochs):
    """As if the process were killed when that many epochs are done."""
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    start = nnUNetTrainer.on_epoch_start

    def on_epoch_start(self):
        if self.current_epoch == epochs:
            raise Stopped
        start(self)

    with mock.patch.object(nnUNetTrainer, "on_epoch_start", on_epoch_start):
        try:
            yield
        except Stopped:
            return
    raise AssertionError("the training ended before it could be stopped")


def train(trainer, name, *flags, fold=0, validate=False):
    from nnunetv2.run.run_training import run_training_entry
    from nnunetv2.training.logging.nnunet_logger import MetaLogger
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    validation = nnUNetTrainer.perform_actual_validation if validate else lambda *_: None
    with (
        mock.patch.object(
            sys, "argv", ["nnUNetv2_train", "1", name, str(fold), "-tr", trainer, "-device", "cpu", *flags]
        ),
        mock.patch.object(MetaLogger, "plot_progress_png"),  # most of a tiny epoch's time
        mock.patch.object(nnUNetTrainer, "perform_actual_validation", validation),
        mock.patch("multiprocessing.cpu_count", return_value=1),  # threads only slow so small a network
    ):
        run_training_entry()


def stock_predict(*arguments):
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point

    with mock.patch.object(
        sys, "argv", ["nnUNetv2_predict", "-device", "cpu", "-npp", "0", "-nps", "0", *map(str, arguments)]
    ):
        predict_entry_point()


def weights(path):
    return torch.cat(
        [value.flatten().float() for value in torch.load(path, weights_only=False)["network_weights"].values()]
    )


def ddp_rank(rank, rendezvous, name):
    """One of two CPU ranks. nnU-Net assumes CUDA under DDP, so the device is put back."""
    from nnunetv2.run.run_training import get_trainer_from_args
    from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=2)
    trainer = get_trainer_from_args("1", name, 0, "nnUNetTrainerCheckpointSampling")
    trainer.device, trainer.grad_scaler = torch.device("cpu"), None
    trainer.logger.plot_progress_png = lambda folder: None
    trainer._do_i_compile = lambda: True
    scores, finish = iter([0.2, 0.3, 0.6, 0.5, 0.4, 0.9]), trainer.on_validation_epoch_end

    def scripted(outputs):
        finish(outputs)
        trainer.logger.local_logger.my_fantastic_logging["mean_fg_dice"][-1] = next(scores)

    trainer.on_validation_epoch_end = scripted
    compile_, wrap = torch.compile, stock.DDP
    with (
        mock.patch.object(stock, "DDP", lambda network, device_ids: wrap(network)),
        mock.patch.object(torch, "compile", lambda module: compile_(module, backend="eager")),
    ):
        trainer.run_training()
    state = torch.cat([value.flatten().float() for value in trainer.network.module._orig_mod.state_dict().values()])
    torch.save((trainer.current_epoch, state), rendezvous.with_name(f"rank{rank}.pth"))
    torch.distributed.destroy_process_group()
