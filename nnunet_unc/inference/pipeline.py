"""The steps of predicting a case, and how they overlap between cases."""

import logging
import pickle
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nnunet_unc.inference.ensemble import Ensemble, PreparedCase
from nnunet_unc.io import npz
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.readers import Scan
from nnunet_unc.parallel import Progress, no_progress, prefetch_map, record_failure, run_cases
from nnunet_unc.results.outputs import Outputs, timed, write_case
from nnunet_unc.results.writer import ResultWriter
from nnunet_unc.uncertainty.prediction import Prediction

logger = logging.getLogger(__name__)
_network = threading.Lock()
"""A Dask worker's threads share one ensemble: while one has the network, the others read and write."""


@dataclass(frozen=True)
class Case:
    name: str
    files: list[Path]
    previous_stage: Path | None
    grid: Grid
    members: list[int]
    checksums: list[Any]
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Any]:
        return {"files": self.checksums, "members": self.members}


@dataclass(frozen=True)
class CaseJob:
    ensemble: Ensemble
    result: ResultWriter
    outputs: Outputs
    save_probabilities: bool
    write_workers: int

    def read(self, case: Case) -> PreparedCase:
        with timed("read", case.seconds):
            return self.ensemble.prepare(case.files, case.previous_stage)

    def check(self, cases: Sequence[Case]) -> dict[str, Any]:
        """The record of the shortcut for cases that have the same members. Those that cannot be read fail later."""
        by_name, members = {case.name: case for case in cases}, [self.ensemble.members[n] for n in cases[0].members]
        prepared = run_cases(lambda name: self.read(by_name[name]), list(by_name), {}, 0)
        with _network:
            checks = self.ensemble.check_shortcut(list(prepared.values()), members) if prepared else []
        return {"members": cases[0].members, "cases": list(prepared), "checks": checks}

    def run(self, case: Case, prepared: PreparedCase, progress: Progress) -> Callable[[], None]:
        """Returns the function that writes the case."""
        members = [self.ensemble.members[number] for number in case.members]
        records = (own for own in self.result.run.get("shortcut", []) if own["members"] == case.members)
        checks, scan = [check for record in records for check in record["checks"]], prepared.scan
        with timed("members", case.seconds):
            prediction = self.ensemble.run(
                prepared, members, checks=checks, scratch=self.result.folder, progress=progress
            )
        return lambda: self._write(case, scan, prediction)

    def _write(self, case: Case, scan: Scan, prediction: Prediction) -> None:
        record: dict[str, Any] = {
            "inputs": case.inputs,
            "device": str(self.ensemble.device),
            "precision": self.ensemble.precision,
        }
        record["trained_on"] = any(self.ensemble.members[number].was_trained_on(case.name) for number in case.members)
        with self.result.staging(case.name, record) as stage:
            with timed("write", case.seconds):
                maps = self.outputs.calibrated(prediction, case.grid, self.result.run)
                record |= write_case(stage, case.name, maps, case.grid, self.outputs, min(self.write_workers, 2))
                if self.save_probabilities:
                    heads = (scan.frame.view(head) for head in prediction.heads())
                    npz.write_heads(
                        stage.folder / f"{case.name}.npz", heads, (prediction.labels.heads, *scan.frame.shape)
                    )
                    (stage.folder / f"{case.name}.pkl").write_bytes(pickle.dumps(scan.properties))
            record["seconds"] = case.seconds
        logger.info("%s is done.", case.name)

    def whole(self, case: Case) -> None:
        prepared = self.read(case)
        with _network:
            write = self.run(case, prepared, no_progress)
        del prepared
        write()


def run_overlapped(
    jobs: Sequence[CaseJob],
    cases: Sequence[Case],
    read_workers: int,
    write_workers: int,
    failures: dict[str, str],
    progress: Progress,
) -> None:
    """There is a job for each device. Cases are read ahead of the networks, and written behind them."""
    idle: queue.SimpleQueue[CaseJob] = queue.SimpleQueue()
    for job in jobs:
        idle.put(job)
    done, total, stopped = dict[str, float](), sum(len(case.members) for case in cases), threading.Event()
    finished = 0

    def run(case: Case, prepared: Callable[[], PreparedCase]) -> Callable[[], None]:
        def report(members: float, _: float) -> None:
            if stopped.is_set():
                raise KeyboardInterrupt
            done[case.name] = members
            progress(finished + sum(list(done.values())), total)

        job = idle.get()
        try:
            return job.run(case, prepared(), report)
        finally:
            idle.put(job)

    def deferred(item: tuple[Case, Callable[[], PreparedCase]]) -> tuple[Any, Callable[[], Callable[[], None]]]:
        """For `map`: a generator would hold the last case's voxels while the next is read."""
        return item, partial(run, *item)

    def predicted() -> Iterator[tuple[Case, Callable[[], None]]]:
        nonlocal finished
        read = prefetch_map(jobs[0].read, cases, read_workers)
        # One device stays in this thread, where Ctrl-C reaches it at once. Several get a few cases more than they
        # are, so that none waits for another's slow case.
        at_once = 2 * len(jobs) - 1 if read_workers else len(jobs)
        running = prefetch_map(lambda item: run(*item), read, at_once) if len(jobs) > 1 else map(deferred, read)
        try:
            for item, result in running:
                case = item[0]
                with record_failure(case.name, failures):
                    yield case, result()
                del item, result
                finished += len(case.members)
                done.pop(case.name, None)
        finally:
            stopped.set()

    for item, written in prefetch_map(lambda item: item[1](), predicted(), write_workers):
        with record_failure(item[0].name, failures):
            written()
        del item, written  # or this case's moments would live through the next case
    progress(total, total)
