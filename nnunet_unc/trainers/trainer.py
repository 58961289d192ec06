"""nnU-Net's trainer, with each ingredient switched by the settings."""

import io
import math
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch import nn

from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.nnunet.folders import FINAL, resolve_configuration
from nnunet_unc.models.checkpoints import load_checkpoint
from nnunet_unc.models.dropout import add_dropout
from nnunet_unc.models.orientation import Orientation, find_training_orientation
from nnunet_unc.models.plans import apply_settings
from nnunet_unc.models.record import CASES_FILE, TrainingRecord, snapshot_name
from nnunet_unc.models.training_cases import FoldCases, write_cases
from nnunet_unc.settings import KEY, resolve_settings
from nnunet_unc.trainers import folder, privacy, schedule
from nnunet_unc.trainers.augmentation import LesionPreservingAugmentation
from nnunet_unc.trainers.focal import FocalLoss, SumOfLosses
from nnunet_unc.trainers.seeding import derive_seed, seeded_batches, without_workers

_CUDA = torch.device("cuda")
_SNAPSHOT_KEYS = ("network_weights", "current_epoch", "trainer_name", "inference_allowed_mirroring_axes", KEY)
_INITIALISATION, _TRAINING, _VALIDATION, _DROPOUT = range(4)  # what a seed is for


class _StoppedEarly(Exception):
    """Leaves nnU-Net's loop over the epochs, which has no other way out."""


