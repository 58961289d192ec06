"""Messages and the progress bar."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_LINE_SECONDS = 60


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr)  # looked up late: rich swaps it to print above its bar


@contextmanager
def showing_log(*, verbose: bool) -> Iterator[None]:
    """Print the package's log messages on stderr while the block runs."""
    logger = logging.getLogger("nnunet_unc")
    handler = _Printer()
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _ProgressLines:
    """Prints the share that is done and the time left, once a minute. Set-up before the first call does not count."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._first: tuple[float, float] | None = None
        self._next_line = math.inf

    def __call__(self, done: float, total: float) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first = (now, done)
            self._next_line = now + _LINE_SECONDS
        start, done_at_start = self._first
        if now > self._next_line and done > done_at_start:
            left = timedelta(seconds=round((now - start) * (total - done) / (done - done_at_start)))
            print(f"{self._title}: {done / total:.0%}, {left} left", file=sys.stderr)
            self._next_line = now + _LINE_SECONDS


@contextmanager
def progress_bar(title: str, *, disable: bool) -> Iterator[Callable[[float, float], None]]:
    """Yield a `Progress` that shows a bar with the time left on a terminal, and a line a minute in a log file."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    if not disable and not console.is_terminal:
        yield _ProgressLines(title)
        return
    columns = (*Progress.get_default_columns(), TextColumn("left"))
    with Progress(*columns, console=console, speed_estimate_period=600, disable=disable) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
