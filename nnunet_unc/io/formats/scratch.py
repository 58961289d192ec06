"""Temporary folders, for the working copies of files that a library cannot read or write in place."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_unc.errors import UserError, cause_of


@contextmanager
def blame_temporary_folder(path: Path) -> Iterator[None]:
    """Blame the temporary folder, and not `path`, if the block fails to make a working copy of `path` there."""
    try:
        yield
    except OSError as error:
        folder = tempfile.tempdir or "for this process"  # None if Python found no folder that it can write to
        raise UserError(
            f"The temporary folder {folder} is full, missing or closed to you ({cause_of(error)}), and is needed to "
            f"work on {path}. Free some space there, or name another folder in the environment variable TMPDIR."
        ) from error


@contextmanager
def temporary_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder for work on `path`. SimpleITK can take its name."""
    with blame_temporary_folder(path):
        temporary = tempfile.TemporaryDirectory()
    with temporary as folder:
        if not is_utf8(folder):
            raise UserError(f"SimpleITK cannot use the temporary folder {folder}. Set TMPDIR to a name in UTF-8.")
        yield Path(folder)


def is_utf8(text: str | Path) -> bool:
    """Tell whether a name was valid UTF-8. Python holds any other byte of a name as a lone surrogate."""
    return re.search(r"[\ud800-\udfff]", str(text)) is None
