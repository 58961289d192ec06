"""How the cases of a run are spread over threads, devices or a cluster."""

import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol

from nnunet_unc.pipeline.case_job import CaseJob
from nnunet_unc.pipeline.source import CaseInput, CaseOutput, MemberSource
from nnunet_unc.runtime.memory import free_memory
from nnunet_unc.runtime.parallel import (
    Progress,
    Workers,
    executor,
    prefetch_map,
    record_failure,
    run_cases,
    workers_for,
)

_MAX_MAP_THREADS = 2
_BYTES_PER_HEAD, _BYTES_PER_VOXEL = 16, 32
"""What a case needs for each voxel: so much for each head's member and moments, and so much for masks and maps."""
_Read = tuple[CaseInput, Callable[[], Any]]
"""A case, and a function that returns what was read of it."""


class Schedule(Protocol):
    """A way to run a job on all cases. The cause of each case that fails goes into `failures`."""

    def __call__(
        self, job: CaseJob, cases: Sequence[CaseInput], failures: dict[str, str], workers: Workers, progress: Progress
    ) -> None: ...


def _cases_that_fit(job: CaseJob, cases: Sequence[CaseInput]) -> int:
    """Return how many cases like the largest fit into the free memory at once, if no class is negligible anywhere."""
    voxels = max((math.prod(case.grid.shape) for case in cases), default=1)
    return free_memory() // (voxels * (_BYTES_PER_HEAD * job.writer.dataset.labels.heads + _BYTES_PER_VOXEL))


def run_side_by_side(
    job: CaseJob, cases: Sequence[CaseInput], failures: dict[str, str], workers: Workers, progress: Progress
) -> None:
    """Give each worker whole cases. If there is room or need for only one, threads share its maps instead."""
    by_name = {case.name: case for case in cases}
    with ExitStack() as stack:
        if isinstance(workers, int):
            at_once = min(workers, len(cases), _cases_that_fit(job, cases))
            if at_once > 1:
                workers = stack.enter_context(executor(workers_for(cases, at_once)))
            else:
                job = replace(job, map_threads=min(workers - 1, _MAX_MAP_THREADS))
                workers = 0
        run_cases(lambda name: job(by_name[name]), list(by_name), failures, workers, progress)


@dataclass(frozen=True)
class Overlapped:
    """A schedule that reads cases ahead of the networks and writes them behind, so that no device waits for a file.

    Attributes:
        read_workers, write_workers: how many cases are read ahead, and written behind.
        more_sources: for each further device, a function that loads the job's source on it.
    """

    read_workers: int
    write_workers: int
    more_sources: Sequence[Callable[[], MemberSource[Any]]] = ()

    def __call__(
        self, job: CaseJob, cases: Sequence[CaseInput], failures: dict[str, str], workers: Workers, progress: Progress
    ) -> None:
        job = replace(job, map_threads=min(self.write_workers, _MAX_MAP_THREADS))
        if not isinstance(workers, int):  # a cluster's workers each have a device, and overlap cases in their threads
            run_side_by_side(job, cases, failures, workers, progress)
            return
        jobs = [job, *(replace(job, source=load()) for load in self.more_sources[: max(len(cases) - 1, 0)])]
        devices = _Devices(jobs, sum(len(case.inputs.members) for case in cases), progress)
        computed = devices.compute_all(
            prefetch_map(job.read, cases, self.read_workers), self.read_workers > 0, failures
        )
        for item, wait_until_written in prefetch_map(lambda item: job.write(*item), computed, self.write_workers):
            with record_failure(item[0].name, failures):
                wait_until_written()
            del item, wait_until_written  # or this case's moments would live through the next case
        progress(devices.total, devices.total)


class _Devices:
    """One job for each device. Each takes the next case when it is free, and progress counts members."""

    def __init__(self, jobs: Sequence[CaseJob], total: int, progress: Progress) -> None:
        self.total = total
        self._count = len(jobs)
        self._progress = progress
        self._idle: queue.SimpleQueue[CaseJob] = queue.SimpleQueue()
        for job in jobs:
            self._idle.put(job)
        self._finished_members = 0
        self._running_members: dict[str, float] = {}
        self._stopped = threading.Event()

    def _compute(self, item: _Read) -> CaseOutput:
        case, get_loaded = item

        def report(members: float, _: float) -> None:
            if self._stopped.is_set():
                raise KeyboardInterrupt
            self._running_members[case.name] = members
            self._progress(self._finished_members + sum(list(self._running_members.values())), self.total)

        job = self._idle.get()
        try:
            return job.compute(case, get_loaded(), report)
        finally:
            self._idle.put(job)

    def compute_all(
        self, read: Iterator[_Read], look_ahead: bool, failures: dict[str, str]
    ) -> Iterator[tuple[CaseInput, CaseOutput]]:
        """Yield each case that succeeds with its output, in order."""
        # A few cases more than there are devices, so that none waits for another's slow case.
        threads = 2 * self._count - 1 if look_ahead else self._count
        # One device stays in this thread, where Ctrl-C reaches it at once.
        running = prefetch_map(self._compute, read, 0 if self._count == 1 else threads)
        try:
            for item, get_output in running:
                case = item[0]
                with record_failure(case.name, failures):
                    yield case, get_output()
                del item, get_output
                self._finished_members += len(case.inputs.members)
                self._running_members.pop(case.name, None)
        finally:
            self._stopped.set()
