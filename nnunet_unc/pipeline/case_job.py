"""The three steps that take one case from a source of members into a result folder: read, compute and write."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nnunet_unc.pipeline.case_writer import CaseWriter
from nnunet_unc.pipeline.folder_writer import ResultWriter
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.pipeline.source import CaseInput, CaseOutput, MemberSource
from nnunet_unc.results.failed_members import group_dice
from nnunet_unc.results.records import CaseRecord
from nnunet_unc.runtime.parallel import Progress, no_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseJob:
    """The steps for any case of one run. `map_threads` threads write a case's maps side by side."""

    source: MemberSource[Any]
    writer: ResultWriter
    outputs: Outputs
    map_threads: int

    def read(self, case: CaseInput) -> Any:
        """Read and preprocess a case."""
        with _timed("read", case):
            return self.source.read(case)

    def compute(self, case: CaseInput, loaded: Any, progress: Progress) -> CaseOutput:
        """Add up the members for a case that `read` has loaded."""
        with _timed("members", case):
            return self.source.compute(case, loaded, self.writer.output.scratch, progress)

    def write(self, case: CaseInput, output: CaseOutput) -> None:
        """Write a case's files, and move them into the result folder."""
        run = self.writer.run
        outputs = self.outputs
        bounded = outputs.bounds_hold(run, output.scan)
        members = [run.members[n] for n in case.inputs.members]
        with self.writer.staging() as stage:
            with _timed("write", case):
                maps = outputs.as_stored(output.maps, case.grid, is_calibrated=output.is_calibrated, bounded=bounded)
                written = CaseWriter(stage, case.name, maps, case.grid, outputs, output.mask).write(
                    run.count_members(case.inputs.members),
                    with_dice=bounded and not (output.edited or run.settings.reviewed),
                    threads=self.map_threads,
                )
                if output.write_more:
                    output.write_more(stage.folder)
            record = CaseRecord(
                run=run.id,
                code=run.code,
                inputs=case.inputs,
                provenance=case.provenance,
                mask=written.mask,
                edited=output.edited,
                review=output.review,
                device=output.device,
                precision=output.precision,
                network=output.network,
                tables=written.tables,
                signals=written.signals,
                group_dice={label: group_dice(dice, members) for label, dice in written.member_dice.items()},
                scan=output.scan,
                seconds=case.seconds,
                boxes=written.boxes,
            )
            self.writer.commit(case.name, stage, record)
        logger.log(logging.INFO if output.device else logging.DEBUG, "%s is done.", case.name)

    def __call__(self, case: CaseInput) -> None:
        """Do all three steps."""
        self.write(case, self.compute(case, self.read(case), no_progress))


@contextmanager
def _timed(step: str, case: CaseInput) -> Iterator[None]:
    start = time.perf_counter()
    yield
    case.seconds[step] = round(time.perf_counter() - start, 3)
