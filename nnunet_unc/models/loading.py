"""Reading checkpoints from anywhere without running their code."""

import threading
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.formats.scratch import is_utf8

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
