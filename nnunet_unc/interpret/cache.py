"""Values that are slow to work out, kept as JSON under a hash of all that they depend on, their revision included."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_unc.errors import DamagedFileError
from nnunet_unc.io.files import StrPath, digest, read_json, write_json
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.runtime.code_version import REVISIONS


@dataclass(frozen=True)
class Cache:
    """A folder of entries. Each is written whole under a name of its own, so several processes may share them."""

    folder: Path

    @classmethod
    def open(cls, folder: Path, inputs: Iterable[StrPath | None] = ()) -> "Cache":
        """Take a folder that is empty or a cache already, and that is none of the command's `inputs`."""
        with OutputFolder(folder, "explain --cache", inputs):
            return cls(folder)

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the JSON data that `compute` gave for the JSON data `key`, and call it if no sound entry is there."""
        name = digest([REVISIONS["explain"], key])
        path = self.folder / f"{name[:32]}.json"
        try:
            entry = read_json(path)
        except DamagedFileError:  # it is missing, or cut short
            entry = None
        if isinstance(entry, dict) and "value" in entry and entry.get("checksum") == _checksum(name, entry["value"]):
            return entry["value"]
        value = compute()
        write_json(path, {"checksum": _checksum(name, value), "value": value})
        return value


def _checksum(name: str, value: Any) -> str:
    return digest([name, value])


def grid_key(grid: Grid) -> list[Any]:
    """Return a grid's geometry as JSON data, for a key."""
    return [[int(size) for size in grid.shape], grid.affine.tolist(), grid.spacing.tolist()]