class UncertaintyTrainer(nnUNetTrainer):
    """The trainer behind all our presets. It takes the arguments of nnU-Net's own.

    A subclass sets `preset` to values of `TrainingSettings`. The `nnunet_unc` key of the plans configuration overrides
    them, and the result is `settings`.
    """

    preset: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device = _CUDA,
    ) -> None:
        source = f"Configuration {configuration} of {plans['plans_name']}.json"
        with folder.exiting_on_mistakes():
            resolved = resolve_configuration(plans, configuration, Path(f"{plans['plans_name']}.json"))
            self.settings = settings = resolve_settings(self.preset, resolved.get(KEY, {}), source)
            changes = apply_settings(resolved, settings, LabelScheme.from_dataset(dataset_json), source)
        # nnU-Net saves these plans beside the model, where prediction reads the patch size and the architecture.
        configurations = {
            **plans["configurations"],
            configuration: {**plans["configurations"][configuration], **changes},
        }
        super().__init__(
            {"continue_training": False, **plans, "configurations": configurations},
            configuration,
            fold,
            dataset_json,
            device,
        )
        self.num_epochs = settings.epochs
        self.num_iterations_per_epoch = settings.iterations_per_epoch
        self.num_val_iterations_per_epoch = settings.validation_iterations
        self.initial_lr = settings.learning_rate
        self.weight_decay = settings.weight_decay
        self._run_id = uuid.uuid4().hex
        self._resumed: TrainingRecord | None = None
        self._was_finished = False
        self._split = FoldCases(frozenset(), frozenset(), complete=False)  # as nnU-Net splits the dataset now
        self._cases = self._split  # of the whole run, which may have begun with another split
        self._orientation: Orientation | None = None
        self._weights_epoch = self._iteration = 0

    # The network, the loss and the optimiser

    def initialize(self) -> None:
        if self.settings.seed is not None:
            torch.manual_seed(derive_seed(*self._seed_keys(_INITIALISATION)))
        with folder.exiting_on_mistakes():
            super().initialize()
        if self.settings.lesion_patch_share is not None:  # set late, or DDP would round it to whole patches
            self.oversample_foreground_percent = self.settings.lesion_patch_share
            self.probabilistic_oversampling = True

    @staticmethod
    def build_network_architecture(
        plans_manager: Any,
        configuration_manager: Any,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        network = nnUNetTrainer.build_network_architecture(
            plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision
        )
        settings = configuration_manager.configuration.get(KEY, {})
        if settings.get("dropout"):
            add_dropout(network, settings["dropout"], settings.get("dropout_kind", "element"))
        return network

    def _build_loss(self) -> nn.Module:
        with np.errstate(invalid="ignore"):
            loss = super()._build_loss()
        if self.enable_deep_supervision and len(loss.weight_factors) == 1:
            loss.weight_factors = (1.0,)  # nnU-Net gives the last output weight 0, and so divides 0 by 0
        if self.settings.loss == "dice_ce":
            return loss
        replacement: nn.Module = FocalLoss(
            self.settings.focal_gamma,
            self.settings.class_weights,
            regions=self.label_manager.has_regions,
            ignore=self.label_manager.ignore_label,
        )
        if self.settings.loss == "dice_focal":
            dice = loss.loss if self.enable_deep_supervision else loss
            dice.weight_ce = 0
            replacement = SumOfLosses([dice, replacement])
        if not self.enable_deep_supervision:
            return replacement
        loss.loss = replacement
        return loss

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        optimizer, _ = super().configure_optimizers()
        if self.settings.optimizer == "adam":
            # Decoupled, so that the decay does not depend on the loss's scale. Added to the gradient of a normalised
            # loss, the small-lesion recipe's 0.01 would outweigh the lesions.
            optimizer = torch.optim.AdamW(self.network.parameters(), self.initial_lr, weight_decay=self.weight_decay)
        return optimizer, SimpleNamespace(step=self._start_epoch)  # all that nnU-Net asks of a scheduler

    # The data

    def _seed_keys(self, purpose: int) -> tuple[int, ...]:
        fold = 0 if self.fold == "all" else self.fold + 1
        return (self.settings.seed or 0, fold, self.local_rank, purpose)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        rotation, in_plane, initial_patch, mirror_axes = (
            super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        if self.settings.augmentation == "lesion_preserving":
            initial_patch = self.configuration_manager.patch_size
        return rotation, in_plane, initial_patch, mirror_axes

    def get_training_transforms(
        self, patch_size: Any, rotation: Any, scales: Any, mirror_axes: Any, in_plane: bool, **labels: Any
    ) -> Any:
        if self.settings.augmentation == "nnunet":
            return super().get_training_transforms(patch_size, rotation, scales, mirror_axes, in_plane, **labels)
        masked = [channel for channel, used in enumerate(labels.pop("use_mask_for_norm")) if used]
        return ComposeTransforms(
            [
                LesionPreservingAugmentation(patch_size, self.configuration_manager.spacing, mirror_axes or ()),
                MaskImageTransform(masked),
                self.get_validation_transforms(scales, **labels),
            ]
        )

    def do_split(self) -> tuple[list[str], list[str]]:
        training, validation = super().do_split()
        seen = frozenset(map(str, training))
        self._split = FoldCases(seen, frozenset(map(str, validation)) - seen)
        return training, validation

    def get_dataloaders(self) -> tuple[Any, Any]:
        if self.settings.seed is None:
            return super().get_dataloaders()
        workers = get_allowed_n_proc_DA()
        with without_workers():
            training, validation = (augmenter.data_loader for augmenter in super().get_dataloaders())

        def batches(loader: Any, purpose: int, per_epoch: int, workers: int) -> Any:
            numbers = range(self.current_epoch * per_epoch, self.num_epochs * per_epoch)
            return seeded_batches(loader, self._seed_keys(purpose), numbers, workers, pin=self.device.type == "cuda")

        return (
            batches(training, _TRAINING, self.num_iterations_per_epoch, workers),
            batches(validation, _VALIDATION, self.num_val_iterations_per_epoch, math.ceil(workers / 2)),
        )

    # The course of the training

    def _scores(self) -> list[float]:
        """Return the validation Dice of each finished epoch."""
        return self.logger.get_value("mean_fg_dice", step=None)

    def run_training(self) -> None:
        try:
            super().run_training()
        except _StoppedEarly:
            self.print_to_log_file(f"Stopping: no gain since epoch {schedule.best_epoch(self._scores())}.")
            self.on_train_end()

    def on_train_start(self) -> None:
        fold = Path(self.output_folder)
        with folder.exiting_on_mistakes():
            configuration = self.configuration_manager.configuration
            changed = folder.compare_with_other_folds(fold, self.configuration_name, configuration)
            if self._resumed:
                folder.require_same_settings(fold, self._resumed.settings, self.settings)
        if changed:
            self.print_to_log_file(
                f"Warning: this model's other folds were trained with another {', '.join(changed)}. "
                "`nnunet-unc predict` will not mix them with this one until they are trained again."
            )
        self._orientation = self._resumed.orientation if self._resumed else None
        if self._orientation is None:
            self._orientation = find_training_orientation(self.plans_manager.plans, self.dataset_json["file_ending"])
        super().on_train_start()
        if not self._writes_checkpoints():
            return
        if self._resumed:
            self._keep_snapshots(range(self.current_epoch + 1))
        elif subfolder := folder.set_aside_earlier_run(fold):
            self.print_to_log_file(f"This is a new training. The earlier one's checkpoints are now in {subfolder}.")
        if not self._was_finished:
            self._note_cases(fold)

    def _note_cases(self, fold: Path) -> None:
        """List the run's cases in the fold's folder, and take their names out of its checkpoints of earlier formats."""
        self._cases = self._split
        if self._resumed:
            if subfolder := folder.set_aside_unusable_cases(fold, self._resumed):
                self.print_to_log_file(f"{CASES_FILE} does not belong to this checkpoint, and is now in {subfolder}.")
            self._cases = folder.cases_when_continued(fold, self._resumed, self._split)
        if not self._cases.complete:
            self.print_to_log_file(
                f"Warning: {fold} was continued with another split and without its {CASES_FILE}, so it is unknown "
                "which cases it has not seen. To predict out of fold, train it again without --c."
            )
        write_cases(fold, self._run_id, self._cases)
        if self._resumed:
            privacy.upgrade_run(fold, self._run_id)

    def on_epoch_start(self) -> None:
        if schedule.should_stop(self.settings, self._scores()):
            raise _StoppedEarly
        if self.settings.seed is not None:
            torch.manual_seed(derive_seed(*self._seed_keys(_DROPOUT), self.current_epoch))
        super().on_epoch_start()

    def _start_epoch(self, epoch: int) -> None:
        self._iteration = 0
        self._set_learning_rate()

    def _set_learning_rate(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = schedule.learning_rate(self.settings, self._scores(), self._iteration)

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        self._set_learning_rate()
        self._iteration += 1
        return super().train_step(batch)

    def on_epoch_end(self) -> None:
        self._weights_epoch = self.current_epoch + 1
        fold = Path(self.output_folder)
        needed_epochs = schedule.epochs_to_hold(self.settings, self._scores())
        if self._writes_checkpoints() and self._weights_epoch in needed_epochs:
            self._keep_snapshots(range(self._weights_epoch))  # so that no one else's file is overwritten
            # In this order, the snapshots that the latest checkpoint counts on are there whenever the run is killed.
            checkpoint = self._checkpoint()
            arguments = {key: value for key, value in checkpoint["init_args"].items() if key != "device"}
            snapshot = {**{key: checkpoint[key] for key in _SNAPSHOT_KEYS}, "init_args": arguments}
            folder.save_checkpoint(snapshot, fold / snapshot_name(self._weights_epoch))
            folder.save_checkpoint(checkpoint, fold / "checkpoint_latest.pth")
            self._keep_snapshots(needed_epochs)
        super().on_epoch_end()

    def on_train_end(self) -> None:
        fold = Path(self.output_folder)
        kept = schedule.kept_epoch(self.settings, self._scores())
        if self.is_ddp:
            torch.distributed.barrier()  # rank 0 may still be writing the snapshot
        if kept != self._weights_epoch and not self.disable_checkpointing:
            best = torch.load(fold / snapshot_name(kept), map_location=self.device, weights_only=True)
            self._bare_network().load_state_dict(best["network_weights"])
            self._weights_epoch = kept
            self.print_to_log_file(f"{FINAL} gets the weights of the best epoch, {kept}.")
        if self.is_ddp:
            torch.distributed.barrier()  # before rank 0 deletes it
        super().on_train_end()
        if self._writes_checkpoints():
            self._keep_snapshots(schedule.snapshots_up_to(self.settings, kept))
        if self.settings.seed is not None:
            self.dataloader_train = self.dataloader_val = None  # ends their workers

    # Checkpoints

    def _writes_checkpoints(self) -> bool:
        return self.local_rank == 0 and not self.disable_checkpointing

    def _keep_snapshots(self, epochs: Collection[int]) -> None:
        if subfolder := folder.keep_snapshots(Path(self.output_folder), epochs, self._run_id):
            self.print_to_log_file(
                f"Files that are named like snapshots but are not this run's are now in {subfolder}."
            )

    def _bare_network(self) -> nn.Module:
        """Return the network without the wrappers of DDP and torch.compile."""
        network = self.network.module if self.is_ddp else self.network
        return getattr(network, "_orig_mod", network)

    def _checkpoint(self) -> dict[str, Any]:
        """Return whatever nnU-Net would save, with our record added and without case names or paths."""
        buffer = io.BytesIO()
        super().save_checkpoint(buffer)
        buffer.seek(0)
        record = TrainingRecord(
            run_id=self._run_id,
            settings=self.settings,
            weights_epoch=self._weights_epoch,
            snapshot_epochs=tuple(sorted(schedule.snapshots_up_to(self.settings, self._weights_epoch))),
            orientation=self._orientation,
        )
        content = torch.load(buffer, map_location="cpu", weights_only=False)
        return privacy.publishable(content, record, self._cases)

    def save_checkpoint(self, filename: str) -> None:
        # Results and calibrations hold the checksum of a finished run's checkpoint, so --c does not write it again.
        if self._writes_checkpoints() and not self._was_finished:
            folder.save_checkpoint(self._checkpoint(), Path(filename))

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        path = Path(filename_or_checkpoint)
        with folder.exiting_on_mistakes():
            content = load_checkpoint(path)  # refuses a file that would run code, before nnU-Net unpickles it
            if KEY not in content:
                raise UserError(f"{path} is not from this trainer. Start from it with -pretrained_weights instead.")
            self._resumed = TrainingRecord.read(content[KEY], path)
        self._run_id = self._resumed.run_id
        self._weights_epoch = self._resumed.weights_epoch
        super().load_checkpoint(str(path))
        has_ended = self.current_epoch >= self.num_epochs or schedule.should_stop(self.settings, self._scores())
        self._was_finished = path.name == FINAL and has_ended
