"""Errors that users can act on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """Bad input. The message names the file, the cause and the remedy; commands show it without a traceback."""


class CasesFailedError(Exception):
    """Some cases failed; the others were finished. `failures` maps each failed case to its cause."""

    def __init__(self, failures: Mapping[str, str]) -> None:
        super().__init__(dict(failures))
        self.failures = dict(failures)

    def __str__(self) -> str:
        causes = "".join(f"\n  {case}: {cause}" for case, cause in sorted(self.failures.items()))
        return f"{len(self.failures)} case(s) failed; any others are finished.{causes}"


def cause_of(error: BaseException) -> str:
    """One line for an exception. Libraries such as ITK put the cause last, after their source location."""
    if isinstance(error, UserError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1]}" if lines else type(error).__name__


@contextmanager
def wrap_read_errors(path: Path, remedy: str) -> Iterator[None]:
    """Blame `path` for whatever a library raises while reading it."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"Cannot read {path} ({cause_of(error)}). {remedy}") from error
