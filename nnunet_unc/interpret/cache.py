"""Results that are slow to work out, kept as JSON under a hash of all that they depend on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_unc import __version__
from nnunet_unc.io.files import claim_folder, digest, read_json, write_json


@dataclass(frozen=True)
class Cache:
    folder: Path

    @classmethod
    def claim(cls, folder: Path) -> "Cache":
        claim_folder(folder, "explain --cache")
        return cls(folder)

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        path = self.folder / f"{digest([__version__, key])[:32]}.json"
        if not path.is_file():
            write_json(path, compute())
        return read_json(path, "Delete it; it is only a cache.")
