"""Errors that users can act on."""

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

_FREE_SPACE = "A disk is full or a quota is used up. Free some space, and run the command again."
_FEWER_WORKERS = "The machine ran out of memory or of file handles. Run the command again with fewer workers (-np)."
_SYSTEM_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _FREE_SPACE),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE, errno.ENOMEM), _FEWER_WORKERS),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Get the permission, and run the command again."),
    **dict.fromkeys((errno.EIO, errno.ESTALE, errno.ETIMEDOUT), "Check the drive, and run the command again."),
}
"""What to do about each error number that says nothing about the content of a file."""

_MAX_NAMES = 10


class UserError(Exception):
    """Bad input. The message names the file, the cause and the remedy; commands show it without a traceback."""


class DamagedFileError(UserError):
    """A file is truncated, fails its checksum or cannot be parsed. A whole file that does not fit is not damaged."""


class NotFittedError(Exception):
    """The cases do not support an optional part of a calibration. The message says what it would take."""


class CasesFailedError(Exception):
    """Some cases failed, and the others were finished. The message says so if an earlier output stays in their place.

    Attributes:
        failures: The cause of each failure, by the name of its case.
    """

    def __init__(self, failures: Mapping[str, str], outcome: str = "any others are finished") -> None:
        super().__init__(dict(failures), outcome)
        self._outcome = outcome
        self.failures = dict(failures)

    def __str__(self) -> str:
        return f"{len(self.failures)} case(s) failed; {self._outcome}.{_list_causes(self.failures)}"


def _list_causes(failures: Mapping[str, str], limit: int | None = None) -> str:
    return "".join(f"\n  {case}: {cause}" for case, cause in sorted(failures.items())[:limit])


def all_failed(failures: Mapping[str, str], what: str) -> UserError:
    """Return the error for a command of whose cases none can be `what`, such as "read". It gives the first causes."""
    return UserError(f"None of the {len(failures)} case(s) can be {what}.{_list_causes(failures, _MAX_NAMES)}")


def later_format(source: object, found: object, newest: int) -> UserError:
    """Return the error for a stored file whose format is not among those from 1 to `newest`."""
    return UserError(f"{source} has format {found}; this release reads up to format {newest}. Upgrade nnunet-unc.")


def name_some(names: Iterable[object]) -> str:
    """Join the first ten names for a message, and count the others.

    >>> name_some(range(12))
    '0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 2 more'
    """
    names = list(names)
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(map(str, names[:_MAX_NAMES])) + more


def remedy_for(error: BaseException) -> str | None:
    """Say what to do about an error of the machine, such as a full disk. Any other error gives None."""
    if isinstance(error, MemoryError):
        return _FEWER_WORKERS
    return _SYSTEM_REMEDIES.get(error.errno or 0) if isinstance(error, OSError) else None


def cause_of(error: BaseException) -> str:
    """Describe an exception in one line.

    Of another library's message only the last line is kept, since ITK and others put their source location first.
    """
    if isinstance(error, UserError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1]}" if lines else type(error).__name__


@contextmanager
def wrap_read_errors(path: Path, remedy: str) -> Iterator[None]:
    """Turn whatever a library raises while it reads a file into an error that names the file.

    Args:
        path: The file that the block reads.
        remedy: What to do if the file is missing or its content is wrong.

    Raises:
        UserError: For a full or failing disk, a missing permission or too few file handles, with its own remedy.
        DamagedFileError: For any other error.
    """
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        failure = f"Cannot read {path} ({cause_of(error)})."
        if of_machine := remedy_for(error):
            raise UserError(f"{failure} {of_machine}") from error
        raise DamagedFileError(f"{failure} {remedy}") from error
