"""Messages and the progress bar."""

import logging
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
    logger, handler = logging.getLogger("nnunet_unc"), _Printer()
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def progress_bar(title: str, *, disable: bool) -> Iterator[Callable[[float, float], None]]:
    """A bar with the time left on a terminal; in a log file, a line a minute."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TextColumn("left"))
    with Progress(
        *columns, console=console, speed_estimate_period=600, disable=disable or not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=None)
        shown, first = (
            time.monotonic(),
            list[float](),
        )  # the time left counts from the first step: set-up is not repeated

        def update(done: float, total: float) -> None:
            nonlocal shown
            bar.update(task, completed=done, total=total)
            now = time.monotonic()
            first[:] = first or [now, done]
            if (
                not disable
                and not console.is_terminal
                and done > first[1]
                and now > max(shown, first[0]) + _LINE_SECONDS
            ):
                shown, left = now, timedelta(seconds=round((now - first[0]) * (total - done) / (done - first[1])))
                print(f"{title}: {done / total:.0%}, {left} left", file=sys.stderr)

        yield update
