"""The names for `nnUNetv2_train -tr`. Their settings are in `settings.TRAINERS`, where commands read them at once."""

from nnunet_unc.settings import TRAINERS
from nnunet_unc.trainers.trainer import UncertaintyTrainer


class nnUNetTrainerCheckpointSampling(UncertaintyTrainer):
    """Stock training for 200 epochs that keeps the last 10 (Heylen et al. 2025)."""

    preset = TRAINERS[__qualname__]


class nnUNetTrainerCyclicSampling(UncertaintyTrainer):
    """Warm restarts that keep the last epochs of each cycle (after Zhao et al. 2022)."""

    preset = TRAINERS[__qualname__]


class nnUNetTrainerFocal(UncertaintyTrainer):
    """Focal loss in place of Dice and cross-entropy."""

    preset = TRAINERS[__qualname__]


class nnUNetTrainerDropout(UncertaintyTrainer):
    """The planned network with dropout, for MC dropout."""

    preset = TRAINERS[__qualname__]


class nnUNetTrainerSmallLesion(UncertaintyTrainer):
    """The recipe of Molchanova et al. 2024."""

    preset = TRAINERS[__qualname__]


class nnUNetTrainerSmallLesionDropout(UncertaintyTrainer):
    """The recipe of Molchanova et al. 2024 with dropout."""

    preset = TRAINERS[__qualname__]
