"""The versions and the device."""

import platform
from importlib import metadata

import psutil

from checks.step import Finding, Outcome, Step, Table, emit, python_call
from checks.workspace import Workspace, cores

TABLE = Table("Machine", "", ("part", "what"))
_PACKAGES = ("nnunet-unc", "nnunetv2", "torch", "numpy")


def step(workspace: Workspace) -> Step:
    return Step("machine", python_call(describe, workspace.device), 30, workspace.environment(), TABLE, _judge)


def describe(device: str) -> None:
    """Emit the host and the versions, and then the GPU, so that those are reported even if torch cannot use it."""
    memory = psutil.virtual_memory().total / 1e9
    emit(host=f"{platform.system()} on {platform.machine()}, {cores()} cores, {memory:.0f} GB")
    versions = [f"Python {platform.python_version()}", *(f"{name} {metadata.version(name)}" for name in _PACKAGES)]
    emit(versions=", ".join(versions))
    if device == "cuda":
        import torch

        gpu = torch.cuda.get_device_properties(0)
        libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        emit(GPU=f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, {libraries}")


def _judge(outcome: Outcome) -> Finding:
    return Finding([row for result in outcome.results() for row in result.items()])
