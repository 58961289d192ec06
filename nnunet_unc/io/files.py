"""Files that appear whole or not at all, and folders that we never take from their owner."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError, wrap_read_errors

StrPath = str | os.PathLike[str]
_OWNER = ".nnunet-unc.json"
_SYSTEM_FILES = {"thumbs.db", "desktop.ini"}


def as_list(paths: StrPath | Sequence[StrPath] | None) -> list[StrPath]:
    """One path, several or none."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(() if paths is None else paths)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has written it."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path, remedy: str = "Restore the file from where it came.") -> Any:
    with wrap_read_errors(path, remedy):
        return json.loads(path.read_bytes())


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=True) + "\n", encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(content: Any) -> str:
    """A hash of JSON data that does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def listing(folder: Path) -> list[Path]:
    """The entries of a folder, without those that operating systems leave lying around."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Check the path.")
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in _SYSTEM_FILES)


def require_unused(folder: Path, command: str) -> None:
    if folder.exists() and listing(folder):
        raise UserError(
            f"{folder} holds files that `nnunet-unc {command}` did not make. Choose a new or empty output folder."
        )


def check_owner(folder: Path, command: str) -> dict[str, Any]:
    """Refuse a folder unless it is empty or `command` made it. Returns what `claim_folder` noted in it."""
    marker = folder / _OWNER
    if marker.is_file() and (note := read_json(marker)).get("command") == command:
        return dict(note)
    require_unused(folder, command)
    return {}


def claim_folder(folder: Path, command: str, **note: Any) -> None:
    """Make `folder` the output of `command`."""
    check_owner(folder, command)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / _OWNER, {"command": command, **note})


def publish(folder: Path, command: str, files: Mapping[str, bytes]) -> None:
    """Write `files` into a folder of `command`'s, and remove those that only its previous run wrote."""
    earlier = set(check_owner(folder, command).get("files", []))
    claim_folder(folder, command, files=sorted(earlier | set(files)))
    for path in listing(folder):
        if path.name in earlier:
            path.unlink()
    for name, content in files.items():
        with atomic(folder / name) as partial:
            partial.write_bytes(content)
    claim_folder(folder, command, files=sorted(files))
