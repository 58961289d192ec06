"""Reading, hashing and listing files, and writing them so that they appear whole or not at all."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from nnunet_unc.errors import UserError, wrap_read_errors

StrPath = str | os.PathLike[str]
_SYSTEM_FILES = {"thumbs.db", "desktop.ini"}
PLACEHOLDER = "PATH_TO"
"""Stands for the parent folders of a path on a page, which users may publish."""
_PATH_START = r"(?<![\w/\\.~-])"
_ROOT = r"(?:[A-Za-z]:|\.\.)?(?:/|\\+)"
_FOLDER = r"(?:[^\s/\\]+|[\w-]+(?: [\w-]+){1,4})[/\\]+"
_PARENT_FOLDERS = re.compile(f"{_PATH_START}{_ROOT}(?:{_FOLDER})+")


def as_list(paths: StrPath | Sequence[StrPath] | None) -> list[StrPath]:
    """Turn one path, a sequence of paths or None into a list of paths."""
    if paths is None:
        return []
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def as_typed(path: Path) -> Path:
    """Return a path as a page may show it: from the working folder if it lies there, or else as PATH_TO/NAME.

    From the root, or from a parent of the user's home, a relative path would give away as much as an absolute one.
    """
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)
    working_folder = Path.cwd()
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (`Path.home` raises for a user who has none)
    is_too_high = working_folder == working_folder.parent or working_folder in home.parents
    if path.is_relative_to(working_folder) and not is_too_high:
        return path.relative_to(working_folder)
    return Path(PLACEHOLDER, path.name)


def distinct_names(paths: Sequence[PurePath]) -> list[str]:
    """Name each path by its last part, and by only those parents that tell it from its namesakes.

    >>> distinct_names([PurePath(path) for path in ("/data/ann/out", "/scratch/ann/out", "/data/ann/stock")])
    ['data/.../out', 'scratch/.../out', 'stock']
    """
    reversed_parts = {path: [part.strip("/\\:") for part in reversed(path.parts)] for path in paths}
    return [_distinct_name(reversed_parts[path], reversed_parts.values()) for path in paths]


def _distinct_name(parts: list[str], everyone: Collection[list[str]]) -> str:
    """Each path comes as its parts from the last to the first, where the root is empty."""
    name = parts[0] if parts else ""
    gap = ""
    for depth, part in enumerate(parts[1:], 1):
        namesakes = [other for other in everyone if other[:depth] == parts[:depth]]
        if all(other[depth : depth + 1] == [part] for other in namesakes):
            gap = ".../"
        elif part:
            name = f"{part}/{gap}{name}"
            gap = ""
    return name


def without_parents(text: str, folders: Iterable[Path]) -> str:
    """Shorten the paths in a message for a page: to start at one of `folders`, or else to their last part.

    >>> without_parents("/home/ann/out/a.json does not fit /home/ann/plans.json.", [Path("/home/ann/out")])
    'out/a.json does not fit plans.json.'
    """
    names = {str(path): path.name for folder in folders for path in (folder.absolute(), folder.resolve())}
    for spelling in sorted(names, key=len, reverse=True):
        if names[spelling]:  # the root has no name, and no parents to hide
            text = names[spelling].join(re.split(rf"{_PATH_START}{re.escape(spelling)}(?![\w-])", text))
    return _PARENT_FOLDERS.sub("", text)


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
