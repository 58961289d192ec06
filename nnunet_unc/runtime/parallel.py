"""Per-case work, in threads, in processes or on a cluster.

Threads are the default: they start at once, and NumPy, ITK and zlib release the GIL while they work on a large scan.
A small scan's time is mostly Python's, which threads cannot share, so many cases get processes.
"""

import logging
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sized
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from nnunet_unc.errors import cause_of, remedy_for
from nnunet_unc.runtime.cluster import ClusterExecutor
from nnunet_unc.runtime.processes import ProcessExecutor, WorkersCannotStartError

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Value = TypeVar("Value")
MAX_DEFAULT_WORKERS = 8
MIN_CASES_FOR_PROCESSES = 100
"""So many small cases repay the second or two that processes take to start."""

Progress = Callable[[float, float], None]
"""A function that is called with the amount of work that is done, and the total."""
Workers = int | Executor
"""Who runs the jobs: so many threads, or an executor."""


@dataclass(frozen=True)
class Processes:
    """A request for processes in place of threads, for a job that holds the GIL."""

    count: int


def no_progress(done: float, total: float) -> None:
    """Show nothing. This is the default `Progress`."""


def default_workers(chosen: int | None = None) -> int:
    """Return `chosen`, or else one worker for each usable core, up to 8: each holds a case in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return chosen or min(cores, MAX_DEFAULT_WORKERS)


def workers_for(cases: Sized, count: int) -> int | Processes:
    """Ask for `count` threads or, if the cases are many, for as many processes. The job must then be picklable."""
    return Processes(count) if len(cases) >= MIN_CASES_FOR_PROCESSES else count


@contextmanager
def executor(local: int | Processes, scheduler: str | None = None) -> Iterator[Workers]:
    """Yield the workers of the Dask scheduler at the address `scheduler`, or the `local` ones if that is None."""
    if scheduler is not None:
        with ClusterExecutor(scheduler) as cluster:
            yield cluster
    elif isinstance(local, int):
        yield local
    elif local.count == 1 or multiprocessing.current_process().daemon:  # a daemon may not start processes
        yield local.count
    else:
        with ProcessExecutor(local.count) as processes:
            yield processes


def shared(path: str | os.PathLike[str], scheduler: str | None) -> Path:
    """Return a path that the workers can use. Those of a cluster have working directories of their own."""
    return Path(path) if scheduler is None else Path(path).absolute()


def prefetch_map(
    job: Callable[[Item], Value], items: Iterable[Item], workers: Workers
) -> Generator[tuple[Item, Callable[[], Value]], None, None]:
    """Yield each item, in order, with a function that returns `job(item)` or raises its error.

    With threads, at most `workers` jobs run ahead of the consumer, so memory does not grow with the number of items;
    with 0, the consumer runs each job itself. An executor is given all the items at once.
    """
    if workers == 0:
        # A generator in place of `map` would hold the last item, which may be a whole image, while the next is made.
        yield from map(lambda item: (item, partial(job, item)), items)  # noqa: C417
        return
    pending: deque[tuple[Item, Future[Value]]] = deque()

    def oldest() -> tuple[Item, Callable[[], Value]]:
        item, future = pending.popleft()
        return item, future.result

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(workers)) if isinstance(workers, int) else workers
        try:
            for item in items:
                pending.append((item, pool.submit(job, item)))
                del item  # it may hold a whole image
                if isinstance(workers, int) and len(pending) > workers:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for _, future in pending:
                future.cancel()


def run_all(
    job: Callable[[Item], Value], items: Collection[Item], workers: Workers, progress: Progress = no_progress
) -> list[Value]:
    """Return `job(item)` for every item, in order. The first error is raised once no thread is running any more."""
    values = []
    with closing(prefetch_map(job, items, workers)) as pending:
        for _, get_value in pending:
            values.append(get_value())
            progress(len(values), len(items))
    return values


@contextmanager
def record_failure(case: str, failures: dict[str, str]) -> Iterator[None]:
    """Put the cause of any error into `failures[case]` and carry on, so that one bad case does not cost the others."""
    try:
        yield
    except WorkersCannotStartError:  # no case is to blame, and all others would fail too
        raise
    except Exception as error:
        logger.debug("%s failed", case, exc_info=True)
        logger.warning("%s failed; the cause follows at the end.", case)
        remedy = remedy_for(error)
        failures[case] = f"{cause_of(error)}. {remedy}" if remedy else cause_of(error)
