"""The network that a device runs for a model's members: the optimised one if it proves fit, else the untouched one."""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nnunet_unc.errors import UserError
from nnunet_unc.inference.device import free_bytes
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.network_check import objection_from, objection_to
from nnunet_unc.inference.swappable import SwappableNetwork
from nnunet_unc.models.model import Model
from nnunet_unc.settings import EnsembleOptions

logger = logging.getLogger(__name__)
_CPU_BATCH_VOXELS = 2**16  # larger batches leave the cache and are slower
_DEVICE_BATCH_VOXELS = 2**23  # larger batches are no faster
_MPS_BYTES_PER_VOXEL = 16 * 32 * 4  # an estimate: 16 float32 maps of 32 channels


class MemberNetwork:
    """A model's network on a device, which becomes each member in turn.

    Args:
        model: The model whose network is built. Other models with its `network_key` share it.
        device: Where it runs.
        dtype: The precision of its convolutions.
        options: The ensemble's options.

    Attributes:
        choice: "optimized", or "plain" with the reason. It is None until `choose` has compared the two.
    """

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, options: EnsembleOptions) -> None:
        self.device, self.dtype = device, dtype
        self.patch, self.heads = model.patch, model.dataset.labels.heads
        self.choice: str | None = None
        self._build = partial(SwappableNetwork, model, device, dtype, options)
        self._tile_bytes: int | None = None
        if options.plain_network or device.type == "mps":  # nothing is known to be faster on MPS
            self._network, self.choice = self._build(optimize=False), "plain"
            return
        try:
            self._network = self._build(optimize=True)
        except UserError:
            raise
        except Exception as error:
            objection = objection_from(error)
            self._fall_back(self._build(optimize=False), objection)

    @property
    def has_dropout(self) -> bool:
        """Whether the network has dropout layers to draw samples from."""
        return self._network.has_dropout

    def __call__(self, tiles: Tensor) -> Tensor:
        """Return the logits (tiles, heads, *patch), on the device, of a batch (tiles, channels, *patch)."""
        return self._network(tiles)

    def load(self, member: Member, *, keep: bool) -> None:
        """Become a member. With `keep`, its weights stay on the device for next time, while there is room."""
        self._network.load(member, keep=keep)

    def drop_kept_weights(self) -> None:
        """Free the weights of all members but the loaded one."""
        self._network.drop_kept_weights()

    def choose(self, member: Member, make_batch: Callable[[], Tensor]) -> None:
        """Compare the optimised network with the untouched one as the loaded `member`, and keep one of them."""
        with torch.inference_mode(mode=False):  # so that its weights can be swapped in any mode
            plain = self._build(optimize=False)
        plain.load(member, keep=False)
        objection: str | None
        try:
            tiles = make_batch()  # which may run the network, to see how many tiles fit
        except Exception as error:
            objection = objection_from(error)
        else:
            objection = objection_to(self._network, plain, tiles, self.device, self.dtype)
        if objection:
            self._fall_back(plain, objection)
        else:
            self.choice = "optimized"

    def _fall_back(self, plain: SwappableNetwork, objection: str) -> None:
        logger.warning("On %s the optimised network %s, so the untouched one is used.", self.device, objection)
        self._network, self.choice, self._tile_bytes = plain, f"plain, since the optimised one {objection}", None

    def batch_size(self, channels: int, share: float) -> int:
        """Return how many tiles with so many channels go into one batch, as a `share` of those that fit.

        It is a power of two, so that mirrors fill batches and cuDNN tunes few shapes. On a CPU it does not depend on
        the free memory, so that runs repeat exactly.
        """
        voxels = math.prod(self.patch)
        if self.device.type == "cpu":
            fitting = _CPU_BATCH_VOXELS / voxels
        else:
            fitting = min(_DEVICE_BATCH_VOXELS / voxels, free_bytes(self.device) / 3 / self._bytes_per_tile(channels))
        return 2 ** int(math.log2(max(1, fitting * share)))

    def _bytes_per_tile(self, channels: int) -> int:
        if self.device.type != "cuda":
            return _MPS_BYTES_PER_VOXEL * math.prod(self.patch)
        if self._tile_bytes is None:
            self._tile_bytes = self._network.cuda_bytes(torch.zeros(1, channels, *self.patch))
        return self._tile_bytes
