"""Per-case work on Dask distributed. The workers must see the same files under the same paths."""

import threading
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.runtime.code_version import code_version

_CONNECT_SECONDS = 15
_REMEDY = "Give each Dask worker more memory or fewer threads, and run the command again."
_unpacked_jobs: dict[str, Callable[..., Any]] = {}
_unpacking = threading.Lock()


def _run_on_worker(name: str, client_code: str, packed_job: bytes, *arguments: Any) -> Any:
    """Call a job. A worker unpacks each job only once, and with it whatever the job holds, such as an ensemble."""
    import cloudpickle

    if client_code != code_version():
        raise UserError("A worker has another nnunet-unc or nnU-Net than this machine. Install the same everywhere.")
    with _unpacking:
        if name not in _unpacked_jobs:
            job = cloudpickle.loads(packed_job)  # while the last job lives, so that they can share what they hold
            _unpacked_jobs.clear()
            _unpacked_jobs[name] = job
        job = _unpacked_jobs[name]
    return job(*arguments)


def _explain(error: BaseException) -> BaseException:
    """Return a `UserError` for a lack of memory, and any other error as it is."""
    import distributed

    if isinstance(error, distributed.KilledWorker):
        explained = UserError(f"Every worker that took this work was killed, probably for lack of memory. {_REMEDY}")
    elif isinstance(error, MemoryError):
        explained = UserError(f"A worker ran out of memory. {_REMEDY}")
    else:
        return error
    explained.__cause__ = error
    return explained


def _with_explained_error(task: Future[Any]) -> Future[Any]:
    """Return a future that ends as `task` does, with its error explained. Cancelling either cancels the other."""
    future: Future[Any] = Future()

    def copy_outcome(task: Future[Any]) -> None:
        if task.cancelled():
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        if (error := task.exception()) is None:
            future.set_result(task.result())
        else:
            future.set_exception(_explain(error))

    # Weakly, or the two futures would form a cycle that keeps the result in memory.
    get_task = weakref.ref(task)

    def cancel_task(_: Future[Any]) -> None:
        if (pending := get_task()) is not None:
            pending.cancel()

    future.add_done_callback(cancel_task)
    task.add_done_callback(copy_outcome)
    return future


class ClusterExecutor(Executor):
    """Dask's executor, with each function sent once however often it is submitted.

    If a worker dies, the scheduler gives its work to another, as often as Dask's `allowed-failures` permits.
    """

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise UserError("--scheduler needs Dask. Install nnunet-unc with the extra `cluster`.") from None
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UserError(f"No Dask scheduler answers at {address} ({cause_of(error)}). Check the address.") from None
        self._executor = self._client.get_executor(pure=False)
        self._job: Callable[..., Any] | None = None

    def submit(self, job: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        """Have a worker call `job(*arguments)`."""
        import cloudpickle

        if job is not self._job:
            # As bytes, so that the scheduler does not unpack it; as a task, so that it outlives any worker.
            self._packed_job = self._client.submit(bytes, cloudpickle.dumps(job), pure=False)
            self._job = job
            self._job_name = uuid.uuid4().hex
        task = self._executor.submit(_run_on_worker, self._job_name, code_version(), self._packed_job, *arguments)
        return _with_explained_error(task)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Leave the scheduler, which then drops the work that is left."""
        self._client.close()
