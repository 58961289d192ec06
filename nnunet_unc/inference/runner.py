"""One tuned network on the device, into which the members' weights are swapped."""

import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.inference.anchors import Stretch, mean_weights
from nnunet_unc.inference.device import MemoryPlan, free_bytes
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.optimization import optimize_for_inference
from nnunet_unc.models.frozen_dropout import freeze_dropout
from nnunet_unc.models.model import Model

_CPU_BATCH_VOXELS = 2**16  # larger batches leave the cache and are slower
_DEVICE_BATCH_VOXELS = 2**24  # beyond it, 64 channels overflow 32-bit indices
_CPU_WEIGHT_BYTES = 2**26


class Runner:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.device, self._dtype, self.patch = device, dtype, model.patch
        self.heads, self.can_overflow = model.dataset.labels.heads, dtype == torch.float16
        with torch.random.fork_rng(devices=[]):
            self._network = model.build_network().eval().requires_grad_(False)
        self._seed, self._dropouts = seed, freeze_dropout(self._network)
        self._layout = optimize_for_inference(self._network, len(model.patch), dtype, device)
        self._network.to(device)
        # Weights are swapped in place, so one compilation serves all members. Dropout masks would each need their own.
        wanted = os.environ.get("nnUNet_compile", "").lower() in ("true", "1", "t") and not self._dropouts
        self._forward = torch.compile(self._network, dynamic=False) if wanted else self._network
        self._state = list(itertools.chain(self._network.parameters(), self._network.buffers()))
        self._kept: dict[str, list[Tensor]] = {}
        self._current: str | None = None
        self._tile_bytes: int | None = None

    @property
    def has_dropout(self) -> bool:
        return bool(self._dropouts)

    def use(self, member: Member, *, keep: bool) -> None:
        """Load a member's weights and masks. With `keep`, the weights stay on the device while there is room."""
        checkpoint = member.checkpoint
        for layer, dropout in enumerate(self._dropouts):
            dropout.draw(None if member.sample is None else (self._seed, checkpoint.sha256, member.sample, layer))
        self._swap(checkpoint.sha256, checkpoint.weights, checkpoint.path, keep=keep)

    def use_anchor(self, stretch: Stretch, *, keep: bool) -> None:
        """As `use`, with the members' mean weights and without dropout."""
        for dropout in self._dropouts:
            dropout.draw(None)
        key = " ".join(dict.fromkeys(member.checkpoint.sha256 for member in stretch))
        self._swap(key, lambda: mean_weights(stretch), stretch[0].checkpoint.path, keep=keep)

    def _swap(self, key: str, read: Callable[[], dict[str, Tensor]], path: Path, *, keep: bool) -> None:
        if key == self._current:
            return
        self._current = None
        if kept := self._kept.get(key):
            for target, source in zip(self._state, kept, strict=True):
                target.copy_(source)
        else:
            weights = read()
            try:
                self._network.load_state_dict(weights)
            except RuntimeError as error:
                raise UserError(
                    f"{path} does not fit the network that plans.json and dataset.json describe "
                    f"({cause_of(error)[:200]}). Restore the files that the model was trained with."
                ) from error
            if keep and self._has_room():
                self._kept[key] = [tensor.detach().clone() for tensor in self._state]
        self._current = key

    def _has_room(self) -> bool:
        needed = (len(self._kept) + 1) * sum(tensor.nbytes for tensor in self._state)
        return needed <= (_CPU_WEIGHT_BYTES if self.device.type == "cpu" else free_bytes(self.device) // 3)

    def drop_weights(self) -> None:
        self._kept.clear()

    def batch_size(self, channels: int, load: MemoryPlan) -> int:
        """A power of two, so that mirrors fill batches and cuDNN tunes few shapes. Fixed on a CPU, so runs repeat."""
        voxels = math.prod(self.patch)
        if self.device.type == "cpu":
            fitting = _CPU_BATCH_VOXELS / voxels
        else:
            fitting = min(_DEVICE_BATCH_VOXELS / voxels, free_bytes(self.device) / 3 / self._bytes_per_tile(channels))
        return 2 ** int(math.log2(max(1, fitting * load.batch_share)))

    def _bytes_per_tile(self, channels: int) -> int:
        if self.device.type != "cuda":
            return 2048 * math.prod(self.patch)  # MPS keeps no peak statistics: 16 float32 maps of 32 channels
        if self._tile_bytes is None:
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            with torch.backends.cudnn.flags(
                enabled=True, benchmark=False, allow_tf32=False
            ):  # tuning borrows all memory
                self(torch.zeros(1, channels, *self.patch))
            self._tile_bytes = max(1, torch.cuda.max_memory_allocated(self.device) - before)
        return self._tile_bytes

    def __call__(self, tiles: Tensor) -> Tensor:
        """Float32 logits (tiles, heads, ...) on the device."""
        autocast = torch.autocast(self.device.type, self._dtype) if self._dtype != torch.float32 else torch.no_grad()
        with autocast:
            return self._forward(tiles.to(self.device, memory_format=self._layout)).float()
