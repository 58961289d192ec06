"""Running the steps within a deadline."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO

import psutil

from checks.step import Outcome, Step

Stage = Sequence[Step]
"""Steps that run side by side."""
OVERRUN = 1.5
_POLL_SECONDS = 0.02
_MEMORY_POLL_SECONDS = 0.5
_BENCHMARKS = Path(__file__).parents[1]


def in_batches(steps: Sequence[Step], jobs: int) -> list[Stage]:
    """Split steps into stages of at most `jobs`."""
    return [steps[start : start + jobs] for start in range(0, len(steps), jobs)]


def time_limit(remaining: float, weights: Sequence[float]) -> float:
    """Return the seconds for the first of the stages that have these weights.

    That is `OVERRUN` times its share of the remaining seconds. So time that a stage leaves goes to the later ones, and
    a stage that hangs shortens them all a little.
    """
    return min(remaining, OVERRUN * remaining * weights[0] / sum(weights))


def run_stages(stages: Sequence[Stage], deadline: float) -> Generator[tuple[Step, Outcome], None, None]:
    """Yield each step when it ends. All have ended at the deadline, which is a value of `time.monotonic`."""
    weights = [max(step.weight for step in stage) for stage in stages]
    for number, stage in enumerate(stages):
        now = time.monotonic()
        yield from _run_stage(stage, now + time_limit(deadline - now, weights[number:]))


def _run_stage(stage: Stage, deadline: float) -> Iterator[tuple[Step, Outcome]]:
    with contextlib.ExitStack() as stack:
        running = []
        for step in stage:
            try:
                process = _Process(step, stack.enter_context(tempfile.TemporaryFile()))
            except OSError as error:
                yield step, Outcome(f"{type(error).__name__}: {error}", status=127, seconds=0)
                continue
            stack.callback(process.kill)
            running.append(process)
        while running:
            time.sleep(_POLL_SECONDS)
            for process in running.copy():
                if process.has_ended() or time.monotonic() >= deadline:
                    running.remove(process)
                    yield process.step, process.finish()
                elif process.step.samples_memory:
                    process.sample_memory()


class _Process:
    """A running step. It has a process group of its own, so that nnU-Net's workers can be ended with it."""

    def __init__(self, step: Step, output: IO[bytes]) -> None:
        self.step = step
        self._output = output
        self._start = self._sampled = time.monotonic()
        self._host_bytes = 0
        self._is_killed = False
        self._process = subprocess.Popen(
            [str(word) for word in step.command],
            cwd=_BENCHMARKS,
            env=step.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def sample_memory(self) -> None:
        """Note the proportional set size, in which libraries that the processes share count once."""
        if time.monotonic() - self._sampled < _MEMORY_POLL_SECONDS:
            return
        processes = []
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(self._process.pid)
            processes = [parent, *parent.children(recursive=True)]
        total = 0
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):  # it may have ended meanwhile
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)  # only Linux has the former
        self._host_bytes = max(self._host_bytes, total)
        self._sampled = time.monotonic()

    def kill(self) -> None:
        if self._is_killed:
            return
        self._is_killed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):  # what macOS raises for an ended group
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver does not die
            self._process.wait(timeout=1)

    def finish(self) -> Outcome:
        status = self._process.poll()
        seconds = time.monotonic() - self._start
        self.kill()
        self._output.seek(0)
        return Outcome(self._output.read().decode(errors="replace"), status, seconds, self._host_bytes)
