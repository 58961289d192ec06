"""A checkpoint file as the member of an ensemble sees it. It is read without running any code that it holds."""

import threading
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import sha256
from nnunet_unc.io.images.base import is_utf8
from nnunet_unc.io.nnunet.folders import resolve_configuration
from nnunet_unc.models.record import TrainingRecord
from nnunet_unc.settings import KEY

REMEDY = "It is damaged or no nnU-Net checkpoint: copy it again."

# Stock checkpoints hold NumPy numbers in their logs. NumPy 1 pickled them under numpy.core.
_BUILDERS: dict[str, Any] = {"scalar": np.float32(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
_NUMPY_GLOBALS: list[Any] = [
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
    *[(function, f"numpy.core.multiarray.{name}") for name, function in _BUILDERS.items()],
    *[(function, f"numpy._core.multiarray.{name}") for name, function in _BUILDERS.items()],
]
_allow_list_lock = threading.Lock()  # torch has one allow-list for the whole process


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint with its tensors mapped from the file. One that would run code raises `UserError`."""
    with wrap_read_errors(path, REMEDY), _allow_list_lock:
        if not zipfile.is_zipfile(path):
            raise UserError(f"{path} is truncated or no checkpoint. Copy it again.")
        # At the end, `safe_globals` removes all that it was given, even what the caller had allowed before.
        already_allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([entry for entry in _NUMPY_GLOBALS if entry not in already_allowed]):
            try:  # torch can map only a file whose name is UTF-8
                return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=is_utf8(path)))
            except Exception as error:
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                    raise UserError(
                        f"{path} would run code ({', '.join(sorted(unsafe))}), so it was not loaded. Ask for a copy "
                        "that holds only tensors, numbers and text."
                    ) from error
                raise


_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # of DistributedDataParallel and torch.compile
_PLANNED_SETTINGS = ("spacing", "patch_size", "normalization_schemes", "use_mask_for_norm", "architecture")


@dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint says of itself. Its weights stay on disk until `weights` is called.

    Attributes:
        path: The file.
        sha256: Its checksum.
        trainer: The name of the trainer class that wrote it.
        configuration: The name of its configuration in the plans, such as "3d_fullres".
        fold: The fold that was trained, such as "0" or "all", even if its folder has been renamed since.
        epoch: After how many epochs the network had these weights, if the file says.
        mirror_axes: The axes of a patch that were mirrored in training, and so may be in prediction.
        record: What our trainers note. A stock checkpoint has none.
        training_settings: What the file tells of its training, by name, as far as all folds must agree in it.
        stamp: The file's size and time of change when it was read.
    """

    path: Path
    sha256: str
    trainer: str
    configuration: str
    fold: str
    epoch: int | None
    mirror_axes: tuple[int, ...]
    record: TrainingRecord | None = field(compare=False, repr=False)
    training_settings: Mapping[str, Any] = field(compare=False, repr=False)
    stamp: tuple[int, int]

    @classmethod
    def read(cls, path: Path, checksum: str | None = None) -> "Checkpoint":
        """Read everything but the weights. `checksum` saves hashing the file again."""
        with wrap_read_errors(path, REMEDY):
            stamp = _stamp(path)
            content = load_checkpoint(path)
            record = TrainingRecord.read(content[KEY], path) if KEY in content else None
            epoch = record.weights_epoch if record else content.get("current_epoch")
            mirror_axes = content.get("inference_allowed_mirroring_axes") or ()
            arguments = content["init_args"]
            return cls(
                path=path,
                sha256=checksum or sha256(path),
                trainer=str(content["trainer_name"]),
                configuration=str(arguments["configuration"]),
                fold=str(arguments.get("fold", path.parent.name.removeprefix("fold_"))),
                epoch=None if epoch is None else int(epoch),
                mirror_axes=tuple(sorted({int(axis) for axis in mirror_axes})),
                record=record,
                training_settings=_training_settings(arguments, record, path),
                stamp=stamp,
            )

    @property
    def run_id(self) -> str | None:
        """The name of the training run, if one of our trainers wrote the file."""
        return self.record.run_id if self.record else None

    @property
    def dropout(self) -> tuple[float, str] | None:
        """The rate and the kind of dropout that one of our trainers added to the planned network, if any."""
        if self.record and self.record.settings.dropout:
            return self.record.settings.dropout, self.record.settings.dropout_kind
        return None

    def weights(self) -> dict[str, torch.Tensor]:
        """Read the state dict, with the keys of the bare network."""
        with wrap_read_errors(self.path, REMEDY):
            if _stamp(self.path) != self.stamp:
                raise UserError(f"{self.path} changed while it was in use. Wait for the training to end.")
            return _without_wrappers(load_checkpoint(self.path)["network_weights"])


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _without_wrappers(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for prefix in _WRAPPER_PREFIXES:
        if weights and all(key.startswith(prefix) for key in weights):
            return _without_wrappers({key.removeprefix(prefix): value for key, value in weights.items()})
    return dict(weights)


def _training_settings(arguments: Mapping[str, Any], record: TrainingRecord | None, path: Path) -> dict[str, Any]:
    """Collect our settings from the record, and the network and its input from the plans that the trainer was given."""
    settings: dict[str, Any] = {}
    plans = arguments.get("plans")
    if isinstance(plans, dict) and arguments["configuration"] in plans.get("configurations", {}):
        configuration = resolve_configuration(plans, arguments["configuration"], path)
        settings |= {f"planned {key}": configuration[key] for key in _PLANNED_SETTINGS if key in configuration}
    if record:
        settings |= record.settings.model_dump(mode="json", exclude={"seed"})
    return settings
