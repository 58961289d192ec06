"""How the cases of a run are spread over threads, devices or a cluster."""

import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from nnunet_unc.pipeline.source import MemberSource, PendingCase, timed
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import CaseRecord
from nnunet_unc.runtime.memory import free_memory
from nnunet_unc.runtime.parallel import Progress, no_progress, prefetch_map, workers_for
from nnunet_unc.runtime.runner import CaseRunner

_MAX_MAP_THREADS = 2
_BYTES_PER_HEAD, _BYTES_PER_VOXEL = 16, 32
"""What a case needs for each voxel: so much for each head's member and moments, and so much for masks and maps."""
_Read = tuple[PendingCase, Callable[[], Any]]
"""A case, and a function that returns what was read of it."""
Write = Callable[[str, CaseMaps, CaseRecord, int], None]
"""Writes the case of a name from its maps and its record, with so many more threads for its maps."""


class Schedule(Protocol):
    """A way to read, compute and write all cases. Temporary files go to `scratch`."""

    def __call__(
        self, source: MemberSource[Any], cases: Sequence[PendingCase], write: Write, scratch: Path, runner: CaseRunner
    ) -> None: ...


def _read(source: MemberSource[Any], case: PendingCase) -> Any:
    with timed("read", case.record):
        return source.read(case)


def _compute(
    source: MemberSource[Any], case: PendingCase, loaded: Any, scratch: Path, progress: Progress
) -> tuple[CaseMaps, CaseRecord]:
    with timed("members", case.record):
        return source.compute(case, loaded, scratch, progress)


def _cases_that_fit(source: MemberSource[Any], cases: Sequence[PendingCase]) -> int:
    """Return how many cases like the largest fit into the free memory at once, if no class is negligible anywhere."""
    voxels = max((math.prod(case.grid.shape) for case in cases), default=1)
    return free_memory() // (voxels * (_BYTES_PER_HEAD * source.dataset.labels.heads + _BYTES_PER_VOXEL))


def run_side_by_side(
    source: MemberSource[Any],
    cases: Sequence[PendingCase],
    write: Write,
    scratch: Path,
    runner: CaseRunner,
    map_threads: int = 0,
) -> None:
    """Give each worker whole cases. If there is room or need for only one, threads share its maps instead."""
    by_name = {case.name: case for case in cases}
    at_once = min(runner.count, len(cases), _cases_that_fit(source, cases))
    if at_once <= 1 and not runner.on_cluster:
        map_threads = min(runner.count - 1, _MAX_MAP_THREADS)

    def whole_case(name: str) -> None:
        case = by_name[name]
        maps, record = _compute(source, case, _read(source, case), scratch, no_progress)
        write(name, maps, record, map_threads)

    runner.run(whole_case, list(by_name), local=workers_for(cases, at_once) if at_once > 1 else 0)


@dataclass(frozen=True)
class Overlapped:
    """A schedule that reads cases ahead of the networks and writes them behind, so that no device waits for a file.

    Attributes:
        read_workers, write_workers: how many cases are read ahead, and written behind.
        more_sources: for each further device, a function that loads the source on it.
    """

    read_workers: int
    write_workers: int
    more_sources: Sequence[Callable[[], MemberSource[Any]]] = ()

    def __call__(
        self, source: MemberSource[Any], cases: Sequence[PendingCase], write: Write, scratch: Path, runner: CaseRunner
    ) -> None:
        map_threads = min(self.write_workers, _MAX_MAP_THREADS)
        if runner.on_cluster:  # its workers each have a device, and overlap cases in their threads
            run_side_by_side(source, cases, write, scratch, runner, map_threads)
            return
        sources = [source, *(load() for load in self.more_sources[: max(len(cases) - 1, 0)])]
        devices = _Devices(sources, sum(len(case.record.inputs.members) for case in cases), scratch, runner)
        read = prefetch_map(partial(_read, source), cases, self.read_workers)
        computed = devices.compute_all(read, look_ahead=self.read_workers > 0)
        written = prefetch_map(lambda item: write(*item, map_threads), computed, self.write_workers)
        for item, wait_until_written in written:
            with runner.recording(item[0]):
                wait_until_written()
            del item, wait_until_written  # or this case's moments would live through the next case
        runner.progress(devices.total, devices.total)


class _Devices:
    """One source for each device. Each takes the next case when it is free, and progress counts members."""

    def __init__(self, sources: Sequence[MemberSource[Any]], total: int, scratch: Path, runner: CaseRunner) -> None:
        self.total = total
        self._count = len(sources)
        self._scratch = scratch
        self._runner = runner
        self._idle: queue.SimpleQueue[MemberSource[Any]] = queue.SimpleQueue()
        for source in sources:
            self._idle.put(source)
        self._finished_members = 0
        self._running_members: dict[str, float] = {}
        self._stopped = threading.Event()

    def _compute(self, item: _Read) -> tuple[CaseMaps, CaseRecord]:
        case, get_loaded = item

        def report(members: float, _: float) -> None:
            if self._stopped.is_set():
                raise KeyboardInterrupt
            self._running_members[case.name] = members
            self._runner.progress(self._finished_members + sum(list(self._running_members.values())), self.total)

        source = self._idle.get()
        try:
            return _compute(source, case, get_loaded(), self._scratch, report)
        finally:
            self._idle.put(source)

    def compute_all(self, read: Iterator[_Read], *, look_ahead: bool) -> Iterator[tuple[str, CaseMaps, CaseRecord]]:
        """Yield the name, the maps and the record of each case that succeeds, in order."""
        # A few cases more than there are devices, so that none waits for another's slow case.
        threads = 2 * self._count - 1 if look_ahead else self._count
        # One device stays in this thread, where Ctrl-C reaches it at once.
        running = prefetch_map(self._compute, read, 0 if self._count == 1 else threads)
        try:
            for item, get_output in running:
                case = item[0]
                with self._runner.recording(case.name):
                    yield case.name, *get_output()
                del item, get_output
                self._finished_members += len(case.record.inputs.members)
                self._running_members.pop(case.name, None)
        finally:
            self._stopped.set()
