"""A hash of the code that computes results, so that changed code is never answered from an old result or cache."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path


@cache
def code_version() -> str:
    """Hash this package's source files and nnU-Net's version.

    The version number alone would not do: it stays the same between the commits that users install from git.
    """
    package = Path(__file__).parents[1]
    hasher = hashlib.sha256(version("nnunetv2").encode())
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        hasher.update((package / name).read_text(encoding="utf-8").encode())  # as text, so line endings do not count
    return hasher.hexdigest()[:16]
