"""The settings of the whole process under which a network runs. Those that only add speed must be asked for."""

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


class _SharedContext:
    """A context that the first thread to come enters, and the last to go leaves."""

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._threads = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._stack.enter_context(self._context())
            self._threads += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                self._stack.close()


@contextmanager
def _cudnn_flag(name: str, *, value: bool) -> Iterator[None]:
    """Set one flag for a while. `torch.backends.cudnn.flags` would reset all others too."""
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Have glibc keep freed blocks. Otherwise it maps each activation afresh, and page faults take 40% of a pass."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # glibc does not tell the earlier values, so these are the ones at which its own adjustment ends
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


_REUSING_MEMORY = _SharedContext(_reusing_memory)
_AUTOTUNING = _SharedContext(lambda: _cudnn_flag("benchmark", value=True))
_WITHOUT_TF32 = _SharedContext(lambda: _cudnn_flag("allow_tf32", value=False))


@contextmanager
def process_settings(device: torch.device, precision: str, *, tune: bool) -> Iterator[None]:
    """Set the process up for running a network, and put it back when the last thread that does so has finished.

    Args:
        device: Where the network runs.
        precision: With "fp32", cuDNN is kept from rounding to TF32, which is its default.
        tune: Whether to switch on the reuse of memory for a CPU, and cuDNN's autotuning for CUDA.
    """
    with ExitStack() as stack:
        if device.type == "cuda" and precision == "fp32":
            stack.enter_context(_WITHOUT_TF32)
        if tune and device.type == "cuda":
            stack.enter_context(_AUTOTUNING)
        if tune and device.type == "cpu":
            stack.enter_context(_REUSING_MEMORY)
        yield
