"""The network that a device runs for a model's members, into which their weights and dropout masks are swapped."""

import itertools
import logging
import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.inference.device import free_bytes
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.optimization import objection_from, objection_to, optimize_for_inference
from nnunet_unc.models.building import build_network, has_foreign_trainer
from nnunet_unc.models.dropout import freeze_dropout
from nnunet_unc.models.model import Model
from nnunet_unc.settings import EnsembleOptions

_CPU_WEIGHT_BYTES = 2**26
_building_lock = threading.Lock()  # building draws from the global generator, which is then put back


class SwappableNetwork:
    """One build of a model's network.

    Args:
        model: The model whose network is built.
        device: Where it runs.
        dtype: The precision of its convolutions.
        options: The ensemble's options, for what may be built and for the seed of the dropout masks.
        optimize: Whether it is rewritten for speed. Otherwise it runs as in stock nnU-Net.
    """

    def __init__(
        self, model: Model, device: torch.device, dtype: torch.dtype, options: EnsembleOptions, *, optimize: bool
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._seed = options.seed
        self._trainer_passed_over = options.network_from_plans and has_foreign_trainer(model)
        with _building_lock, torch.random.fork_rng(devices=[]):
            self._module = build_network(model, options.trust, from_plans=options.network_from_plans)
        self._module.eval().requires_grad_(False)
        self._dropouts = freeze_dropout(self._module)
        self._layout = torch.contiguous_format
        if optimize:
            self._layout = optimize_for_inference(self._module, len(model.patch), dtype, device)
        self._module.to(device)
        # Weights are swapped in place, so one compilation serves all members. Dropout masks would each need their own.
        wants_compiling = os.environ.get("nnUNet_compile", "").lower() in ("true", "1", "t")
        compiled = optimize and wants_compiling and not self._dropouts
        self._forward = torch.compile(self._module, dynamic=False) if compiled else self._module
        self._state = list(itertools.chain(self._module.parameters(), self._module.buffers()))
        self._kept_weights: dict[str, list[Tensor]] = {}
        self._loaded_key: str | None = None

    @property
    def has_dropout(self) -> bool:
        """Whether the network has dropout layers to draw samples from."""
        return bool(self._dropouts)

    def __call__(self, tiles: Tensor) -> Tensor:
        """Return the logits (tiles, heads, *patch), on the device, of a batch (tiles, channels, *patch)."""
        with self._precision():
            return self._forward(tiles.to(self._device, memory_format=self._layout))

    def _precision(self) -> torch.autocast | torch.no_grad:
        return torch.no_grad() if self._dtype == torch.float32 else torch.autocast(self._device.type, self._dtype)

    def load(self, member: Member, *, keep: bool) -> None:
        """Become a member. With `keep`, its weights stay on the device for next time, while there is room."""
        self._load_weights(member, keep=keep)
        for layer, dropout in enumerate(self._dropouts):
            key = (self._seed, member.checkpoint.sha256, member.sample, layer)
            dropout.draw(None if member.sample is None else key)

    def _load_weights(self, member: Member, *, keep: bool) -> None:
        key = member.weights_key
        if key == self._loaded_key:
            return
        self._loaded_key = None  # in case the swap is interrupted
        if key in self._kept_weights:
            for target, kept in zip(self._state, self._kept_weights[key], strict=True):
                target.copy_(kept)
        else:
            weights = member.weights()
            try:
                self._module.load_state_dict(weights, strict=True)
            except RuntimeError as error:
                raise UserError(self._misfit_message(member, error)) from error
            if keep and self._has_room_for_weights():
                self._kept_weights[key] = [tensor.detach().clone() for tensor in self._state]
        self._loaded_key = key

    def _misfit_message(self, member: Member, error: RuntimeError) -> str:
        remedy = "Restore the files that the model was trained with."
        if self._trainer_passed_over:
            remedy = f"The trainer {member.model.trainer} builds another: install it, and drop --network-from-plans."
        elif has_foreign_trainer(member.model):
            remedy = f"Restore the files, and the version of {member.model.trainer}, that the model was trained with."
        return (
            f"{member.checkpoint.path} does not fit the network that plans.json and dataset.json describe "
            f"({cause_of(error)[:200]}). {remedy}"
        )

    def _has_room_for_weights(self) -> bool:
        needed = (len(self._kept_weights) + 1) * sum(tensor.nbytes for tensor in self._state)
        return needed <= (_CPU_WEIGHT_BYTES if self._device.type == "cpu" else free_bytes(self._device) // 3)

    def drop_kept_weights(self) -> None:
        """Free the weights of all members but the loaded one."""
        self._kept_weights.clear()

    def cuda_bytes(self, tiles: Tensor) -> int:
        """Measure the most memory that a batch takes after any layer. CUDA's peak counter belongs to the caller."""
        allocated = [torch.cuda.memory_allocated(self._device)]

        def note(*_: object) -> None:
            allocated.append(torch.cuda.memory_allocated(self._device))

        with ExitStack() as hooks, self._precision():
            for layer in self._module.modules():
                hooks.enter_context(layer.register_forward_hook(note))
            self._module(tiles.to(self._device, memory_format=self._layout))
        return max(1, max(allocated) - allocated[0])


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
        self.device = device
        self.dtype = dtype
        self.patch = model.patch
        self.heads = model.dataset.labels.heads
        self.choice: str | None = None
        self._build = partial(SwappableNetwork, model, device, dtype, options)
        self._tile_bytes: int | None = None
        if options.plain_network or device.type == "mps":  # nothing is known to be faster on MPS
            self._network = self._build(optimize=False)
            self.choice = "plain"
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
        self._network = plain
        self.choice = f"plain, since the optimised one {objection}"
        self._tile_bytes = None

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
