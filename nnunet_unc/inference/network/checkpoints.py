"""Reading checkpoints from anywhere without running their code."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_unc.errors import UserError, reading
from nnunet_unc.io.files import sha256
from nnunet_unc.settings import KEY, RunRecord

_REMEDY = "It is damaged or no nnU-Net checkpoint: copy it again."
_WRAPPERS = ("module.", "_orig_mod.")  # DistributedDataParallel and torch.compile

# Stock checkpoints hold NumPy numbers in their logs. NumPy 1 pickled them under numpy.core.
_BUILDERS: dict[str, Any] = {"scalar": np.float32(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
_ALLOWED: list[Any] = [
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
    *[(f, f"numpy.{core}.multiarray.{name}") for name, f in _BUILDERS.items() for core in ("core", "_core")],
]


def _load(path: Path) -> dict[str, Any]:
    with reading(path, _REMEDY), torch.serialization.safe_globals(_ALLOWED):
        if not zipfile.is_zipfile(path):
            raise UserError(f"{path} is truncated or no checkpoint. Copy it again.")
        try:
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
        except Exception as error:
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise UserError(
                    f"{path} would run code ({', '.join(sorted(unsafe))}), so it was not loaded. Ask for a copy that "
                    "holds only tensors, numbers and text."
                ) from error
            raise


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint says of itself. Its weights stay on disk."""

    path: Path
    sha256: str
    trainer: str
    configuration: str
    epoch: int | None
    mirror_axes: tuple[int, ...]
    record: RunRecord | None
    stamp: tuple[int, int]

    @classmethod
    def read(cls, path: Path, checksum: str | None = None) -> "Checkpoint":
        with reading(path, _REMEDY):
            stamp, content = _stamp(path), _load(path)
            return cls(
                path,
                checksum or sha256(path),
                str(content["trainer_name"]),
                str(content["init_args"]["configuration"]),
                int(content["current_epoch"]) if "current_epoch" in content else None,
                tuple(sorted({int(axis) for axis in content.get("inference_allowed_mirroring_axes") or ()})),
                RunRecord.read(content[KEY], path) if KEY in content else None,
                stamp,
            )

    def weights(self) -> dict[str, torch.Tensor]:
        with reading(self.path, _REMEDY):
            if _stamp(self.path) != self.stamp:
                raise UserError(f"{self.path} changed while it was in use. Wait for the training to end.")
            weights = _load(self.path)["network_weights"]
            while prefix := next((p for p in _WRAPPERS if weights and all(k.startswith(p) for k in weights)), None):
                weights = {key.removeprefix(prefix): value for key, value in weights.items()}
            return dict(weights)
