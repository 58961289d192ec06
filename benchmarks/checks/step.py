"""What a step is: a command, its share of the time, and a function that judges what it printed."""

import json
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

_MARK = "RESULT "


@dataclass(frozen=True)
class Table:
    """A section of the report, to which steps add rows."""

    title: str
    explanation: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    """How a step's process ended.

    Attributes:
        printed: Its output and its errors.
        status: Its exit status, or None if it ran out of time.
        seconds: The time from its start to its end.
        host_bytes: The peak memory of all its processes together.
    """

    printed: str
    status: int | None
    seconds: float
    host_bytes: int = 0

    def results(self) -> list[dict[str, Any]]:
        """Return what the process passed to `emit`."""
        return [json.loads(line.removeprefix(_MARK)) for line in self.printed.splitlines() if line.startswith(_MARK)]


@dataclass(frozen=True)
class Finding:
    """A step's rows for its table, and the criteria that it missed."""

    rows: Sequence[Sequence[str]] = ()
    problems: Sequence[str] = ()


@dataclass(frozen=True)
class Step:
    """One process of the check.

    Attributes:
        name: Its name in the report.
        command: The program and its arguments.
        weight: Its share of the time, relative to other steps. It is a cautious guess of its seconds on a GPU.
        environment: Its environment variables, or None for those of this process.
        table: Where its rows go.
        judge: It is also called after a failure or a timeout, so that what was printed until then is reported.
        samples_memory: Whether its outcome has `host_bytes`.
    """

    name: str
    command: Sequence[object]
    weight: float
    environment: Mapping[str, str] | None = field(default=None, repr=False)
    table: Table | None = None
    judge: Callable[[Outcome], Finding] = lambda _: Finding()
    samples_memory: bool = False


def python_call(function: Callable[..., None], *arguments: object) -> list[object]:
    """Return the command that calls a function of benchmarks/ with these arguments."""
    code = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))()"
    return [sys.executable, "-c", code, pickle.dumps(partial(function, *arguments)).hex()]


def emit(**result: object) -> None:
    """Pass a result from a step's process to its judge. It is printed at once, so that a timeout does not lose it."""
    print(f"\n{_MARK}{json.dumps(result)}", flush=True)
