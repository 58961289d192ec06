"""The record of which files nnunet-unc wrote into an output folder, and with which checksums."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter

from nnunet_unc.io.files import digest, write_json


def _require_inside(name: str) -> str:
    """A folder that comes from elsewhere must not lead us to files outside it."""
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.root or ".." in path.parts:
            raise ValueError(f"{name!r} is not within the folder")
    return name


FileName = Annotated[str, AfterValidator(_require_inside)]
"""The path of a file within its folder, with forward slashes."""
_ENTRY = TypeAdapter(dict[FileName, set[str]])


@dataclass(frozen=True)
class Ledger:
    """One small JSON file for each group of files that is replaced together, such as a case or a page.

    A file has two checksums while it is being replaced, so that it is known as ours whenever the process is killed.
    """

    folder: Path

    def _path(self, group: str) -> Path:
        return self.folder / f"{digest(group)[:32]}.json"

    def read(self, group: str) -> dict[str, set[str]]:
        """Return the checksums of a group's files by name. If the entry is lost, no file is known as ours."""
        return self._read(self._path(group))

    def _read(self, path: Path) -> dict[str, set[str]]:
        try:
            return _ENTRY.validate_python(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    def entries(self) -> list[dict[str, set[str]]]:
        """Return what `read` gives for every group."""
        return [self._read(path) for path in sorted(self.folder.glob("*.json"))]

    def write(self, group: str, checksums: Mapping[str, Collection[str]]) -> None:
        """Replace a group's entry, or delete it if the group has no files."""
        if checksums:
            self.folder.mkdir(exist_ok=True)
            write_json(self._path(group), {name: sorted(values) for name, values in checksums.items()})
        else:
            self._path(group).unlink(missing_ok=True)
