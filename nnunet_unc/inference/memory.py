"""How much of a case is put on the device, and the workspace that holds it there."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_unc.inference.device import free_bytes
from nnunet_unc.uncertainty.storage import Array, Workspace

REDUCED_BATCH_SHARE = 0.25
_HOST = torch.device("cpu")
_SLAB_VALUES = {"cpu": 2**20, "cuda": 2**25, "mps": 2**24}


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
        room = free_bytes(home) // 3 if self.moments else 0
        return TorchWorkspace(scratch=scratch, slab_values=_SLAB_VALUES[home.type], device=home, room=room)


class _HostStore:
    """An array on the host that is read and written as tensors on a device."""

    def __init__(self, array: Array, device: torch.device) -> None:
        self.array, self._device = array, device

    def __getitem__(self, index: tuple[slice, slice]) -> torch.Tensor:
        return torch.from_numpy(self.array[index]).to(self._device)

    def __setitem__(self, index: tuple[slice, slice], values: torch.Tensor) -> None:
        self.array[index] = values.cpu().numpy()


@dataclass(frozen=True)
class TorchWorkspace(Workspace):
    """A workspace that computes on `device`. Its stores are there too if they take no more than `room` bytes."""

    device: torch.device = _HOST
    room: int = 0

    @property
    def xp(self) -> Any:
        return torch

    def allocate(self, shapes: list[tuple[int, ...]]) -> list[Array]:
        if torch.float32.itemsize * sum(map(math.prod, shapes)) <= self.room:
            return [torch.zeros(shape, dtype=torch.float32, device=self.device) for shape in shapes]
        return [_HostStore(array, self.device) for array in super().allocate(shapes)]

    def to_host(self, values: Array) -> Array:
        if isinstance(values, _HostStore):
            return values.array
        return values.cpu().numpy()

    def from_host(self, values: np.ndarray) -> Array:
        return torch.from_numpy(values).to(self.device)
