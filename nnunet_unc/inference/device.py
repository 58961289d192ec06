"""The device, its precision, and how much is put on it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nnunet_unc.errors import UserError
from nnunet_unc.uncertainty.storage import Array, Workspace

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HOST = torch.device("cpu")


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the best there is."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind, there in available.items() if there]
    kind, _, index = str(name or kinds[0]).partition(":")
    if kind not in kinds or (index and (kind != "cuda" or index not in map(str, range(torch.cuda.device_count())))):
        raise UserError(f"The device {name} is not available. Choose -device from: {', '.join(kinds)}.")
    return torch.device(str(name or kind))


def choose_precision(name: str, device: torch.device) -> str:
    if name == "auto" and device.type == "cpu":
        native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return "bf16" if native else "fp32"
    if name == "auto":
        return "fp16" if device.type == "cuda" else "fp32"
    if name not in PRECISIONS:
        raise UserError(f"There is no precision {name!r}. Choose from: auto, {', '.join(PRECISIONS)}.")
    if device.type == "mps" and name != "fp32":
        raise UserError("On MPS, transposed 3D convolutions need fp32. Leave --precision out.")
    return name


def free_bytes(device: torch.device) -> int:
    """Memory that tensors can still take on an accelerator. The CPU counts as full, since its use is kept fixed."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return 0


def is_out_of_memory(error: Exception) -> bool:
    """MPS, cuDNN and cuBLAS raise a plain RuntimeError for it."""
    signs = ("out of memory", "ALLOC_FAILED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@dataclass(frozen=True)
class MemoryPlan:
    """How much of a case goes on the device. `lighter` lists the steps back when memory runs out."""

    batch_share: float = 1.0
    keep_weights: bool = True
    moments: bool = True
    volumes: bool = True
    """Whether the image, the blending of tiles and the resampling are on the device."""

    def lighter(self) -> "MemoryPlan | None":
        if self.batch_share > 0.25:
            return replace(self, batch_share=0.25)
        if self.batch_share > 0 or self.keep_weights or self.moments:
            return replace(self, batch_share=0, keep_weights=False, moments=False)
        return replace(self, volumes=False) if self.volumes else None


class _Offloaded:
    """A store on the host, read and written as tensors on a device."""

    def __init__(self, store: Array, device: torch.device) -> None:
        self.store, self._device = store, device

    def __getitem__(self, index: tuple[slice, slice]) -> torch.Tensor:
        return torch.from_numpy(self.store[index]).to(self._device)

    def __setitem__(self, index: tuple[slice, slice], values: torch.Tensor) -> None:
        self.store[index] = values.cpu().numpy()


@dataclass(frozen=True)
class TorchWorkspace(Workspace):
    """Arithmetic on `device`, with the stores there too if they take no more than `room` bytes."""

    device: torch.device = HOST
    room: int = 0

    @property
    def xp(self) -> Any:
        return torch

    def allocate(self, shapes: list[tuple[int, ...]]) -> list[Array]:
        if 4 * sum(map(math.prod, shapes)) <= self.room:
            return [torch.zeros(shape, device=self.device) for shape in shapes]
        return [_Offloaded(store, self.device) for store in super().allocate(shapes)]

    def to_host(self, values: Array) -> Array:
        if isinstance(values, _Offloaded):
            return values.store
        return values.cpu().numpy()

    def from_host(self, values: np.ndarray) -> Array:
        return torch.from_numpy(values).to(self.device)
