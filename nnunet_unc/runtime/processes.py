"""Per-case work in processes of this machine, for jobs that would hold the GIL.

loky starts them without fork, and without running the user's script again. Each has a pipe of its own, which a thread
of the caller serves. loky's pool is not used: its workers share one queue, so a killed worker breaks it for all.
"""

import logging
import multiprocessing.connection
import os
import pickle
import queue
import signal
import threading
import traceback
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError

logger = logging.getLogger(__name__)
_IDLE_SECONDS = 10
"""How long a worker waits for the next item before it ends."""
_MAX_FAILED_STARTS = 3
"""The executor gives up when so many starts for each worker have failed in a row."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_REMEDY = "Lower -np, and run the command again."


class WorkersCannotStartError(UserError):
    """Every worker is killed as it starts. The item is not at fault, and all later items fail alike."""


class ProcessExecutor(Executor):
    """So many worker processes, to each of which a function is sent once however often it is submitted.

    A job runs with the working folder and the environment that its caller had. What it logs is logged in the caller's
    process when it ends. If its worker is killed, it runs once more in a new worker, so it must be safe to repeat.
    """

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count)
        self._function: Callable[..., Any] | None = None
        self._failed_starts = 0
        self._max_failed_starts = _MAX_FAILED_STARTS * count
        self._has_given_up = False
        self._is_shut_down = False

    def submit(self, job: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        """Have a worker call `job(*arguments)`. The future raises a `UserError` if memory does not suffice."""
        if job is not self._function:
            self._job = _Job(_dumps(job), Path.cwd(), dict(os.environ))
            self._function = job
        return self._threads.submit(self._run, self._job, arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Drop the items that have not begun, and wait for the others. The workers stay for a next executor."""
        try:
            self._threads.shutdown(cancel_futures=True)
        finally:
            self._is_shut_down = True  # Ctrl-C may end the wait; no worker may start while Python exits

    def _run(self, job: "_Job", arguments: tuple[Any, ...]) -> Any:
        """Run one item, and run it again if its worker is killed."""
        outcome = self._attempt(job, arguments, reuse=True)
        if outcome is None:
            logger.warning(
                "A worker was killed, probably for lack of memory. Its case is tried again. If this recurs, lower -np."
            )
            outcome = self._attempt(job, arguments, reuse=False)
        if outcome is None:
            raise UserError(f"A worker was killed twice at the same work, probably for lack of memory. {_REMEDY}")
        return outcome.replay()

    def _attempt(self, job: "_Job", arguments: tuple[Any, ...], *, reuse: bool) -> "_Outcome | None":
        """Run an item, and return None if its worker dies. A worker that dies before it begins is replaced."""
        while not self._has_given_up:
            idle = _take_idle_worker() if reuse else None
            worker = idle or _Worker()
            try:
                if failure := worker.load(job):
                    _idle_workers.append(worker)
                    return failure
                worker.begin(_run_job, *arguments)
            except _WorkerDiedError:
                self._raise_if_shut_down()
                if idle is None:
                    self._failed_starts += 1
                    self._has_given_up |= self._failed_starts >= self._max_failed_starts
                continue
            self._failed_starts = 0
            try:
                outcome = worker.outcome()
            except _WorkerDiedError:
                self._raise_if_shut_down()
                return None
            _idle_workers.append(worker)
            return outcome
        raise WorkersCannotStartError(
            f"The workers were killed as they started, probably for lack of memory. {_REMEDY}"
        )

    def _raise_if_shut_down(self) -> None:
        if self._is_shut_down:
            raise CancelledError


@dataclass(frozen=True)
class _Job:
    """A pickled function, with the working folder and the environment of its caller."""

    function: bytes
    folder: Path
    environment: dict[str, str] = field(repr=False)  # it may hold passwords
    key: uuid.UUID = field(default_factory=uuid.uuid4)


