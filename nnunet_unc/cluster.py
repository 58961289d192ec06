"""Per-case work on Dask distributed. The workers must see the same files under the same paths."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from nnunet_unc import __version__
from nnunet_unc.errors import UserError, cause_of

Item = TypeVar("Item")
Result = TypeVar("Result")
_CONNECT_SECONDS = 15
_jobs: dict[str, Callable[[Any], Any]] = {}
_unpacking = threading.Lock()


def _work(name: str, version: str, packed: bytes, item: Any) -> Any:
    """On a worker. It unpacks a job once, and with it whatever the job holds, such as an ensemble."""
    import cloudpickle

    if version != __version__:
        raise UserError(f"A worker has nnunet-unc {__version__}, not {version}. Install one version everywhere.")
    with _unpacking:
        if name not in _jobs:
            unpacked = cloudpickle.loads(packed)  # while the last job lives, so that they can share what they hold
            _jobs.clear()
            _jobs[name] = unpacked
        job = _jobs[name]
    return job(item)


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise UserError("--scheduler needs Dask. Install nnunet-unc with the extra `cluster`.") from None
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UserError(f"No Dask scheduler answers at {address} ({cause_of(error)}). Check the address.") from None

    def close(self) -> None:
        self._client.close()

    def prefetch_map(
        self, job: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[tuple[Item, Callable[[], Result]], None, None]:
        """As `parallel.ahead`. If a worker dies, the scheduler gives its items to another."""
        import cloudpickle

        # As bytes, so that the scheduler does not unpack it; as a task, so that it outlives any worker.
        packed, name = self._client.submit(bytes, cloudpickle.dumps(job), pure=False), uuid.uuid4().hex
        pending = deque(
            (item, self._client.submit(_work, name, __version__, packed, item, pure=False, priority=-number))
            for number, item in enumerate(items)
        )
        try:
            while pending:
                item, future = pending.popleft()
                yield item, future.result
        finally:
            self._client.cancel([future for _, future in pending])
