"""How much of a case is put on the device, and the workspace that holds it there."""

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
        free, slab_values = free_bytes(home), _SLAB_VALUES[home.type]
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
