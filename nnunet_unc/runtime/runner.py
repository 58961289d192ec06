"""The cases of one command: who works on them, how far they are, and which of them have failed."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Self

from nnunet_unc.errors import CasesFailedError, all_failed
from nnunet_unc.runtime.parallel import (
    Item,
    Processes,
    Progress,
    Value,
    Workers,
    default_workers,
    executor,
    no_progress,
    prefetch_map,
    record_failure,
    run_all,
    workers_for,
)


class CaseRunner:
    """Runs jobs on cases: in threads, in processes if they are many, or on a cluster. Enter it as a context first.

    A job must be picklable, and must return all that it finds: what it changes does not come back from a process.

    Args:
        workers: the number of threads or processes; by default one for each core, up to 8.
        scheduler: the address of a Dask scheduler, whose workers then take their place.
        progress: is called with the work that is done, and the total.

    Attributes:
        count: the number of threads or processes.
        failures: the cause for each case that has failed.
    """

    def __init__(
        self, workers: int | None = None, scheduler: str | None = None, progress: Progress = no_progress
    ) -> None:
        self.count = default_workers(workers)
        self.progress = progress
        self.failures: dict[str, str] = {}
        self._scheduler = scheduler
        self._cluster: Workers | None = None
        self._on_exit = ExitStack()

    def __enter__(self) -> Self:
        if self.on_cluster:
            self._cluster = self._on_exit.enter_context(executor(self.count, self._scheduler))
        return self

    def __exit__(self, *error: object) -> None:
        self._on_exit.close()

    @property
    def on_cluster(self) -> bool:
        """Whether the workers are those of a Dask scheduler."""
        return self._scheduler is not None

    def run(
        self,
        job: Callable[[str], Value],
        cases: Collection[str],
        *,
        local: int | Processes | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Value]:
        """Return `job(case)` by case, for the cases where it succeeds. The others' causes go into `failures`.

        Args:
            local: the threads or processes to use without a cluster, in place of the usual choice.
            progress: takes the place of the runner's own.
        """
        with self._workers(cases, local) as workers:
            return self._collect(job, cases, workers, progress or self.progress)

    def run_here(self, job: Callable[[str], Value], cases: Collection[str]) -> dict[str, Value]:
        """Do the same for a quick job: in threads of this process, and without progress."""
        return self._collect(job, cases, self.count, no_progress)

    def run_all(
        self, job: Callable[[Item], Value], items: Collection[Item], progress: Progress = no_progress
    ) -> list[Value]:
        """Return `job(item)` for every item, in order. The first error is raised."""
        with self._workers(items, None) as workers:
            return run_all(job, items, workers, progress)

    def half(self, index: int) -> Progress:
        """Return the `Progress` of the first (0) or the second (1) half of a command's work."""
        return lambda done, total: self.progress(index * total + done, 2 * total)

    def recording(self, case: str) -> AbstractContextManager[None]:
        """Return a context in which an error makes this case fail, and costs no other."""
        return record_failure(case, self.failures)

    def require_any(self, succeeded: Collection[object], what: str) -> None:
        """Raise `UserError` if no case has succeeded. `what` says what they were to be, such as "read"."""
        if not succeeded:
            raise all_failed(self.failures, what)

    def raise_failures(self) -> None:
        """Raise `CasesFailedError` if any case has failed."""
        if self.failures:
            raise CasesFailedError(self.failures)

    @contextmanager
    def _workers(self, items: Collection[object], local: int | Processes | None) -> Iterator[Workers]:
        if self._cluster is not None:
            yield self._cluster
            return
        with executor(workers_for(items, self.count) if local is None else local) as workers:
            yield workers

    def _collect(
        self, job: Callable[[str], Value], cases: Collection[str], workers: Workers, progress: Progress
    ) -> dict[str, Value]:
        values = {}
        with closing(prefetch_map(job, cases, workers)) as pending:
            for done, (case, get_value) in enumerate(pending, 1):
                with self.recording(case):
                    values[case] = get_value()
                progress(done, len(cases))
        return values
