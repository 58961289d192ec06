"""Per-case work on Dask distributed. The workers must see the same files under the same paths."""

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.runtime.code_version import code_version

_CONNECT_SECONDS = 15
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


class ClusterExecutor(Executor):
    """Dask's executor, with each function sent once however often it is submitted.

    If a worker dies, the scheduler gives its work to another.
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
        return self._executor.submit(_run_on_worker, self._job_name, code_version(), self._packed_job, *arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Leave the scheduler, which then drops the work that is left."""
        self._client.close()
