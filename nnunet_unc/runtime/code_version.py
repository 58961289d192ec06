"""Which code made a result: an exact hash of it, and the revision of each command's numbers."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

REVISIONS = {"predict": 1, "combine": 1, "apply": 1, "correct-bias": 1, "explain": 1}
"""For each command that reuses its earlier work, the revision of what it computes.

A rerun makes a case again only if it has another revision. So raise a command's revision with any change that gives
other maps, masks, columns or features for the same inputs, and with no other. tests/workflows/test_revisions.py holds
each command to the numbers of its revision.
"""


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
