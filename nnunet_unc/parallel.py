"""Per-case work, in threads or on a cluster.

NumPy, ITK and zlib release the GIL, and threads need neither fork nor pickling.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nnunet_unc.cluster import Cluster
from nnunet_unc.errors import cause_of

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[float, float], None]
"""Called with the amount of work done and the total."""


@dataclass(frozen=True)
class Processes:
    """For a job that holds the GIL. joblib starts them without fork, and without running the user's script again."""

    count: int

    def prefetch_map(
        self, job: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Callable[[], Result]]]:
        from joblib import Parallel, delayed

        def caught(item: Item) -> tuple[Item, Result | Exception]:
            try:
                return item, job(item)
            except Exception as error:
                return item, error

        pool = Parallel(self.count, return_as="generator", idle_worker_timeout=10)  # idle ones can hold up an exit
        for item, outcome in pool(map(delayed(caught), items)):
            future: Future[Result] = Future()
            future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
            yield item, future.result


Workers = int | Processes | Cluster
"""A number means so many threads."""


def no_progress(done: float, total: float) -> None:
    """The default `Progress`."""


def default_workers(chosen: int | None = None) -> int:
    """Unless chosen, one for each core that this process may use, but at most 8: each holds a case in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return chosen or min(cores, 8)


@contextmanager
def executor(local: int | Processes, scheduler: str | None) -> Iterator[Workers]:
    """The local workers, unless there is the address of a Dask scheduler."""
    if scheduler is None:
        yield local
    else:
        with closing(Cluster(scheduler)) as cluster:
            yield cluster


def shared(path: str | os.PathLike[str], scheduler: str | None) -> Path:
    """A path that the workers can use: those of a cluster have working directories of their own."""
    return Path(path) if scheduler is None else Path(path).absolute()


def prefetch_map(
    job: Callable[[Item], Result], items: Iterable[Item], workers: Workers
) -> Generator[tuple[Item, Callable[[], Result]], None, None]:
    """Yield each item, in order, with a function that returns `job(item)` or raises its error.

    At most `workers` jobs run ahead of the consumer, so memory does not grow with the items. With 0 workers nothing
    runs ahead.
    """
    if not isinstance(workers, int):
        yield from workers.prefetch_map(job, items)
        return
    pool = ThreadPoolExecutor(max(workers, 1))
    pending: deque[tuple[Item, Future[Result]]] = deque()

    def oldest() -> tuple[Item, Callable[[], Result]]:
        item, future = pending.popleft()
        return item, future.result

    try:
        for item in items:
            pending.append((item, pool.submit(job, item)))
            del item
            if len(pending) > workers:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def run_all(
    job: Callable[[Item], Result], items: Collection[Item], workers: Workers, progress: Progress = no_progress
) -> list[Result]:
    """`job` of every item, in order. The first error is raised, once no job is running any more."""
    results = []
    with closing(prefetch_map(job, items, workers)) as pending:
        for _, result in pending:
            results.append(result())
            progress(len(results), len(items))
    return results


@contextmanager
def record_failure(case: str, failures: dict[str, str]) -> Iterator[None]:
    """Record an error under `case` and carry on, so that one bad case does not cost the others."""
    try:
        yield
    except Exception as error:
        logger.debug("%s failed", case, exc_info=True)
        logger.warning("%s failed; the cause follows at the end.", case)
        failures[case] = cause_of(error)


def run_cases(
    job: Callable[[str], Result],
    cases: list[str],
    failures: dict[str, str],
    workers: Workers,
    progress: Progress = no_progress,
) -> dict[str, Result]:
    """`job` of every case that succeeds. The others' causes go into `failures`."""
    results = {}
    for done, (case, result) in enumerate(prefetch_map(job, cases, workers), 1):
        with record_failure(case, failures):
            results[case] = result()
        progress(done, len(cases))
    return results
