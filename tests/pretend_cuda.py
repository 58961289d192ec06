"""A CUDA device that computes on the CPU, and is as strict as a real one about what lies where.

It runs the engine's CUDA branches and finds a tensor that was not moved. It says nothing of kernels, memory or speed.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA, CPU = torch.device("cuda"), torch.device("cpu")
_ACROSS = ("copy_", "_has_compatible_shallow_copy_type", "__set__")


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "pretends", False)


def _is_cuda(value):
    return isinstance(value, torch.device) and value.type == "cuda"


class StrictDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.used = set()
        """The names of the functions that ran on it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        there = any(map(on_device, tensors))
        if name == "__get__" and there and function.__self__.__name__ in ("device", "is_cpu"):
            return CUDA if function.__self__.__name__ == "device" else False
        if name in ("_parse_to", "device", *_ACROSS):
            return function(*args, **kwargs)
        if there and name in ("numpy", "__array__", "mkldnn_convolution"):
            raise RuntimeError(f"{name} of a tensor on the device")
        if there and any(tensor.ndim and not on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} of tensors on the host and on the device")
        leaving = name == "cpu" or any(isinstance(leaf, str | torch.device) and str(leaf) == "cpu" for leaf in leaves)
        arrives = any(map(_is_cuda, leaves)) or (there and not leaving)
        args, kwargs = tree_map(lambda leaf: CPU if _is_cuda(leaf) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if arrives != there:  # a transfer copies
            result = result.clone()
        for tensor in tree_leaves(result) if arrives else ():
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().pretends = True
                self.used.add(name)
        return result


@contextmanager
def pretend_cuda(monkeypatch, free_bytes):
    autocast = torch.autocast
    answers = {"is_available": True, "device_count": 1, "mem_get_info": (free_bytes, free_bytes), "empty_cache": None}
    answers |= {"memory_reserved": 0, "memory_allocated": 0}
    with monkeypatch.context() as patch, StrictDevice() as device:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        patch.setattr(torch, "autocast", lambda _, dtype: autocast("cpu", dtype))
        yield device
