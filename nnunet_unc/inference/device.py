"""The device: choosing it and its precision, and planning how much of a case is held in its memory."""

import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.uncertainty.workspace import Array, Workspace

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIX = "Install the torch that fits the GPU and its driver (see pytorch.org), or pass -device cpu to go without it."


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device or, without a name, the first of CUDA, MPS and the CPU that is there.

    Without a name, a machine whose NVIDIA GPU torch cannot use is refused: the CPU would take hours for its minutes.
    """
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    names = [kind for kind in is_available if is_available[kind]]
    if is_available["cuda"]:
        names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    elif (not name or str(name).startswith("cuda")) and (gpu := _unhidden_nvidia_gpu()):
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise UserError(
            f"This machine has a GPU ({gpu}), but torch {torch.__version__} {build} and cannot use it. {_FIX}"
        )
    if name and str(name) not in names:
        raise UserError(f"The device {name} is not available. Choose -device from: {', '.join(names)}.")
    device = torch.device(name or names[0])
    if device.type == "cuda":
        _require_kernels(device)
    return device


def _unhidden_nvidia_gpu() -> str | None:
    """Return the name and the driver of the first GPU that the driver lists, unless CUDA_VISIBLE_DEVICES hides all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # the last is SLURM's, in a job with none
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return listed.partition("\n")[0].replace(", ", ", driver ") or None


def _require_kernels(device: torch.device) -> None:
    """Refuse a GPU that torch lists but has no code for, as happens with very old and very new ones."""
    try:
        torch.ones(1, device=device).add(1).cpu()
    except RuntimeError as error:
        remedy = "Free it, or pass -device cpu." if is_out_of_memory(error) else _FIX
        raise UserError(
            f"torch {torch.__version__} cannot compute on {device} ({cause_of(error)}). {remedy}"
        ) from error


def choose_precision(name: str, device: torch.device) -> str:
    """Return a key of `PRECISIONS`. For "auto" that is the fastest one that the device computes natively."""
    if name == "auto" and device.type == "cpu":
        has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return "bf16" if has_bf16 else "fp32"
    if name == "auto":
        return "fp16" if device.type == "cuda" else "fp32"
    if name not in PRECISIONS:
        raise UserError(f"There is no precision {name!r}. Choose from: auto, {', '.join(PRECISIONS)}.")
    if device.type == "mps" and name != "fp32":
        raise UserError("On MPS, transposed 3D convolutions need fp32. Leave --precision out.")
    return name


def free_bytes(device: torch.device) -> int:
    """Return the memory that tensors can still take on an accelerator. It is 0 for the CPU; see `free_memory`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return 0


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error is for lack of device memory. MPS, cuDNN and cuBLAS raise a plain RuntimeError."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def may_be_out_of_memory(error: Exception) -> bool:
    """Return whether less on the device may help. cuDNN finds no engine without room, but for other reasons too."""
    return is_out_of_memory(error) or "unable to find an engine" in str(error)


REDUCED_BATCH_SHARE = 0.25
_HOST = torch.device("cpu")
_SLAB_VALUES = {"cpu": 2**20, "cuda": 2**25, "mps": 2**24}
_FREE_BYTES_PER_SLAB_VALUE = 1024
"""The arrays that a band of blocks needs at once then take at most a quarter of an accelerator's free memory."""


@dataclass(frozen=True)
class MemoryPlan:
    """What goes on the device besides the network.

    Attributes:
        batch_share: The share of the largest batch that fits. With 0, tiles go one by one.
        keep_weights: Whether members' weights stay there for the next case, while there is room.
        moments: Whether the running moments are there, if there is room.
        volumes: Whether the image, the blending of tiles and the resampling are there.
    """

    batch_share: float = 1.0
    keep_weights: bool = True
    moments: bool = True
    volumes: bool = True

    def lighter(self) -> "MemoryPlan | None":
        """Return the plan to try when memory runs out under this one, or None if there is none."""
        if self.batch_share > REDUCED_BATCH_SHARE:
            return replace(self, batch_share=REDUCED_BATCH_SHARE)
        if self.batch_share > 0 or self.keep_weights or self.moments:
            return replace(self, batch_share=0, keep_weights=False, moments=False)
        return replace(self, volumes=False) if self.volumes else None

    def workspace(self, device: torch.device, scratch: Path | None) -> "TorchWorkspace":
        """Return the workspace for one case. What fits neither the device nor main memory goes to `scratch`."""
        home = device if self.volumes else _HOST
        free = free_bytes(home)
        slab_values = _SLAB_VALUES[home.type]
        if home.type != "cpu":
            slab_values = min(slab_values, max(free // _FREE_BYTES_PER_SLAB_VALUE, _SLAB_VALUES["cpu"]))
        room = free // 3 if self.moments else 0
        return TorchWorkspace(scratch=scratch, slab_values=slab_values, device=home, room=room)


@dataclass(frozen=True)
class TorchWorkspace(Workspace):
    """A workspace that computes on `device`."""

    device: torch.device = _HOST

    @property
    def xp(self) -> Any:
        return torch

    def to_host(self, values: Array) -> np.ndarray:
        return values.cpu().numpy()

    def from_host(self, values: np.ndarray) -> Array:
        return torch.from_numpy(values).to(self.device)

    def take(self, values: Array, index: "slice | Array") -> Array:
        return values[index] if isinstance(index, slice) else values.index_select(0, index)

    def put(self, values: Array, index: "slice | Array", part: Array) -> None:
        if isinstance(index, slice) or self.device.type == "mps":  # MPS lacks index_copy_ in older versions of torch
            values[index] = part
        else:
            values.index_copy_(0, index, part)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        if self.device.type == "cpu":
            return self.from_host(super().zeros(shape))
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def empty(self, shape: tuple[int, ...]) -> Array:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def lerp(self, start: Array, end: Array, weight: Array) -> Array:
        return start.lerp_(end, weight)

    def windows(self, values: Array, shape: tuple[int, ...], corners: np.ndarray) -> Array:
        if self.device.type == "cpu":  # NumPy copies them five times as fast
            return self.from_host(super().windows(self.to_host(values), shape, corners))
        for axis, size in enumerate(shape, 1):
            values = values.unfold(axis, size, 1)
        return values[tuple(self.from_host(corners))]
