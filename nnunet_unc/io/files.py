"""Reading, hashing and listing files, and writing them so that they appear whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from nnunet_unc.errors import UserError, wrap_read_errors

StrPath = str | os.PathLike[str]
_SYSTEM_FILES = {"thumbs.db", "desktop.ini"}


def as_list(paths: StrPath | Sequence[StrPath] | None) -> list[StrPath]:
    """Turn one path, a sequence of paths or None into a list of paths."""
    if paths is None:
        return []
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def as_typed(path: Path) -> Path:
    """Return a path for a command that a page suggests: from the working folder if it lies there, or else in full."""
    path = path.absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def distinct_names(paths: Sequence[PurePath]) -> list[str]:
    """Name folders by as few of their last components as tell them apart."""
    parts = [path.parts[1:] if path.anchor else path.parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(each[-depth:]) for each in parts]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has written it.

    If `path` is a symbolic link, the file that it points to is replaced and the link stays.
    """
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path, remedy: str = "Restore the file from where it came.") -> Any:
    """Parse a JSON file. If that fails, the error names the file and ends with `remedy`."""
    with wrap_read_errors(path, remedy):
        return json.loads(path.read_bytes())


def to_json(content: Any) -> bytes:
    """Format JSON data as all our files hold it."""
    return (json.dumps(content, indent=2, allow_nan=True) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    """Write JSON data to a file that appears whole or not at all."""
    with atomic(path) as partial:
        partial.write_bytes(to_json(content))


def sha256(path: Path) -> str:
    """Return the SHA-256 checksum of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(content: Any) -> str:
    """Return a hash of JSON data that does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def listing(folder: Path) -> list[Path]:
    """List a folder in sorted order, without what operating systems and programs leave lying around."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Check the path.")
    return sorted(path for path in folder.iterdir() if not _is_clutter(path))


def _is_clutter(path: Path) -> bool:
    """A hidden file with an ending, such as `.b.nii.gz`, is no clutter: it may be a case whose name has a dot first."""
    if not path.name.startswith("."):
        return path.name.lower() in _SYSTEM_FILES
    return path.name.startswith(("._", ".nnunet-unc")) or path.suffix in ("", ".partial", ".lock") or path.is_dir()
