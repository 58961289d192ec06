"""Choosing the device and its precision, and asking it about its memory."""

import torch

from nnunet_unc.errors import UserError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device or, without a name, the first of CUDA, MPS and the CPU that is there."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind in is_available if is_available[kind]]
    if not name:
        return torch.device(kinds[0])
    names = list(kinds)
    if is_available["cuda"]:
        names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if str(name) not in names:
        raise UserError(f"The device {name} is not available. Choose -device from: {', '.join(names)}.")
    return torch.device(name)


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
    """Return the memory that tensors can still take on an accelerator. For the CPU it is 0: its use is kept fixed."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return 0


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error may be for lack of device memory. MPS, cuDNN and cuBLAS raise a plain RuntimeError."""
    signs = ("out of memory", "ALLOC_FAILED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
