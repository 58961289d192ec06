"""How much main memory is free for this process, under a container's or a cluster job's limit too."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("memory.max", "memory.current", "")
"""The files with a control group's limit and its use, and how the lines of memory.stat start that count subgroups."""


def free_memory() -> int:
    """Return the bytes that can be taken without swapping, and without passing the limit of any control group."""
    return max(0, min([psutil.virtual_memory().available, *_free_in_control_groups()]))


def release_freed_memory() -> None:
    """Give the pages of freed arrays back to the system. glibc keeps those that lie between arrays in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _free_in_control_groups() -> Iterator[int]:
    """Yield what is left in each control group that limits this process."""
    for folder, (limit_file, use_file, prefix) in _limiting_groups(_MEMBERSHIP, _CGROUPS):
        with suppress(OSError, ValueError):  # the limit may have been lifted since
            limit, used = (int((folder / file).read_text()) for file in (limit_file, use_file))
            yield limit - used + _cached_bytes(folder, prefix)


@cache
def _limiting_groups(membership: Path, root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    """Find those of the process's control group and of the groups above it that have a limit, with their files' names.

    SLURM sets its limit on a group above. The search takes longer than a small case's arithmetic, so it is done once.
    """
    if not membership.exists():
        return []
    groups = []
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / controllers / level
            with suppress(OSError, ValueError):  # a container hides the levels above its own, and "max" is no limit
                if int((folder / files[0]).read_text()) < psutil.virtual_memory().total:
                    groups.append((folder, files))
    return groups


def _cached_bytes(folder: Path, prefix: str) -> int:
    """Return the part of a group's use that is cached files, which the system gives up when memory is needed."""
    lines = (line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return sum(int(size) for name, size in lines if name in (f"{prefix}active_file", f"{prefix}inactive_file"))
