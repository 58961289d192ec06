"""nnU-Net finds our trainers here: nnunet_unc_trainers.pth adds this folder to nnUNet_extTrainer.

nnU-Net imports every module of that folder and forgets it again, so it holds nothing else.
"""

from nnunet_unc.trainers.presets import *  # noqa: F403
