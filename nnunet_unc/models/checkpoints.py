"""A checkpoint file as a member of an ensemble sees it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import sha256
from nnunet_unc.models.loading import REMEDY, load_checkpoint
from nnunet_unc.settings import KEY, TrainingRecord

_WRAPPERS = ("module.", "_orig_mod.")  # DistributedDataParallel and torch.compile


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
    record: TrainingRecord | None
    stamp: tuple[int, int]

    @classmethod
    def read(cls, path: Path, checksum: str | None = None) -> "Checkpoint":
        with wrap_read_errors(path, REMEDY):
            stamp, content = _stamp(path), load_checkpoint(path)
            record = TrainingRecord.read(content[KEY], path) if KEY in content else None
            epoch = record.weights_epoch if record else content.get("current_epoch")
            return cls(
                path,
                checksum or sha256(path),
                str(content["trainer_name"]),
                str(content["init_args"]["configuration"]),
                None if epoch is None else int(epoch),
                tuple(sorted({int(axis) for axis in content.get("inference_allowed_mirroring_axes") or ()})),
                record,
                stamp,
            )

    def weights(self) -> dict[str, torch.Tensor]:
        with wrap_read_errors(self.path, REMEDY):
            if _stamp(self.path) != self.stamp:
                raise UserError(f"{self.path} changed while it was in use. Wait for the training to end.")
            weights = load_checkpoint(self.path)["network_weights"]
            while prefix := next((p for p in _WRAPPERS if weights and all(k.startswith(p) for k in weights)), None):
                weights = {key.removeprefix(prefix): value for key, value in weights.items()}
            return dict(weights)