@dataclass
class _Outcome:
    """What a call in a worker returned or raised, and what it logged."""

    value: Any = None
    error: BaseException | None = None
    traceback: str = ""
    records: list[logging.LogRecord] = field(default_factory=list)

    def replay(self) -> Any:
        """Log the records in this process, and return the value or raise the error."""
        for record in self.records:
            if (source := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                source.handle(record)
        if self.error is None:
            return self.value
        self.error.__cause__ = RuntimeError(f"In the worker:\n{self.traceback}")
        if isinstance(self.error, MemoryError):
            raise UserError(f"A worker ran out of memory. {_REMEDY}") from self.error
        raise self.error


class _WorkerDiedError(Exception):
    """The worker's end of the pipe is closed."""


class _Worker:
    """The caller's side of a worker process. Dropping it closes the pipe, which ends the process."""

    def __init__(self) -> None:
        self._job_key: uuid.UUID | None = None
        self._pipe, far_end = multiprocessing.Pipe()
        with _starting, far_end:
            from loky.backend.process import LokyProcess

            _block_sigint()
            self._process = LokyProcess(target=_serve, args=(far_end, os.getpid()), env=_ONE_THREAD, daemon=True)
            self._process.start()
        self._has_started = False

    def load(self, job: _Job) -> _Outcome | None:
        """Send the job, unless the worker has it. Return the outcome only if loading it fails."""
        if not self._has_started:
            # On Windows, the pipe stays open if the worker dies before it has taken its end.
            if self._pipe not in multiprocessing.connection.wait([self._pipe, self._process.sentinel]):
                raise self._died()
            self._receive()
            self._has_started = True
        if self._job_key != job.key:
            self._job_key = None
            self.begin(_load_job, job)
            if (outcome := self.outcome()).error is not None:
                return outcome
            self._job_key = job.key
        return None

    def begin(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Ask for a call, and return once the worker has received it."""
        call = _dumps((function, arguments))
        try:
            self._pipe.send_bytes(call)
        except OSError:
            raise self._died() from None
        self._receive()

    def outcome(self) -> _Outcome:
        """Wait for the end of the call."""
        return pickle.loads(self._receive())

    def _receive(self) -> bytes:
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise self._died() from None

    def _died(self) -> _WorkerDiedError:
        """Reap the process, and return the error to raise."""
        self._pipe.close()
        self._process.join()
        logger.debug("Worker %s ended with exit code %s.", self._process.pid, self._process.exitcode)
        return _WorkerDiedError()


_starting = threading.Lock()
_idle_workers: deque[_Worker] = deque()
"""The workers that all executors share. The last one is taken first, so that those in excess time out."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


def _take_idle_worker() -> _Worker | None:
    try:
        return _idle_workers.pop()
    except IndexError:
        return None


def _block_sigint() -> None:
    """Block SIGINT in this thread. A process that it starts inherits that, so Ctrl-C cannot interrupt its imports."""
    if hasattr(signal, "pthread_sigmask"):
        from multiprocessing import resource_tracker

        from loky.backend import resource_tracker as loky_resource_tracker

        # loky would start both trackers with the first worker, and starting one unblocks SIGINT.
        resource_tracker.ensure_running()
        loky_resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _dumps(value: Any) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(value)


# What follows runs in a worker.

_loaded_function: Callable[..., Any]


def _serve(pipe: multiprocessing.connection.Connection, parent_pid: int) -> None:
    """Answer calls until none comes for a while. An empty message says that the worker, or a call, has started."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=_end_with_parent, args=[parent_pid], daemon=True).start()
    with pipe, suppress(EOFError, OSError, MemoryError):
        pipe.send_bytes(b"")
        while pipe.poll(_IDLE_SECONDS):
            call = pipe.recv_bytes()
            pipe.send_bytes(b"")
            pipe.send_bytes(_answer(call))


def _end_with_parent(pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait()
    os._exit(1)


def _answer(call: bytes) -> bytes:
    """Make a pickled call, and return its pickled outcome."""
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    package_logger = logging.getLogger("nnunet_unc")
    package_logger.handlers = [QueueHandler(records)]
    package_logger.propagate = False
    package_logger.setLevel(logging.DEBUG)
    try:
        function, arguments = pickle.loads(call)
        outcome = _Outcome(function(*arguments))
    except BaseException as error:
        # Without its traceback, the error does not keep the job's arrays alive.
        outcome = _Outcome(traceback=traceback.format_exc(), error=error.with_traceback(None))
    outcome.records = [records.get() for _ in range(records.qsize())]
    try:
        return _dumps(outcome)
    except Exception as error:
        return _dumps(_Outcome(error=error, traceback=traceback.format_exc()))


def _load_job(job: _Job) -> None:
    """Give this process the working folder and the environment of the job's caller, and unpickle the function."""
    global _loaded_function
    os.chdir(job.folder)
    os.environ.clear()
    os.environ.update(job.environment | _ONE_THREAD)
    _loaded_function = pickle.loads(job.function)


def _run_job(*arguments: Any) -> Any:
    return _loaded_function(*arguments)
