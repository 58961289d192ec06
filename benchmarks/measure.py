"""Timing in fresh processes, so that no one inherits another's caches, allocator settings or peak memory."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for `fakes`, which builds models and stock folders
_RSS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    result: Any = None

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.seconds * factor, self.megabytes, self.result)

    def __str__(self) -> str:
        return f"{self.seconds:9.3f} s {self.megabytes:6.0f} MB"


def timed(work: Callable[[], Any], repeats: int = 1) -> Cost:
    """The best time of a function in this process, and the peak memory so far."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return Cost(min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _RSS_PER_MB, result)


def _prepare_and_time(prepare: Callable[..., Callable[[], Any]], arguments: tuple[Any, ...], repeats: int) -> Cost:
    return timed(prepare(*arguments), repeats)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def call(prepare: Callable[..., Callable[[], Any]], *arguments: Any, repeats: int = 1) -> Cost:
    """The best time of the function that `prepare` returns. The peak memory includes the preparation."""
    return apart(_prepare_and_time, prepare, arguments, repeats)


def script(name: str) -> Path:
    """The file of a command that is installed with this interpreter."""
    return Path(sys.executable).with_name(name)


def command(*arguments: object, program: str = "nnunet-unc") -> Cost:
    """From the start of the process to its end. The peak memory is that of its largest process."""
    start, words = time.perf_counter(), [script(program), *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        printed = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(printed)
    return Cost(time.perf_counter() - start, usage.ru_maxrss / _RSS_PER_MB)


def show(name: str, ours: Cost, peer_name: str = "", peer: Cost | None = None) -> None:
    beside = f" | {peer_name:28} {peer} | {peer.seconds / ours.seconds:7.2f}x" if peer else ""
    print(f"{name:52} {ours}{beside}", flush=True)
