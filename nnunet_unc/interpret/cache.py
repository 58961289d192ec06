"""Values that are slow to work out, kept as JSON under a hash of all that they depend on, the code included."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_unc.code_version import code_version
from nnunet_unc.errors import DamagedFileError
from nnunet_unc.io.files import digest, read_json, write_json
from nnunet_unc.results.output_folder import OutputFolder


@dataclass(frozen=True)
class Cache:
    """A folder of entries. Each is written whole under a name of its own, so several processes may share them."""

    folder: Path

    @classmethod
    def open(cls, folder: Path) -> "Cache":
        """Take a folder that is empty, or that is a cache already."""
        with OutputFolder(folder, "explain --cache"):
            return cls(folder)

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the JSON data that `compute` gave for the JSON data `key`, and call it if no whole entry is there."""
        path = self.folder / f"{digest([code_version(), key])[:32]}.json"
        if path.is_file():
            with suppress(DamagedFileError):
                return read_json(path)
        write_json(path, compute())
        return read_json(path)
