"""Per-case work in processes of this machine, for jobs that would hold the GIL.

loky starts them without fork, and without running the user's script again.
"""

import logging
import os
import queue
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from functools import lru_cache
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any

_Environment = tuple[tuple[str, str], ...]
_IDLE_SECONDS = 10
"""How long the processes wait for the next job before they end."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class ProcessExecutor(futures.Executor):
    """So many worker processes, to which each function is sent once however often it is submitted.

    A job runs with the working folder and the environment that its caller had. What it logs is logged in the caller's
    process when it returns.
    """

    def __init__(self, count: int) -> None:
        import loky

        self._pool = loky.get_reusable_executor(
            count, timeout=_IDLE_SECONDS, initializer=_follow_parent, env=_ONE_THREAD
        )
        self._folder = tempfile.TemporaryDirectory()
        self._job: Callable[..., Any] | None = None
        self._futures: list[futures.Future[Any]] = []

    def submit(self, job: Callable[..., Any], /, *arguments: Any) -> futures.Future[Any]:  # type: ignore[override]
        """Have a process call `job(*arguments)`."""
        import cloudpickle

        if job is not self._job:
            self._job = job
            self._job_file = Path(self._folder.name, uuid.uuid4().hex).absolute()
            self._job_file.write_bytes(cloudpickle.dumps((Path.cwd(), job)))
            self._environment = tuple(os.environ.items())  # kept out of the file, since it may hold passwords
        self._futures.append(self._pool.submit(_run_job, self._job_file, self._environment, *arguments))
        return self._futures[-1]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Drop the jobs that have not begun, and wait for the others. The processes stay for a next use."""
        futures.wait([future for future in self._futures if not future.cancel()])
        self._folder.cleanup()


def _follow_parent() -> None:
    """Leave Ctrl-C to the process that started this one, and end as soon as that is gone."""
    import psutil

    def end_with(parent: psutil.Process) -> None:
        parent.wait()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with, args=[psutil.Process(os.getppid())], daemon=True).start()


@lru_cache(maxsize=1)
def _load_job(path: Path, environment: _Environment) -> Callable[..., Any]:
    """Read a job, and give this process the surroundings of its caller."""
    import cloudpickle

    folder, job = cloudpickle.loads(path.read_bytes())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(dict(environment) | _ONE_THREAD)
    return job


@dataclass(frozen=True)
class _LoggedValue:
    """What a job returned and logged. Unpickling it logs the records, and gives the value alone."""

    value: Any
    records: list[logging.LogRecord]

    def __reduce__(self) -> tuple[Any, ...]:
        return _log_again, (self.value, self.records)


def _log_again(value: Any, records: list[logging.LogRecord]) -> Any:
    for record in records:
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    return value


def _run_job(path: Path, environment: _Environment, *arguments: Any) -> _LoggedValue:
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logger = logging.getLogger("nnunet_unc")
    logger.handlers = [QueueHandler(records)]
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    value = _load_job(path, environment)(*arguments)
    return _LoggedValue(value, [records.get() for _ in range(records.qsize())])
