"""One optimised network on the device, which becomes each member in turn."""

import itertools
import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.inference.device import free_bytes
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.optimization import optimize_for_inference
from nnunet_unc.models.building import build_network, has_foreign_trainer
from nnunet_unc.models.frozen_dropout import freeze_dropout
from nnunet_unc.models.model import Model
from nnunet_unc.settings import EnsembleOptions

_CPU_BATCH_VOXELS = 2**16  # larger batches leave the cache and are slower
_DEVICE_BATCH_VOXELS = 2**24  # beyond it, 64 channels overflow 32-bit indices
_CPU_WEIGHT_BYTES = 2**26
_MPS_BYTES_PER_VOXEL = 16 * 32 * 4  # an estimate: 16 float32 maps of 32 channels
_building_lock = threading.Lock()  # building draws from the global generator, which is then put back


class MemberNetwork:
    """A model's network, into which the members' weights and dropout masks are swapped.

    Args:
        model: The model whose network is built. Other models with its `network_key` share it.
        device: Where it runs.
        dtype: The precision of its convolutions.
        options: The ensemble's options, for what may be built and for the seed of the dropout masks.
    """

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, options: EnsembleOptions) -> None:
        self.device, self.dtype = device, dtype
        self.patch, self.heads = model.patch, model.dataset.labels.heads
        self._seed = options.seed
        self._trainer_passed_over = options.network_from_plans and has_foreign_trainer(model)
        with _building_lock, torch.random.fork_rng(devices=[]):
            self._module = build_network(model, options.trust, from_plans=options.network_from_plans)
        self._module.eval().requires_grad_(False)
        self._dropouts = freeze_dropout(self._module)
        self._layout = optimize_for_inference(self._module, len(model.patch), dtype, device)
        self._module.to(device)
        # Weights are swapped in place, so one compilation serves all members. Dropout masks would each need their own.
        compiled = os.environ.get("nnUNet_compile", "").lower() in ("true", "1", "t") and not self._dropouts
        self._forward = torch.compile(self._module, dynamic=False) if compiled else self._module
        self._state = list(itertools.chain(self._module.parameters(), self._module.buffers()))
        self._kept_weights: dict[str, list[Tensor]] = {}
        self._loaded_key: str | None = None
        self._tile_bytes: int | None = None

    @property
    def has_dropout(self) -> bool:
        """Whether the network has dropout layers to draw samples from."""
        return bool(self._dropouts)

    def __call__(self, tiles: Tensor) -> Tensor:
        """Return the float32 logits (tiles, heads, *patch), on the device, of a batch (tiles, channels, *patch)."""
        with self._precision():
            return self._forward(tiles.to(self.device, memory_format=self._layout)).float()

    def _precision(self) -> torch.autocast | torch.no_grad:
        return torch.no_grad() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def load(self, member: Member, *, keep: bool) -> None:
        """Become a member. With `keep`, its weights stay on the device for next time, while there is room."""
        self.load_weights(member.weights_key, member.weights, member, keep=keep)
        if member.sample is not None:
            for layer, dropout in enumerate(self._dropouts):
                dropout.draw((self._seed, member.checkpoint.sha256, member.sample, layer))

    def load_weights(self, key: str, read: Callable[[], dict[str, Tensor]], source: Member, *, keep: bool) -> None:
        """Switch dropout off, and take the weights named `key`.

        Args:
            key: A name that only these weights have.
            read: It gives their state dict, and is called only if they are not at hand.
            source: The member to name if they do not fit.
            keep: As for `load`.
        """
        for dropout in self._dropouts:
            dropout.draw(None)
        if key == self._loaded_key:
            return
        self._loaded_key = None  # in case the swap is interrupted
        if key in self._kept_weights:
            for target, kept in zip(self._state, self._kept_weights[key], strict=True):
                target.copy_(kept)
        else:
            weights = read()
            try:
                self._module.load_state_dict(weights, strict=True)
            except RuntimeError as error:
                raise UserError(self._misfit_message(source, error)) from error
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
        return needed <= (_CPU_WEIGHT_BYTES if self.device.type == "cpu" else free_bytes(self.device) // 3)

    def drop_kept_weights(self) -> None:
        """Free the weights of all members but the loaded one."""
        self._kept_weights.clear()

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
        """Measure the most memory that one tile takes after any layer. CUDA's peak counter belongs to the caller."""
        if self.device.type != "cuda":
            return _MPS_BYTES_PER_VOXEL * math.prod(self.patch)
        if self._tile_bytes is None:
            allocated = [torch.cuda.memory_allocated(self.device)]

            def note(*_: object) -> None:
                allocated.append(torch.cuda.memory_allocated(self.device))

            with ExitStack() as hooks, self._precision():
                for layer in self._module.modules():
                    hooks.enter_context(layer.register_forward_hook(note))
                self._module(torch.zeros(1, channels, *self.patch).to(self.device, memory_format=self._layout))
            self._tile_bytes = max(1, max(allocated) - allocated[0])
        return self._tile_bytes
